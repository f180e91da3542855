//! The check that writes to no die: each is routed, read and parked, and the swaps are timed.

use std::time::Duration;

use super::interrupt::Interrupt;
use super::report::{CheckError, DieStraps, Kind, Report, SwapTime};
use super::tour::{Stop, Tour, answered};

pub fn check(tour: &mut Tour, interrupt: &Interrupt, report: &mut Report) {
    for die in tour.status.dies() {
        if let Some(why) = &die.unavailable {
            report.record(
                Kind::Route,
                &[die.index],
                None,
                Err(CheckError::NotTested(why.clone())),
            );
        }
    }
    let mut times = Vec::new();
    let mut swaps = tour.status.counters.swaps;
    for stop in tour.stops() {
        let routed = interrupt
            .check()
            .and_then(|()| route_and_read(tour, &stop, &mut swaps, report));
        times.extend(routed.iter().flatten());
        report.record(
            Kind::Route,
            &stop.dies,
            stop.slot,
            routed.map(|_| String::new()),
        );
    }
    times.sort_unstable();
    report.swap_time = times.last().map(|worst: &Duration| SwapTime {
        swaps: times.len(),
        median_us: times[times.len() / 2].as_micros(),
        worst_us: worst.as_micros(),
        simulated: tour.status.simulated,
    });
}

/// Returns the time of the swap, unless the dies needed none. `swaps` follows the daemon's count.
fn route_and_read(
    tour: &mut Tour,
    stop: &Stop,
    swaps: &mut u64,
    report: &mut Report,
) -> Result<Option<Duration>, CheckError> {
    let mut visit = tour.visit(stop, 0)?;
    let status = visit.client.status()?;
    let was_swapped = std::mem::replace(swaps, status.counters.swaps) != status.counters.swaps;
    let slot = stop.slot.and_then(|slot| status.slots.get(slot.0));
    for window in visit.grant.dies.clone() {
        if slot.is_some_and(|slot| slot.base != window.base) {
            return Err(CheckError::Failed(format!(
                "it was routed at {:#x} instead",
                window.base
            )));
        }
        let read = visit
            .read_ends(&window)
            .and_then(answered)
            .map(|_| String::new());
        report.record(Kind::Read, &[window.index], stop.slot, read);
        // Another maker's die has no straps, and one that cannot be read has failed just above.
        let die = window.index;
        if report.straps.iter().all(|known| known.die != die)
            && let Ok(straps) = visit.client.read_straps(visit.grant.lease, die)
        {
            report.straps.push(DieStraps { die, straps });
        }
    }
    let time = visit.leave()?;
    Ok(was_swapped.then_some(time))
}
