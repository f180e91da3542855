//! What the slots and the present leases allow, by the daemon's own scheduler.

use std::collections::BTreeMap;
use std::time::Duration;

use barswap_core::layout::Layout;
use barswap_core::protocol::status::LeaseStatus;
use barswap_core::schedule::{Action, Holder, Refusal, Request, Scheduler};
use barswap_core::seating::need::{Access, Need, Want};
use barswap_core::{ClientId, DieIndex, LeaseId};

use crate::rig::Rig;

pub struct Room {
    scheduler: Scheduler,
    leased: BTreeMap<DieIndex, LeaseId>,
    next_client: u64,
    /// Without the memory map there is no telling where slots lie, and everything is admitted.
    knows_slots: bool,
}

impl Room {
    pub fn new(rig: &Rig, leases: &[LeaseStatus]) -> Self {
        let (scheduler, knows_slots) =
            (Scheduler::new(rig.layout(), LeaseId(1)), rig.knows_slots());
        let mut room = Self { scheduler, leased: BTreeMap::new(), next_client: 0, knows_slots };
        for lease in leases {
            let dies: Vec<_> = lease.dies.iter().map(|die| die.index).collect();
            room.leased.extend(dies.iter().map(|&die| (die, lease.lease)));
            let mut need = Need::new(Want::Dies(dies), lease.access);
            let (layout, base) = (room.layout(), lease.dies.iter().map(|die| die.base).min());
            let slot = layout.slots().iter().position(|slot| Some(slot.start()) == base);
            if !layout.is_by_kernel() {
                need.slot = slot.map(barswap_core::SlotIndex);
            }
            // A lease that cannot be seated again still keeps its dies out of the plan.
            let _ = room.grant(need);
        }
        room
    }

    pub fn layout(&self) -> &Layout {
        self.scheduler.layout()
    }

    pub fn knows_slots(&self) -> bool {
        self.knows_slots
    }

    pub fn is_usable(&self, die: DieIndex) -> bool {
        !self.knows_slots || self.layout().hindrance(die).is_none()
    }

    pub fn lease_on(&self, die: DieIndex) -> Option<LeaseId> {
        self.leased.get(&die).copied()
    }

    /// `Ok(false)` if the dies could be leased, but not before other leases end.
    ///
    /// # Errors
    /// With the reason, if waiting would not help.
    pub fn admits(&mut self, dies: &[DieIndex]) -> Result<bool, Refusal> {
        if !self.knows_slots || dies.is_empty() {
            return Ok(true);
        }
        let lease = self.grant(need(dies))?;
        Ok(lease.and_then(|lease| self.scheduler.end(lease)).is_some())
    }

    /// How many of these leases can be held at once, beside the present ones. One of no dies always can.
    pub fn at_once(&mut self, leases: &[Vec<DieIndex>]) -> usize {
        if !self.knows_slots {
            return leases.len();
        }
        let (empty, real): (Vec<_>, Vec<_>) = leases.iter().partition(|dies| dies.is_empty());
        let granted: Vec<_> =
            real.into_iter().filter_map(|dies| self.grant(need(dies)).ok()?).collect();
        for &lease in &granted {
            self.scheduler.end(lease);
        }
        empty.len() + granted.len()
    }

    fn grant(&mut self, need: Need) -> Result<Option<LeaseId>, Refusal> {
        self.next_client += 1;
        let request = Request::new(ClientId(self.next_client), Holder::default(), need);
        self.scheduler.request(request, Duration::ZERO)?;
        let mut granted = None;
        while let Some(action) = self.scheduler.next_action(Duration::ZERO) {
            if let Action::Grant(_, lease) = action {
                granted = Some(lease);
            }
        }
        Ok(granted)
    }
}

fn need(dies: &[DieIndex]) -> Need {
    let mut dies = dies.to_vec();
    dies.sort_unstable();
    Need::new(Want::Dies(dies), Access::Driver)
}
