//! Dies that are routed though no lease holds them: they linger after one, or were prefetched.
//!
//! They are in nobody's way. A request takes their slots as if those were free, and the caller
//! parks them in the same plan, having asked for [`Scheduler::take_displaced`].

use std::time::Duration;

use super::refusal::check_dies;
use super::{Holder, LOOKAHEAD, Lease, Refusal, Scheduler, Stage, Tenure};
use crate::layout::Seat;
use crate::seating::Terms;
use crate::seating::need::{Access, Need, Want};
use crate::seating::search::Budget;
use crate::{ClientId, DieIndex, LeaseId};

/// The most dies in one client's hint.
pub const MAX_HINT: usize = 64;

impl Scheduler {
    /// Notes the dies that a client will want next, soonest first, in place of any before.
    ///
    /// # Errors
    /// If one of them is not there, or they are too many.
    pub fn hint(&mut self, client: ClientId, dies: Vec<DieIndex>) -> Result<(), Refusal> {
        self.check_hint(&dies)?;
        self.set_hint(client, dies);
        Ok(())
    }

    pub(crate) fn check_hint(&self, dies: &[DieIndex]) -> Result<(), Refusal> {
        if dies.len() > MAX_HINT {
            return Err(Refusal::Invalid(format!("name at most {MAX_HINT} dies to come")));
        }
        check_dies(&self.layout, dies)
    }

    pub(super) fn set_hint(&mut self, client: ClientId, dies: Vec<DieIndex>) {
        self.hints.remove(&client);
        self.hints.extend((!dies.is_empty()).then_some((client, dies)));
        self.may_prefetch = true;
    }

    /// Whether [`Scheduler::next_prefetch`] is worth a call.
    pub(crate) fn has_hints_to_try(&self) -> bool {
        self.may_prefetch && !self.hints.is_empty()
    }

    /// Routes some hinted dies, at no cost to any that is wanted sooner. The caller makes the
    /// hardware follow. Call it when [`Scheduler::next_action`] has nothing to say.
    pub fn next_prefetch(&mut self) -> Option<Vec<Seat>> {
        if !std::mem::take(&mut self.may_prefetch) || self.hints.is_empty() || !self.allows_idle() {
            return None;
        }
        self.rank_idle();
        let budget = Budget::full();
        let mut hints = self.hints.values().take(LOOKAHEAD);
        let seats = hints.find_map(|dies| self.prefetchable(dies, &budget))?;
        self.may_prefetch = self.seating.route(&self.layout, &seats);
        self.seating.leave_idle(&self.layout, &seats);
        Some(seats)
    }

    /// Takes back a prefetch that failed. It is not tried again until a lease finds the dies well.
    pub fn abandon_prefetch(&mut self, seats: &[Seat]) {
        self.seating.displace(|seat| seats.contains(seat));
        seats.iter().for_each(|seat| self.seating.set_suspect(seat.die, true));
    }

    /// The seats that have stopped being idle, which belong in the caller's next plan.
    pub fn take_displaced(&mut self) -> Vec<Seat> {
        self.seating.take_displaced()
    }

    /// Keeps the slots of idle dies that would not park, under a lease that is already ending.
    pub fn quarantine(&mut self, seats: Vec<Seat>, holder: Holder) -> Option<LeaseId> {
        let id = self.next_lease;
        let mut lease = Lease::new(id, holder, seats, Access::Raw, Tenure::Reserved);
        lease.stage = Stage::Ending;
        self.reinstate(lease).then(|| self.next_lease.0 += 1).map(|()| id)
    }

    pub(super) fn allows_idle(&self) -> bool {
        !self.layout.is_by_kernel() && self.unseated.is_empty()
    }

    /// Tells the seating how soon each idle die is wanted.
    pub(super) fn rank_idle(&mut self) {
        let dues: Vec<_> = self.seating.idle().map(|seat| self.due(seat.die)).collect();
        self.seating.rank_idle(&dues);
    }

    /// The first waiter whose dies are all idle, which saves a swap by going first. Those that it
    /// passes are passed for no longer than the config's `group_ms`.
    pub(super) fn first_hit(&mut self, now: Duration) -> Option<(usize, Vec<Seat>)> {
        self.seating.idle().next()?;
        let limit = self.layout.config().group();
        let waiters = self.queue.waiters().iter().take(LOOKAHEAD).enumerate();
        let mut is_passable = true;
        let (position, seats) = waiters
            .take_while(|(_, waiter)| {
                let has_time = now < waiter.first_passed.unwrap_or(now) + limit;
                std::mem::replace(&mut is_passable, has_time)
            })
            .find_map(|(position, waiter)| {
                Some((position, self.idle_seats(&waiter.request.need)?))
            })?;
        self.queue.note_passed(position, now);
        Some((position, seats))
    }

    fn idle_seats(&self, need: &Need) -> Option<Vec<Seat>> {
        let seat = |&die: &DieIndex| {
            let seat = self.seating.idle().find(|seat| seat.die == die)?;
            self.layout.seats_for(die, need.access).contains(seat).then_some(*seat)
        };
        let dies = need.want.named_dies(&self.layout);
        let mut seats: Vec<_> = dies.iter().map(seat).collect::<Option<_>>()?;
        seats.sort_by_key(|seat| seat.die);
        (!seats.is_empty() && need.slot.is_none()).then_some(seats)
    }

    /// Seats for the first of a hint's dies that is not routed, with its siblings that follow it.
    fn prefetchable(&self, hint: &[DieIndex], budget: &Budget) -> Option<Vec<Seat>> {
        let (layout, seating) = (&self.layout, &self.seating);
        let is_lacking = |die: DieIndex| {
            layout.is_swapped(die) && seating.routed_seat(die).is_none() && !seating.is_suspect(die)
        };
        let rest = &hint[hint.iter().position(|&die| is_lacking(die))?..];
        let card = layout.inventory().card_of(rest[0]);
        let is_new = |&(at, &die): &(usize, &DieIndex)| {
            card.dies.contains(&die) && is_lacking(die) && !rest[..at].contains(&die)
        };
        let dies = &rest[..rest.iter().enumerate().take_while(is_new).count()];
        (1..=dies.len()).rev().find_map(|count| {
            let due = dies[..count].iter().map(|&die| self.due(die)).max()?;
            // Otherwise two hinted dies could push each other out without end.
            if seating.soonest_surplus(count).is_some_and(|victim| victim <= due) {
                return None;
            }
            let need = Need::new(Want::Dies(dies[..count].to_vec()), Access::Raw);
            seating.choose_among(
                layout,
                &need,
                &Terms { budget: Some(budget), ..Terms::BRIEF },
                |seats| seating.soonest_displaced(layout, seats).is_none_or(|victim| victim > due),
            )
        })
    }

    /// How soon a die is wanted: by a waiter, or else by a hint, or else by the forecast.
    fn due(&self, die: DieIndex) -> u64 {
        let mut waiters = self.queue().take(LOOKAHEAD);
        let waited = waiters.position(|it| it.need.want.named_dies(&self.layout).contains(&die));
        let to_come = self.queue().take(LOOKAHEAD).filter_map(|it| it.next.as_ref());
        let hints = self.hints.values().take(LOOKAHEAD).chain(to_come);
        let hinted = || hints.filter_map(|dies| dies.iter().position(|&own| own == die)).min();
        match waited.or_else(|| Some(LOOKAHEAD + hinted()?)) {
            Some(position) => position as u64,
            None => (LOOKAHEAD + MAX_HINT) as u64 + self.forecast.distance(die),
        }
    }
}
