//! Who gets which dies, and when. Pure: the caller brings the time, and does the writes.
//!
//! ```text
//!            request             Action::Grant           end
//!   client ----------> queued -----------------> held ---------> gone
//!             |          |                        ^               |
//!             v          v                        |  quarantine   |  the dies
//!          Refusal   Action::Refuse               +---------------+  would not park
//! ```
//!
//! Times are durations since boot, so that they mean the same after a restart.

mod fairness;
mod forecast;
mod idle;
mod lease;
mod queue;
mod recall;
mod refusal;
mod spill;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use idle::MAX_HINT;
pub use lease::{DeviceNode, Holder, JobTerms, Lease, Patience, Request, Stage, Tenure};
pub use recall::Recalls;
pub use refusal::{Refusal, check_dies};
pub(crate) use refusal::{check_free_after, check_possible};

use self::fairness::Prospects;
use self::forecast::Forecast;
use self::queue::{Queue, Waiter};
use crate::layout::{Layout, Seat};
use crate::seating::need::Access;
use crate::seating::search::Budget;
use crate::seating::{Seating, Terms};
use crate::{ClientId, DieIndex, LeaseId, Range};

/// How many waiters, and how many clients' hints, bear on which dies stay routed or are recalled.
const LOOKAHEAD: usize = 64;

/// The steps of search that all who would pass the first in line have between them, at each try.
/// Those that it does not reach wait their turn.
const PASSING_STEPS: usize = 4096;

/// What the caller must do next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Route the lease's dies, then tell the client. If that fails, end the lease.
    Grant(ClientId, LeaseId),
    Refuse(ClientId, Refusal),
    /// The lease's time is up: end it.
    Expire(LeaseId),
}

#[derive(Clone, Debug)]
pub struct Scheduler {
    layout: Layout,
    seating: Seating,
    leases: BTreeMap<LeaseId, Lease>,
    /// Those of them that wait for their slots. Nothing else is routed meanwhile, since their
    /// drivers still have those addresses.
    unseated: Vec<LeaseId>,
    queue: Queue,
    next_lease: LeaseId,
    /// Whether the queue has been tried since a slot, die or place in it last came free.
    settled: bool,
    /// The grants since a waiter's time ran out that it has been left waiting for.
    late_grants: usize,
    /// The dies that each client will want next, soonest first.
    hints: BTreeMap<ClientId, Vec<DieIndex>>,
    /// Whether a hint or a slot has come since the hints were last tried.
    may_prefetch: bool,
    forecast: Forecast,
}

