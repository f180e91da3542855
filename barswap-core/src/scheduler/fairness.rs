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

/// Bounds the sets of leases that are tried for one way to seat a waiter.
const MAX_SETS: usize = 256;

/// Whether granting `seats` could make `waiter` wait longer. In doubt, it could.
pub(super) fn delays(scheduler: &Scheduler, seats: &[Seat], waiter: &Want) -> bool {
    let layout = scheduler.layout();
    let leases: Vec<_> = scheduler.leases().map(|lease| lease.seats.as_slice()).collect();
    let mut tried = BTreeSet::new();
    let outcome = each_seating(layout, waiter, &[], |chance| {
        // The waiter could take `chance` as soon as all but the `staying` seats are free.
        each_largest_set(layout, chance.to_vec(), &leases, &mut 0, &mut |mut with_waiter| {
            let mut staying = with_waiter[chance.len()..].to_vec();
            if add(layout, &mut with_waiter, seats)
                || !tried.insert(staying.iter().map(|seat| seat.die).collect::<Vec<_>>())
            {
                return ControlFlow::Continue(());
            }
            staying.extend(seats);
            match any_seating(layout, waiter, &staying) {
                Some(_) => ControlFlow::Continue(()),
                None => ControlFlow::Break(Stop::Visitor),
            }
        })
    });
    outcome.is_break()
}

/// Calls `visit` with `taken` followed by each largest set of `leases` that fits beside it.
///
/// There can be several: a riser's window may span the waiter's slot if two of its leases stay,
/// but not if either one does.
fn each_largest_set(
    layout: &Layout,
    mut taken: Vec<Seat>,
    leases: &[&[Seat]],
    steps: &mut usize,
    visit: &mut impl FnMut(Vec<Seat>) -> ControlFlow<Stop>,
) -> ControlFlow<Stop> {
    *steps += 1;
    if *steps > MAX_SETS {
        return ControlFlow::Break(Stop::TooLong);
    }
    let mut leases = leases.to_vec();
    leases.retain(|seats| add(layout, &mut taken.clone(), seats));
    let mut all = taken.clone();
    let Some(clash) = leases.iter().position(|seats| !add(layout, &mut all, seats)) else {
        return visit(all);
    };
    let clash = leases.remove(clash);
    each_largest_set(layout, taken.clone(), &leases, steps, visit)?;
    taken.extend(clash);
    each_largest_set(layout, taken, &leases, steps, visit)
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
