//! The reply to `Status`: slots, cards, leases and the queue at one moment.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Clearing;
use crate::config::Backend;
use crate::lease::Engine;
use crate::machine::Shrinking;
use crate::machine::findings::DeadRange;
use crate::pci::{Link, PciAddress, PciId};
use crate::protocol::{Grant, Window};
use crate::schedule::{Holder, Scheduler, Stage, Tenure};
use crate::seating::capacity::Capacity;
use crate::seating::need::Access;
use crate::{CardIndex, DieIndex, LeaseId, Range, SlotIndex};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether the machine is the simulator.
    pub simulated: bool,
    pub backend: Backend,
    /// Whether the kernel module is loaded.
    pub module: bool,
    pub capacity: Capacity,
    /// Each paged die has one of its own, at its far address.
    pub slots: Vec<SlotStatus>,
    /// There if any die is paged.
    pub paging: Option<PagingStatus>,
    /// The ranges that have failed a trial, and so hold no slot.
    #[serde(default)]
    pub dead: Vec<DeadRange>,
    pub cards: Vec<CardStatus>,
    pub leases: Vec<LeaseStatus>,
    pub queue: Vec<WaiterStatus>,
    pub counters: Counters,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SlotStatus {
    pub index: SlotIndex,
    pub base: u64,
    pub size: u64,
    pub die: Option<DieIndex>,
    /// The die whose companions take part of it.
    pub companion_of: Option<DieIndex>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CardStatus {
    pub index: CardIndex,
    pub id: PciId,
    pub name: String,
    /// The narrowest link between the card and the CPU.
    pub link: Option<Link>,
    pub dies: Vec<DieStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DieStatus {
    pub index: DieIndex,
    pub address: PciAddress,
    /// The first of its slots, while it is routed.
    pub slot: Option<SlotIndex>,
    /// The slots at which it can start.
    pub slots: Vec<SlotIndex>,
    /// The driver that a lease binds.
    pub driver: Option<String>,
    /// Whether it is routed and bound even with no lease.
    #[serde(default)]
    pub resident: bool,
    /// The size of its big BAR now.
    #[serde(default)]
    pub bar_size: Option<u64>,
    /// The size that its big BAR had before barswap shrank it.
    #[serde(default)]
    pub shrunk_from: Option<u64>,
    /// Why its big BAR has kept its size, though barswap tried to shrink it.
    #[serde(default)]
    pub not_shrunk: Option<String>,
    /// Whether it has a slot of its own for good, and so is never swapped.
    #[serde(default)]
    pub fixed: bool,
    /// If it is paged, the first of its real slots among those of [`PagingStatus`].
    pub paged_in: Option<SlotIndex>,
    /// Whether its driver needs barswap's kernel module.
    #[serde(default)]
    pub needs_module: bool,
    /// Why it cannot be used.
    pub unavailable: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LeaseStatus {
    pub lease: LeaseId,
    pub holder: Holder,
    pub dies: Vec<Window>,
    pub access: Access,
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
    #[serde(default)]
    pub kept: bool,
    /// The lease whose overflow tier it is.
    pub spill_of: Option<LeaseId>,
    pub expires_in_ms: Option<u64>,
    /// Why it keeps its slots, though it is over.
    pub quarantine: Option<String>,
    pub age_ms: Option<u64>,
    /// The cgroup that its holder asked from.
    pub origin: Option<String>,
    /// Whether the holder's process has ended. A job that lives on names one of its own instead.
    #[serde(default)]
    pub holder_has_gone: bool,
    /// Its job's. Another user is told only the name of its first process.
    pub command: Option<String>,
    /// Whether its job ends if the holder dies.
    #[serde(default)]
    pub tied: bool,
    /// Those of its job, up to [`MAX_PROCESSES`].
    #[serde(default)]
    pub processes: Vec<Process>,
    /// There while another user's data is being cleared from its dies.
    pub clearing: Option<Clearing>,
}

pub const MAX_PROCESSES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub command: String,
}

/// The real slots that the paged dies go through, and what paging has done since it began.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PagingStatus {
    pub slots: Vec<SlotStatus>,
    #[serde(flatten)]
    pub counters: PagingCounters,
}

/// `kmod/paging/barswap_paging.h` has the same struct.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[repr(C)]
pub struct PagingCounters {
    /// The times that a die was routed, and stayed so.
    pub swaps: u64,
    /// The times that one was routed for a single access by the kernel.
    pub borrows: u64,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaiterStatus {
    pub holder: Holder,
    pub wants: String,
}

/// Totals since the daemon started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// The times that dies were routed.
    pub swaps: u64,
    pub config_writes: u64,
    #[serde(default)]
    pub grants: u64,
    /// The times that a bridge was found reset or rewritten.
    #[serde(default)]
    pub repairs: u64,
}

impl Status {
    /// With what only the hardware's owner knows left false or zero.
    pub fn of_engine(engine: &Engine, capacity: Capacity, now: Duration) -> Self {
        let counters =
            Counters { swaps: engine.swaps(), grants: engine.grants(), ..Counters::default() };
        Self::of(engine.scheduler(), capacity, counters, now)
    }

    /// With `simulated` and `module` false: the scheduler knows of neither.
    pub fn of(
        scheduler: &Scheduler,
        capacity: Capacity,
        counters: Counters,
        now: Duration,
    ) -> Self {
        let (layout, seating) = (scheduler.layout(), scheduler.seating());
        // A die that stays where the kernel put it is routed whether or not it is leased.
        let seat = |die: DieIndex| match layout.is_swapped(die) {
            true => seating.routed_seat(die),
            false => layout.seats(die).first(),
        };
        let routed: Vec<_> = layout.inventory().dies.iter().filter_map(|d| seat(d.index)).collect();
        let slots = layout.slots().iter().enumerate().map(|(index, &slot)| SlotStatus {
            index: SlotIndex(index),
            base: slot.start(),
            size: slot.size(),
            die: routed.iter().find(|seat| seat.slots.overlaps(slot)).map(|seat| seat.die),
            companion_of: (routed
                .iter()
                .find(|seat| seat.flank.is_some_and(|flank| flank.overlaps(slot))))
            .map(|seat| seat.die),
        });
        let machine = layout.machine();
        let paged_bars = layout.page_table().map_or(&[][..], |table| &table.bars);
        let home = |die| paged_bars.iter().find(|bar| bar.die == die).map(|bar| bar.real);
        let mut real_slots = layout.unpaged().slots().to_vec();
        real_slots.retain(|slot| !layout.slots().contains(slot));
        let real_slot = |(index, slot): (usize, &Range)| SlotStatus {
            index: SlotIndex(index),
            base: slot.start(),
            size: slot.size(),
            die: None,
            companion_of: None,
        };
        let paging = layout.page_table().map(|_| PagingStatus {
            slots: real_slots.iter().enumerate().map(real_slot).collect(),
            counters: PagingCounters::default(),
        });
        let die = |&index: &DieIndex| DieStatus {
            index,
            address: layout.inventory().die(index).address,
            slot: seat(index).map(|seat| layout.slot_of(seat)),
            slots: (layout.seats(index).iter())
                .filter(|seat| layout.residents().is_empty() || layout.fits(&[], seat))
                .map(|seat| layout.slot_of(seat))
                .collect(),
            resident: layout.is_resident(index),
            bar_size: layout.inventory().die(index).big_bar(machine).and_then(|(_, bar)| bar.size),
            shrunk_from: layout.inventory().die(index).shrunk_from(machine),
            not_shrunk: match layout.inventory().die(index).shrinking(machine) {
                Some(Shrinking::Failed { reason }) => Some(reason.clone()),
                _ => None,
            },
            fixed: layout.is_managed(index) && !layout.unpaged().is_swapped(index),
            paged_in: home(index)
                .and_then(|home| real_slots.iter().position(|it| it.overlaps(home)))
                .map(SlotIndex),
            needs_module: layout.needs_module(index),
            driver: layout.driver_for(index).map(str::to_owned),
            unavailable: layout.hindrance(index).map(ToString::to_string),
        };
        let cards = layout.inventory().cards.iter().map(|card| CardStatus {
            index: card.index,
            id: card.board.id,
            name: card.name.clone(),
            link: card.link,
            dies: card.dies.iter().map(die).collect(),
        });
        let milliseconds = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let leases = scheduler.leases().map(|lease| LeaseStatus {
            lease: lease.id,
            holder: lease.holder.clone(),
            dies: Grant::of(layout, lease).dies,
            access: lease.access,
            stage: lease.stage,
            shared: lease.dies().any(|die| layout.is_paged(die)),
            parked: false,
            job: lease.tenure == Tenure::Job,
            reserved: lease.tenure == Tenure::Reserved,
            kept: lease.kept,
            spill_of: lease.spill_of,
            expires_in_ms: lease.expires.map(|time| milliseconds(time.saturating_sub(now))),
            quarantine: lease.quarantine.clone(),
            age_ms: lease.began.map(|time| milliseconds(now.saturating_sub(time))),
            origin: lease.origin.clone(),
            holder_has_gone: false,
            command: lease.job.command.clone(),
            tied: lease.job.tied,
            processes: Vec::new(),
            clearing: None,
        });
        let queue = scheduler.queue().map(|request| WaiterStatus {
            holder: request.holder.clone(),
            wants: request.need.want.to_string(),
        });
        Self {
            simulated: false,
            backend: match paging {
                Some(_) => Backend::Paging,
                None if layout.is_by_kernel() => Backend::Rescan,
                None => Backend::Direct,
            },
            paging,
            module: false,
            capacity,
            slots: slots.collect(),
            dead: machine.findings.dead.clone(),
            cards: cards.collect(),
            leases: leases.collect(),
            queue: queue.collect(),
            counters,
        }
    }
}
