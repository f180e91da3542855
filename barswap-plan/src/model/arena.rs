//! Hands out a compute buffer's bytes by ggml's rule, so that it leaves the same holes.

use std::ops::Range;

use smart_default::SmartDefault;

const ALIGNMENT: u64 = 32;
const EVERYTHING: Range<u64> = 0..u64::MAX;

#[derive(Debug, SmartDefault)]
pub struct Arena {
    /// The free ranges, in the order of their starts. One of them has no end.
    #[default(Vec::from([EVERYTHING]))]
    holes: Vec<Range<u64>>,
    /// The size that the buffer must have had so far.
    pub peak: u64,
}

impl Arena {
    /// Allocates at the start of the smallest hole that fits, and of the last one if several are
    /// equal.
    pub fn take(&mut self, bytes: u64) -> Range<u64> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let sizes = self
            .holes
            .iter()
            .map(|hole| hole.end - hole.start)
            .enumerate()
            .rev();
        let tightest = sizes
            .filter(|&(_, size)| size >= bytes)
            .min_by_key(|&(_, size)| size);
        let (index, size) = tightest.expect("a model's limits keep its tensors far below 2^64");
        let start = self.holes[index].start;
        self.holes[index].start += bytes;
        if size == bytes {
            self.holes.remove(index);
        }
        self.peak = self.peak.max(start + bytes);
        start..start + bytes
    }

    /// Frees a range. As in ggml, an empty tensor leaves an empty hole, which can keep two others
    /// apart.
    pub fn give_back(&mut self, place: Range<u64>) {
        let holes = &mut self.holes;
        let touches = |hole: &Range<u64>| hole.end == place.start || hole.start == place.end;
        let Some(index) = holes.iter().position(touches) else {
            return holes.insert(
                holes.partition_point(|hole| hole.start < place.start),
                place,
            );
        };
        if holes[index].end != place.start {
            holes[index].start = place.start;
        } else if holes
            .get(index + 1)
            .is_some_and(|next| next.start == place.end)
        {
            holes[index].end = holes.remove(index + 1).end;
        } else {
            holes[index].end = place.end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_hole_is_filled_and_neighbours_merge() {
        let mut arena = Arena::default();
        let [large, between, small, _last] = [128, 32, 64, 1].map(|bytes| arena.take(bytes));
        arena.give_back(large);
        arena.give_back(small);
        let filled = arena.take(64);
        assert_eq!(filled, 160..224);
        arena.give_back(filled);
        arena.give_back(between);
        assert_eq!((arena.take(224), arena.peak), (0..224, 256));
    }
}
