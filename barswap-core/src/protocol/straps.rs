//! The reply to `ReadStraps`: the registers by which an NVIDIA die sizes its BAR1.

use serde::{Deserialize, Serialize};

use crate::pci::PciId;
use crate::shrink::strap::StrapLayout;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Straps {
    pub first: u32,
    pub second: u32,
    /// The size that they set. It differs from the BAR's if no known layout fits them.
    pub bar1_size: u64,
}

impl Straps {
    /// The registers of a die of this board, whose BAR1 has `size`.
    pub fn new(board: PciId, straps: [u32; 2], size: u64) -> Self {
        let layout = StrapLayout::predicting(board, straps, size);
        let bar1_size = layout.unwrap_or(StrapLayout::usual_for(board)).size(straps);
        Self { first: straps[0], second: straps[1], bar1_size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shrink::strap::TESLA_K80;
    use crate::size::{GIB, MIB};

    #[test]
    fn a_k80s_strap_gives_16_gib_and_once_shrunk_256_mib() {
        let size = |first, size| Straps::new(TESLA_K80, [first, 0], size).bar1_size;
        assert_eq!(size(0x8042_0096, 16 * GIB), 16 * GIB);
        assert_eq!(size(0x8040_8096, 256 * MIB), 256 * MIB);
        // The report shows what the strap says even where the die ignores it.
        assert_eq!(size(0x8040_8096, 16 * GIB), 256 * MIB);
    }

    #[test]
    fn another_boards_two_fields_are_added() {
        let p40 = "10de:1b38".parse().unwrap();
        assert_eq!(Straps::new(p40, [0xffff_7fff, 0x0070_0000], 16 * GIB).bar1_size, 16 * GIB);
    }
}
