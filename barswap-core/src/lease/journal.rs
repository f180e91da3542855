//! What a restart needs to know of the leases, and what it makes of that.

use std::time::Duration;

use log::{error, info};

use super::routes::Then;
use super::state::{Rest, State};
use super::{Engine, Outcome, RETRY, Task};
use crate::schedule::{Lease, Stage, Tenure};
use crate::seating::need::Access;

#[derive(Debug, thiserror::Error)]
#[error("the journal's {0} does not fit; reboot")]
pub struct Misfit(pub Box<Lease>);

/// Whether a journalled lease goes on, or at least needs more than a swap to end.
pub fn outlives_the_daemon(lease: &Lease) -> bool {
    match lease.stage {
        Stage::Granted => false,
        _ if lease.mode.access != Access::Raw || lease.tenure == Tenure::Job => true,
        stage => stage == Stage::Active && lease.tenure == Tenure::Reserved,
    }
}

impl Engine {
    /// The leases that a restart must find. It revokes the windows of every other die, and parks it.
    pub fn journalled(&self) -> impl Iterator<Item = &Lease> {
        let is_over = |lease: &Lease| {
            lease.stage == Stage::Ending && lease.mode.access == Access::Raw && !lease.is_doomed
        };
        self.scheduler.leases().filter(move |lease| outlives_the_daemon(lease) && !is_over(lease))
    }

    /// Takes up the leases that [outlived](outlives_the_daemon) an earlier engine, before any
    /// event. Turns are not journalled, so each comes with what its job is: `Frozen` if it may be
    /// parked, and otherwise `Running` or `Empty`.
    ///
    /// # Errors
    /// If a lease's seats are not in this layout, or are taken.
    pub fn take_up(
        &mut self,
        mut leases: Vec<(Lease, Outcome)>,
        now: Duration,
    ) -> Result<(), Misfit> {
        self.now = now;
        let is_over = |(lease, job): &(Lease, Outcome)| {
            let is_tied = matches!(lease.tenure, Tenure::Connection(_));
            is_tied || lease.stage != Stage::Active || *job == Outcome::Empty
        };
        // If the journal was behind, one that is over may have given its turn to another.
        leases.sort_by_key(is_over);
        let mut over = Vec::new();
        for (is_over, (mut lease, job)) in leases.into_iter().map(|it| (is_over(&it), it)) {
            let (id, is_shared) = (lease.id, lease.mode.shared);
            // Connections are numbered afresh, and this one is nobody's.
            if let Tenure::Connection(_) = lease.tenure {
                lease.tenure = Tenure::Reserved;
            }
            lease.quarantine = None;
            let is_frozen = is_shared && job == Outcome::Frozen;
            let state = if !is_frozen && self.scheduler.reinstate(lease.clone()) {
                // The last daemon may have died while freezing it.
                let thawing = State::Thawing { retry_at: Duration::ZERO };
                if is_shared { thawing } else { State::Held { recalled_until: None } }
            } else if is_shared
                && (is_frozen || is_over)
                && self.scheduler.reinstate_parked(lease.clone())
            {
                State::Parked(Rest::Waiting)
            } else {
                return Err(Misfit(lease.into()));
            };
            self.enter(id, state);
            if is_over {
                over.push(id);
            }
        }
        over.extend(self.states.keys().filter(|&&id| self.has_lost_its_base(id)));
        over.into_iter().for_each(|id| self.end(id));
        Ok(())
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
