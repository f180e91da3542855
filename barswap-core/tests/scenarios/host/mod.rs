//! The daemon's loop without its socket, clock or disk. It panics when a safety rule is broken.

mod hotplug;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use barswap_core::layout::{Layout, Seat};
use barswap_core::pci::{BarId, Registers};
use barswap_core::routing::bus::{BusError, read_headers};
use barswap_core::routing::check::Checked;
use barswap_core::routing::plan::{Plan, PlanError};
use barswap_core::schedule::{Action, Lease, Request, Scheduler, Stage, Tenure};
use barswap_core::seating::need::Access;
use barswap_core::sim::{Fabric, SparseMemory};
use barswap_core::{ClientId, DieIndex, LeaseId, Range, routing};

use crate::wire::Wire;

/// The wire was cut. Only [`Host::start`] may follow.
#[derive(Debug)]
pub struct Killed;

pub struct Host {
    pub scheduler: Scheduler,
    pub wire: Wire,
    pub now: Duration,
    pub prefetches: u32,
    /// The kept leases that are not in use.
    pub put_down: BTreeSet<LeaseId>,
    /// Dies that were removed, and that no plan has set up since. Nothing is promised of them.
    upset: BTreeSet<DieIndex>,
    /// The leases that a restart would find on disk.
    journal: BTreeMap<LeaseId, Lease>,
    /// The shared leases whose processes are frozen, which a restart can see.
    frozen: BTreeSet<LeaseId>,
    /// Each lease's BARs when it was first routed, as a driver would remember them.
    first_seen: BTreeMap<LeaseId, Vec<(BarId, Range)>>,
    original: Registers,
    memory: SparseMemory,
    /// The last lease to have written to each die.
    stamps: BTreeMap<DieIndex, LeaseId>,
}

impl Host {
    /// A machine that has booted, before barswap's first write.
    pub fn booted(layout: Layout) -> Self {
        let mut fabric = Fabric::new(layout.machine().clone());
        let original = read_headers(&mut fabric, layout.managed()).unwrap();
        let checked = Checked::new(fabric, layout.machine().clone(), &original).unwrap();
        assert_eq!(checked.inherited(), [], "the simulated firmware broke a rule");
        Self {
            scheduler: Scheduler::new(layout, LeaseId(1)),
            wire: Wire { checked, writes: 0, cut_after: None },
            now: Duration::ZERO,
            prefetches: 0,
            put_down: BTreeSet::new(),
            upset: BTreeSet::new(),
            journal: BTreeMap::new(),
            frozen: BTreeSet::new(),
            first_seen: BTreeMap::new(),
            original,
            memory: SparseMemory::default(),
            stamps: BTreeMap::new(),
        }
    }

    pub fn started(layout: Layout) -> Self {
        let mut host = Self::booted(layout);
        host.start().unwrap();
        host
    }

    pub fn layout(&self) -> &Layout {
        self.scheduler.layout()
    }

    pub fn fabric(&self) -> &Fabric {
        &self.wire.checked.bus
    }

    /// Starts, or starts again after a kill: only reserved leases and the registers are left.
    pub fn start(&mut self) -> Result<(), Killed> {
        self.journal.retain(|_, lease| lease.tenure == Tenure::Reserved);
        let bases: Vec<_> = self.journal.keys().copied().collect();
        self.journal.retain(|_, lease| lease.spill_of.is_none_or(|base| bases.contains(&base)));
        self.scheduler = Scheduler::new(self.layout().clone(), self.scheduler.next_lease());
        for lease in self.journal.values() {
            let seated = match self.frozen.contains(&lease.id) {
                true => self.scheduler.reinstate_parked(lease.clone()),
                false => self.scheduler.reinstate(lease.clone()),
            };
            assert!(seated, "{lease} was lost in a restart");
        }
        let plan =
            routing::plan_all(&mut self.wire, self.scheduler.layout(), self.scheduler.seating());
        self.carry_out(plan)?;
        self.note_set_up(self.upset.clone());
        self.check_settled();
        Ok(())
    }

