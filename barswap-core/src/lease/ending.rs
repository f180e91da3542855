//! Ending a lease. Its slots are freed only when its holder has lost every way to its dies.

use std::time::Duration;

use log::{log, warn};

use super::starting::log_level;
use super::state::{EndStep, Releaser, State};
use super::{Answer, Caller, Denial, Engine, Failure, Outcome, RETRY, Task};
use crate::LeaseId;
use crate::schedule::{Request, Stage, Tenure};
use crate::seating::need::Access;

/// How long a kill or an unbind may take before the slots count as quarantined.
const UNBIND_LIMIT: Duration = Duration::from_secs(5);
const KILL_POLL: Duration = Duration::from_millis(10);
const NOW: Duration = Duration::ZERO;

impl Engine {
    /// Whether a lease is ending, with nothing known to hold that up.
    pub fn has_endings_under_way(&self) -> bool {
        self.scheduler.leases().any(|it| it.stage == Stage::Ending && it.quarantine.is_none())
    }

    /// Ends a lease for a client, who then hears so or asks for `next`.
    pub(super) fn release(&mut self, caller: Caller, id: LeaseId, next: Option<Request>) {
        let client = caller.client;
        let lease = match self.lease_of(&caller, id) {
            Ok(lease) => lease,
            Err(denial) => return self.answer(client, Err(denial)),
        };
        let releaser = Releaser { caller, next };
        match (lease.stage, &lease.quarantine) {
            (Stage::Ending, Some(reason)) => {
                let denial =
                    Denial::Quarantined { lease: id, reason: reason.clone(), will_pass: true };
                self.answer(client, Err(denial));
            }
            _ if lease.tenure != Tenure::Job || lease.is_doomed => self.end_for(id, releaser),
            _ => self.perform(Task::ListJob(id), move |engine, listed| match listed {
                Ok(Outcome::Processes(processes)) => {
                    engine.answer(client, Err(Denial::JobRunning { lease: id, processes }));
                }
                Ok(_) => engine.end_for(id, releaser),
                Err(failure) => engine.answer(client, Err(failure.into())),
            }),
        }
    }

    pub(super) fn force_release(&mut self, caller: Caller, id: LeaseId) {
        if self.lease_of(&caller, id).is_ok() {
            self.doom(id, &format!("{} has released it by force", caller.holder));
        }
        self.release(caller, id, None);
    }

    fn end_for(&mut self, id: LeaseId, releaser: Releaser) {
        if releaser.next.is_some() {
            self.released.insert(releaser.caller.client, id);
        }
        self.end(id);
        match self.states.get_mut(&id) {
            Some(State::Ending { releasers, .. }) => releasers.push(releaser),
            _ => self.tell(releaser, Ok(())),
        }
    }

    /// Marks a lease and its overflow tiers as over. The work follows at its deadline.
    pub(super) fn end(&mut self, id: LeaseId) {
        let Some(state) = self.states.get(&id) else { return };
        let step = match *state {
            State::Ending { .. } => return,
            State::Unseated { .. } => return self.enter(id, State::Unseated { is_over: true }),
            State::Granted { client } => {
                self.answer(client, Err(Denial::EndedEarly(id)));
                return self.drop_unused(id);
            }
            State::Attaching { client, until } => {
                self.answer(client, Err(Denial::EndedEarly(id)));
                EndStep::Attaching { until }
            }
            _ => EndStep::Revoking { at: NOW },
        };
        self.scheduler.update(id, |lease| (lease.expires, lease.quarantine) = (None, None));
        self.enter_end_step(id, step);
        let tiers = self.scheduler.leases().filter(|lease| lease.spill_of == Some(id));
        tiers.map(|tier| tier.id).collect::<Vec<_>>().into_iter().for_each(|tier| self.end(tier));
    }

    /// Nothing was done for it, so there is nothing to undo, and a driver there is not ours.
    pub(super) fn drop_unused(&mut self, id: LeaseId) {
        self.scheduler.end(id);
        self.states.remove(&id);
    }

    pub(super) fn enter_end_step(&mut self, id: LeaseId, step: EndStep) {
        let releasers = self.take_releasers(id);
        self.enter(id, State::Ending { step, releasers });
    }

    pub(super) fn go_on_ending(&mut self, id: LeaseId, step: EndStep) {
        match step {
            // A journal that fails is tried again, and must not keep a holder on its dies.
            EndStep::Attaching { .. } | EndStep::Revoking { .. } => {
                self.save(move |engine, _| match engine.lease(id).is_doomed {
                    true => engine.kill(id, engine.now + UNBIND_LIMIT),
                    false => engine.revoke(id),
                });
            }
            EndStep::Killing { until, .. } => self.kill(id, until),
            EndStep::Detaching { .. } => {
                let lease = self.lease(id);
                let suspicion = match lease.access {
                    Access::Vfio => {
                        format!("a VFIO descriptor or mapping of {} is still open", lease.holder)
                    }
                    _ => {
                        "the driver's unbind has not returned, so something still holds the device"
                            .to_owned()
                    }
                };
                self.quarantine(id, suspicion, true);
            }
        }
    }

