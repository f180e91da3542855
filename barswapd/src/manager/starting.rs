//! From a grant to a lease that is in use.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use barswap_core::protocol::Grant;
use barswap_core::schedule::Stage;
use barswap_core::seating::need::Access;
use barswap_core::text::named;
use barswap_core::{ClientId, LeaseId};
use log::{error, log};
use nix::sys::epoll::EpollFlags;

use super::{Answer, Manager, Step, failed, log_level};
use crate::clock::now;
use crate::describe::tell_kernel;
use crate::drivers::rescan::Card;
use crate::drivers::{self, Attach, Attached, VFIO_DRIVER, nodes};
use crate::helper::{self, Report, Task};
use crate::rehold::hold_again;

/// How long a driver may take to load and bind.
const ATTACH_LIMIT: Duration = Duration::from_secs(120);

impl Manager {
    pub(super) fn grant(&mut self, client: ClientId, id: LeaseId) {
        self.tenant(id).client = Some(client);
        let is_shared = self.lease(id).mode.shared;
        // Its number shows in `status` while it waits for its first turn, and must not come again.
        let checked =
            self.check_startable(id).and_then(|()| if is_shared { self.save() } else { Ok(()) });
        if let Err(error) = checked {
            self.fail_start(id, &error);
        } else if is_shared {
            self.tenant(id).enter(Step::Parked);
            self.look_for_rivals();
        } else {
            self.start(id);
        }
    }

    /// Routes a lease's dies for the first time, and sets about its drivers.
    pub(super) fn start(&mut self, id: LeaseId) {
        self.tenant(id).enter(Step::Running);
        let attach = self.attach_task(id);
        let stage = if attach.is_some() { Stage::Starting } else { Stage::Active };
        self.scheduler.update(id, |lease| lease.stage = stage);
        let started = self.save().and_then(|()| {
            let routed = self.route(id);
            self.scheduler.report_health(id, routed.is_ok());
            routed?;
            attach.map(|attach| self.attach(id, attach)).transpose()
        });
        match started {
            Ok(Some(())) => {}
            Ok(None) => self.announce(id),
            Err(error) => self.fail_start(id, &error),
        }
    }

    pub(super) fn hear_attach(&mut self, id: LeaseId) -> Result<()> {
        let tenant = self.tenant(id);
        let Step::Attaching(helper) = &tenant.step else { return Ok(()) };
        let heard = helper.poll();
        let limit = tenant.since + ATTACH_LIMIT;
        if matches!(heard, Ok(None)) && now() < limit {
            tenant.wake_by(limit);
            return Ok(());
        }
        tenant.enter(Step::Running);
        tenant.wake_by(Duration::ZERO);
        let Attached { nodes, windows } = match heard? {
            Some((Report::Attached(attached), devices)) => {
                tenant.devices = devices;
                attached
            }
            Some((Report::Failed(message), _)) => {
                self.scheduler.report_health(id, false);
                bail!(message);
            }
            _ => bail!("the driver has not finished after {} s", ATTACH_LIMIT.as_secs()),
        };
        if self.lease(id).stage == Stage::Ending {
            return Ok(());
        }
        ensure!(self.scheduler.reseat(id, &windows), "the kernel's placing is not usable");
        self.scheduler.update(id, |lease| lease.nodes = nodes);
        // Other jobs are shut out of the new nodes before those can be opened.
        self.confine_jobs()?;
        let (lease, layout) = (self.lease(id), self.scheduler.layout());
        let mut ours = lease.nodes.iter().filter(|node| layout.is_swapped(node.die));
        ours.try_for_each(|node| nodes::hand_over(node, lease.holder.uid))?;
        self.scheduler.update(id, |lease| lease.stage = Stage::Active);
        match self.save() {
            Ok(()) => self.announce(id),
            Err(error) => self.fail_start(id, &error),
        }
        Ok(())
    }

    pub(super) fn fail_start(&mut self, id: LeaseId, cause: &anyhow::Error) {
        let error = anyhow!("cannot route {}: {cause:#}", named("die", self.lease(id).dies()));
        error!("{error:#}");
        if let Some(client) = self.tenant(id).client.take() {
            self.answers.push_back((client, Err(failed(&error))));
        }
        self.scheduler.update(id, |lease| lease.lingers = false);
        self.end(id);
    }

    /// A lease's dies as a helper needs them: those that have, or are to have, a driver.
    pub(super) fn bound_dies(&self, id: LeaseId) -> Vec<drivers::Die> {
        let (lease, layout) = (self.lease(id), self.scheduler.layout());
        let bound = |index| {
            let die = layout.inventory().die(index);
            let board = layout.inventory().card_of(index).board.id;
            let devices = die.devices(layout.machine());
            let (driver, functions) = match lease.mode.access {
                // A die that barswap does not swap may have a driver, but not from barswap.
                _ if !layout.is_swapped(index) => {
                    (self.session.hardware.host.driver(die.address)?, vec![])
                }
                Access::Raw => return None,
                Access::Vfio => (VFIO_DRIVER.to_owned(), vec![die.address]),
                Access::Driver => {
                    let offered = devices.filter(|device| device.id == board).map(|d| d.address);
                    (layout.driver_for(index)?.to_owned(), offered.collect())
                }
            };
            Some(drivers::Die { index, address: die.address, functions, driver })
        };
        let has_kernel = !self.session.hardware.host.is_simulated();
        lease.dies().filter(|_| has_kernel).filter_map(bound).collect()
    }

