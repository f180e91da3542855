//! The reply to `Status`: slots, cards, leases and the queue at one moment.

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::text::printable;
use crate::{
    Access, CardIndex, Clearing, DieIndex, Fault, FaultKind, Grant, GrantedDie, LeaseId, Link,
    PciAddress, PciId, Range, SlotIndex,
};

/// The most processes of one job that are listed.
pub const MAX_PROCESSES: usize = 64;

/// Everything that barswapd knows of the machine and its leases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// Whether the machine is the simulator.
    pub simulated: bool,
    /// How dies get their addresses.
    pub backend: Backend,
    /// Whether the kernel module is loaded.
    pub module: bool,
    /// How many dies can be in use at once.
    pub capacity: Capacity,
    /// The slots, lowest first. Each paged die has one of its own, at its far address.
    pub slots: Vec<SlotStatus>,
    /// The state of paging, if any die is paged.
    pub paging: Option<PagingStatus>,
    /// The ranges that have failed a trial, and so hold no slot.
    pub dead: Vec<DeadRange>,
    /// The cards, in PCI order.
    pub cards: Vec<CardStatus>,
    /// The leases, oldest first.
    pub leases: Vec<LeaseStatus>,
    /// The requests that are waiting, first in line first.
    pub queue: Vec<WaiterStatus>,
    /// Totals since the daemon started.
    pub counters: Counters,
}

impl Status {
    /// Returns one lease, or the error that a call on it would get.
    pub fn lease(&self, id: LeaseId) -> Result<&LeaseStatus, Fault> {
        self.leases
            .iter()
            .find(|lease| lease.lease == id)
            .ok_or_else(|| {
                let message =
                    format!("lease {id} has ended or does not exist; `barswap status` lists them");
                FaultKind::NoSuchLease.saying(message)
            })
    }

    /// Returns the dies of every card, in order.
    pub fn dies(&self) -> impl Iterator<Item = &DieStatus> {
        self.cards.iter().flat_map(|card| &card.dies)
    }
}

/// How dies get their addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// barswap writes the BARs and bridge windows.
    #[default]
    Direct,
    /// barswap removes the cards, and has the kernel find and place one at a time.
    Rescan,
    /// barswap writes the registers, and routes a die that does not fit whenever it is touched.
    Paging,
}

/// How much of a machine can be in use at once, and what limits that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// The most dies that can be routed at once, with their companions if they have a driver.
    pub live_dies: usize,
    /// Why there are no more of those.
    pub live_limit: String,
    /// The whole cards that paging lets be in use at once.
    pub shared_cards: usize,
    /// Why there are no more of those.
    pub shared_limit: String,
}

/// A range of addresses that can hold a big BAR.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlotStatus {
    /// The slot's number.
    pub index: SlotIndex,
    /// Its first address.
    pub base: u64,
    /// Its size in bytes.
    pub size: u64,
    /// The die that is routed there.
    pub die: Option<DieIndex>,
    /// The die whose companions take part of it.
    pub companion_of: Option<DieIndex>,
}

/// Addresses at which no die works.
#[derive(Clone, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("{range} is dead: {}", printable(evidence))]
pub struct DeadRange {
    /// The addresses.
    pub range: Range,
    /// The kind of failure that showed it.
    pub sign: Sign,
    /// That failure, as a clause.
    pub evidence: String,
}

/// The kind of failure that showed a range to be dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sign {
    /// Every read gave all ones.
    AllOnes,
    /// The machine or the driver hung.
    Hang,
    /// The driver could not start a GPU there.
    NoStart,
}

/// One board.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CardStatus {
    /// The card's number.
    pub index: CardIndex,
    /// The vendor and device numbers of its dies.
    pub id: PciId,
    /// Its product name.
    pub name: String,
    /// The narrowest link between the card and the CPU.
    pub link: Option<Link>,
    /// Its dies, in order.
    pub dies: Vec<DieStatus>,
}

/// One GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DieStatus {
    /// The die's number.
    pub index: DieIndex,
    /// Its place on the bus.
    pub address: PciAddress,
    /// The first of its slots, while it is routed.
    pub slot: Option<SlotIndex>,
    /// The slots at which it can start.
    pub slots: Vec<SlotIndex>,
    /// The driver that a lease binds.
    pub driver: Option<String>,
    /// Whether it is routed and bound even with no lease.
    pub resident: bool,
    /// The size of its big BAR now.
    pub bar_size: Option<u64>,
    /// The size that its big BAR had before barswap shrank it.
    pub shrunk_from: Option<u64>,
    /// Why its big BAR has kept its size, though barswap tried to shrink it.
    pub not_shrunk: Option<String>,
    /// Whether it has a slot of its own for good, and so is never swapped.
    pub fixed: bool,
    /// If it is paged, the first of its real slots among those of [`PagingStatus`].
    pub paged_in: Option<SlotIndex>,
    /// Whether its driver needs barswap's kernel module.
    pub needs_module: bool,
    /// Why it cannot be used.
    pub unavailable: Option<String>,
}

