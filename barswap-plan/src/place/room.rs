//! What the slots and the present leases allow, by the daemon's own scheduler.

use std::collections::BTreeMap;
use std::time::Duration;

use barswap_core::layout::Layout;
use barswap_core::machine::report::Missing;
use barswap_core::protocol::status::LeaseStatus;
use barswap_core::schedule::{Action, Holder, Refusal, Request, Scheduler};
use barswap_core::seating::need::{Access, Mode, Need, Want};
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
    /// As it is with a driver and with shared mode, which a plan asks for if the config lacks them.
    pub fn new(rig: &Rig, leases: &[LeaseStatus]) -> Self {
        let mut config = rig.config().clone();
        config.allow_shared = true;
        config.driver.get_or_insert_with(|| "nvidia".to_owned());
        let scheduler = Scheduler::new(Layout::new(rig.machine().clone(), &config), LeaseId(1));
        let knows_slots = [Missing::AddressBits, Missing::Ram, Missing::RootWindows, Missing::Tree]
            .into_iter()
            .all(|part| rig.knows(part));
        let mut room = Self { scheduler, leased: BTreeMap::new(), next_client: 0, knows_slots };
        for lease in leases {
            let dies: Vec<_> = lease.dies.iter().map(|die| die.index).collect();
            room.leased.extend(dies.iter().map(|&die| (die, lease.lease)));
            let mode = Mode { access: lease.access, shared: lease.shared };
            let mut need = Need::new(Want::Dies(dies), mode);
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
    pub fn admits(&mut self, dies: &[DieIndex], shared: bool) -> Result<bool, Refusal> {
        if !self.knows_slots {
            return Ok(true);
        }
        let lease = self.grant(need(dies, shared))?;
        Ok(lease.and_then(|lease| self.scheduler.end(lease)).is_some())
    }

    /// How many of `instances` can have all their leases at once, beside the present ones.
    pub fn at_once<'a>(
        &mut self,
        instances: impl IntoIterator<Item = &'a [Vec<DieIndex>]>,
        shared: bool,
    ) -> usize {
        if !self.knows_slots {
            return instances.into_iter().count();
        }
        let mut grant = |dies: &Vec<_>| self.grant(need(dies, shared)).ok().flatten();
        let granted: Vec<Vec<_>> =
            instances.into_iter().map(|leases| leases.iter().map(&mut grant).collect()).collect();
        for &lease in granted.iter().flatten().flatten() {
            self.scheduler.end(lease);
        }
        granted.iter().filter(|leases| leases.iter().all(Option::is_some)).count()
    }

    /// Whether these leases must take turns in order to be held together.
    ///
    /// # Errors
    /// With the reason, if even that would not do.
    pub fn needs_turns(&mut self, leases: &[Vec<DieIndex>]) -> Result<bool, String> {
        if self.at_once([leases], false) == 1 {
            return Ok(false);
        }
        for dies in leases {
            self.admits(dies, true).map_err(|refusal| refusal.to_string())?;
        }
        match self.at_once(leases.chunks(1), true) {
            all if all == leases.len() => Ok(true),
            most => Err(format!("only {most} of the {} cards can take turns", leases.len())),
        }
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

fn need(dies: &[DieIndex], shared: bool) -> Need {
    let mut dies = dies.to_vec();
    dies.sort_unstable();
    Need::new(Want::Dies(dies), Mode { access: Access::Driver, shared })
}
