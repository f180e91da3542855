//! An upper bound on a die's compute buffer for every run of units, which is never smaller for a
//! longer run.
//!
//! The real buffer is not so orderly: one more block can move a small tensor, and with it the
//! hole that a large one fell into. So a run is given the most that any run inside it needs.

use std::collections::HashMap;
use std::ops::Range;

use super::architecture::Wiring;
use super::replay::{Device, Replay, Scratch};
use super::shape::Shape;

/// The longest run that is replayed. Where the blocks repeat, so do the holes, and longer runs show
/// nothing new.
const LONGEST_REPLAY: usize = 16;
/// A longer run is still replayed if it starts before this unit and reaches the last block. It may
/// then have every block that reads a mask, and so free that mask.
const EDGE: usize = 6;

#[derive(Debug)]
pub struct Envelope {
    /// The bounds, indexed by a run's first unit and then by its length.
    peaks: Vec<Vec<u64>>,
}

impl Envelope {
    /// Computes the bounds for a die that directly follows the host's layers, or else for any other
    /// die.
    pub fn new(replay: &Replay, shape: &Shape, units: usize, after_host: bool) -> Self {
        let lenders: Vec<_> = shape
            .attentions()
            .filter_map(|attention| attention.borrows_from)
            .collect();
        let is_irregular = !lenders.is_empty()
            || matches!(shape.architecture.wiring, Wiring::Single | Wiring::Pruned);
        let classes = classes(shape, units, is_irregular);
        let mut replayed = HashMap::new();
        let mut scratch = Scratch::default();
        let mut peaks = vec![Vec::new(); units];
        peaks.push(vec![0]);
        for start in (0..units).rev() {
            let mut row = vec![0];
            for end in start + 1..=units {
                let length = end - start;
                // A die that lacks the block whose cache is shared must copy that cache, so the
                // shorter run may need more.
                let inner = if lenders.contains(&start) {
                    0
                } else {
                    peaks[start + 1][length - 1]
                };
                let mut peak = inner.max(row[length - 1]);
                let nearly_all = start < EDGE && end + 1 >= units;
                if length <= LONGEST_REPLAY || nearly_all || is_irregular {
                    // The units on either side decide what crosses the die's edges.
                    let alike = &classes[start..end + 2];
                    // Blocks that never run do not stand between the host and a die.
                    let is_first = after_host || start > shape.blocks.len();
                    let device = Device::die(start..end, if is_first { start } else { 0 });
                    let own = || replay.peak(&device, &mut scratch);
                    peak = peak.max(*replayed.entry(alike).or_insert_with(own));
                }
                row.push(peak);
            }
            peaks[start] = row;
        }
        Self { peaks }
    }

    pub fn peak(&self, units: Range<usize>) -> u64 {
        self.peaks[units.start][units.len()]
    }
}

/// Returns a number for each unit, the same for those that replay alike, with one more at each end.
/// In an irregular model no two do, since a block may then depend on one that is not beside it.
fn classes(shape: &Shape, units: usize, is_irregular: bool) -> Vec<usize> {
    let kind = |unit: usize| shape.blocks.get(unit)?.attention.map(|own| own.windowed);
    let is_special = |unit: usize| {
        // The first block with each kind of cache converts its mask, and the last frees it.
        let differs = |other| kind(other) != kind(unit);
        let at_an_end = (0..unit).all(differs) || (unit + 1..shape.blocks.len()).all(differs);
        is_irregular || at_an_end
    };
    let mut numbers = HashMap::new();
    let inner = (0..units).map(|unit| {
        *numbers
            .entry((shape.blocks.get(unit), is_special(unit).then_some(unit)))
            .or_insert(unit)
    });
    [units].into_iter().chain(inner).chain([units]).collect()
}