    /// The card that the kernel must find for a lease, under the rescan backend.
    pub(super) fn card_to_rescan(&self, id: LeaseId) -> Option<Card> {
        let layout = self.scheduler.layout();
        self.lease(id)
            .dies()
            .filter(|_| layout.is_by_kernel())
            .find_map(|die| Card::of(layout, die))
    }

    /// What would make a lease fail, as far as that shows before anything is written.
    fn check_startable(&self, id: LeaseId) -> Result<()> {
        let (lease, layout) = (self.lease(id), self.scheduler.layout());
        let host = &self.session.hardware.host;
        ensure!(!self.has_lost_its_base(id), "the lease that it was to extend has ended");
        let functions = |die| layout.inventory().die(die).functions.iter().copied();
        for function in lease.dies().filter(|&die| layout.is_swapped(die)).flat_map(functions) {
            if let Some(driver) = host.driver(function) {
                bail!("the {driver} driver has been bound to {function}; unbind it");
            }
        }
        if lease.mode.access == Access::Vfio {
            self.check_isolation(id)?;
        }
        if lease.mode.access != Access::Raw && !layout.is_by_kernel() && !host.is_simulated() {
            host.module()?.context(
                "a driver sees only the addresses that the kernel knows, and telling it takes the \
                 barswap kernel module, which is not loaded. Run `sudo modprobe barswap`, set \
                 backend = \"rescan\", or ask for raw access (--raw)",
            )?;
        }
        Ok(())
    }

    /// A device can reach the others of its IOMMU group, so VFIO takes the group's dies or none.
    fn check_isolation(&self, id: LeaseId) -> Result<()> {
        let (lease, layout) = (self.lease(id), self.scheduler.layout());
        let host = &self.session.hardware.host;
        for die in lease.dies() {
            ensure!(
                layout.is_swapped(die),
                "die {die} has its BARs and barswap leaves it alone; bind vfio-pci to it yourself"
            );
            ensure!(
                host.has_iommu(),
                "VFIO needs an IOMMU, and this machine has none in use; turn on VT-d in the \
                 firmware's settings, and boot with intel_iommu=on"
            );
            // Under the rescan backend no other card is there, and this one is not yet.
            let Some((group, members)) = drivers::iommu_group(layout.inventory().die(die).address)
            else {
                continue;
            };
            let dies = layout.inventory().dies.iter().filter(|die| members.contains(&die.address));
            let others: Vec<_> =
                dies.map(|die| die.index).filter(|&d| !lease.dies().any(|own| own == d)).collect();
            ensure!(
                others.is_empty(),
                "die {die} shares IOMMU group {group} with {}; lease them together",
                named("die", others)
            );
        }
        Ok(())
    }

    fn attach_task(&self, id: LeaseId) -> Option<Attach> {
        let (rescan, dies) = (self.card_to_rescan(id), self.bound_dies(id));
        (rescan.is_some() || !dies.is_empty()).then_some(Attach { rescan, dies })
    }

    fn attach(&mut self, id: LeaseId, task: Attach) -> Result<()> {
        let layout = self.scheduler.layout();
        if task.rescan.is_none() && task.dies.iter().any(|die| !die.functions.is_empty()) {
            // A driver that loads takes every die that is open to it.
            hold_again(&*self.session.hardware.host, layout)?;
            let module =
                self.session.hardware.host.module()?.context("the kernel module has gone")?;
            let others =
                self.scheduler.leases().filter(|l| l.id != id && l.mode.access != Access::Raw);
            let others =
                others.filter(|lease| lease.stage != Stage::Granted).flat_map(|l| l.dies());
            let busy: BTreeSet<_> =
                others.flat_map(|die| &layout.inventory().die(die).functions).copied().collect();
            tell_kernel(&module, &mut self.session.hardware, layout, &busy)?;
        }
        self.tenant(id).has_lock = true;
        let helper =
            helper::start(self.session.lease_file(id, "lock"), Task::Attach(task), Vec::new())?;
        self.watch(&helper, EpollFlags::EPOLLIN, id)?;
        let tenant = self.tenant(id);
        tenant.enter(Step::Attaching(helper));
        tenant.wake_by(tenant.since + ATTACH_LIMIT);
        Ok(())
    }

    fn announce(&mut self, id: LeaseId) {
        let flag = match self.make_keep_flag(id) {
            Ok(flag) => flag,
            Err(error) => return self.fail_start(id, &error),
        };
        self.counters.grants += 1;
        let lease = self.lease(id);
        log!(log_level(lease), "granted {lease}");
        let grant = Grant::of(self.scheduler.layout(), lease);
        // Waiters may want it to take turns, or to be recalled.
        let may_be_wanted =
            lease.mode.shared || lease.kept && self.scheduler.queue().next().is_some();
        let tenant = self.tenant(id);
        if may_be_wanted {
            tenant.wake_by(Duration::ZERO);
        }
        if let Some(client) = tenant.client.take() {
            self.answers.push_back((client, Ok(Answer::Granted(grant, flag))));
        }
    }
}
