//! Shared leases, which keep their dies and seats but take turns at being routed.
//!
//! They wait for each other only a turn at a time. Towards an exclusive lease each is an ordinary
//! holder: were it pushed aside, its program would stay frozen for as long as that lease lasts.

use super::{LOOKAHEAD, Lease, Scheduler};
use crate::LeaseId;
use crate::layout::Seat;

impl Scheduler {
    /// Whether a shared lease is waiting for its turn.
    pub fn is_parked(&self, id: LeaseId) -> bool {
        self.turns.contains(&id)
    }

    /// Whether a routed shared lease is in the way of a parked one.
    pub fn has_rival(&self, id: LeaseId) -> bool {
        let Some(own) = self.lease(id).filter(|lease| lease.mode.shared) else { return false };
        let routed = self.shared().filter(|lease| self.is_routed(lease));
        self.waiting().any(|waiting| {
            // A riser's window can shut a lease out through two others, and through neither alone.
            self.clash(own, waiting)
                || !routed.clone().any(|other| self.clash(other, waiting))
                    && !self.layout.add(&mut self.seating.routed().to_vec(), &waiting.seats)
        })
    }

    /// Ends a shared lease's turn. The caller has frozen its processes, and parks its dies next.
    pub fn end_turn(&mut self, id: LeaseId) {
        if let Some(lease) = self.leases.get(&id).filter(|l| l.mode.shared && !self.is_parked(id)) {
            self.seating.park(&lease.seats);
            self.turns.push_back(id);
            self.firm.remove(&id);
            self.settled &= self.queue.waiters().is_empty();
        }
    }

    /// A parked lease that is resting keeps its place in line, but gets no turn and is no rival.
    pub fn set_resting(&mut self, id: LeaseId, resting: bool) {
        self.resting.remove(&id);
        self.resting.extend((resting && self.is_parked(id)).then_some(id));
    }

    /// Gives a parked lease that has woken the next turn, after those that woke before it. The
    /// first that it passes is not passed again, so that sleepers cannot starve a busy lease.
    pub(crate) fn move_up(&mut self, id: LeaseId) {
        self.turns.retain(|&other| other != id);
        let after_firm =
            self.turns.iter().rposition(|it| self.firm.contains(it)).map_or(0, |at| at + 1);
        let passed = self.turns.range(after_firm..).find(|it| !self.resting.contains(it));
        self.firm.extend(passed.copied().into_iter().chain([id]));
        self.turns.insert(after_firm, id);
    }

    /// Puts a parked lease last in line.
    pub(crate) fn move_back(&mut self, id: LeaseId) {
        self.turns.retain(|&other| other != id);
        self.turns.push_back(id);
    }

    /// Routes a parked lease out of turn, as when its dies would not park. False if they are taken.
    #[must_use]
    pub fn begin_turn(&mut self, id: LeaseId) -> bool {
        let lease = self.leases.get(&id);
        let routed = lease.is_some_and(|lease| self.seating.route(&self.layout, &lease.seats));
        self.turns.retain(|&waiting| !routed || waiting != id);
        routed
    }

    /// Takes in a shared lease whose dies are parked. False if its seats are not in this layout.
    #[must_use]
    pub fn reinstate_parked(&mut self, lease: Lease) -> bool {
        self.seating.displace(|_| true);
        let seated = self.seating.move_homes(&self.layout, &lease.seats);
        if seated {
            self.turns.push_back(lease.id);
            self.leases.insert(lease.id, lease);
        }
        seated
    }

    /// Begins the turn of the first parked lease that fits, and delays none before it.
    pub(crate) fn next_turn(&mut self) -> Option<LeaseId> {
        let (_, next) = self.waiting().enumerate().find(|&(place, lease)| {
            self.layout.add(&mut self.seating.routed().to_vec(), &lease.seats)
                && !self.waiting().take(place).any(|earlier| self.delays(lease, earlier))
        })?;
        let id = next.id;
        self.begin_turn(id).then_some(id)
    }

    /// Whether every shared lease could still take its turn beside an exclusive one on `seats`.
    pub(super) fn leaves_turns(&self, seats: &[Seat]) -> bool {
        let exclusive = self.leases().filter(|lease| !lease.mode.shared);
        let taken: Vec<_> =
            exclusive.flat_map(|lease| &lease.seats).chain(seats).copied().collect();
        self.shared().all(|lease| self.layout.add(&mut taken.clone(), &lease.seats))
    }

    pub(super) fn shared(&self) -> impl Iterator<Item = &Lease> + Clone {
        self.leases.values().filter(|lease| lease.mode.shared)
    }

    fn waiting(&self) -> impl Iterator<Item = &Lease> {
        self.turns
            .iter()
            .filter(|id| !self.resting.contains(id))
            .filter_map(|id| self.leases.get(id))
            .take(LOOKAHEAD)
    }

    /// Whether `waiting` would be shut out by `passer` once the turns that clash with it end.
    ///
    /// A clash alone is not the test: several cards on a riser can shut it out only together.
    fn delays(&self, passer: &Lease, waiting: &Lease) -> bool {
        let staying = self.leases().filter(|l| self.is_routed(l) && !self.clash(l, waiting));
        let mut taken = staying.chain([passer]).flat_map(|lease| &lease.seats).copied().collect();
        !self.layout.add(&mut taken, &waiting.seats)
    }

    fn is_routed(&self, lease: &Lease) -> bool {
        self.seating.routed().contains(&lease.seats[0])
    }

    fn clash(&self, a: &Lease, b: &Lease) -> bool {
        !self.layout.add(&mut a.seats.clone(), &b.seats)
    }
}