impl Scheduler {
    /// Leases are numbered from `next_lease`.
    pub fn new(layout: Layout, next_lease: LeaseId) -> Self {
        let seating = Seating::new(&layout);
        let (leases, queue) = (BTreeMap::new(), Queue::default());
        Self {
            layout,
            seating,
            leases,
            unseated: Vec::new(),
            queue,
            next_lease,
            settled: true,
            late_grants: 0,
            hints: BTreeMap::new(),
            may_prefetch: false,
            forecast: Forecast::default(),
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn seating(&self) -> &Seating {
        &self.seating
    }

    pub fn next_lease(&self) -> LeaseId {
        self.next_lease
    }

    pub fn lease(&self, id: LeaseId) -> Option<&Lease> {
        self.leases.get(&id)
    }

    /// Changes a lease in any way but its seats.
    pub fn update(&mut self, id: LeaseId, change: impl FnOnce(&mut Lease)) {
        if let Some(lease) = self.leases.get_mut(&id) {
            let before = lease.seats.clone();
            change(lease);
            assert_eq!(before, lease.seats);
        }
    }

    /// Records where the kernel put the big BARs of a lease, under the rescan backend.
    #[must_use]
    pub fn reseat(&mut self, id: LeaseId, windows: &[(DieIndex, Range)]) -> bool {
        let Some(lease) = self.leases.get_mut(&id) else { return false };
        let seat = |seat: &Seat| {
            let placed = windows.iter().find(|(die, _)| *die == seat.die);
            Seat { slots: placed.map_or(seat.slots, |&(_, window)| window), ..*seat }
        };
        let seats: Vec<_> = lease.seats.iter().map(seat).collect();
        let mut seating = self.seating.clone();
        seating.park(&lease.seats);
        let seated = seating.route(&self.layout, &seats);
        if seated {
            (self.seating, lease.seats) = (seating, seats);
        }
        seated
    }

    /// Oldest first.
    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.leases.values()
    }

    /// First in line first.
    pub fn queue(&self) -> impl Iterator<Item = &Request> {
        self.queue.waiters().iter().map(|waiter| &waiter.request)
    }

    /// How many of a user's requests are waiting.
    pub fn queued_by(&self, uid: u32) -> usize {
        self.queue.of_user(uid)
    }

    /// Queues a request, which [`Scheduler::next_action`] answers.
    ///
    /// # Errors
    /// If it could not be met even on an idle machine.
    pub fn request(&mut self, request: Request, now: Duration) -> Result<(), Refusal> {
        check_possible(self, &request.need)?;
        self.enqueue(request, now);
        Ok(())
    }

    /// As [`Scheduler::request`], for one that is known to be possible.
    pub(crate) fn enqueue(&mut self, request: Request, now: Duration) {
        // Two clients that each hold dies and wait for more could wait for each other.
        let gives_up = match request.patience {
            _ if self.holds_dies(&request) => Some(now),
            Patience::For(time) => Some(now.saturating_add(time)),
            Patience::Forever => None,
        };
        let size = request.need.want.count(&self.layout);
        self.queue.push(Waiter { request, size, gives_up, first_passed: None });
        self.settled = false;
    }

    /// Takes a departed client out of the queue, and returns the leases that must end with it.
    pub fn disconnect(&mut self, client: ClientId) -> Vec<LeaseId> {
        self.hints.remove(&client);
        while let Some(position) =
            self.queue.waiters().iter().position(|it| it.request.client == client)
        {
            self.queue.remove(position);
            self.settled = false;
        }
        self.tied_to(client).collect()
    }

    /// Forgets a lease. The caller parks its dies before it asks for the next action, unless they
    /// linger.
    pub fn end(&mut self, id: LeaseId) -> Option<Lease> {
        let lease = self.leases.remove(&id)?;
        match lease.lingers && self.allows_idle() {
            true => self.seating.leave_idle(&self.layout, &lease.seats),
            false => self.seating.park(&lease.seats),
        }
        self.may_prefetch = true;
        self.settled = false;
        Some(lease)
    }

    /// Takes back a lease from the journal, or one that was just ended.
    /// Returns false if its seats are not in this layout, or not free.
    #[must_use]
    pub fn reinstate(&mut self, lease: Lease) -> bool {
        let seated = self.seating.route(&self.layout, &lease.seats);
        if seated {
            self.leases.insert(lease.id, lease);
        }
        seated
    }

    /// Takes back a lease whose slots another has. False if its seats are not in this layout.
    #[must_use]
    pub(crate) fn reinstate_unseated(&mut self, lease: Lease) -> bool {
        let is_known = self.seating.move_homes(&self.layout, &lease.seats);
        if is_known {
            self.unseated.push(lease.id);
            self.leases.insert(lease.id, lease);
        }
        is_known
    }

    /// The first of those whose slots have come free. The caller routes its dies.
    pub(crate) fn seat_next(&mut self) -> Option<LeaseId> {
        let fits = |id: &LeaseId| self.seating.route(&self.layout, &self.leases[id].seats);
        let position = self.unseated.iter().position(fits)?;
        self.settled = false;
        Some(self.unseated.remove(position))
    }

    /// Notes whether a lease's dies could be routed. Requests by count avoid those that could not.
    pub fn report_health(&mut self, id: LeaseId, healthy: bool) {
        for seat in self.leases.get(&id).iter().flat_map(|lease| &lease.seats) {
            self.seating.set_suspect(seat.die, !healthy);
        }
    }

    /// The next thing to do. Call it until it returns `None`, after every other call.
    pub fn next_action(&mut self, now: Duration) -> Option<Action> {
        if let Some(lease) = self.next_expiry(now) {
            return Some(Action::Expire(lease));
        }
        if let Some((client, lease)) = self.next_grant(now) {
            return Some(Action::Grant(client, lease));
        }
        self.next_refusal(now).map(|(client, why)| Action::Refuse(client, why))
    }

    pub(crate) fn next_expiry(&mut self, now: Duration) -> Option<LeaseId> {
        let lease = self.leases.values_mut().find(|it| it.expires.is_some_and(|at| at <= now))?;
        lease.expires = None;
        Some(lease.id)
    }

    /// Tries the queue, if anything has changed.
    pub(crate) fn next_grant(&mut self, now: Duration) -> Option<(ClientId, LeaseId)> {
        let granted = if self.settled { None } else { self.grant(now) };
        self.settled = granted.is_none() || self.queue.waiters().is_empty();
        let is_late = self.next_give_up().is_some_and(|time| time <= now);
        self.late_grants = if is_late { self.late_grants + 1 } else { 0 };
        granted
    }

    /// A waiter whose time is up, once it has had its chance: when the queue has been tried, or
    /// when every die could have been granted since, for under load the queue never settles.
    pub(crate) fn next_refusal(&mut self, now: Duration) -> Option<(ClientId, Refusal)> {
        if self.next_give_up()? > now
            || !self.settled && self.late_grants <= self.layout.inventory().dies.len()
        {
            return None;
        }
        let is_due = |waiter: &Waiter| waiter.gives_up.is_some_and(|time| time <= now);
        let position = self.queue.waiters().iter().position(is_due)?;
        let refusal = refusal::busy(self, position);
        let waiter = self.queue.remove(position)?;
        self.settled &= position == self.queue.waiters().len();
        self.late_grants = 0;
        Some((waiter.request.client, refusal))
    }

    /// When [`Scheduler::next_action`] next has something to say, if nothing happens first.
    pub fn next_deadline(&self) -> Option<Duration> {
        let expiries = self.leases().filter_map(|lease| lease.expires);
        expiries.chain(self.next_give_up()).min()
    }

    /// None while a kept lease's driver is being unbound, since it may be ending for that waiter.
    fn next_give_up(&self) -> Option<Duration> {
        let first = self.queue.first_give_up()?;
        (!self.leases().any(|lease| lease.kept && lease.is_leaving())).then_some(first)
    }

    /// A kept lease that is put down does not count, since a recall takes it at once.
    fn holds_dies(&self, request: &Request) -> bool {
        request.is_using_kept || self.tied_to(request.client).any(|id| !self.leases[&id].kept)
    }

    fn tied_to(&self, client: ClientId) -> impl Iterator<Item = LeaseId> {
        let tied = move |lease: &&Lease| lease.tenure == Tenure::Connection(client);
        self.leases().filter(tied).map(|lease| lease.id)
    }

    /// The first request in line that fits and delays none before it.
    fn first_in_line(&self) -> Option<(usize, Vec<Seat>)> {
        let layout = &self.layout;
        // The kernel places a card whole, and takes it away whole.
        let is_kernel_busy = layout.is_by_kernel()
            && self.seating.routed().iter().any(|seat| layout.is_swapped(seat.die));
        let budget = Budget::of(PASSING_STEPS);
        let (mut ahead, mut tried) = (Vec::<Prospects>::new(), BTreeSet::new());
        // Those that are held, and those that a waiter has named.
        let mut excluded: BTreeSet<_> = self.leases().flat_map(Lease::dies).collect();
        for (position, request) in self.queue().enumerate() {
            let (need, named) = (&request.need, request.need.want.named_dies(layout));
            if budget.spend(1).is_break() {
                break;
            }
            if !tried.insert(need) {
                continue;
            }
            let terms = Terms {
                excluded: &excluded,
                budget: (position > 0).then_some(&budget),
                is_long: !request.lingers,
            };
            let is_fair = |seats: &[Seat]| {
                let needs_kernel = seats.iter().any(|seat| layout.is_swapped(seat.die));
                let hurts = |waiter: &Prospects| waiter.are_hurt_by(seats, &budget);
                !(is_kernel_busy && needs_kernel || ahead.iter().any(hurts))
            };
            if !named.iter().any(|die| excluded.contains(die))
                && let Some(seats) = self.seating.choose_among(layout, need, &terms, is_fair)
            {
                return Some((position, seats));
            }
            excluded.extend(named);
            ahead.push(Prospects::new(self, need));
        }
        None
    }

    fn grant(&mut self, now: Duration) -> Option<(ClientId, LeaseId)> {
        let least = self.queue.smallest()? + self.seating.routed().len();
        if least > self.layout.slots().len() || !self.unseated.is_empty() {
            return None;
        }
        self.rank_idle();
        let (position, seats) = self.first_hit(now).or_else(|| self.first_in_line())?;
        let layout = &self.layout;
        let Request {
            client,
            holder,
            need,
            reserved,
            limit,
            lingers,
            kept,
            spill_of,
            next,
            origin,
            ..
        } = self.queue.remove(position)?.request;
        let mut access = need.access;
        if access == Access::Driver && seats.iter().all(|s| layout.driver_for(s.die).is_none()) {
            access = Access::Raw;
        }
        let id = self.next_lease;
        self.next_lease.0 += 1;
        let tenure = if reserved { Tenure::Reserved } else { Tenure::Connection(client) };
        let mut lease = Lease::new(id, holder, seats, access, tenure);
        (lease.began, lease.origin) = (Some(now), origin);
        lease.expires = limit.map(|limit| now.saturating_add(limit));
        (lease.lingers, lease.kept, lease.spill_of) =
            (lingers && access == Access::Raw, kept, spill_of);
        self.forecast.note_grant(lease.dies());
        if let Some(dies) = next {
            self.set_hint(client, dies);
        }
        if let Some(hint) = self.hints.get_mut(&client) {
            let came = hint.iter().take_while(|&&die| lease.dies().any(|own| own == die)).count();
            hint.drain(..came.min(lease.seats.len()));
            self.may_prefetch = true;
        }
        assert!(self.reinstate(lease), "the chosen seats are free");
        Some((client, id))
    }
}
