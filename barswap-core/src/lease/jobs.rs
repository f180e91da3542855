//! Leases that last as long as a tree of processes.

use log::{error, warn};

use super::denial::invalid;
use super::{Answer, Caller, Denial, Engine, Failure, Kind, Outcome, Task};
use crate::schedule::{JobTerms, Stage, Tenure};
use crate::{ClientId, LeaseId};

impl Engine {
    pub(super) fn on_join(&mut self, caller: Caller, id: LeaseId, terms: JobTerms) {
        let client = caller.client;
        if let Err(denial) = self.check_joinable(&caller, id) {
            return self.answer(client, Err(denial));
        }
        let pid = caller.holder.pid;
        self.scheduler.update(id, |lease| lease.job = terms);
        self.perform(Task::OpenJob(id, caller.holder), move |engine, opened| {
            if let Err(failure) = opened {
                engine.scheduler.update(id, |lease| lease.job = JobTerms::default());
                return engine.answer(client, Err(failure.into()));
            }
            engine.scheduler.update(id, |lease| lease.tenure = Tenure::Job);
            engine.save(move |engine, saved| match saved {
                Err(failure) => engine.on_joined(client, id, Err(failure)),
                Ok(()) => engine.perform(Task::AddProcess(id, pid), move |engine, added| {
                    engine.on_joined(client, id, added.map(drop));
                }),
            });
        });
    }

    fn check_joinable(&self, caller: &Caller, id: LeaseId) -> Result<(), Denial> {
        let lease = self.active_lease_of(caller, id)?;
        match Kind::of(lease) {
            Kind::Tied if lease.expires.is_none() => Ok(()),
            _ => invalid(format!(
                "lease {id} cannot be joined: it is reserved or kept, has a time limit, or has its job"
            )),
        }
    }

    fn on_joined(&mut self, client: ClientId, id: LeaseId, joined: Result<(), Failure>) {
        if joined.is_err() {
            self.end(id);
        }
        self.answer(client, joined.map(|()| Answer::Done).map_err(Denial::from));
    }

    pub(super) fn on_cut_off(&mut self, id: LeaseId) {
        let Some(lease) = self.scheduler.lease(id).filter(|it| it.stage == Stage::Active) else {
            return;
        };
        let reason = "its dies were removed, reset or cut off, so it may have read wrong data";
        if lease.tenure == Tenure::Job {
            return self.doom(id, reason);
        }
        warn!("ending lease {id}: {reason}");
        self.end(id);
    }

    /// Has a job killed as its lease ends.
    pub(super) fn doom(&mut self, id: LeaseId, reason: &str) {
        if self
            .scheduler
            .lease(id)
            .is_some_and(|it| it.tenure == Tenure::Job && it.stage == Stage::Active)
        {
            warn!("killing the job of lease {id}: {reason}");
            self.scheduler.update(id, |lease| lease.is_doomed = true);
            self.end(id);
        }
    }

    /// Ends a lease once its last process has gone.
    pub(super) fn check_job(&mut self, id: LeaseId) {
        if self.scheduler.lease(id).is_none_or(|lease| lease.tenure != Tenure::Job) {
            return;
        }
        self.perform(Task::CheckJob(id), move |engine, seen| match seen {
            Ok(Outcome::Empty) => engine.end(id),
            Ok(_) => {}
            Err(failure) => error!("lease {id}: {failure}"),
        });
    }
}