    /// Stops cleanly, which takes a machine with no leases.
    pub fn stop(&mut self) -> Result<(), Killed> {
        assert!(self.journal.is_empty(), "a daemon with leases leaves the registers alone");
        let machine = self.scheduler.layout().machine();
        let plan = routing::plan_restore(&mut self.wire, machine, &self.original);
        self.carry_out(plan)?;
        let booted = Fabric::new(self.layout().machine().clone());
        for (device, header) in &self.fabric().registers {
            assert_eq!(*header, booted.registers[device], "{device} was not restored");
        }
        Ok(())
    }

    /// Takes the scheduler's next action, and returns it. A recall counts as an expiry.
    pub fn step(&mut self) -> Result<Option<Action>, Killed> {
        let is_put_down = |id| self.put_down.contains(&id);
        let recalls = self.scheduler.recalls(self.now, is_put_down);
        let recalled = recalls.firm.union(&recalls.if_idle).copied().find(|&id| is_put_down(id));
        let action = recalled.map(Action::Expire).or_else(|| self.scheduler.next_action(self.now));
        match action {
            Some(Action::Grant(_, id)) => self.grant(id)?,
            Some(Action::Turn(id)) => {
                if self.route(id)? {
                    assert!(self.frozen.remove(&id), "lease {id} has two turns at once");
                    self.check_settled();
                }
            }
            Some(Action::Expire(id)) => self.release(id)?,
            Some(Action::Refuse(..)) => {}
            None => {
                while let Some(seats) = self.scheduler.next_prefetch() {
                    self.prefetches += 1;
                    if self.is_refused(&seats) {
                        self.scheduler.abandon_prefetch(&seats);
                    }
                    self.change(&seats)?;
                }
            }
        }
        Ok(action)
    }

    fn grant(&mut self, id: LeaseId) -> Result<(), Killed> {
        self.scheduler.update(id, |lease| lease.stage = Stage::Active);
        let lease = self.scheduler.lease(id).unwrap().clone();
        self.journal.insert(id, lease.clone());
        if lease.spill_of.is_some_and(|base| !self.journal.contains_key(&base)) {
            self.abandon(id)
        } else if lease.mode.shared {
            self.frozen.insert(id);
            self.change(&[])
        } else {
            self.route(id).map(drop)
        }
    }

    /// Routes a lease's dies, or ends it if one has gone.
    fn route(&mut self, id: LeaseId) -> Result<bool, Killed> {
        let seats = self.journal[&id].seats.clone();
        let is_healthy = !self.is_refused(&seats);
        self.scheduler.report_health(id, is_healthy);
        if is_healthy { self.change(&seats) } else { self.abandon(id) }.map(|()| is_healthy)
    }

    /// A plan to route `seats` must be refused if, and only if, one of them has gone.
    fn is_refused(&mut self, seats: &[Seat]) -> bool {
        let has_gone = self.has_gone(seats);
        if has_gone {
            let (layout, seating) = (self.scheduler.layout(), self.scheduler.seating());
            let plan = routing::plan_change(&mut self.wire, layout, seating, seats);
            assert!(matches!(plan, Err(PlanError::Gone(_))), "{plan:?}, for a card that has gone");
        }
        has_gone
    }

    fn abandon(&mut self, id: LeaseId) -> Result<(), Killed> {
        self.scheduler.update(id, |lease| lease.lingers = false);
        self.frozen.remove(&id);
        self.release(id)
    }