/// The process that made a request, by the kernel's account of the connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("{user} ({command}, pid {pid})")]
pub struct Holder {
    /// Its user's number.
    pub uid: u32,
    /// Its own number.
    pub pid: i32,
    /// Its user's name, or their number if they have none.
    pub user: String,
    /// Its own name.
    pub command: String,
}

/// Where a lease is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Its dies are being routed, cleared and bound.
    Starting,
    /// Its holder may use its dies.
    Active,
    /// It is over, but its holder may still have a way to its dies.
    Ending,
}

/// One holder's right to some dies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaseStatus {
    /// The lease's number.
    pub lease: LeaseId,
    /// Who asked for it.
    pub holder: Holder,
    /// Its dies, in order.
    pub dies: Vec<GrantedDie>,
    /// How they are reached.
    pub access: Access,
    /// Where it is in its life.
    pub stage: Stage,
    /// Whether any of its dies is paged.
    pub shared: bool,
    /// Whether any of them is paged out at this moment.
    pub parked: bool,
    /// Whether it lasts as long as the processes that joined it.
    pub job: bool,
    /// Whether it lasts until it is released.
    pub reserved: bool,
    /// Whether its client may put it down, for the daemon to recall.
    pub kept: bool,
    /// The lease that it spills from.
    pub spill_of: Option<LeaseId>,
    /// What is left of its time limit.
    pub expires_in_ms: Option<u64>,
    /// Why it keeps its slots, though it is over.
    pub quarantine: Option<String>,
    /// The time since its grant.
    pub age_ms: Option<u64>,
    /// The cgroup that its holder asked from.
    pub origin: Option<String>,
    /// Whether the holder's process has ended. A job that lives on names one of its own instead.
    pub holder_has_gone: bool,
    /// Its job's command. Another user is told only the name of the job's first process.
    pub command: Option<String>,
    /// Whether its job ends if the holder dies.
    pub tied: bool,
    /// Its job's processes, up to [`MAX_PROCESSES`].
    pub processes: Vec<Process>,
    /// The progress, while another user's data is being cleared from its dies.
    pub clearing: Option<Clearing>,
}

impl LeaseStatus {
    /// Returns what its client was told when it began.
    pub fn grant(&self) -> Grant {
        Grant {
            lease: self.lease,
            access: self.access,
            dies: self.dies.clone(),
            windows: None,
            clearing: None,
        }
    }

    /// Whether it holds this die.
    pub fn has_die(&self, die: DieIndex) -> bool {
        self.dies.iter().any(|own| own.index == die)
    }
}

/// A process of a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its number.
    pub pid: i32,
    /// Its name.
    pub command: String,
}

/// The state of paging.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PagingStatus {
    /// The real slots that the paged dies go through.
    pub slots: Vec<SlotStatus>,
    /// What paging has done since it began.
    #[serde(flatten)]
    pub counters: PagingCounters,
}

/// The paging module's totals. `kmod/paging/barswap_paging.h` has the same struct.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[repr(C)]
pub struct PagingCounters {
    /// The times that a die was routed, and stayed so.
    pub swaps: u64,
    /// The times that a die was routed for a single access by the kernel.
    pub borrows: u64,
    /// The page faults on paged dies.
    pub faults: u64,
    /// The times that a bridge did not keep what was written to it.
    pub failures: u64,
    /// The mappings and accesses that paging could not make safe.
    pub refusals: u64,
    /// The time that the swaps of processes spent on config accesses.
    pub gate_ns: u64,
    /// The rest of their time, without waiting for a turn.
    pub own_ns: u64,
}

/// A request in the queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaiterStatus {
    /// Who made it.
    pub holder: Holder,
    /// The dies that it asks for, in words.
    pub wants: String,
}

/// Totals since the daemon started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    /// The times that dies were routed.
    pub swaps: u64,
    /// The writes to config space.
    pub config_writes: u64,
    /// The leases that were granted.
    pub grants: u64,
    /// The times that a bridge was found reset or rewritten.
    pub repairs: u64,
}
