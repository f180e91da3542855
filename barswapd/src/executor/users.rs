//! Keeping users apart: clearing a die that passes to another, and guarding its nodes meanwhile.

use std::collections::BTreeSet;

use anyhow::Result;
use barswap_core::layout::{Access, Layout};
use barswap_core::lease::Engine;
use barswap_core::pci::PciAddress;
use barswap_core::schedule::{Lease, Stage};
use barswap_core::{DieIndex, Range};
use nix::unistd::Uid;

use super::tasks::SystemExecutor;
use crate::journal::ledger::{Due, everything};
use crate::linux::bpf::{Rule, Who};
use crate::linux::drivers::NVIDIA_DRIVER;
use crate::linux::{clearing, guard};

/// `None` for root, or for whoever runs a simulator.
fn user(lease: &Lease) -> Option<u32> {
    Some(lease.holder.uid).filter(|&uid| uid != 0 && uid != Uid::effective().as_raw())
}

/// The driver with device nodes that a lease binds to a die.
fn driver<'a>(layout: &'a Layout, lease: &Lease, die: DieIndex) -> Option<&'a str> {
    let binds = lease.access == Access::Driver && layout.is_bound_by_lease(die);
    layout.driver_for(die).filter(|_| binds)
}

fn has_driver(layout: &Layout, lease: &Lease, die: DieIndex) -> bool {
    lease.access == Access::Vfio || driver(layout, lease, die).is_some()
}

impl SystemExecutor {
    /// A die that keeps its driver between leases is open to all, and is that driver's to clear.
    fn private_dies<'a>(
        &self,
        layout: &'a Layout,
        lease: &'a Lease,
    ) -> Vec<(DieIndex, PciAddress)> {
        let dies = lease.dies().map(|die| (die, layout.inventory().die(die).address));
        let is_private = |&(die, address): &(DieIndex, PciAddress)| {
            layout.is_bound_by_lease(die) || self.session.host().driver(address).is_none()
        };
        dies.filter(is_private).collect()
    }

    pub(super) fn clearing_for(&self, layout: &Layout, lease: &Lease) -> clearing::Order {
        let Some(user) = user(lease) else { return clearing::Order::default() };
        let order = |(index, address)| {
            let Due { written, needs_all } =
                self.ledger.ledger().due(address, user, has_driver(layout, lease, index))?;
            let (bar, window) = layout.window(lease.seats.iter().find(|it| it.die == index)?)?;
            Some(clearing::Die {
                index,
                address,
                window,
                written,
                needs_all,
                has_cuda: driver(layout, lease, index) == Some(NVIDIA_DRIVER),
                is_shrunk: layout.is_shrunk(index),
                file: self.session.host().memory_file(bar),
            })
        };
        let dies = self.private_dies(layout, lease).into_iter().filter_map(order).collect();
        clearing::Order { dies, lock: self.session.clearing_lock() }
    }

    /// Notes that a lease's dies, which have been cleared if need be, are now its user's.
    pub(super) fn note_user(&mut self, layout: &Layout, lease: &Lease) -> Result<()> {
        if user(lease).is_none() && self.ledger.ledger().is_empty() {
            return Ok(());
        }
        let dies = self.private_dies(layout, lease);
        self.ledger.change(|ledger| {
            for (die, address) in dies {
                ledger.pass(address, user(lease), has_driver(layout, lease, die));
            }
        })
    }

    /// For a lease that an earlier daemon granted, which may have kept no ledger.
    pub(super) fn note_earlier_user(&mut self, layout: &Layout, lease: &Lease) -> Result<()> {
        let mut dies = self.private_dies(layout, lease);
        dies.retain(|&(_, address)| !self.ledger.ledger().knows(address));
        self.ledger.change(|ledger| {
            for (die, address) in dies {
                ledger.pass(address, user(lease), has_driver(layout, lease, die));
                ledger.note_write(address, everything());
            }
        })
    }

    /// Must come before the write, so that a crash cannot hide it.
    pub(super) fn note_write(&mut self, die: PciAddress, offsets: Range) -> Result<()> {
        if !self.ledger.ledger().lacks(die, offsets) {
            return Ok(());
        }
        self.ledger.change(|ledger| ledger.note_write(die, offsets))
    }

    /// Makes the guard follow the leases.
    pub(super) fn guard_nodes(&mut self, engine: &Engine) -> Result<()> {
        if self.session.found.simulated {
            return Ok(());
        }
        let rules = self.guard_rules(engine);
        if self.guarded.as_ref() != Some(&rules) {
            self.guarded = None;
            match guard::set(&rules) {
                // A kernel that takes no guard has none to take away.
                Err(_) if rules.is_empty() && !guard::is_possible() => {}
                set => set?,
            }
            self.guarded = Some(rules);
        }
        Ok(())
    }

    fn guard_rules(&self, engine: &Engine) -> Vec<Rule> {
        let layout = engine.layout();
        let mut leases: Vec<_> = engine.scheduler().leases().collect();
        leases.retain(|it| it.access == Access::Driver && it.stage != Stage::Granted);
        // The minor of a lease that is ending may be another's already.
        leases.sort_by_key(|lease| lease.stage == Stage::Ending);
        let (mut rules, mut binding) = (Vec::new(), BTreeSet::new());
        for lease in leases {
            let holdings = self.holdings.get(&lease.spill_of.unwrap_or(lease.id));
            let job = holdings.and_then(|it| it.job.as_ref()?.members());
            let mut lessees = Vec::from_iter(job.into_iter().chain([Who::User(lease.holder.uid)]));
            lessees.retain(|_| lease.stage != Stage::Ending);
            let nodes = lease.nodes.iter().filter(|node| layout.is_bound_by_lease(node.die));
            rules.extend(nodes.map(|node| guard::reserve(node, &lessees)));
            if lease.nodes.is_empty() && lease.stage != Stage::Active {
                binding.extend(lease.dies().filter_map(|die| driver(layout, lease, die)));
            }
        }
        for driver in binding {
            let leased = layout.managed_dies().filter(|die| layout.is_bound_by_lease(die.index));
            let leased: Vec<_> = leased.map(|die| die.address).collect();
            rules.extend(guard::shut_new_nodes(driver, &leased));
        }
        rules
    }
}