    /// Takes every action that is due, on a wire that is not cut.
    pub fn settle(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.step().unwrap()).collect()
    }

    /// Queues a request that can be met, and settles.
    pub fn submit(&mut self, request: Request) -> Vec<Action> {
        self.scheduler.request(request, self.now).unwrap();
        self.settle()
    }

    /// The lease for a request that must be granted at once.
    pub fn acquire(&mut self, request: Request) -> Lease {
        match self.submit(request).as_slice() {
            [Action::Grant(_, id)] | [Action::Grant(_, id), Action::Turn(_)] => {
                self.scheduler.lease(*id).unwrap().clone()
            }
            other => panic!("expected a grant, not {other:?}"),
        }
    }

    pub fn release(&mut self, id: LeaseId) -> Result<(), Killed> {
        let tiers = self.scheduler.leases().filter(|lease| lease.spill_of == Some(id));
        tiers
            .map(|tier| tier.id)
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|it| self.release(it))?;
        let lease = self.scheduler.end(id).unwrap();
        self.journal.remove(&id);
        let mut seats = lease.seats;
        seats.retain(|seat| !self.scheduler.seating().idle().any(|idle| idle == seat));
        if self.frozen.remove(&id) { Ok(()) } else { self.park(&seats) }
    }

    pub fn end_turn(&mut self, id: LeaseId) -> Result<(), Killed> {
        self.frozen.insert(id);
        self.scheduler.end_turn(id);
        self.park(&self.journal[&id].seats.clone())
    }

    /// The shared leases whose turn it is.
    pub fn running(&self) -> Vec<LeaseId> {
        let leases = self.scheduler.leases().filter(|lease| lease.mode.shared);
        leases.map(|lease| lease.id).filter(|&id| !self.scheduler.is_parked(id)).collect()
    }

    pub fn disconnect(&mut self, client: ClientId) -> Result<(), Killed> {
        // Tiers are younger than their bases, which would take them along.
        self.scheduler.disconnect(client).into_iter().rev().try_for_each(|id| self.release(id))
    }

    fn park(&mut self, seats: &[Seat]) -> Result<(), Killed> {
        self.change(seats)?;
        // Of a card that has gone it may be in doubt.
        let is_parked = routing::are_parked(&mut self.wire, self.scheduler.layout(), seats);
        assert!(is_parked || self.has_gone(seats));
        Ok(())
    }

    fn change(&mut self, seats: &[Seat]) -> Result<(), Killed> {
        let seats = [seats, &self.scheduler.take_displaced()].concat();
        let (layout, seating) = (self.scheduler.layout(), self.scheduler.seating());
        let plan = routing::plan_change(&mut self.wire, layout, seating, &seats);
        self.carry_out(plan)?;
        self.note_set_up(seats.iter().map(|seat| seat.die));
        self.check_settled();
        Ok(())
    }

    fn note_set_up(&mut self, dies: impl IntoIterator<Item = DieIndex>) {
        for die in dies {
            if self.fabric().registers.contains_key(&self.layout().inventory().die(die).address) {
                self.upset.remove(&die);
            }
        }
    }

    fn is_upset(&self, bar: BarId) -> bool {
        let inventory = self.layout().inventory();
        self.upset.iter().any(|&die| inventory.die(die).functions.contains(&bar.device))
    }

    /// Applies a plan, during which the leases that hold both before and after it stay routed.
    fn carry_out(&mut self, plan: Result<Plan, PlanError>) -> Result<(), Killed> {
        let plan = plan.unwrap_or_else(|error| panic!("no plan: {error}"));
        let after = self.leased_windows();
        self.wire.checked.leased.retain(|window| after.contains(window));
        let applied = plan.apply(&mut self.wire);
        self.check_no_leased_bar_has_moved();
        match applied {
            Ok(()) => {}
            Err(BusError::Io { .. }) => return Err(Killed),
            Err(error) => panic!("{error}, in the plan\n{plan}"),
        }
        Ok(())
    }

    /// What must answer now. A frozen lease gives up only its big BARs.
    fn leased_windows(&self) -> Vec<(BarId, Range)> {
        let mut windows = Vec::new();
        for lease in self.journal.values() {
            let big: Vec<_> = lease.seats.iter().filter_map(|s| self.layout().window(s)).collect();
            let bars = self.first_seen.get(&lease.id).into_iter().flatten();
            windows
                .extend(bars.filter(|bar| !(self.frozen.contains(&lease.id) && big.contains(bar))));
        }
        windows.retain(|&(bar, _)| !self.is_upset(bar));
        windows
    }

    /// The BARs of a routed lease that its holder may use, and where they should be.
    fn usable_bars(&self, lease: &Lease) -> Vec<(BarId, Range)> {
        let layout = self.layout();
        let mut usable = Vec::new();
        for seat in lease.seats.iter().filter(|seat| !self.upset.contains(&seat.die)) {
            let bars: Vec<_> = layout.inventory().die(seat.die).bars(layout.machine()).collect();
            let before = usable.len();
            usable.extend(layout.window(seat));
            for (id, bar) in bars.iter().filter(|(_, bar)| !bar.goes_high()) {
                let start = self.fabric().registers[&id.device].bar_address(id.index);
                usable.push((*id, Range::sized(start, bar.size.unwrap()).unwrap()));
            }
            let has_driver = match lease.mode.access {
                Access::Raw => false,
                Access::Driver => layout.driver_for(seat.die).is_some(),
                Access::Vfio => layout.is_swapped(seat.die),
            };
            if has_driver {
                usable.extend(layout.companion_windows(seat));
                assert_eq!(usable.len() - before, bars.len(), "a BAR of {lease} has no place");
            }
        }
        usable
    }

    fn check_settled(&mut self) {
        let mut awake: Vec<_> = self.journal.values().cloned().collect();
        awake.retain(|lease| !self.frozen.contains(&lease.id));
        for lease in &awake {
            let bars = self.usable_bars(lease);
            self.first_seen.entry(lease.id).or_insert(bars);
        }
        self.wire.checked.leased = self.leased_windows();
        self.wire.checked.check().unwrap_or_else(|error| panic!("{error}, once settled"));
        self.check_parked_dies_are_unreachable();
        for lease in &mut awake {
            lease.seats.retain(|seat| !self.upset.contains(&seat.die));
            lease.seats.iter().for_each(|seat| self.check_memory(seat, lease.id));
        }
        for seat in self.scheduler.seating().idle().filter(|it| !self.upset.contains(&it.die)) {
            let (bar, window) = self.layout().window(seat).unwrap();
            assert_eq!(self.fabric().decode(window), Ok((bar, 0)), "an idle die does not answer");
        }
    }

    fn check_no_leased_bar_has_moved(&self) {
        let bars = self.journal.keys().filter_map(|id| self.first_seen.get(id)).flatten();
        for (bar, window) in bars.filter(|(bar, _)| !self.is_upset(*bar)) {
            let address = self.fabric().registers[&bar.device].bar_address(bar.index);
            assert_eq!(address, window.start(), "{bar} has moved under its lease");
        }
    }

    fn check_parked_dies_are_unreachable(&self) {
        let (layout, fabric) = (self.layout(), self.fabric());
        for die in layout.swapped_dies() {
            let routed = self.scheduler.seating().routed_seat(die.index);
            let big_bar = routed.map(|seat| layout.window(seat).unwrap().0);
            let seat = routed.or(self.scheduler.seating().home(die.index)).unwrap();
            let companions = layout.companion_windows(seat);
            for (id, bar) in die.bars(layout.machine()).filter(|(_, bar)| bar.goes_high()) {
                let Some(header) = fabric.registers.get(&id.device) else { continue };
                let start = header.bar_address(id.index);
                if Some(id) == big_bar
                    || companions.iter().any(|(bar, _)| *bar == id)
                    || start >= layout.machine().address_limit()
                {
                    continue;
                }
                for address in [start, start + bar.size.unwrap() - 1] {
                    let reached = fabric.decode(Range::sized(address, 1).unwrap());
                    assert!(
                        !reached.is_ok_and(|(bar, _)| bar == id),
                        "{id} is parked, but answers"
                    );
                }
            }
        }
    }

    /// Finds at both ends of a window what the die's last lease left there, and leaves a new mark.
    fn check_memory(&mut self, seat: &Seat, lease: LeaseId) {
        let mark = |lease: LeaseId| (lease.0 << 16 | seat.die.0 as u64).to_le_bytes();
        let expected = self.stamps.insert(seat.die, lease).map_or([0; 8], mark);
        let (_, window) = self.layout().window(seat).unwrap();
        let fabric = &self.wire.checked.bus;
        for address in [window.start(), window.end() - 8] {
            let mut found = [0; 8];
            self.memory.read(fabric, address, &mut found).unwrap();
            assert_eq!(found, expected, "die {} has another's data at {address:#x}", seat.die);
            if found != mark(lease) {
                self.memory.write(fabric, address, &mark(lease)).unwrap();
            }
        }
    }
}
