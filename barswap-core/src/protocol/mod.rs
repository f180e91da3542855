//! The calls on barswapd's socket. `data/io.barswap.Manager.varlink` describes them to clients.
//!
//! Fields are only ever added, so replies may hold more than a client knows.

mod description;
pub mod status;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::layout::{Layout, Seat};
use crate::pci::PciAddress;
pub use crate::routing::peer::{Route, RouteKind};
use crate::schedule::{Lease, Refusal};
use crate::seating::need::Access;
use crate::size::{KIB, MIB};
use crate::{CardIndex, DieIndex, LeaseId, SlotIndex};
pub use description::Description;

pub const DEFAULT_SOCKET: &str = "/run/barswap/barswap.sock";
pub const INTERFACE: &str = "io.barswap.Manager";
pub const INTERFACE_DESCRIPTION: &str = include_str!("../../data/io.barswap.Manager.varlink");

/// The longest call, with its final NUL.
pub const MAX_CALL_BYTES: u64 = 64 * KIB;
/// The size of a connection's buffer, and so the most that one `Read` or `Write` copies.
pub const BUFFER_BYTES: u64 = 4 * MIB;

/// The most window descriptors that come with a grant.
pub const MAX_GRANT_WINDOWS: usize = 16;

/// The parameters of `Acquire`. Without `spill`, exactly one of `card`, `dies` and `count` is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Acquire {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card: Option<CardIndex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dies: Option<Vec<DieIndex>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
    /// Whether the lease outlives the connection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserve: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_ms: Option<u64>,
    /// How long to wait in the queue. Negative means for as long as it takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    /// Whether to take turns on the slots. Such a lease must be joined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<bool>,
    /// The slot at which the dies must start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<SlotIndex>,
    /// A lease to end first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<LeaseId>,
    /// The dies that will be wanted after these, as in `Prefetch`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Vec<DieIndex>>,
    /// Whether the client may put the lease down, for the daemon to recall.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<bool>,
    /// Whether the dies stay routed after the lease, until their slots are needed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub linger: Option<bool>,
    /// The lease whose overflow tier this one is. `dies` then names siblings, or is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spill: Option<LeaseId>,
    /// Whether to send the dies' window descriptors with the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub windows: Option<bool>,
}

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

/// The parameters of `OpenWindow` and `OpenDevice`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeasedDie {
    pub lease: LeaseId,
    pub die: DieIndex,
}

/// The parameters of `Release` and `Join`.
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

/// A varlink error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{}", parameters.message.as_ref().unwrap_or(error))]
pub struct Fault {
    /// Its full name, such as `io.barswap.Manager.Busy`.
    pub error: String,
    #[serde(default)]
    pub parameters: FaultDetails,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FaultDetails {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Anything else, such as the `holders` of `Busy`.
    #[serde(flatten)]
    pub other: serde_json::Map<String, serde_json::Value>,
}

/// The errors of the interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    InvalidRequest,
    NeverFits,
    Busy,
    NoSuchLease,
    NotPermitted,
    OutOfRange,
    Failed,
}

impl FaultKind {
    fn name(self) -> String {
        format!("{INTERFACE}.{self:?}")
    }

    pub fn saying(self, message: impl Into<String>) -> Fault {
        let parameters = FaultDetails { message: Some(message.into()), ..FaultDetails::default() };
        Fault { error: self.name(), parameters }
    }
}

impl Fault {
    /// One of the errors that every varlink service has.
    pub fn standard(name: &str, message: impl Into<String>) -> Self {
        Self { error: format!("org.varlink.service.{name}"), ..FaultKind::Failed.saying(message) }
    }

    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<serde_json::Value>) -> Self {
        self.parameters.other.insert(key.to_owned(), value.into());
        self
    }

    /// The answer to `OpenWindow` where only `Read` and `Write` can reach a die.
    pub fn for_want_of_the_module() -> Self {
        let message = "a window descriptor takes the barswap kernel module, which is not loaded; \
                       run `sudo modprobe barswap`, or use Read and Write";
        FaultKind::Failed.saying(message).with("no_module", true)
    }

    pub fn is_for_want_of_the_module(&self) -> bool {
        self.parameters.other.contains_key("no_module")
    }

    pub fn is(&self, kind: FaultKind) -> bool {
        self.error == kind.name()
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(message) => FaultKind::InvalidRequest.saying(message),
            Refusal::NeverFits(message) => FaultKind::NeverFits.saying(message),
            Refusal::Busy { message, holders } => (FaultKind::Busy.saying(message))
                .with("holders", holders.iter().map(|lease| lease.0).collect::<Vec<_>>()),
        }
    }
}

impl Grant {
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
            access: lease.mode.access,
            dies: lease.seats.iter().filter_map(window).collect(),
            windows: None,
        }
    }
}
