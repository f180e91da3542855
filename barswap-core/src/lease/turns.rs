//! Turns of shared leases: look, freeze, confirm, secure, park; then route, thaw.
//!
//! | A job that is | Gets |
//! |---|---|
//! | asleep | no turn. It keeps its slots until they are wanted. |
//! | woken | the next turn |
//! | running, with no rival awake | the slots |
//! | running, with a rival awake | a slice |

use std::time::Duration;

use log::error;

use super::pace::Pace;
use super::state::{EndStep, Rest, State, TurnExit};
use super::{Engine, Failure, Outcome, RETRY, Task};
use crate::LeaseId;

/// How long a job may take to freeze, and its keeper to answer.
const FREEZE_LIMIT: Duration = Duration::from_secs(1);

impl Engine {
    /// The scheduler has routed a parked lease. Makes the hardware follow, and lets its job run.
    pub(super) fn begin_turn(&mut self, id: LeaseId) {
        let began = self.change_began.take();
        match self.states[&id] {
            State::Granted { client } => self.start(client, id),
            State::Ending { .. } => self.go_on_ending(id, EndStep::Parked),
            _ => self.route(id, move |engine, routed| match routed {
                Ok(()) => {
                    began.inspect(|&began| {
                        engine.pace.note_change(engine.now.saturating_sub(began))
                    });
                    engine.thaw(id, Duration::ZERO);
                }
                // Its job stays frozen, and the others go on.
                Err(failure) => {
                    error!("lease {id} misses its turn: {failure}");
                    engine.park_turn(id, Rest::Failed { until: engine.now + RETRY }, Self::stick);
                }
            }),
        }
    }

    /// Lets a routed job run, for at least `undisturbed`.
    pub(super) fn thaw(&mut self, id: LeaseId, undisturbed: Duration) {
        self.enter(id, State::Thawing { retry_at: self.now + RETRY });
        self.perform(Task::Thaw(id), move |engine, thawed| {
            if let Err(failure) = thawed {
                return engine.quarantine(id, failure.to_string(), false);
            }
            let is_wanted = !undisturbed.is_zero() || engine.scheduler.has_rival(id);
            let look_at =
                is_wanted.then_some(engine.now + undisturbed.max(engine.pace.between_checks()));
            engine.enter(id, State::Running { since: engine.now, look_at });
        });
    }

    /// Has every running lease that a parked one is waiting for look at its turn.
    pub(super) fn look_for_rivals(&mut self) {
        for (&id, state) in &mut self.states {
            if let State::Running { look_at: look_at @ None, .. } = state
                && self.scheduler.has_rival(id)
            {
                *look_at = Some(Duration::ZERO);
            }
        }
    }

    /// Begins to end a running lease's turn, if it is wanted and it sleeps or has had its slice.
    pub(super) fn watch_turn(&mut self, id: LeaseId, since: Duration) {
        if !self.scheduler.has_rival(id) {
            self.scheduler.update(id, |lease| lease.quarantine = None);
            return self.enter(id, State::Running { since, look_at: None });
        }
        let began = self.now;
        self.perform(Task::CheckWork(id), move |engine, work| {
            let (now, slice_end) = (engine.now, since + engine.pace.slice());
            let is_asleep = work == Ok(Outcome::Asleep);
            if !is_asleep && now < slice_end {
                let look_at = Some(slice_end.min(now + engine.pace.between_checks()));
                return engine.enter(id, State::Running { since, look_at });
            }
            engine.change_began = Some(began);
            let exit = TurnExit { until: now + FREEZE_LIMIT, is_asleep };
            engine.enter(id, State::Freezing { exit, look_at: Duration::ZERO, is_secured: false });
            engine.perform(Task::Freeze(id), move |engine, told| {
                told.err().inspect(|failure| engine.run_on(id, failure));
            });
        });
    }

    /// Parks a lease once its job is frozen and its descriptors are secured.
    pub(super) fn go_on_parking(
        &mut self,
        id: LeaseId,
        seen: Result<Outcome, Failure>,
        exit: TurnExit,
        is_secured: bool,
    ) {
        match seen {
            Ok(Outcome::Frozen) if is_secured || self.lease(id).nodes.is_empty() => {
                let rest = if exit.is_asleep { Rest::Dozing } else { Rest::Waiting };
                self.park_turn(id, rest, Self::take_turn_back);
            }
            Ok(Outcome::Frozen) => {
                self.enter(id, State::Securing { exit });
                self.perform(Task::Secure(id), move |engine, asked| {
                    asked.err().inspect(|failure| engine.on_secured(id, Err(failure.clone())));
                });
            }
            Ok(_) if self.now < exit.until => {
                let look_at = self.now + Pace::freeze_poll(self.now + FREEZE_LIMIT - exit.until);
                self.enter(id, State::Freezing { exit, look_at, is_secured: false });
            }
            Ok(_) => {
                let cause = "its job will not freeze: a process is stuck in a system call";
                self.run_on(id, &Failure(cause.into()));
            }
            Err(failure) => self.run_on(id, &failure),
        }
    }

    pub(super) fn on_secured(&mut self, id: LeaseId, secured: Result<(), Failure>) {
        let Some(&State::Securing { exit }) = self.states.get(&id) else { return };
        match secured {
            // One more look follows. A process that was killed before the keeper reached it counts
            // as running until it has closed everything.
            Ok(()) => {
                self.enter(id, State::Freezing { exit, look_at: Duration::ZERO, is_secured: true });
            }
            Err(failure) => self.run_on(id, &failure.within("it cannot be parked")),
        }
    }

    /// A turn that cannot be ended goes on.
    fn run_on(&mut self, id: LeaseId, failure: &Failure) {
        self.change_began = None;
        self.quarantine(id, failure.to_string(), false);
        self.thaw(id, RETRY);
    }

    /// Parks a frozen lease. If that fails it has its seats again, and `otherwise` follows.
    fn park_turn(&mut self, id: LeaseId, rest: Rest, otherwise: fn(&mut Self, LeaseId, &Failure)) {
        self.scheduler.end_turn(id);
        self.enter(id, State::Parked(rest));
        self.park(self.lease(id).seats.clone(), move |engine, parked| match parked {
            Ok(()) => {
                engine.scheduler.update(id, |lease| lease.quarantine = None);
                engine.look_for_rivals();
            }
            Err(failure) => {
                assert!(engine.scheduler.begin_turn(id), "nothing has taken its seats since");
                otherwise(engine, id, &failure);
            }
        });
    }

    /// The writes that failed may have cut it off in part, so it is routed again before it runs.
    fn take_turn_back(&mut self, id: LeaseId, failure: &Failure) {
        self.stick(id, failure);
        self.route(id, move |engine, routed| {
            if routed.is_ok() {
                engine.thaw(id, RETRY);
            }
        });
    }

    fn stick(&mut self, id: LeaseId, failure: &Failure) {
        self.change_began = None;
        self.enter(id, State::Stuck { retry_at: self.now + RETRY });
        self.quarantine(id, failure.to_string(), false);
    }
}
