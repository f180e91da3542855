//! From the queue to a grant or a refusal.

use std::time::Duration;

use barswap_protocol::{Access, LeaseId};

use super::queue::Waiter;
use super::{ClientId, Engine, Executor, Kind, LOOKAHEAD, Lease, Request, Wait};
use crate::layout::Seat;

const NO_SECOND_WAIT: &str = ". A connection that holds a lease may not wait for another: release \
                              it, and ask for all the dies at once";

impl Engine {
    pub(super) fn enqueue(&mut self, request: Request, executor: &mut dyn Executor) {
        let client = request.caller.client;
        // The user's other connections may have asked for more during this one's release.
        if let Err(refusal) = self.check_quota(&request, None) {
            return self.reply(client, Err(refusal), executor);
        }
        // Two clients that each hold dies and wait for more could wait for each other.
        let is_denied_a_wait = request.wait != Wait::NONE && self.is_using_dies(client, executor);
        let gives_up = match if is_denied_a_wait {
            Wait::NONE
        } else {
            request.wait
        } {
            Wait::For(time) => Some(executor.now().saturating_add(time)),
            Wait::Forever => None,
        };
        let size = request.seats.dies.count(self.layout());
        self.queue.push(Waiter {
            request,
            size,
            gives_up,
            is_denied_a_wait,
            first_passed: None,
        });
    }

    /// A kept lease that is put down does not count, since a recall takes it at once.
    fn is_using_dies(&self, client: ClientId, executor: &mut dyn Executor) -> bool {
        if self
            .leases()
            .any(|lease| lease.kind == Kind::Connection(client))
        {
            return true;
        }
        let mut kept = self
            .active_kept_leases()
            .filter(|lease| lease.kind == Kind::Kept(client));
        kept.any(|lease| !executor.put_down_leases().contains(&lease.id))
    }

    /// Makes one grant, or else one prefetch, and refuses one request whose time is up.
    pub(super) fn serve_queue(&mut self, executor: &mut dyn Executor) {
        let now = executor.now();
        let granted = if self.queue.needs_search {
            self.grant_one(now)
        } else {
            None
        };
        self.queue.needs_search = granted.is_some() && self.queue.waiters().len() > 0;
        self.refuse_one(now, executor);
        match granted {
            Some((client, id)) => self.start(client, id, executor),
            None => self.prefetch(executor),
        }
    }

    fn grant_one(&mut self, now: Duration) -> Option<(ClientId, LeaseId)> {
        let slots_needed = self.queue.smallest_size()? + self.seating().routed().len();
        if slots_needed > self.layout().slots().len() || self.has_unseated_leases() {
            return None;
        }
        self.rank_idle_dies();
        let (position, seats) = self.first_that_needs_no_swap(now).or_else(|| {
            self.scheduler
                .choose(self.queue().map(|request| &request.seats))
        })?;
        let request = self.queue.remove(position).request;

        let client = request.caller.client;
        let lease = self.new_lease(&request, seats, now);
        let id = lease.id;
        self.hints.note_grant(client, &lease, request.next);
        assert!(self.insert(lease), "the chosen seats are free");
        Some((client, id))
    }

    /// Finds the first waiter whose dies are all idle, which saves a swap by going first. No waiter
    /// is passed like this for longer than the config's `group_ms`.
    fn first_that_needs_no_swap(&mut self, now: Duration) -> Option<(usize, Vec<Seat>)> {
        self.seating().idle().next()?;
        let limit = self.layout().config().group();
        let mut found = None;
        for (position, waiter) in self.queue.waiters().take(LOOKAHEAD).enumerate() {
            found = self
                .scheduler
                .idle_seats(&waiter.request.seats)
                .map(|seats| (position, seats));
            if found.is_some() || now >= waiter.first_passed.unwrap_or(now) + limit {
                break;
            }
        }
        let (position, seats) = found?;
        self.queue.note_passed(position, now);
        Some((position, seats))
    }

    fn new_lease(&mut self, request: &Request, seats: Vec<Seat>, now: Duration) -> Lease {
        let has_driver = seats
            .iter()
            .any(|seat| self.layout().driver_for(seat.die).is_some());
        let access = match request.seats.access {
            Access::Driver if !has_driver => Access::Raw,
            access => access,
        };
        let id = self.next_lease;
        self.next_lease.0 += 1;
        Lease {
            origin: request.caller.origin.clone(),
            kind: request.kind,
            spill_of: request.spill_of,
            lingers: request.seats.lingers && access == Access::Raw,
            began: Some(now),
            expires: request.limit.map(|limit| now.saturating_add(limit)),
            ..Lease::new(id, request.caller.holder.clone(), seats, access)
        }
    }

    /// Refuses a waiter whose time is up, once it has had its chance. That is when a search has
    /// found nothing, or when every die could have been granted since, for under load each search
    /// finds something.
    fn refuse_one(&mut self, now: Duration, executor: &mut dyn Executor) {
        if self.next_give_up().is_none_or(|time| time > now) {
            self.queue.late_grants = 0;
            return;
        }
        self.queue.late_grants += 1;
        if self.queue.needs_search && self.queue.late_grants <= self.layout().inventory().dies.len()
        {
            return;
        }
        self.queue.late_grants = 0;
        let is_late = |waiter: &Waiter| waiter.gives_up.is_some_and(|time| time <= now);
        let Some(waiter) = self.queue.remove_first(is_late) else {
            return;
        };
        let advice = if waiter.is_denied_a_wait {
            NO_SECOND_WAIT
        } else {
            ""
        };
        let refusal = self.busy(&waiter.request, self.leases().collect(), advice);
        self.reply(waiter.request.caller.client, Err(refusal), executor);
        // Whatever was recalled for it is needed no longer.
        self.needs_recall_review = true;
    }

    /// Nobody gives up while a kept lease is leaving, since it may have been recalled for that
    /// waiter.
    pub(super) fn next_give_up(&self) -> Option<Duration> {
        let first = self.queue.first_give_up()?;
        let is_recalling = self.leaving_kept_leases().next().is_some();
        (!is_recalling).then_some(first)
    }
}
