//! Having the hardware follow the seating: for leases, and for the dies that are idle.

use log::{error, warn};

use super::{Engine, Failure, Task};
use crate::LeaseId;
use crate::layout::Seat;
use crate::text::named;

/// What to do once a step that gives no value has worked or failed.
pub(super) trait Then: FnOnce(&mut Engine, Result<(), Failure>) + Send + 'static {}
impl<F: FnOnce(&mut Engine, Result<(), Failure>) + Send + 'static> Then for F {}

impl Engine {
    /// Routes a lease's dies, as the scheduler has.
    pub(super) fn route(&mut self, id: LeaseId, then: impl Then) {
        let seats = self.lease(id).seats.clone();
        self.displaced.append(&mut self.scheduler.take_displaced());
        let is_swap = |seat: &Seat| {
            self.layout().is_routed_by_lease(seat.die) && !self.displaced.contains(seat)
        };
        let swaps = u64::from(seats.iter().any(is_swap));
        self.change(seats, move |engine, changed| {
            engine.swaps += if changed.is_ok() { swaps } else { 0 };
            then(engine, changed);
        });
    }

    /// Parks seats that the scheduler no longer has routed. Fails only if they stay reachable.
    pub(super) fn park(&mut self, seats: Vec<Seat>, then: impl Then) {
        if seats.is_empty() {
            return then(self, Ok(()));
        }
        self.change(seats.clone(), move |engine, changed| {
            let Err(failure) = changed else { return then(engine, Ok(())) };
            engine.perform(Task::ConfirmParked(seats), move |engine, confirmed| {
                if confirmed.is_err() {
                    return then(engine, Err(failure.within("its dies cannot be parked")));
                }
                warn!("the dies are parked, but: {failure}");
                then(engine, Ok(()));
            });
        });
    }

    pub(super) fn change(&mut self, seats: Vec<Seat>, then: impl Then) {
        self.displaced.append(&mut self.scheduler.take_displaced());
        // A repair passes over a bridge that does not answer, behind which one of those may be open.
        if !self.needs_repair || !self.displaced.is_empty() || !self.stranded.is_empty() {
            return self.change_only(seats, then);
        }
        // Once other dies are routed beside it, a half-made change may have no safe way out.
        self.perform(Task::Repair, move |engine, repaired| {
            engine.needs_repair = repaired.is_err();
            engine.change_only(seats, then);
        });
    }

    pub(super) fn on_disturbed(&mut self) {
        self.needs_repair = true;
        // As in `change`.
        if self.stranded.is_empty() {
            self.perform(Task::Repair, |engine, repaired| {
                engine.needs_repair = repaired.inspect_err(|it| error!("{it}")).is_err();
            });
        }
    }

    /// The same plan parks the idle dies that have been displaced.
    fn change_only(&mut self, mut seats: Vec<Seat>, then: impl Then) {
        seats.extend(&self.displaced);
        self.perform(Task::Route(seats), move |engine, changed| {
            match changed {
                Ok(_) => engine.displaced.clear(),
                Err(_) => engine.needs_repair = true,
            }
            then(engine, changed.map(drop));
        });
    }

    /// Makes one swap for a hint, if there is one to make.
    pub(super) fn prefetch(&mut self) {
        let Some(seats) = self.scheduler.next_prefetch() else { return };
        self.change(seats.clone(), move |engine, changed| match changed {
            Ok(()) => engine.swaps += 1,
            Err(failure) => {
                warn!("cannot prefetch {}: {failure}", named("die", seats.iter().map(|it| it.die)));
                engine.scheduler.abandon_prefetch(&seats);
            }
        });
    }

    /// A displaced die that no plan has taken care of, as when it failed.
    pub(super) fn next_displaced(&mut self) -> Option<Seat> {
        self.displaced.append(&mut self.scheduler.take_displaced());
        let (layout, seating) = (self.scheduler.layout(), self.scheduler.seating());
        self.displaced.extend(self.stranded.extract_if(.., |seat| {
            seating.routed_seat(seat.die).is_some() || layout.fits(seating.routed(), seat)
        }));
        self.displaced.retain(|seat| seating.routed_seat(seat.die).is_none());
        self.displaced.last().copied()
    }

    pub(super) fn park_displaced(&mut self, seat: Seat) {
        self.park(vec![seat], move |engine, parked| {
            engine.displaced.retain(|other| *other != seat);
            let Err(failure) = parked else { return };
            error!("die {} is idle, but: {failure}", seat.die);
            match engine.scheduler.quarantine(vec![seat], engine.own.clone()) {
                Some(id) => engine.end_again_later(id, &failure),
                None => engine.stranded.push(seat),
            }
        });
    }
}
