//! Ranges of physical addresses.

use std::str::FromStr;

use derive_more::{Debug, Display};
use serde::{Deserialize, Serialize};

use crate::ParseError;

/// A non-empty range of physical addresses.
#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug, Display, Serialize, Deserialize,
)]
#[display("{start:#x}-{last:#x}")]
#[debug("{self}")]
#[serde(try_from = "[u64; 2]", into = "[u64; 2]")]
pub struct Range {
    start: u64,
    last: u64,
}

impl Range {
    /// Every address.
    pub const ALL: Self = Self {
        start: 0,
        last: u64::MAX,
    };

    /// Returns the addresses `start..=last`, or `None` if there are none.
    pub fn new(start: u64, last: u64) -> Option<Self> {
        (start <= last).then_some(Self { start, last })
    }

    /// Returns `size` bytes from `start`, or `None` if that is empty or passes the end of the
    /// address space.
    pub fn sized(start: u64, size: u64) -> Option<Self> {
        Self::new(start, start.checked_add(size.checked_sub(1)?)?)
    }

    /// Returns the first address.
    pub fn start(self) -> u64 {
        self.start
    }

    /// Returns the last address.
    pub fn last(self) -> u64 {
        self.last
    }

    /// Returns the first address past the range, or the last of all if there is none.
    pub fn end(self) -> u64 {
        self.last.saturating_add(1)
    }

    /// Returns the size in bytes, which is one too small for [`Range::ALL`].
    pub fn size(self) -> u64 {
        (self.last - self.start).saturating_add(1)
    }

    /// Whether the address lies in the range.
    pub fn has(self, address: u64) -> bool {
        self.start <= address && address <= self.last
    }

    /// Whether all of `other` lies in the range.
    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.last <= self.last
    }

    /// Whether the ranges have an address in common.
    pub fn overlaps(self, other: Self) -> bool {
        self.intersection(other).is_some()
    }

    /// Whether it overlaps any of `sorted`, which are lowest first and lie apart.
    pub fn overlaps_any(self, sorted: &[Self]) -> bool {
        let next = sorted.partition_point(|other| other.last() < self.start());
        sorted.get(next).is_some_and(|other| other.overlaps(self))
    }

    /// Returns the same addresses, as sorted ranges that lie apart.
    pub fn merged(ranges: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_unstable_by_key(|range| range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = kept.overlaps(*next);
            if overlaps {
                *kept = kept.join(*next);
            }
            overlaps
        });
        ranges
    }

    /// Returns the addresses that both have.
    pub fn intersection(self, other: Self) -> Option<Self> {
        Self::new(self.start.max(other.start), self.last.min(other.last))
    }

    /// Returns the smallest range that covers both.
    pub fn join(self, other: Self) -> Self {
        Self {
            start: self.start.min(other.start),
            last: self.last.max(other.last),
        }
    }

    /// Returns the smallest range that covers all of `ranges`.
    pub fn hull(ranges: impl IntoIterator<Item = Self>) -> Option<Self> {
        ranges.into_iter().reduce(Self::join)
    }

    /// Returns the range grown to whole units. `unit` is a power of two.
    pub fn rounded_out(self, unit: u64) -> Self {
        Self {
            start: self.start & !(unit - 1),
            last: self.last | (unit - 1),
        }
    }

    /// Returns the blocks of `size` bytes inside the range that are aligned to their size, lowest
    /// first.
    pub fn aligned_blocks(self, size: u64) -> impl Iterator<Item = Self> {
        let block = move |start| Self::sized(start, size).filter(|block| self.covers(*block));
        let first = self.start.checked_next_multiple_of(size).and_then(block);
        std::iter::successors(first, move |previous| {
            previous.last.checked_add(1).and_then(block)
        })
    }

    /// Returns what is left of the range without `holes`, lowest first.
    pub fn without(self, holes: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut holes: Vec<_> = holes
            .into_iter()
            .filter_map(|h| h.intersection(self))
            .collect();
        holes.sort_unstable();
        let mut parts = Vec::new();
        let mut next = self.start;
        for hole in holes {
            parts.extend(
                hole.start
                    .checked_sub(1)
                    .and_then(|last| Self::new(next, last)),
            );
            let Some(after) = hole.last.checked_add(1) else {
                return parts;
            };
            next = next.max(after);
        }
        parts.extend(Self::new(next, self.last));
        parts
    }
}

impl TryFrom<[u64; 2]> for Range {
    type Error = ParseError;

    fn try_from([start, last]: [u64; 2]) -> Result<Self, ParseError> {
        Self::new(start, last).ok_or_else(|| {
            ParseError::new(
                &format!("{start:#x}-{last:#x}"),
                "a range, since it runs backwards",
            )
        })
    }
}

impl FromStr for Range {
    type Err = ParseError;

    /// Reads the first and last address in hexadecimal, as barswap and /proc/iomem print them.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let address = |text: &str| {
            let digits = text.trim().to_ascii_lowercase();
            u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(&digits), 16).ok()
        };
        let range = || {
            let (start, last) = text.split_once('-')?;
            Self::new(address(start)?, address(last)?)
        };
        range().ok_or_else(|| ParseError::new(text, "a range such as \"0x800000000-0xbffffffff\""))
    }
}

impl From<Range> for [u64; 2] {
    fn from(range: Range) -> Self {
        [range.start, range.last]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn empty_and_wrapping_ranges_do_not_exist() {
        assert_eq!(Range::sized(5, 0), None);
        assert_eq!(Range::sized(u64::MAX, 2), None);
        assert!(serde_json::from_str::<Range>("[2, 1]").is_err());
    }

    #[test]
    fn blocks_are_aligned_and_whole() {
        let starts: Vec<_> = Range::new(9, 62)
            .unwrap()
            .aligned_blocks(16)
            .map(Range::start)
            .collect();
        assert_eq!(starts, [16, 32]);
    }

    proptest! {
        #[test]
        fn without_keeps_exactly_the_other_addresses(
            holes in prop::collection::vec((0u64..70, 1u64..9), 0..6),
        ) {
            let holes: Vec<_> = holes.iter().map(|&(a, n)| Range::sized(a, n).unwrap()).collect();
            let whole = Range::new(4, 60).unwrap();
            let parts = whole.without(holes.clone());
            for address in 0..80 {
                let expected = whole.has(address) && !holes.iter().any(|h| h.has(address));
                let found = parts.iter().filter(|part| part.has(address)).count();
                prop_assert_eq!(found, usize::from(expected));
            }
        }
    }
}
