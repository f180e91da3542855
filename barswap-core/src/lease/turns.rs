//! Turns of shared leases: freeze, confirm, secure, park; then route, thaw.

use std::time::Duration;

use log::error;

use super::state::{EndStep, State, TurnExit};
use super::{Engine, Failure, Outcome, RETRY, Task};
use crate::LeaseId;

/// How long a job may take to freeze, and its keeper to answer.
const FREEZE_LIMIT: Duration = Duration::from_secs(1);
/// The kernel reports a freeze at most every 10 ms, which is too late.
const FREEZE_POLL: Duration = Duration::from_micros(300);
/// How often a job whose slots are wanted is checked for having nothing to do.
const IDLE_POLL: Duration = Duration::from_millis(2);

impl Engine {
    /// The scheduler has routed a parked lease. Makes the hardware follow, and lets its job run.
    pub(super) fn begin_turn(&mut self, id: LeaseId) {
        match self.states[&id] {
            State::Granted { client } => self.start(client, id),
            State::Ending { .. } => self.go_on_ending(id, EndStep::Parked),
            _ => self.route(id, move |engine, routed| match routed {
                Ok(()) => engine.thaw(id, IDLE_POLL),
                // Its job stays frozen, and the others go on.
                Err(failure) => {
                    error!("lease {id} misses its turn: {failure}");
                    engine.park_turn(id, Some(engine.now + RETRY), Self::stick);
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
            // A slice counts from the freeze that made room for it, so that a round takes the same
            // time however slow the swaps are. A third of it at least is the job's.
            let (now, slice) = (engine.now, engine.layout().config().slice());
            let since = engine.last_freeze.max(now.saturating_sub(slice * 2 / 3));
            engine.enter(
                id,
                State::Running { since, look_at: Some(now + undisturbed.max(IDLE_POLL)) },
            );
        });
    }

    /// Has every running lease that a parked one is waiting for look at its turn.
    pub(super) fn look_for_rivals(&mut self) {
        let slice = self.layout().config().slice();
        for (&id, state) in &mut self.states {
            if let State::Running { since, look_at: look_at @ None } = state
                && self.scheduler.has_rival(id)
            {
                *look_at = Some((*since + slice).min(self.now + IDLE_POLL));
            }
        }
    }

    /// Begins to end a running lease's turn, if it is wanted and the time has come.
    pub(super) fn watch_turn(&mut self, id: LeaseId, since: Duration) {
        if !self.scheduler.has_rival(id) {
            self.scheduler.update(id, |lease| lease.quarantine = None);
            return self.enter(id, State::Running { since, look_at: None });
        }
        self.perform(Task::CheckWork(id), move |engine, work| {
            let (now, slice) = (engine.now, engine.layout().config().slice());
            let is_busy = work != Ok(Outcome::Asleep);
            if is_busy && now < since + slice {
                let look_at = Some((since + slice).min(now + IDLE_POLL));
                return engine.enter(id, State::Running { since, look_at });
            }
            // Nothing tells when a frozen job would wake. Asking it again at once would spend the
            // time that it gave up on swaps, so it sits out the rest of the round.
            let jobs = engine.scheduler.leases().filter(|lease| lease.mode.shared).count();
            let round = slice * u32::try_from(jobs).unwrap_or(u32::MAX);
            let rests_until = (!is_busy).then_some(since + round);
            let exit = TurnExit { until: now + FREEZE_LIMIT, rests_until };
            engine.last_freeze = now;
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
                self.park_turn(id, exit.rests_until, Self::take_turn_back);
            }
            Ok(Outcome::Frozen) => {
                self.enter(id, State::Securing { exit });
                self.perform(Task::Secure(id), move |engine, asked| {
                    asked.err().inspect(|failure| engine.on_secured(id, Err(failure.clone())));
                });
            }
            Ok(_) if self.now < exit.until => {
                let look_at = self.now + FREEZE_POLL;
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
            Err(failure) => self.run_on(id, &failure.within("its descriptors cannot be kept")),
        }
    }

    /// A turn that cannot be ended goes on.
    fn run_on(&mut self, id: LeaseId, failure: &Failure) {
        self.quarantine(id, failure.to_string(), false);
        self.thaw(id, RETRY);
    }

    /// Parks a frozen lease. If that fails it has its seats again, and `otherwise` follows.
    fn park_turn(
        &mut self,
        id: LeaseId,
        rests_until: Option<Duration>,
        otherwise: fn(&mut Self, LeaseId, &Failure),
    ) {
        self.scheduler.end_turn(id);
        self.enter(id, State::Parked { rests_until });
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
        self.enter(id, State::Stuck { retry_at: self.now + RETRY });
        self.quarantine(id, failure.to_string(), false);
    }

    pub(super) fn ask_for_turn(&mut self, id: LeaseId) {
        self.enter(id, State::Parked { rests_until: None });
        self.look_for_rivals();
    }

    /// A rest was reckoned for a round that had one more job, which may have been the only rival.
    pub(super) fn end_all_rests(&mut self) {
        let resting = self.states.iter().filter(|(_, state)| state.is_resting());
        resting
            .map(|(&id, _)| id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.ask_for_turn(id));
    }
}
