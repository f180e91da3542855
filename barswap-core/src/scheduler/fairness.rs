//! When a request may pass one that is waiting.
//!
//! Strict order would leave the third slot idle whenever a pair waits for the other two. Passing
//! freely would let a stream of single dies starve the pair. So a request passes only if the waiter
//! starts no later for it, in whatever order the present leases end.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use super::Scheduler;
use crate::layout::{Layout, Seat};
use crate::search::{Stop, Want, any_seating, each_seating};

/// Whether granting `seats` could make `waiter` wait longer. In doubt, it could.
pub(super) fn delays(scheduler: &Scheduler, seats: &[Seat], waiter: &Want) -> bool {
    let layout = scheduler.layout();
    let mut tried = BTreeSet::new();
    let outcome = each_seating(layout, waiter, &[], |chance| {
        // The waiter could take `chance` as soon as all but these leases have ended.
        let mut with_waiter = chance.to_vec();
        let staying =
            scheduler.leases().filter(|lease| add(layout, &mut with_waiter, &lease.seats));
        let staying: Vec<_> = staying.collect();
        if add(layout, &mut with_waiter, seats)
            || !tried.insert(staying.iter().map(|lease| lease.id).collect::<Vec<_>>())
        {
            return ControlFlow::Continue(());
        }
        let taken: Vec<_> = staying.iter().flat_map(|l| &l.seats).chain(seats).copied().collect();
        match any_seating(layout, waiter, &taken) {
            Some(_) => ControlFlow::Continue(()),
            None => ControlFlow::Break(Stop::Visitor),
        }
    });
    outcome.is_break()
}

/// Adds all of `seats` to `taken` if they fit, and otherwise none.
fn add(layout: &Layout, taken: &mut Vec<Seat>, seats: &[Seat]) -> bool {
    let before = taken.len();
    for seat in seats {
        if !layout.fits(taken, seat) {
            taken.truncate(before);
            return false;
        }
        taken.push(*seat);
    }
    true
}
