//! Which kept leases must go for the waiters to be served.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Duration;

use super::{LOOKAHEAD, Lease, Scheduler, Stage};
use crate::LeaseId;
use crate::layout::Seat;
use crate::seating::need::Need;
use crate::seating::search::{Budget, Stop, each_seating};

/// Kept leases that are in a waiter's way.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recalls {
    /// For requests that wait.
    pub firm: BTreeSet<LeaseId>,
    /// For requests that do not, and so are no reason to disturb a lease that is in use.
    pub if_idle: BTreeSet<LeaseId>,
}

impl Scheduler {
    /// Whether the queue or the leases have changed since the queue was last tried.
    pub fn has_news(&self) -> bool {
        !self.settled
    }

    /// Ask before [`Scheduler::next_action`], which refuses the requests that do not wait.
    pub fn recalls(&self, now: Duration, is_idle: impl Fn(LeaseId) -> bool) -> Recalls {
        let mut kept: Vec<_> = self.leases().filter(|lease| is_recallable(lease)).collect();
        // The first have the best chance to stay: those in use, and then the newest.
        kept.sort_by_cached_key(|lease| (is_idle(lease.id), std::cmp::Reverse(lease.id)));
        let mut recalls = Recalls::default();
        let mut seen = Vec::new();
        let budget = Budget::full();
        for waiter in self.queue.waiters().iter().take(LOOKAHEAD) {
            let (need, waits) = (&waiter.request.need, waiter.gives_up.is_none_or(|at| at > now));
            if !seen.contains(&(need, waits)) {
                seen.push((need, waits));
                let blockers = self.blockers(need, &kept, &budget);
                if waits {
                    recalls.firm.extend(blockers);
                } else if blockers.iter().all(|&lease| is_idle(lease)) {
                    recalls.if_idle.extend(blockers);
                }
            }
        }
        recalls
    }

    /// None if other leases shut the request out anyway. In doubt a kept lease is in the way.
    fn blockers(&self, need: &Need, kept: &[&Lease], budget: &Budget) -> Vec<LeaseId> {
        let goes_with_kept = |lease: &Lease| kept.iter().any(|own| lease.is_or_spills(own.id));
        let firm = self.leases().filter(|it| !(goes_with_kept(it) || it.is_leaving()));
        let mut staying: Vec<_> = firm.flat_map(|lease| &lease.seats).copied().collect();
        let is_shut_out = |staying: &[Seat]| !self.could_seat(need, staying, budget);
        if is_shut_out(&staying) {
            return Vec::new();
        }
        let blocks = |kept: &&&Lease| {
            let before = staying.len();
            let own = self.leases().filter(|lease| lease.is_or_spills(kept.id));
            staying.extend(own.flat_map(|lease| &lease.seats));
            // The kernel places one lease's dies at a time.
            let blocks = self.layout.is_by_kernel() || is_shut_out(&staying);
            staying.truncate(if blocks { before } else { staying.len() });
            blocks
        };
        kept.iter().filter(blocks).map(|lease| lease.id).collect()
    }

    fn could_seat(&self, need: &Need, taken: &[Seat], budget: &Budget) -> bool {
        let stop = |_: &[Seat]| ControlFlow::Break(Stop::Visitor);
        let outcome = each_seating(&self.layout, need, taken, &BTreeSet::new(), budget, stop);
        outcome == ControlFlow::Break(Stop::Visitor)
    }
}

fn is_recallable(lease: &Lease) -> bool {
    lease.kept && lease.stage == Stage::Active
}
