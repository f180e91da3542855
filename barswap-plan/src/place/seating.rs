//! Asks the daemon's own scheduler what the slots and the present leases allow.

use std::collections::BTreeMap;

use barswap_core::layout::{Layout, Seat};
use barswap_core::schedule::{Scheduler, SeatError};
use barswap_core::seating::{DieSelector, SeatRequest};
use barswap_protocol::{Access, DieIndex, LeaseId, LeaseStatus, SlotIndex};
use itertools::Itertools;

use crate::rig::Rig;

/// Up to this many slots, leases are always seated one by one, as barswapd will seat them.
const FEW_SLOTS: usize = 32;

#[derive(Clone)]
pub struct Seating {
    scheduler: Scheduler,
    leased: BTreeMap<DieIndex, LeaseId>,
    /// Whether the memory map is known. Without it the slots cannot be placed, so everything is
    /// admitted.
    pub knows_slots: bool,
}

impl Seating {
    pub fn idle(rig: &Rig) -> Self {
        Self {
            scheduler: Scheduler::new(rig.layout()),
            leased: BTreeMap::new(),
            knows_slots: rig.knows_slots(),
        }
    }

    pub fn with_leases(&self, leases: &[LeaseStatus]) -> Self {
        let mut seating = self.clone();
        for lease in leases {
            let dies: Vec<_> = lease.dies.iter().map(|die| die.index).collect();
            seating
                .leased
                .extend(dies.iter().map(|&die| (die, lease.lease)));
            let mut request = SeatRequest::new(DieSelector::Dies(dies), lease.access);
            if seating.layout().abilities().chooses_slots {
                let base = lease.dies.iter().map(|die| die.base).min();
                let mut slots = seating.layout().slots().iter();
                let slot = slots.position(|slot| Some(slot.start()) == base);
                request.slot = slot.map(SlotIndex);
            }
            // A lease that cannot be seated again still keeps its dies out of the plan.
            seating.occupy(&request);
        }
        seating
    }

    pub fn layout(&self) -> &Layout {
        self.scheduler.layout()
    }

    pub fn is_usable(&self, die: DieIndex) -> bool {
        !self.knows_slots || self.layout().hindrance(die).is_none()
    }

    pub fn lease_on(&self, die: DieIndex) -> Option<LeaseId> {
        self.leased.get(&die).copied()
    }

    /// Returns whether the dies could be leased now, or the reason why waiting would not help.
    pub fn admits(&self, dies: &[DieIndex]) -> Result<bool, SeatError> {
        if !self.knows_slots || dies.is_empty() {
            return Ok(true);
        }
        let request = request_for(dies);
        self.scheduler.check(&request)?;
        // With nothing leased, whatever fits is free, and choosing the best seats is slow.
        Ok(self.leased.is_empty() || self.scheduler.choose([&request]).is_some())
    }

    /// Counts how many of these leases can be held at once, beside the present ones.
    pub fn at_once(&mut self, leases: &[Vec<DieIndex>]) -> usize {
        if !self.knows_slots || self.has_ample_room(leases) {
            return leases.len();
        }
        let (empty, real): (Vec<_>, Vec<_>) = leases.iter().partition(|dies| dies.is_empty());
        let granted: Vec<_> = real
            .into_iter()
            .filter_map(|dies| self.occupy(&request_for(dies)))
            .collect();
        for seats in &granted {
            self.scheduler.vacate(seats, false);
        }
        empty.len() + granted.len()
    }

    /// Returns whether these leases surely fit, in whatever order they come. Seating them one by
    /// one weighs every slot against every other, which is slow on a large machine.
    fn has_ample_room(&self, leases: &[Vec<DieIndex>]) -> bool {
        let layout = self.layout();
        let dies = leases.concat();
        let is_ample = layout.slots().len() > FEW_SLOTS.max(2 * dies.len());
        if !is_ample || !layout.abilities().chooses_slots || !self.leased.is_empty() {
            return false;
        }
        // Dies under one root port need neighbouring slots, which an earlier lease may have taken.
        let root_port = |die: &DieIndex| {
            let address = layout.inventory().dies.get(die.0)?.address;
            Some(layout.machine().ancestors(address).last()?.address)
        };
        let count_ports = |dies: &Vec<_>| dies.iter().map(root_port).unique().count();
        let share_no_port = leases.iter().map(count_ports).sum::<usize>() == count_ports(&dies);
        share_no_port && self.admits(&dies).is_ok()
    }

    fn occupy(&mut self, request: &SeatRequest) -> Option<Vec<Seat>> {
        self.scheduler.check(request).ok()?;
        let (_, seats) = self.scheduler.choose([request])?;
        self.scheduler.occupy(&seats).then_some(seats)
    }
}

fn request_for(dies: &[DieIndex]) -> SeatRequest {
    let dies = dies.iter().copied().sorted().collect();
    SeatRequest::new(DieSelector::Dies(dies), Access::Driver)
}
