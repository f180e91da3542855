//! Ending a lease: kill its job if need be, revoke its windows, unbind its drivers, park its dies.
//!
//! Its slots come free only when its holder has lost every way to its dies.

use std::time::Duration;

use anyhow::{Error, Result};
use barswap_protocol::{Access, LeaseId, Stage};
use log::{log, warn};

use super::record::{EndStep, Ending, Releaser, State};
use super::{Caller, ClientId, Engine, Executor, Progress, RETRY, Refusal, Reply, Request};

/// How long a kill or an unbind may take before the slots count as quarantined.
const UNBIND_LIMIT: Duration = Duration::from_secs(5);
/// How often a job that is being killed is looked at.
const KILL_POLL: Duration = Duration::from_millis(10);

impl Engine {
    /// Ends a lease for a client. Once it has gone, the client is told so, or `next` is queued.
    pub(super) fn release(
        &mut self,
        caller: &Caller,
        id: LeaseId,
        next: Option<Request>,
        executor: &mut dyn Executor,
    ) {
        let client = caller.client;
        if let Err(refusal) = self.check_release(caller, id, executor) {
            return self.reply(client, Err(refusal), executor);
        }
        if next.is_some() {
            self.released.insert(client, id);
        }
        self.end(id, executor);
        let releaser = Releaser { client, next };
        match self.ending_mut(id) {
            Some(ending) => ending.releasers.push(releaser),
            None => self.tell_releaser(releaser, Ok(()), executor),
        }
    }

    pub(super) fn force_release(
        &mut self,
        caller: &Caller,
        id: LeaseId,
        executor: &mut dyn Executor,
    ) {
        if self.lease_of(caller, id).is_ok() {
            self.kill_job(
                id,
                &format!("{} has released it by force", caller.holder),
                executor,
            );
        }
        self.release(caller, id, None, executor);
    }

    fn check_release(
        &self,
        caller: &Caller,
        id: LeaseId,
        executor: &mut dyn Executor,
    ) -> Result<(), Refusal> {
        let lease = self.lease_of(caller, id)?;
        if lease.stage() == Stage::Ending
            && let Some(reason) = lease.quarantine()
        {
            return Err(Refusal::Quarantined {
                lease: id,
                reason: reason.into(),
                will_pass: true,
            });
        }
        if lease.job.is_some()
            && !lease.must_kill_job()
            && let Some(processes) = executor.job_processes(id)?
        {
            return Err(Refusal::JobRunning {
                lease: id,
                processes,
            });
        }
        Ok(())
    }

    pub(super) fn on_disconnected(&mut self, client: ClientId, executor: &mut dyn Executor) {
        self.released.remove(&client);
        self.hints.set(client, Vec::new());
        while self
            .queue
            .remove_first(|waiter| waiter.request.caller.client == client)
            .is_some()
        {
            // Whatever was recalled for it is needed no longer.
            self.needs_recall_review = true;
        }
        let mut abandoned = Vec::new();
        for lease in self.leases.values_mut() {
            if let State::Ending(ending) = &mut lease.state {
                ending
                    .releasers
                    .retain(|releaser| releaser.client != client);
            }
            // Nobody would hear of a lease that is still starting, even a reserved one.
            if lease.kind.connection() == Some(client) || lease.waiting_client() == Some(client) {
                abandoned.push(lease.id);
            }
        }
        for id in abandoned {
            self.end(id, executor);
        }
    }

    /// Marks a lease and its spills as over. The work follows, since it is then due.
    pub(super) fn end(&mut self, id: LeaseId, executor: &mut dyn Executor) {
        let Some(lease) = self.leases.get_mut(&id) else {
            return;
        };
        lease.expires = None;
        let step = match lease.state {
            State::Ending(_) => return,
            State::Unseated { ref mut is_over } => {
                *is_over = true;
                return;
            }
            State::Attaching { client, deadline } => {
                self.reply(client, Err(Refusal::EndedEarly(id)), executor);
                EndStep::Attach { deadline }
            }
            State::Routing | State::Active { .. } => EndStep::Revoke { at: Duration::ZERO },
        };
        self.set_end_step(id, step);
        let spills = self.leases().filter(|lease| lease.spill_of == Some(id));
        for spill in spills.map(|lease| lease.id).collect::<Vec<_>>() {
            self.end(spill, executor);
        }
    }

    /// Lets a lease that ended during its attach go on ending.
    pub(super) fn stop_waiting_for_attach(&mut self, id: LeaseId) {
        if let Some(Ending {
            step: step @ EndStep::Attach { .. },
            ..
        }) = self.ending_mut(id)
        {
            *step = EndStep::Revoke { at: Duration::ZERO };
        }
    }

    /// Takes the next step of an ending, whose time has come.
    pub(super) fn continue_ending(
        &mut self,
        id: LeaseId,
        step: EndStep,
        executor: &mut dyn Executor,
    ) {
        let done = match step {
            EndStep::Attach { .. } | EndStep::Revoke { .. } => {
                // A save that fails is tried again, and must not keep a holder on its dies.
                let _ = self.save(executor);
                self.kill_and_revoke(id, executor.now() + UNBIND_LIMIT, executor)
            }
            EndStep::Kill { deadline, .. } => self.kill_and_revoke(id, deadline, executor),
            EndStep::Detach { .. } => return self.on_detach_overdue(id, executor),
        };
        if let Err(error) = done {
            self.retry_ending(id, &error, executor);
        }
    }

