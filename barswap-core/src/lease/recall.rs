//! Kept leases, which their clients put down and pick up unseen, until they are recalled.

use std::collections::BTreeSet;

use log::warn;

use super::state::State;
use super::{Engine, Failure, Kind, Outcome, Task};
use crate::LeaseId;
use crate::schedule::{Lease, Stage};

impl Engine {
    pub(super) fn kept(&self) -> impl Iterator<Item = &Lease> {
        self.scheduler.leases().filter(|it| Kind::of(it) == Kind::Kept && it.stage == Stage::Active)
    }

    /// Recalls the kept leases that are in a waiter's way, and no others.
    pub(super) fn review_recalls(&mut self) {
        let has_news = std::mem::take(&mut self.should_review_recalls) || self.scheduler.has_news();
        if !has_news || self.kept().next().is_none() {
            return;
        }
        self.perform(Task::ReadFlags, |engine, flags| {
            let put_down = leases(flags);
            let recalls = engine.scheduler.recalls(engine.now, |id| put_down.contains(&id));
            let deadline = engine.now + engine.layout().config().recall();
            for (id, state) in &mut engine.states {
                if let State::Held { recalled_until: until } = state {
                    *until = recalls.firm.contains(id).then_some(until.unwrap_or(deadline));
                }
            }
            engine.perform(Task::Recall(recalls), |engine, taken| {
                leases(taken).into_iter().for_each(|id| engine.end(id));
            });
        });
    }

    pub(super) fn on_recall_overdue(&mut self, id: LeaseId) {
        let limit = self.layout().config().recall().as_millis();
        warn!("lease {id} was recalled {limit} ms ago, and is still in use");
        self.end(id);
    }
}

/// In doubt, every kept lease is in use.
fn leases(outcome: Result<Outcome, Failure>) -> BTreeSet<LeaseId> {
    if let Ok(Outcome::Leases(leases)) = outcome { leases } else { BTreeSet::new() }
}
