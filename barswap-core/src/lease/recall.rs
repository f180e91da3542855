//! Kept leases, which their clients put down and pick up unseen, until they are recalled.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use barswap_protocol::{LeaseId, Stage};
use log::warn;

use super::record::State;
use super::{Engine, Executor, LOOKAHEAD, Lease, Recalls};
use crate::seating::SeatRequest;
use crate::seating::search::{Budget, any_seating_within};

impl Engine {
    pub(super) fn active_kept_leases(&self) -> impl Iterator<Item = &Lease> {
        self.leases()
            .filter(|lease| lease.kind.is_kept() && lease.stage() == Stage::Active)
    }

    pub(super) fn leaving_kept_leases(&self) -> impl Iterator<Item = &Lease> {
        self.leases()
            .filter(|lease| lease.kind.is_kept() && lease.is_leaving())
    }

    /// Recalls the kept leases that are in a waiter's way, and no others.
    pub(super) fn review_recalls(&mut self, executor: &mut dyn Executor) {
        let is_needed = std::mem::take(&mut self.needs_recall_review) || self.queue.needs_search;
        if !is_needed || self.active_kept_leases().next().is_none() {
            return;
        }
        let now = executor.now();
        let recalls = self.choose_recalls(now, &executor.put_down_leases());
        let deadline = now + self.layout().config().recall();
        for lease in self.leases.values_mut() {
            if let State::Active { recall_deadline } = &mut lease.state {
                let is_recalled = recalls.always.contains(&lease.id);
                *recall_deadline = is_recalled.then_some(recall_deadline.unwrap_or(deadline));
            }
        }
        for id in executor.recall(&recalls) {
            self.end(id, executor);
        }
    }

    pub(super) fn on_recall_overdue(&mut self, id: LeaseId, executor: &mut dyn Executor) {
        let limit = self.layout().config().recall().as_millis();
        warn!("lease {id} was recalled {limit} ms ago, and is still in use");
        self.end(id, executor);
    }

    fn choose_recalls(&self, now: Duration, put_down: &BTreeSet<LeaseId>) -> Recalls {
        let mut kept: Vec<_> = self.active_kept_leases().map(|lease| lease.id).collect();
        // The first have the best chance to stay: those in use, and then the newest.
        kept.sort_by_key(|&id| (put_down.contains(&id), Reverse(id)));
        let mut recalls = Recalls::default();
        let mut seen = BTreeSet::new();
        let budget = Budget::full();
        for waiter in self.queue.waiters().take(LOOKAHEAD) {
            let will_wait = waiter.gives_up.is_none_or(|time| time > now);
            if !seen.insert((&waiter.request.seats, will_wait)) {
                continue;
            }
            let blockers = self.blockers(&waiter.request.seats, &kept, &budget);
            if will_wait {
                recalls.always.extend(blockers);
            } else if blockers.iter().all(|id| put_down.contains(id)) {
                recalls.if_put_down.extend(blockers);
            }
        }
        recalls
    }

    /// Returns the kept leases that are in a request's way, or none if other leases shut it out
    /// anyway. In doubt, a kept lease is in the way.
    fn blockers(&self, request: &SeatRequest, kept: &[LeaseId], budget: &Budget) -> Vec<LeaseId> {
        let layout = self.layout();
        // Only kept leases are counted on to go. Any other may take seconds, even if it is leaving.
        let going: Vec<_> = self
            .leaving_kept_leases()
            .map(|lease| lease.id)
            .chain(kept.iter().copied())
            .collect();
        let others = self
            .leases()
            .filter(|lease| !going.iter().any(|&id| lease.is_or_spills(id)));
        let mut staying: Vec<_> = others.flat_map(|lease| &lease.seats).copied().collect();
        if any_seating_within(layout, request, &staying, budget).is_none() {
            return Vec::new();
        }
        let mut blockers = Vec::new();
        for &id in kept {
            let before = staying.len();
            let with_spills = self.leases().filter(|lease| lease.is_or_spills(id));
            staying.extend(with_spills.flat_map(|lease| &lease.seats));
            if !layout.abilities().routes_many_leases
                || any_seating_within(layout, request, &staying, budget).is_none()
            {
                staying.truncate(before);
                blockers.push(id);
            }
        }
        blockers
    }
}
