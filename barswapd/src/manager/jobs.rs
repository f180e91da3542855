//! Leases that last as long as a tree of processes.

use std::time::Duration;

use anyhow::{Result, ensure};
use barswap_core::LeaseId;
use barswap_core::protocol::{Fault, FaultKind};
use barswap_core::schedule::{Holder, Stage, Tenure};
use nix::sys::epoll::EpollFlags;

use super::{Manager, Step, failed};
use crate::clock::now;

/// How often a job that sends no events is looked at.
const JOB_POLL: Duration = Duration::from_millis(100);

impl Manager {
    /// Puts the calling process into a lease's job.
    pub fn join(&mut self, peer: &Holder, id: LeaseId) -> Result<(), Fault> {
        let lease = self.active_lease_of(peer, id)?;
        if !matches!(lease.tenure, Tenure::Connection(_)) || lease.expires.is_some() || lease.kept {
            return Err(FaultKind::InvalidRequest.saying(format!(
                "lease {id} cannot be joined: it is reserved or kept, has a time limit, or has its job"
            )));
        }
        self.start_job(peer, id).map_err(|error| failed(&error))
    }

    fn start_job(&mut self, peer: &Holder, id: LeaseId) -> Result<()> {
        // A connection can outlive the process that made it, whose pid may then be another's.
        let owner = std::fs::metadata(format!("/proc/{}", peer.pid))?;
        let is_own = peer.uid == 0 || std::os::unix::fs::MetadataExt::uid(&owner) == peer.uid;
        ensure!(is_own, "the process that made this connection has gone");
        self.open_job(id)?;
        self.confine_jobs()?;
        self.scheduler.update(id, |lease| lease.tenure = Tenure::Job);
        self.save()?;
        let tenant = self.tenant(id);
        tenant.since = now();
        tenant.job.iter_mut().try_for_each(|job| job.add(peer.pid))
    }

    /// Picks up a lease from the journal.
    pub(super) fn take_up(&mut self, id: LeaseId) -> Result<()> {
        let step = if self.scheduler.is_parked(id) { Step::Parked } else { Step::Running };
        self.tenant(id).enter(step);
        self.tenant(id).wake_by(Duration::ZERO);
        (self.tenant(id).has_windows, self.tenant(id).has_lock) = (true, true);
        if self.lease(id).tenure == Tenure::Job {
            self.open_job(id)?;
            // The last daemon may have died while freezing it.
            if self.lease(id).mode.shared && !self.scheduler.is_parked(id) {
                self.thaw(id)?;
            }
        }
        Ok(())
    }

    fn open_job(&mut self, id: LeaseId) -> Result<()> {
        let job = self.session.hardware.host.job(id)?;
        job.events().map(|events| self.watch(events, EpollFlags::EPOLLPRI, id)).transpose()?;
        let tenant = self.tenant(id);
        tenant.job = Some(job);
        tenant.wake_by(now());
        Ok(())
    }

    /// Marks a lease as over once its last process has gone.
    pub(super) fn watch_job(&mut self, id: LeaseId) -> Result<()> {
        let tenant = self.tenant(id);
        let Some(job) = &mut tenant.job else { return Ok(()) };
        if !job.state()?.is_empty {
            if job.events().is_none() {
                tenant.wake_by(now() + JOB_POLL);
            }
        } else if self.lease(id).stage != Stage::Ending {
            self.scheduler
                .update(id, |lease| (lease.stage, lease.quarantine) = (Stage::Ending, None));
            self.tenant(id).not_before = Duration::ZERO;
        }
        Ok(())
    }

    pub(super) fn confine_jobs(&mut self) -> Result<()> {
        let known: Vec<_> = self.scheduler.leases().flat_map(|l| &l.nodes).cloned().collect();
        for lease in self.scheduler.leases() {
            if let Some(job) = self.tenants.get_mut(&lease.id).and_then(|t| t.job.as_mut()) {
                let own = self.scheduler.leases().filter(|other| other.is_or_spills(lease.id));
                let nodes: Vec<_> = own.flat_map(|lease| &lease.nodes).cloned().collect();
                job.confine(&nodes, &known)?;
            }
        }
        Ok(())
    }
}
