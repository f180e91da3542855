//! Ending a lease. Its slots are freed only when its holder has lost every way to its dies.

use std::os::fd::AsFd;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use barswap_core::protocol::{Fault, FaultKind};
use barswap_core::schedule::{Holder, Stage};
use barswap_core::seating::need::Access;
use barswap_core::{ClientId, LeaseId};
use log::{error, log, warn};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::EpollFlags;

use super::{Answer, Manager, Step, failed, is_journalled, log_level};
use crate::clock::now;
use crate::drivers::Detach;
use crate::helper::{self, Report, Task};
use crate::processes;

/// How long an unbind may take before the slots count as quarantined.
const UNBIND_LIMIT: Duration = Duration::from_secs(5);

impl Manager {
    /// Begins to end a lease. The answer comes from [`Manager::next_answer`].
    pub fn release(&mut self, client: ClientId, peer: &Holder, id: LeaseId) -> Result<(), Fault> {
        let lease = self.lease_of(peer, id)?;
        if let Some(reason) = lease.quarantine.as_ref().filter(|_| lease.stage == Stage::Ending) {
            return Err(still_held(id, reason, FaultKind::Busy));
        }
        if let Some(job) = &mut self.tenant(id).job {
            let running = job.processes().map_err(|error| failed(&error))?;
            if !running.is_empty() {
                let names = processes::names(&running);
                let message =
                    format!("lease {id} lasts as long as its job; stop {names} to end it");
                return Err(FaultKind::Busy.saying(message).with("holders", [id.0]));
            }
        }
        self.tenant(id).releasers.push(client);
        self.end(id);
        Ok(())
    }

    /// Begins to end a lease, whoever is or is not waiting to hear of it.
    pub fn end(&mut self, id: LeaseId) {
        let Some(lease) = self.scheduler.lease(id) else { return };
        // Nothing was done for it, so there is nothing to undo, and a driver there is not ours.
        if lease.stage == Stage::Granted {
            self.scheduler.end(id);
            return self.forget(id, Ok(()));
        }
        self.scheduler.update(id, |lease| (lease.stage, lease.expires) = (Stage::Ending, None));
        // A raw lease that is ending leaves the journal. That waits until its windows are revoked.
        if is_journalled(self.lease(id))
            && let Err(error) = self.save()
        {
            error!("{error:#}");
        }
        self.advance(id);
    }

    /// The next step for a routed lease that is over.
    pub(super) fn go_on_ending(&mut self, id: LeaseId) -> Result<()> {
        let tenant = self.tenant(id);
        if now() < tenant.not_before {
            tenant.wake_by(tenant.not_before);
            return Ok(());
        }
        let tiers = self.scheduler.leases().filter(|lease| lease.spill_of == Some(id));
        tiers.map(|lease| lease.id).collect::<Vec<_>>().into_iter().for_each(|tier| self.end(tier));
        self.revoke_windows(id)?;
        let layout = self.scheduler.layout();
        let mut task = Detach::default();
        task.dies.extend(self.bound_dies(id).into_iter().filter(|die| !die.functions.is_empty()));
        task.nodes
            .extend(self.lease(id).nodes.iter().filter(|n| layout.is_swapped(n.die)).cloned());
        task.remove.extend(self.card_to_rescan(id));
        if task.dies.is_empty() && task.remove.is_empty() {
            return self.free_slots(id);
        }
        task.keeper = Some(self.session.lease_file(id, "keeper"));
        let lock = self.session.lease_file(id, "lock");
        let tenant = self.tenant(id);
        (tenant.keeper, tenant.has_lock) = (None, true);
        // The last close of a VFIO device resets it, which takes too long to do here.
        let helper = helper::start(lock, Task::Detach(task), std::mem::take(&mut tenant.devices))?;
        self.watch(&helper, EpollFlags::EPOLLIN, id)?;
        let tenant = self.tenant(id);
        tenant.enter(Step::Detaching(helper));
        tenant.wake_by(tenant.since + UNBIND_LIMIT);
        Ok(())
    }

    /// Whether it is an overflow tier of a lease that is over.
    pub(super) fn has_lost_its_base(&self, id: LeaseId) -> bool {
        let is_over = |base| self.scheduler.lease(base).is_none_or(|it| it.stage == Stage::Ending);
        self.lease(id).spill_of.is_some_and(is_over)
    }

    fn revoke_windows(&mut self, id: LeaseId) -> Result<()> {
        let tenant = self.tenant(id);
        tenant.keep.iter().for_each(|flag| _ = flag.recall());
        if tenant.has_windows {
            let (seats, layout) = (&self.lease(id).seats, self.scheduler.layout());
            let bars: Vec<_> =
                seats.iter().filter_map(|seat| Some(layout.window(seat)?.0)).collect();
            let slots: Vec<_> = seats.iter().map(|seat| seat.slots).collect();
            self.session.hardware.host.revoke(&bars, &slots)?;
        }
        Ok(())
    }