    /// Its dies stay routed meanwhile, since a driver cleans up for a process that dies.
    fn kill(&mut self, id: LeaseId, until: Duration) {
        self.perform(Task::Kill(id), move |engine, left| match left {
            Ok(Outcome::Processes(processes)) => {
                let is_late = engine.now >= until;
                let at = engine.now + if is_late { RETRY } else { KILL_POLL };
                engine.enter_end_step(id, EndStep::Killing { at, until });
                if is_late {
                    engine.quarantine(id, format!("SIGKILL has not ended {processes}"), true);
                }
            }
            Ok(_) => engine.revoke(id),
            Err(failure) => engine.end_again_later(id, &failure),
        });
    }

    fn revoke(&mut self, id: LeaseId) {
        self.perform(Task::Revoke(id), move |engine, revoked| {
            let until = Some(engine.now + UNBIND_LIMIT);
            engine.enter_end_step(id, EndStep::Detaching { until });
            if let Err(failure) = revoked {
                return engine.on_detached(id, Err(failure));
            }
            engine.perform(Task::Detach(id), move |engine, outcome| match outcome {
                Ok(Outcome::Underway) => {}
                outcome => engine.on_detached(id, outcome.map(drop)),
            });
        });
    }

    pub(super) fn on_detached(&mut self, id: LeaseId, outcome: Result<(), Failure>) {
        if !self.is_detaching(id) {
            return;
        }
        if let Err(failure) = outcome {
            return self.end_again_later(id, &failure);
        }
        let Some(mut lease) = self.scheduler.end(id) else { return };
        let releasers = self.take_releasers(id);
        self.states.remove(&id);
        let mut seats = lease.seats.clone();
        seats.retain(|seat| !self.scheduler.seating().idle().any(|idle| idle == seat));
        self.save(move |engine, saved| {
            engine.park(seats, move |engine, parked| {
                if let Err(failure) = parked {
                    (lease.access, lease.nodes, lease.lingers) = (Access::Raw, Vec::new(), false);
                    assert!(engine.scheduler.reinstate(lease), "nothing has taken its seats since");
                    engine.enter(
                        id,
                        State::Ending { step: EndStep::Revoking { at: NOW }, releasers },
                    );
                    return engine.end_again_later(id, &failure);
                }
                log!(log_level(&lease), "ended {lease}");
                let saved = saved.map_err(|failure| {
                    failure.within(format!("lease {id} has ended, but a restart may bring it back"))
                });
                engine.perform(Task::Forget(id), move |engine, cleared| {
                    cleared.err().inspect(|failure| warn!("lease {id}: {failure}"));
                    releasers.into_iter().for_each(|it| engine.tell(it, saved.clone()));
                });
            });
        });
    }

    pub(super) fn end_again_later(&mut self, id: LeaseId, failure: &Failure) {
        self.enter_end_step(id, EndStep::Revoking { at: self.now + RETRY });
        self.quarantine(id, failure.to_string(), false);
    }

    /// Notes why a lease keeps its slots, and tells those who are waiting for its release.
    pub(super) fn quarantine(&mut self, id: LeaseId, reason: String, will_pass: bool) {
        let Some(lease) = self.scheduler.lease(id) else { return };
        let denial = Denial::Quarantined { lease: id, reason: reason.clone(), will_pass };
        if lease.quarantine.as_ref() != Some(&reason) {
            warn!("{denial}");
        }
        self.scheduler.update(id, |lease| lease.quarantine = Some(reason));
        for releaser in self.take_releasers(id) {
            self.answer(releaser.caller.client, Err(denial.clone()));
        }
        if self.is_detaching(id) {
            self.enter_end_step(id, EndStep::Detaching { until: None });
        }
    }

    fn is_detaching(&self, id: LeaseId) -> bool {
        matches!(self.states.get(&id), Some(State::Ending { step: EndStep::Detaching { .. }, .. }))
    }

    fn take_releasers(&mut self, id: LeaseId) -> Vec<Releaser> {
        match self.states.get_mut(&id) {
            Some(State::Ending { releasers, .. }) => std::mem::take(releasers),
            _ => Vec::new(),
        }
    }

    fn tell(&mut self, Releaser { caller, next }: Releaser, ended: Result<(), Failure>) {
        match (ended, next) {
            (Ok(()), Some(request)) => self.arrivals.push_back((caller, request)),
            (Ok(()), None) => self.answer(caller.client, Ok(Answer::Done)),
            (Err(failure), _) => self.answer(caller.client, Err(failure.into())),
        }
    }
}
