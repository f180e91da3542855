//! The reply to `ReadStraps`: the registers by which an NVIDIA die sizes its BAR1.
//!
//! The fields are as envytools describes them for G80 and later.

use serde::{Deserialize, Serialize};

use crate::size::MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Straps {
    pub first: u32,
    pub second: u32,
    pub bar1_size: u64,
}

impl Straps {
    /// Within BAR0.
    pub const OFFSETS: [u64; 2] = [0x10_1000, 0x10_100c];

    pub fn new([first, second]: [u32; 2]) -> Self {
        Self { first, second, bar1_size: (64 * MIB) << ((first >> 14 & 3) + (second >> 20 & 7)) }
    }

    /// Registers that give this size, or the nearest that they can.
    pub fn for_size(size: u64) -> Self {
        let doublings = (size / (64 * MIB)).max(1).ilog2();
        let first = doublings.min(3);
        Self::new([first << 14, (doublings - first).min(7) << 20])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_of_eight_is_16_gib_and_of_two_256_mib() {
        let sizes = [[0xffff_7fff, 0x0070_0000], [0x8000, 0xff8f_ffff]].map(Straps::new);
        assert_eq!(sizes.map(|straps| straps.bar1_size), [16 << 30, 256 << 20]);
    }
}
