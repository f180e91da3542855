//! A verdict on each range of addresses, from the checks that were made in it.

use barswap_protocol::text::named;
use barswap_protocol::{DieIndex, SlotIndex, SlotStatus, Status};

use super::report::{Check, Health, Kind, Outcome, RangeVerdict};
use super::tour::ALL_ONES;

/// Judges each slot and dead range, lowest first.
pub fn judge(status: &Status, checks: &[Check]) -> Vec<RangeVerdict> {
    let known = status.dead.iter().map(|dead| RangeVerdict {
        base: dead.range.start(),
        size: dead.range.size(),
        slot: None,
        verdict: Health::Dead,
        detail: format!("{}; barswapd keeps off it", dead.evidence),
    });
    let tested = status.slots.iter().map(|slot| {
        let (verdict, detail) = of_slot(status, slot, checks);
        RangeVerdict {
            base: slot.base,
            size: slot.size,
            slot: Some(slot.index),
            verdict,
            detail,
        }
    });
    let mut ranges: Vec<_> = known.chain(tested).collect();
    ranges.sort_by_key(|range| range.base);
    ranges
}

/// Returns the verdict that failed checks give a range, if they give one. A range is blamed only if
/// no die passed in it, and a die only if it passed nowhere.
fn by_failures(checks: &[Check], is_here: impl Fn(&Check) -> bool) -> Option<(Health, String)> {
    for (kind, failure) in [
        (Kind::Read, "only all ones"),
        (Kind::Pattern, "no pattern kept"),
    ] {
        let with = |outcome| {
            checks
                .iter()
                .filter(move |check| check.check == kind && check.outcome == outcome)
        };
        // A read that was refused or cut off says nothing about the addresses.
        let is_evidence =
            |check: &&Check| is_here(check) && (kind != Kind::Read || check.detail == ALL_ONES);
        let failed = with(Outcome::Failed).filter(is_evidence);
        let mut dies: Vec<DieIndex> = failed.flat_map(|check| check.dies.clone()).collect();
        if dies.is_empty() || with(Outcome::Passed).any(&is_here) {
            continue;
        }
        let count = dies.len();
        dies.retain(|die| with(Outcome::Passed).any(|check| check.dies.contains(die)));
        if !dies.is_empty() {
            let dies = named("die", dies);
            return Some((
                Health::Dead,
                format!("{failure} on {dies}, unlike elsewhere"),
            ));
        }
        if kind == Kind::Read {
            return Some(match count {
                1 => (
                    Health::Unknown,
                    format!("{failure}, on a die that answers nowhere"),
                ),
                _ => (Health::Dead, format!("{failure}, on every die")),
            });
        }
    }
    None
}

fn of_slot(status: &Status, slot: &SlotStatus, checks: &[Check]) -> (Health, String) {
    let is_here = |check: &Check| {
        check
            .slot
            .is_some_and(|first| covers(status, check, first, slot))
    };
    if let Some(verdict) = by_failures(checks, is_here) {
        return verdict;
    }
    let mut passed = checks
        .iter()
        .filter(|check| check.outcome == Outcome::Passed);
    let has_passed =
        passed.any(|check| matches!(check.check, Kind::Read | Kind::Pattern) && is_here(check));
    // A resident die's driver allows no raw read, but CUDA has then used its addresses.
    let owner = status
        .dies()
        .find(|die| (die.resident || die.fixed) && slot.die == Some(die.index));
    let has_run_cuda = checks.iter().any(|check| {
        (check.check, check.outcome) == (Kind::CudaExclusive, Outcome::Passed)
            && owner.is_some_and(|die| check.dies.contains(&die.index))
    });
    if has_passed || has_run_cuda {
        (Health::Good, String::new())
    } else {
        (Health::Unknown, "no die could be read there".to_owned())
    }
}

/// Returns whether a check that began at slot `first` reached `slot`. A die with a large BAR takes
/// the slots after its first too.
fn covers(status: &Status, check: &Check, first: SlotIndex, slot: &SlotStatus) -> bool {
    let size = status
        .dies()
        .filter(|die| check.dies.contains(&die.index))
        .filter_map(|die| die.bar_size)
        .max();
    let start = status.slots.get(first.0).map(|first| first.base);
    start
        .zip(size)
        .is_some_and(|(start, size)| (start..start.saturating_add(size)).contains(&slot.base))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reads_of_all_ones_make_a_range_dead() {
        let verdict = |detail: &str| {
            let read = |die| Check {
                check: Kind::Read,
                dies: vec![DieIndex(die)],
                slot: None,
                outcome: Outcome::Failed,
                detail: detail.to_owned(),
            };
            by_failures(&[read(0), read(1)], |_| true)
        };
        let dead = (Health::Dead, "only all ones, on every die".to_owned());
        assert_eq!(verdict(ALL_ONES), Some(dead));
        assert_eq!(verdict("barswapd can no longer be reached"), None);
    }
}
