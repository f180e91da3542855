//! What a restart needs to know of the leases, and what it makes of that.

use std::time::Duration;

use log::{error, info};

use super::routes::Then;
use super::state::State;
use super::{Engine, Failure, Outcome, RETRY, Task};
use crate::LeaseId;
use crate::schedule::{Lease, Stage, Tenure};
use crate::seating::need::Access;

#[derive(Debug, thiserror::Error)]
#[error("the journal's {0} does not fit; reboot")]
pub struct Misfit(pub Box<Lease>);

/// Whether a journalled lease goes on, or at least needs more than a swap to end.
pub fn outlives_the_daemon(lease: &Lease) -> bool {
    match lease.stage {
        Stage::Granted => false,
        _ if lease.access != Access::Raw || lease.tenure == Tenure::Job => true,
        stage => stage == Stage::Active && lease.tenure == Tenure::Reserved,
    }
}

impl Engine {
    /// The leases that a restart must find. It revokes the windows of every other die, and parks it.
    pub fn journalled(&self) -> impl Iterator<Item = &Lease> {
        let is_over = |lease: &Lease| {
            lease.stage == Stage::Ending && lease.access == Access::Raw && !lease.is_doomed
        };
        self.scheduler.leases().filter(move |lease| outlives_the_daemon(lease) && !is_over(lease))
    }

    /// Takes up the leases that [outlived](outlives_the_daemon) an earlier engine, before any
    /// event. Each comes with what its job is: `Running` or `Empty`. One whose slots an earlier one
    /// in the list has waits for them.
    ///
    /// # Errors
    /// If a lease's seats are not in this layout.
    pub fn take_up(&mut self, leases: Vec<(Lease, Outcome)>, now: Duration) -> Result<(), Misfit> {
        self.now = now;
        let mut over = Vec::new();
        for (mut lease, job) in leases {
            let is_tied = matches!(lease.tenure, Tenure::Connection(_));
            if is_tied || lease.stage != Stage::Active || job == Outcome::Empty {
                over.push(lease.id);
            }
            // Connections are numbered afresh, and this one is nobody's.
            if is_tied {
                lease.tenure = Tenure::Reserved;
            }
            lease.quarantine = None;
            if self.scheduler.reinstate(lease.clone()) {
                self.enter(lease.id, State::Held { recalled_until: None });
                continue;
            }
            lease.quarantine = Some("it is parked until the leases in its slots have ended".into());
            if !self.scheduler.reinstate_unseated(lease.clone()) {
                return Err(Misfit(lease.into()));
            }
            self.enter(lease.id, State::Unseated { is_over: false });
        }
        over.extend(self.states.keys().filter(|&&id| self.has_lost_its_base(id)));
        over.into_iter().for_each(|id| self.end(id));
        Ok(())
    }

    /// Lets a lease that was unseated go on, now that the scheduler has given it its slots.
    pub(super) fn on_seated(&mut self, id: LeaseId) {
        let is_over = self.lease(id).stage == Stage::Ending;
        let go_on = move |engine: &mut Self, handed_over: Result<(), Failure>| {
            engine.scheduler.update(id, |lease| lease.quarantine = None);
            engine.enter(id, State::Held { recalled_until: None });
            if let Err(failure) = handed_over {
                engine.doom(id, &failure.to_string());
            } else if !is_over {
                return;
            }
            engine.end(id);
        };
        self.route(id, move |engine, routed| match routed {
            Ok(()) => {
                engine.perform(Task::HandOver(id), move |engine, it| go_on(engine, it.map(drop)))
            }
            failed => go_on(engine, failed),
        });
    }

    /// A save that fails is tried again until one works.
    pub(super) fn save(&mut self, then: impl Then) {
        self.perform(Task::Save, move |engine, saved| {
            let retry_at = saved.is_err().then_some(engine.now + RETRY);
            match (&saved, std::mem::replace(&mut engine.save_at, retry_at)) {
                (Err(failure), None) => error!("{failure}; trying again every second"),
                (Ok(_), Some(_)) => info!("the journal is up to date again"),
                _ => {}
            }
            then(engine, saved.map(drop));
        });
    }
}
