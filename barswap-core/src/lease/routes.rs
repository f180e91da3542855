//! Making the hardware follow the seating: for leases, and for the dies that are idle.

use anyhow::Result;
use barswap_protocol::{Access, LeaseId};
use log::{error, warn};

use super::{Engine, Executor, Lease};
use crate::layout::Seat;

/// The ways in which the hardware may differ from the seating.
#[derive(Default)]
pub(super) struct Routes {
    /// The seats that are no longer idle, and that the hardware may still have routed.
    displaced: Vec<Seat>,
    /// Those that would not park, and whose slots a lease has. That lease keeps others away.
    stranded: Vec<Seat>,
    /// Whether a plan has been cut short since every register was last put right.
    needs_repair: bool,
    pub swaps: u64,
}

impl Engine {
    /// Routes a lease's dies.
    pub(super) fn route(&mut self, id: LeaseId, executor: &mut dyn Executor) -> Result<()> {
        let seats = self.lease(id).seats.clone();
        self.collect_displaced();
        let is_swap = seats.iter().any(|seat| {
            self.layout().is_routed_by_lease(seat.die) && !self.routes.displaced.contains(seat)
        });
        self.apply_seating(&seats, executor)?;
        self.routes.swaps += u64::from(is_swap);
        Ok(())
    }

    /// Parks seats that the seating no longer has routed. Fails only if they stay reachable.
    pub(super) fn park(&mut self, seats: &[Seat], executor: &mut dyn Executor) -> Result<()> {
        if seats.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.apply_seating(seats, executor) {
            if !executor.are_parked(self, seats) {
                let mut others = seats.to_vec();
                others.retain(|seat| !self.layout().is_resident(seat.die));
                if others.len() == seats.len() {
                    return Err(error.context("its dies cannot be parked"));
                }
                // A resident die stays routed, so no plan that has it is made once it has gone.
                self.park(&others, executor)?;
            }
            warn!("the dies are parked, but: {error:#}");
        }
        Ok(())
    }

    /// Routes or parks seats, whichever the seating says. The same plan parks the displaced dies.
    pub(super) fn apply_seating(
        &mut self,
        seats: &[Seat],
        executor: &mut dyn Executor,
    ) -> Result<()> {
        self.collect_displaced();
        // Once other dies are routed beside it, a half-made change may have no safe way out.
        if self.routes.needs_repair && self.routes.displaced.is_empty() && self.may_repair() {
            self.routes.needs_repair = executor.repair(self).is_err();
        }
        let routed = executor.route(self, &[seats, &self.routes.displaced].concat());
        match routed {
            Ok(()) => self.routes.displaced.clear(),
            Err(_) => self.routes.needs_repair = true,
        }
        routed
    }

    pub(super) fn on_disturbed(&mut self, executor: &mut dyn Executor) {
        self.routes.needs_repair = true;
        if self.may_repair() {
            match executor.repair(self) {
                Ok(()) => self.routes.needs_repair = false,
                Err(error) => error!("{error:#}"),
            }
        }
    }

    /// A repair passes over a bridge that does not answer, and a stranded die may be open behind
    /// it.
    fn may_repair(&self) -> bool {
        self.routes.stranded.is_empty()
    }

    fn collect_displaced(&mut self) {
        self.routes
            .displaced
            .append(&mut self.scheduler.take_displaced());
    }

    /// Returns a displaced die that no plan has parked, as when a plan has failed.
    pub(super) fn next_displaced(&mut self) -> Option<Seat> {
        self.collect_displaced();
        let layout = self.scheduler.layout();
        let seating = self.scheduler.seating();
        let Routes {
            displaced,
            stranded,
            ..
        } = &mut self.routes;
        displaced.extend(stranded.extract_if(.., |seat| {
            seating.routed_seat(seat.die).is_some() || layout.fits(seating.routed(), seat)
        }));
        displaced.retain(|seat| seating.routed_seat(seat.die).is_none());
        displaced.last().copied()
    }

    /// If the die will not park, the daemon keeps its slots under a lease that is ending already.
    pub(super) fn park_displaced(&mut self, seat: Seat, executor: &mut dyn Executor) {
        let parked = self.park(&[seat], executor);
        self.routes.displaced.retain(|other| *other != seat);
        let Err(error) = parked else { return };
        error!("die {} is idle, but: {error:#}", seat.die);
        let id = self.next_lease;
        if self.insert(Lease::new(id, self.daemon.clone(), vec![seat], Access::Raw)) {
            self.next_lease.0 += 1;
            self.retry_ending(id, &error, executor);
        } else {
            self.routes.stranded.push(seat);
        }
    }
}
