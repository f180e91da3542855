//! The reply to `Status`: slots, cards, leases and the queue at one moment.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Clearing;
use crate::config::Backend;
use crate::lease::{Account, Activity, Engine};
use crate::machine::Shrinking;
use crate::machine::findings::DeadRange;
use crate::pci::{Link, PciAddress, PciId};
use crate::protocol::{Grant, Window};
use crate::schedule::{Holder, Scheduler, Stage, Tenure};
use crate::seating::capacity::Capacity;
use crate::seating::need::Access;
use crate::{CardIndex, DieIndex, LeaseId, SlotIndex};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether the machine is the simulator.
    pub simulated: bool,
    pub backend: Backend,
    /// Whether the kernel module is loaded.
    pub module: bool,
    pub capacity: Capacity,
    pub slots: Vec<SlotStatus>,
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
    pub shared: bool,
    /// Whether it is shared, and waiting for its turn.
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
    /// Why it keeps its slots, though it or its turn is over.
    pub quarantine: Option<String>,
    /// There for a shared job.
    pub turns: Option<Turns>,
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
    /// Those outside its shared job that have one of its dies open.
    #[serde(default)]
    pub outsiders: Vec<Process>,
    /// There while another user's data is being cleared from its dies.
    pub clearing: Option<Clearing>,
}

pub const MAX_PROCESSES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub command: String,
}

/// How a shared job has fared, since it began or the daemon did.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turns {
    pub state: Activity,
    /// The part of the time for which it had its slots, from 0 to 1.
    pub share: f64,
    /// The times that it got them back.
    pub count: u64,
    /// Those of them that it was given only in case it had work.
    pub looks: u64,
    pub routed_us: u64,
    /// With work to do, and no slots. The present wait is included.
    pub waited_us: u64,
}

impl Turns {
    fn of(account: Account) -> Self {
        let Account { activity, running, waiting, asleep, turns, looks, .. } = account;
        let microseconds = |time: Duration| time.as_micros().try_into().unwrap_or(u64::MAX);
        Self {
            state: activity,
            share: running
                .div_duration_f64((running + waiting + asleep).max(Duration::from_nanos(1))),
            count: turns,
            looks,
            routed_us: microseconds(running),
            waited_us: microseconds(waiting),
        }
    }

    /// How long it waits for a turn, on average.
    pub fn mean_wait(&self) -> Duration {
        let waits = self.count + u64::from(self.state == Activity::Waiting);
        Duration::from_micros(self.waited_us / waits.max(1))
    }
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
        let mut status = Self::of(engine.scheduler(), capacity, counters, now);
        for lease in &mut status.leases {
            lease.parked = engine.is_parked(lease.lease);
            lease.turns = engine.account(lease.lease, now).map(Turns::of);
        }
        status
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
            fixed: layout.is_managed(index) && !layout.is_swapped(index),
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
            access: lease.mode.access,
            stage: lease.stage,
            shared: lease.mode.shared,
            parked: scheduler.is_parked(lease.id),
            job: lease.tenure == Tenure::Job,
            reserved: lease.tenure == Tenure::Reserved,
            kept: lease.kept,
            spill_of: lease.spill_of,
            expires_in_ms: lease.expires.map(|time| milliseconds(time.saturating_sub(now))),
            quarantine: lease.quarantine.clone(),
            turns: None,
            age_ms: lease.began.map(|time| milliseconds(now.saturating_sub(time))),
            origin: lease.origin.clone(),
            holder_has_gone: false,
            command: lease.job.command.clone(),
            tied: lease.job.tied,
            processes: Vec::new(),
            outsiders: Vec::new(),
            clearing: None,
        });
        let queue = scheduler.queue().map(|request| WaiterStatus {
            holder: request.holder.clone(),
            wants: request.need.want.to_string(),
        });
        Self {
            simulated: false,
            backend: if layout.is_by_kernel() { Backend::Rescan } else { Backend::Direct },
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
