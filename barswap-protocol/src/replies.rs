//! The replies to every call but `Status`.

use std::path::PathBuf;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::size::Size;
use crate::text::joined;
use crate::{Access, DieIndex, Fault, FaultKind, LeaseId, PciAddress};

/// The reply to `Acquire`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The new lease.
    pub lease: LeaseId,
    /// How its dies are reached. It is raw if a driver was asked for, but the dies have none.
    pub access: Access,
    /// Its dies, in order.
    pub dies: Vec<GrantedDie>,
    /// How the windows map, if their descriptors come with the reply.
    pub windows: Option<OpenedWindow>,
    /// How far the clearing is, in the replies that come before the grant itself.
    pub clearing: Option<Clearing>,
}

impl Grant {
    /// Returns the variables that tell a program of these dies.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        self.environment_for(|_| true)
    }

    /// Returns the variables that tell a program of some of these dies.
    pub fn environment_for(
        &self,
        is_chosen: impl Fn(DieIndex) -> bool,
    ) -> Vec<(&'static str, String)> {
        let dies = || self.dies.iter().filter(|die| is_chosen(die.index));
        let positions = (0..self.dies.len()).filter(|&place| is_chosen(self.dies[place].index));
        let nodes = || dies().flat_map(|die| &die.nodes);
        let mut variables = vec![
            ("BARSWAP_LEASE", self.lease.to_string()),
            ("BARSWAP_DIES", joined(dies().map(|die| die.address), " ")),
            (
                "BARSWAP_BASES",
                joined(dies().map(|die| format!("{:#x}", die.base)), " "),
            ),
            (
                "BARSWAP_NODES",
                joined(nodes().map(|node| node.display()), " "),
            ),
        ];
        match dies()
            .map(|die| die.uuid.as_ref())
            .collect::<Option<Vec<_>>>()
        {
            Some(uuids) => variables.push(("CUDA_VISIBLE_DEVICES", joined(uuids, ","))),
            // CUDA numbers only the GPUs that it can open, and in the job those are the lease's.
            None => variables.extend([
                ("CUDA_VISIBLE_DEVICES", joined(positions, ",")),
                ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
            ]),
        }
        variables
    }
}

/// A leased die, and where its big BAR answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantedDie {
    /// The die's number.
    pub index: DieIndex,
    /// Its place on the bus.
    pub address: PciAddress,
    /// The CPU address of its big BAR.
    pub base: u64,
    /// The size of that BAR in bytes.
    pub size: u64,
    /// Its driver's device nodes.
    pub nodes: Vec<PathBuf>,
    /// Its name for CUDA_VISIBLE_DEVICES, if the driver gives one.
    pub uuid: Option<String>,
}

impl GrantedDie {
    /// Fails unless `length` bytes at `offset` lie within the big BAR.
    pub fn check_bounds(&self, offset: u64, length: u64) -> Result<(), Fault> {
        if offset
            .checked_add(length)
            .is_some_and(|end| end <= self.size)
        {
            return Ok(());
        }
        Err(FaultKind::OutOfRange.saying(format!(
            "{length} bytes at offset {offset:#x} pass the end of die {}'s window, which is {:#x} \
             bytes long",
            self.index, self.size
        )))
    }
}

/// How much of another user's data has been cleared from a die.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("clearing another user's data from die {die}: {}% of {}", self.percent(), Size(*total))]
pub struct Clearing {
    /// The die that is being cleared.
    pub die: DieIndex,
    /// The bytes that have been cleared.
    pub done: u64,
    /// The bytes that must be cleared in all.
    pub total: u64,
}

impl Clearing {
    /// Returns the share that is done, from 0 to 100.
    pub fn percent(self) -> u64 {
        self.done.saturating_mul(100) / self.total.max(1)
    }
}

/// The reply to `OpenWindow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenedWindow {
    /// Whether the descriptor maps write-combined, as it does everywhere but on the simulator.
    pub write_combined: bool,
}

/// The reply to `Describe`: what the daemon's layout was made from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// The machine, as the text of a snapshot.
    pub snapshot: String,
    /// The keys of the config file.
    pub config: serde_json::Value,
}

/// The reply to `Route`: how data can go from one die to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The way that the data takes.
    pub kind: RouteKind,
    /// Why it takes that way.
    pub reason: String,
}

/// The ways that data can go between two dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RouteKind {
    /// The dies can reach each other by DMA, through their card's switch.
    Peer,
    /// Data must go through host memory.
    Relay,
}

/// The reply to `ReadStraps`: the registers by which an NVIDIA die sizes its BAR1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Straps {
    /// The first strap register.
    pub first: u32,
    /// The second strap register.
    pub second: u32,
    /// The size that they set. It differs from the BAR's if no known layout of bits fits them.
    pub bar1_size: u64,
}
