//! The calls on barswapd's socket. `data/io.barswap.Manager.varlink` describes them to clients.
//!
//! Fields are only ever added, so replies may hold more than a client knows.

mod acquire;
mod clearing;
mod description;
mod fault;
pub mod status;
mod straps;

use std::path::PathBuf;

pub use acquire::Acquire;
pub use clearing::Clearing;
pub use description::Description;
pub use fault::{Fault, FaultDetails, FaultKind};
use serde::{Deserialize, Serialize};
pub use straps::Straps;

use crate::layout::{Layout, Seat};
use crate::pci::PciAddress;
pub use crate::routing::peer::{Route, RouteKind};
use crate::schedule::{JobTerms, Lease};
use crate::seating::need::Access;
use crate::size::{KIB, MIB};
use crate::text::joined;
use crate::{DieIndex, LeaseId};

pub const DEFAULT_SOCKET: &str = "/run/barswap/barswap.sock";
pub const INTERFACE: &str = "io.barswap.Manager";
pub const INTERFACE_DESCRIPTION: &str = include_str!("../../data/io.barswap.Manager.varlink");

/// The longest call, with its final NUL.
pub const MAX_CALL_BYTES: u64 = 64 * KIB;
/// The size of a connection's buffer, and so the most that one `Read` or `Write` copies.
pub const BUFFER_BYTES: u64 = 4 * MIB;

/// How much of a job's command is kept.
pub const MAX_COMMAND_CHARS: usize = 200;

/// The most window descriptors that come with a grant.
pub const MAX_GRANT_WINDOWS: usize = 16;

/// The parameters of `Prefetch`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prefetch {
    pub dies: Vec<DieIndex>,
}

/// The parameters of `Route`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pair {
    pub from: DieIndex,
    pub to: DieIndex,
}

/// The reply to `OpenWindow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenedWindow {
    /// It is, except on the simulator.
    #[serde(default = "yes")]
    pub write_combined: bool,
}

fn yes() -> bool {
    true
}

/// The reply to `Acquire`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    pub lease: LeaseId,
    /// Raw if a driver was asked for, but the dies have none.
    pub access: Access,
    /// In die order.
    pub dies: Vec<Window>,
    /// There if the dies' window descriptors come with the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub windows: Option<OpenedWindow>,
    /// There in the replies that come before the grant itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clearing: Option<Clearing>,
}

/// Where a leased die's big BAR answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Window {
    pub index: DieIndex,
    pub address: PciAddress,
    pub base: u64,
    pub size: u64,
    /// Its driver's device nodes.
    pub nodes: Vec<PathBuf>,
    /// Its name for CUDA_VISIBLE_DEVICES, if the driver gives one.
    pub uuid: Option<String>,
}

impl Window {
    /// # Errors
    /// Unless `length` bytes at `offset` lie within the window.
    pub fn check_bounds(&self, offset: u64, length: u64) -> Result<(), Fault> {
        if offset.checked_add(length).is_some_and(|end| end <= self.size) {
            return Ok(());
        }
        Err(FaultKind::OutOfRange.saying(format!(
            "{length} bytes at offset {offset:#x} pass the end of die {}'s window, which is {:#x} \
             bytes long",
            self.index, self.size
        )))
    }
}

/// The parameters of `OpenWindow`, `OpenDevice` and `ReadStraps`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeasedDie {
    pub lease: LeaseId,
    pub die: DieIndex,
}

/// The parameters of `Join`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Join {
    pub lease: LeaseId,
    #[serde(skip_serializing_if = "Option::is_none")]
    tied: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    leaf: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<String>,
}

impl Join {
    pub fn new(lease: LeaseId, JobTerms { tied, leaf, command }: JobTerms) -> Self {
        Self {
            lease,
            tied: tied.then_some(true),
            leaf: leaf.then_some(true),
            command: command.map(shortened),
        }
    }

    pub fn terms(self) -> JobTerms {
        let [tied, leaf] = [self.tied, self.leaf].map(|flag| flag == Some(true));
        JobTerms { tied, leaf, command: self.command.map(shortened) }
    }
}

fn shortened(command: String) -> String {
    command.chars().take(MAX_COMMAND_CHARS).collect()
}

/// The parameters of `Release`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    pub lease: LeaseId,
    pub force: Option<bool>,
}

/// The parameters of `Reserve`, and the least of `Release` and `Join`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedLease {
    pub lease: LeaseId,
}

/// The parameters of `Read` and `Write`, which copy to and from the start of the buffer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    pub lease: LeaseId,
    pub die: DieIndex,
    pub offset: u64,
    pub length: u64,
}

impl Grant {
    /// What tells a job's programs of its dies.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let dies = || self.dies.iter();
        let nodes = || dies().flat_map(|die| &die.nodes);
        let mut variables = vec![
            ("BARSWAP_LEASE", self.lease.to_string()),
            ("BARSWAP_DIES", joined(dies().map(|die| die.address), " ")),
            ("BARSWAP_BASES", joined(dies().map(|die| format!("{:#x}", die.base)), " ")),
            ("BARSWAP_NODES", joined(nodes().map(|node| node.display()), " ")),
        ];
        match dies().map(|die| die.uuid.as_ref()).collect::<Option<Vec<_>>>() {
            Some(uuids) => variables.push(("CUDA_VISIBLE_DEVICES", joined(uuids, ","))),
            // CUDA numbers only the GPUs that it can open, and in the job those are the lease's.
            None => variables.extend([
                ("CUDA_VISIBLE_DEVICES", joined(0..self.dies.len(), ",")),
                ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
            ]),
        }
        variables
    }

    pub fn of(layout: &Layout, lease: &Lease) -> Self {
        let window = |seat: &Seat| {
            let (_, range) = layout.window(seat)?;
            let address = layout.inventory().die(seat.die).address;
            let nodes = lease.nodes.iter().filter(|node| node.die == seat.die);
            Some(Window {
                index: seat.die,
                address,
                base: range.start(),
                size: range.size(),
                uuid: nodes.clone().find_map(|node| node.uuid.clone()),
                nodes: nodes.map(|node| node.path.clone()).collect(),
            })
        };
        Self {
            lease: lease.id,
            access: lease.access,
            dies: lease.seats.iter().filter_map(window).collect(),
            windows: None,
            clearing: None,
        }
    }
}