    pub(super) fn hear_detach(&mut self, id: LeaseId) -> Result<()> {
        let lease = self.lease(id);
        let is_explained = lease.quarantine.is_some();
        let suspicion = match lease.mode.access {
            Access::Vfio => {
                format!("a VFIO descriptor or mapping of {} is still open", lease.holder)
            }
            _ => "the driver's unbind has not returned, so something still holds the device".into(),
        };
        let tenant = self.tenant(id);
        let Step::Detaching(helper) = &tenant.step else { return Ok(()) };
        let limit = tenant.since + UNBIND_LIMIT;
        match helper.poll()? {
            None if now() < limit => tenant.wake_by(limit),
            None if is_explained => {}
            None => self.quarantine(id, suspicion, FaultKind::Busy),
            Some((Report::Blocked(reason), _)) => self.quarantine(id, reason, FaultKind::Busy),
            Some((Report::Failed(message), _)) => bail!(message),
            Some((Report::Detached | Report::Attached(_), _)) => {
                tenant.enter(Step::Running);
                self.scheduler.update(id, |lease| {
                    lease.mode.access = Access::Raw;
                    lease.nodes.clear();
                });
                self.free_slots(id)?;
            }
        }
        Ok(())
    }

    /// Notes why a lease keeps its slots, and tells those who are waiting for its release.
    pub(super) fn quarantine(&mut self, id: LeaseId, reason: String, kind: FaultKind) {
        let fault = still_held(id, &reason, kind);
        if self.lease(id).quarantine.as_ref() != Some(&reason) {
            warn!("{fault}");
        }
        self.scheduler.update(id, |lease| lease.quarantine = Some(reason));
        for client in std::mem::take(&mut self.tenant(id).releasers) {
            self.answers.push_back((client, Err(fault.clone())));
        }
    }

    /// Before a stop: gives the unbinds that are under way a moment to finish.
    pub(super) fn finish_endings(&mut self) -> Result<()> {
        let is_under_way = |manager: &Self, id: LeaseId| {
            let lease = manager.lease(id);
            lease.stage == Stage::Ending
                && lease.quarantine.is_none()
                && !manager.scheduler.is_parked(id)
        };
        let limit = now() + UNBIND_LIMIT;
        while let Some(id) = self.tenants.keys().copied().find(|&id| is_under_way(self, id))
            && now() < limit
        {
            poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], 50u8)?;
            self.advance(id);
        }
        Ok(())
    }

    fn free_slots(&mut self, id: LeaseId) -> Result<()> {
        let Some(lease) = self.scheduler.end(id) else { return Ok(()) };
        let saved = self.save();
        let mut parked = lease.seats.clone();
        parked.retain(|seat| !self.scheduler.seating().idle().any(|idle| idle == seat));
        if let Err(error) = self.park(&parked) {
            assert!(self.scheduler.reinstate(lease), "nothing has taken its seats since");
            return Err(error);
        }
        log!(log_level(&lease), "ended {lease}");
        if lease.mode.shared {
            self.end_all_rests();
        }
        let saved =
            saved.with_context(|| format!("lease {id} has ended, but a restart may bring it back"));
        self.forget(id, saved.inspect_err(|error| error!("{error:#}")).map_err(|e| failed(&e)));
        Ok(())
    }

    /// Clears away what is left of a lease that the scheduler no longer has.
    fn forget(&mut self, id: LeaseId, outcome: Result<(), Fault>) {
        let Some(tenant) = self.tenants.remove(&id) else { return };
        let lock = tenant.has_lock.then(|| fs::remove_file(self.session.lease_file(id, "lock")));
        let lock = match lock.unwrap_or(Ok(())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.context("cannot remove its lock"),
        };
        if let Err(error) = tenant.job.map_or(Ok(()), |job| job.remove()).and(lock) {
            warn!("lease {id}: {error:#}");
        }
        for client in tenant.releasers {
            self.answers.push_back((client, outcome.clone().map(|()| Answer::Released)));
        }
        if let Some(client) = tenant.client {
            let fault = FaultKind::NoSuchLease.saying(format!("lease {id} ended before it began"));
            self.answers.push_back((client, Err(fault)));
        }
    }
}

fn still_held(id: LeaseId, reason: &str, kind: FaultKind) -> Fault {
    let message = format!("the slots of lease {id} are in quarantine, since {reason}");
    match kind {
        FaultKind::Busy => {
            kind.saying(format!("{message}; they come free when that ends")).with("holders", [id.0])
        }
        _ => kind.saying(message),
    }
}
