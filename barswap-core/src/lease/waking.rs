//! Jobs that are parked in their sleep, and what gives them a turn again.

use super::state::{Rest, State};
use super::{Answer, Caller, Engine, Outcome, Task};
use crate::LeaseId;

impl Engine {
    pub(super) fn next_dozing(&self) -> Option<LeaseId> {
        self.states
            .iter()
            .find(|(_, state)| matches!(state, State::Parked(Rest::Dozing)))
            .map(|(&id, _)| id)
    }

    pub(super) fn watch_sleep(&mut self, id: LeaseId) {
        self.perform(Task::Watch(id), move |engine, watched| {
            let Ok(Outcome::Sleeps { until, is_watched }) = watched else {
                return engine.on_woken(id);
            };
            let jobs = engine.accounts.len();
            let look_at = engine.now + engine.pace.between_looks(is_watched, jobs);
            let is_look = until.is_none_or(|until| until > look_at);
            let until = until.map_or(look_at, |until| until.min(look_at));
            engine.enter(id, State::Parked(Rest::Asleep { until, is_look }));
        });
    }

    pub(super) fn on_wake(&mut self, caller: &Caller, id: LeaseId) {
        let found = self.lease_of(caller, id).map(|_| Answer::Done);
        if found.is_ok() {
            self.on_woken(id);
        }
        self.answer(caller.client, found);
    }

    pub(super) fn on_woken(&mut self, id: LeaseId) {
        match self.states.get_mut(&id) {
            Some(State::Freezing { exit, .. } | State::Securing { exit }) => exit.is_asleep = false,
            Some(State::Parked(Rest::Dozing | Rest::Asleep { .. })) => {
                self.scheduler.move_up(id);
                self.ask_for_turn(id);
            }
            _ => {}
        }
    }

    pub(super) fn on_rest_over(&mut self, id: LeaseId, rest: Rest) {
        match rest {
            Rest::Asleep { is_look: false, .. } => self.on_woken(id),
            // It probably has nothing to do, so it passes nobody.
            _ => {
                self.scheduler.move_back(id);
                self.accounts.entry(id).and_modify(|account| {
                    account.looks += u64::from(matches!(rest, Rest::Asleep { .. }))
                });
                self.ask_for_turn(id);
            }
        }
    }

    fn ask_for_turn(&mut self, id: LeaseId) {
        self.enter(id, State::Parked(Rest::Waiting));
        self.look_for_rivals();
    }
}