    /// The dies stay routed meanwhile, since a driver cleans up for a process that dies.
    fn kill_and_revoke(
        &mut self,
        id: LeaseId,
        deadline: Duration,
        executor: &mut dyn Executor,
    ) -> Result<()> {
        if self.lease(id).must_kill_job()
            && let Some(processes) = executor.kill_job(id)?
        {
            let now = executor.now();
            let is_late = now >= deadline;
            let at = now + if is_late { RETRY } else { KILL_POLL };
            self.set_end_step(id, EndStep::Kill { at, deadline });
            if is_late {
                self.quarantine(
                    id,
                    format!("SIGKILL has not ended {processes}"),
                    true,
                    executor,
                );
            }
            return Ok(());
        }
        executor.revoke(self, self.lease(id))?;
        self.set_end_step(
            id,
            EndStep::Detach {
                deadline: Some(executor.now() + UNBIND_LIMIT),
            },
        );
        match executor.detach(self, self.lease(id))? {
            Progress::Done => self.finish_ending(id, executor),
            Progress::UnderWay => Ok(()),
        }
    }

    fn on_detach_overdue(&mut self, id: LeaseId, executor: &mut dyn Executor) {
        let lease = self.lease(id);
        let suspicion = if lease.access == Access::Vfio {
            format!(
                "a VFIO descriptor or mapping of {} is still open",
                lease.holder
            )
        } else {
            "the driver's unbind has not returned, so something still holds the device".to_owned()
        };
        self.quarantine(id, suspicion, true, executor);
    }

    pub(super) fn on_detached(
        &mut self,
        id: LeaseId,
        detached: Result<()>,
        executor: &mut dyn Executor,
    ) {
        if let Some(Ending {
            step: EndStep::Detach { .. },
            ..
        }) = self.ending_mut(id)
            && let Err(error) = detached.and_then(|()| self.finish_ending(id, executor))
        {
            self.retry_ending(id, &error, executor);
        }
    }

    /// Frees the slots of a lease whose holder has no way left to its dies. If they will not park,
    /// the lease comes back as a raw one, to keep others out.
    fn finish_ending(&mut self, id: LeaseId, executor: &mut dyn Executor) -> Result<()> {
        let mut lease = self.remove(id);
        let mut seats = lease.seats.clone();
        seats.retain(|seat| !self.seating().idle().any(|idle| idle == seat));
        let saved = self.save(executor);
        if let Err(error) = self.park(&seats, executor) {
            lease.access = Access::Raw;
            lease.nodes.clear();
            lease.lingers = false;
            assert!(self.insert(lease), "nothing has taken its seats since");
            return Err(error);
        }

        log!(lease.log_level(), "ended {lease}");
        if let Err(error) = executor.forget(self, id) {
            warn!("lease {id}: {error:#}");
        }
        let warning = || format!("lease {id} has ended, but a restart may bring it back");
        let outcome = saved.map_err(|error| Refusal::from(error.context(warning())));
        if let State::Ending(ending) = lease.state {
            for releaser in ending.releasers {
                self.tell_releaser(releaser, outcome.clone(), executor);
            }
        }
        Ok(())
    }

    pub(super) fn retry_ending(&mut self, id: LeaseId, error: &Error, executor: &mut dyn Executor) {
        self.set_end_step(
            id,
            EndStep::Revoke {
                at: executor.now() + RETRY,
            },
        );
        self.quarantine(id, format!("{error:#}"), false, executor);
    }

    /// Notes why an ending lease keeps its slots, and tells those who are waiting for its release.
    pub(super) fn quarantine(
        &mut self,
        id: LeaseId,
        reason: String,
        will_pass: bool,
        executor: &mut dyn Executor,
    ) {
        let Some(ending) = self.ending_mut(id) else {
            return;
        };
        let refusal = Refusal::Quarantined {
            lease: id,
            reason: reason.clone(),
            will_pass,
        };
        if ending.quarantine.as_ref() != Some(&reason) {
            warn!("{refusal}");
        }
        ending.quarantine = Some(reason);
        if let EndStep::Detach { deadline } = &mut ending.step {
            *deadline = None;
        }
        for releaser in std::mem::take(&mut ending.releasers) {
            self.tell_releaser(releaser, Err(refusal.clone()), executor);
        }
        // A waiter that counted on these slots needs others.
        self.needs_recall_review = true;
    }

    fn tell_releaser(
        &mut self,
        releaser: Releaser,
        outcome: Result<(), Refusal>,
        executor: &mut dyn Executor,
    ) {
        match (outcome, releaser.next) {
            (Ok(()), Some(request)) => self.admitted.push_back(request),
            (outcome, _) => self.reply(releaser.client, outcome.map(|()| Reply::Done), executor),
        }
    }

    /// Begins a lease's ending, or moves it on.
    pub(super) fn set_end_step(&mut self, id: LeaseId, step: EndStep) {
        match &mut self.lease_mut(id).state {
            State::Ending(ending) => ending.step = step,
            state => {
                *state = State::Ending(Ending {
                    step,
                    quarantine: None,
                    releasers: Vec::new(),
                })
            }
        }
    }

    fn ending_mut(&mut self, id: LeaseId) -> Option<&mut Ending> {
        match &mut self.leases.get_mut(&id)?.state {
            State::Ending(ending) => Some(ending),
            _ => None,
        }
    }
}
