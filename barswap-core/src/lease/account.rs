//! How a shared job's time has been spent.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::state::{Rest, State};
use crate::LeaseId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    /// It has nothing to do.
    Asleep,
    /// It has, and another job has its slots.
    Waiting,
    #[default]
    Running,
}

/// Since the job joined its lease, or the daemon started.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Account {
    /// A job that has its slots counts as running: the engine does not look at it unless it must.
    pub activity: Activity,
    /// When that began.
    pub since: Duration,
    pub running: Duration,
    pub waiting: Duration,
    pub asleep: Duration,
    /// The times that it has got its slots back.
    pub turns: u64,
    /// The turns that it was given only in case it had work.
    pub looks: u64,
}

impl Account {
    fn up_to(mut self, now: Duration) -> Self {
        *match self.activity {
            Activity::Asleep => &mut self.asleep,
            Activity::Waiting => &mut self.waiting,
            Activity::Running => &mut self.running,
        } += now.saturating_sub(self.since);
        self
    }
}

impl Engine {
    /// `None` unless it is a shared job's, and in use.
    pub fn account(&self, id: LeaseId, now: Duration) -> Option<Account> {
        Some(self.accounts.get(&id)?.up_to(now))
    }

    pub(super) fn note_activity(&mut self, id: LeaseId, state: &State) {
        let activity = match state {
            State::Parked(Rest::Dozing | Rest::Asleep { .. }) => Activity::Asleep,
            State::Parked(_) | State::Stuck { .. } | State::Thawing { .. } => Activity::Waiting,
            State::Running { .. } | State::Freezing { .. } | State::Securing { .. } => {
                Activity::Running
            }
            _ => {
                self.accounts.remove(&id);
                return;
            }
        };
        let account = self.accounts.entry(id).or_insert(Account {
            activity,
            since: self.now,
            ..Account::default()
        });
        if account.activity != activity {
            *account = Account { activity, since: self.now, ..account.up_to(self.now) };
            account.turns += u64::from(activity == Activity::Running);
        }
    }
}
