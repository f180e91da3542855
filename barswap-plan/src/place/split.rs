//! Cuts a model's units into one run for each die.

use std::ops::{Div, Range, Sub};

/// Returns the run of `units` that each die takes, so that the fullest die has as much to spare as
/// it can.
///
/// `bytes` is what a run takes, and never shrinks as the run grows. Every die gets a unit.
pub fn balanced(
    units: Range<usize>,
    room: &[u64],
    bytes: impl Fn(Range<usize>) -> u64,
) -> Option<Vec<Range<usize>>> {
    let sparing = |spare| filled(units.clone(), room, spare, &bytes);
    sparing(0)?;
    sparing(last_true(0, *room.iter().min()?, |spare| {
        sparing(spare).is_some()
    }))
}

/// Gives each die in turn all that it can take, which fits if any split does, unless a die is too
/// small for some single unit.
pub fn filled(
    units: Range<usize>,
    room: &[u64],
    spare: u64,
    bytes: impl Fn(Range<usize>) -> u64,
) -> Option<Vec<Range<usize>>> {
    let mut start = units.start;
    let mut runs = Vec::new();
    for (later_dies, room) in (0..room.len()).rev().zip(room) {
        let last_end = units.end.checked_sub(later_dies)?;
        let end = last_true(start, last_end, |end| {
            bytes(start..end).saturating_add(spare) <= *room
        });
        if end == start {
            return None;
        }
        runs.push(start..end);
        start = end;
    }
    (start == units.end).then_some(runs)
}

/// Returns the largest of `low..=high` for which `holds`, given that it holds up to some point and
/// no further. `low` is not tried.
pub fn last_true<T>(mut low: T, mut high: T, mut holds: impl FnMut(T) -> bool) -> T
where
    T: Copy + Ord + From<u8> + Sub<Output = T> + Div<Output = T>,
{
    while low < high {
        let middle = high - (high - low) / T::from(2);
        if holds(middle) {
            low = middle
        } else {
            high = middle - T::from(1)
        }
    }
    low
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns the most that the fullest die can have to spare, by trying every split.
    fn best_spare(sizes: &[u64], room: &[u64]) -> Option<u64> {
        let Some((first, others)) = room.split_first() else {
            return sizes.is_empty().then_some(u64::MAX);
        };
        let after = |count: usize| {
            let own = first.checked_sub(sizes[..count].iter().sum())?;
            Some(own.min(best_spare(&sizes[count..], others)?))
        };
        (1..=sizes.len()).filter_map(after).max()
    }

    proptest! {
        #[test]
        fn no_split_leaves_more_to_spare(
            sizes in prop::collection::vec(1..20u64, 1..10),
            room in 20..70u64,
            dies in 1..5usize,
            uneven in 0..30u64,
        ) {
            let room: Vec<_> = (0..dies as u64).map(|die| room + die % 2 * uneven).collect();
            let runs = balanced(0..sizes.len(), &room, |run| sizes[run].iter().sum());
            let spare = runs.map(|runs| {
                let spare = |run: Range<usize>, room: &u64| room - sizes[run].iter().sum::<u64>();
                runs.into_iter().zip(&room).map(|(run, room)| spare(run, room)).min().unwrap()
            });
            // Up to this much to spare, every die can hold any one unit.
            let assured = room[0] - sizes.iter().max().unwrap();
            let best = best_spare(&sizes, &room);
            let capped = |spare: u64| spare.min(assured);
            prop_assert_eq!(spare.map(capped), best.map(capped));
        }
    }
}
