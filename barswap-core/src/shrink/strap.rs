//! The straps by which an NVIDIA die sizes its BAR1. They lie in BAR0, and take effect at once.
//!
//! BAR1 has 64 MiB, doubled as many times as the strap says. Two layouts are known:
//!
//! ```text
//!             register    31         22:20   17:16   15:14
//! one field   0x101000  | override |       |    doublings    |   a K80, by dcherrera/Foundry
//! two fields  0x101000  | override |       |       |    A    |   G80 and later, by envytools:
//!             0x10100c  | override |   B   |       |         |   the doublings are A + B
//! ```

use barswap_protocol::size::MIB;
use barswap_protocol::{PciId, Straps};

use super::SMALL_BAR;

/// The offset in BAR0 of the word that names the chip.
pub const CHIP_ID: u32 = 0;
/// The offsets in BAR0 of the two strap registers.
pub const OFFSETS: [u32; 2] = [0x10_1000, 0x10_100c];
/// A written value counts only while this bit is set. A K80 starts with it set.
pub const OVERRIDE: u32 = 1 << 31;

/// The id of a K80's dies.
pub const TESLA_K80: PciId = PciId {
    vendor: PciId::NVIDIA,
    device: 0x102d,
};
/// The boards whose strap has been shown to work, and the chip that each has.
const PROVEN: [(PciId, u32); 1] = [(TESLA_K80, 0x0f2)];
/// Earlier chips have other straps.
const G80: u32 = 0x050;
const LEAST_BAR: u64 = 64 * MIB;

/// The ways in which the straps hold the size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StrapLayout {
    /// One field of the first register holds it.
    OneField,
    /// A field of each register holds a part of it.
    TwoFields,
}

/// Whether a board is known to shrink by its strap.
pub fn is_proven(board: PciId) -> bool {
    PROVEN.iter().any(|&(id, _)| id == board)
}

/// Whether the word at [`CHIP_ID`] is one that a die of this board could give.
pub(super) fn is_chip_of(board: PciId, word: u32) -> bool {
    let chip = word >> 20 & 0x1ff;
    match PROVEN.iter().find(|&&(id, _)| id == board) {
        Some(&(_, known)) => word >> 20 == known,
        // A chip that refuses a read gives 0xbad in the top bits.
        None => word >> 30 == 0 && chip >= G80,
    }
}

/// Returns what the registers of a die of this board say, where its BAR1 has `size`.
pub fn interpret(board: PciId, straps: [u32; 2], size: u64) -> Straps {
    let layout = StrapLayout::predicting(board, straps, size);
    let bar1_size = layout.unwrap_or(StrapLayout::usual_for(board)).size(straps);
    Straps {
        first: straps[0],
        second: straps[1],
        bar1_size,
    }
}

impl StrapLayout {
    /// Returns the layout that a board is thought to have.
    pub(crate) fn usual_for(board: PciId) -> Self {
        if is_proven(board) {
            Self::OneField
        } else {
            Self::TwoFields
        }
    }

    /// Returns the layout by which these registers give the size that the BAR really has.
    pub(crate) fn predicting(board: PciId, straps: [u32; 2], size: u64) -> Option<Self> {
        let other = (!is_proven(board)).then_some(Self::OneField);
        let mut layouts = [Self::usual_for(board)].into_iter().chain(other);
        layouts.find(|layout| layout.size(straps) == size)
    }

    /// Returns the bits of each register that set the size.
    pub(crate) fn masks(self) -> [u32; 2] {
        match self {
            Self::OneField => [0xf << 14, 0],
            Self::TwoFields => [0x3 << 14, 0x7 << 20],
        }
    }

    /// Returns the size of BAR1 that these registers set.
    pub fn size(self, [first, second]: [u32; 2]) -> u64 {
        let [first_mask, second_mask] = self.masks();
        LEAST_BAR << (((first & first_mask) >> 14) + ((second & second_mask) >> 20))
    }

    /// Returns the registers with their fields set for the nearest size that they can give. The
    /// first field is raised or lowered only as far as it must be.
    pub(crate) fn with_size(self, [first, second]: [u32; 2], size: u64) -> [u32; 2] {
        let [first_mask, second_mask] = self.masks();
        let most_first = first_mask >> 14;
        let most_second = second_mask >> 20;
        let doublings = (size / LEAST_BAR)
            .max(1)
            .ilog2()
            .min(most_first + most_second);
        let a =
            ((first & first_mask) >> 14).clamp(doublings.saturating_sub(most_second), doublings);
        let b = doublings - a;
        [
            first & !first_mask | a << 14,
            second & !second_mask | b << 20,
        ]
    }

    /// Returns the registers of a shrunk die.
    pub(super) fn shrunk(self, straps: [u32; 2]) -> [u32; 2] {
        let small = self.with_size(straps, SMALL_BAR);
        [0, 1].map(|i| {
            if small[i] == straps[i] {
                small[i]
            } else {
                small[i] | OVERRIDE
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use barswap_protocol::size::GIB;

    use super::*;

    const P40: PciId = PciId {
        vendor: PciId::NVIDIA,
        device: 0x1b38,
    };

    #[test]
    fn a_k80_goes_from_eight_doublings_to_two_and_keeps_every_other_bit() {
        let straps = [0xfffe_3fff, 0xffff_ffff];
        let layout = StrapLayout::predicting(TESLA_K80, straps, 16 * GIB).unwrap();
        assert_eq!(layout.shrunk(straps), [0xfffc_bfff, 0xffff_ffff]);
    }

    #[test]
    fn two_fields_are_added_and_only_a_changed_register_is_overridden() {
        for (straps, shrunk) in [
            ([0x8001, 0x70_0001], [0x8001, 0x8000_0001]),
            ([0xc000, 0x60_0000], [0x8000_8000, OVERRIDE]),
        ] {
            let layout = StrapLayout::predicting(P40, straps, 32 * GIB).unwrap();
            assert_eq!(layout.shrunk(straps), shrunk);
            assert_eq!(layout.size(shrunk), SMALL_BAR);
        }
    }

    #[test]
    fn a_strap_that_does_not_give_the_real_size_has_no_layout() {
        assert_eq!(
            StrapLayout::predicting(P40, [0x8000, 0x60_0000], 32 * GIB),
            None
        );
        assert_eq!(
            StrapLayout::predicting(TESLA_K80, [0x8000, 0x60_0000], 16 * GIB),
            None
        );
    }

    #[test]
    fn silence_and_refusals_are_no_chip() {
        assert!(is_chip_of(TESLA_K80, 0x0f22_d0a1) && is_chip_of(P40, 0x1320_00a1));
        assert!(!is_chip_of(TESLA_K80, 0x1320_00a1));
        for word in [0, u32::MAX, 0xbad0_ac01, 0xbadf_1100] {
            assert!(
                !is_chip_of(TESLA_K80, word) && !is_chip_of(P40, word),
                "{word:#x}"
            );
        }
    }

    #[test]
    fn a_k80s_strap_gives_16_gib_and_once_shrunk_256_mib() {
        let size = |first, size| interpret(TESLA_K80, [first, 0], size).bar1_size;
        assert_eq!(size(0x8042_0096, 16 * GIB), 16 * GIB);
        assert_eq!(size(0x8040_8096, 256 * MIB), 256 * MIB);
        // The report shows what the strap says even where the die ignores it.
        assert_eq!(size(0x8040_8096, 16 * GIB), 256 * MIB);
    }

    #[test]
    fn another_boards_two_fields_are_added() {
        let p40 = "10de:1b38".parse().unwrap();
        assert_eq!(
            interpret(p40, [0xffff_7fff, 0x0070_0000], 16 * GIB).bar1_size,
            16 * GIB
        );
    }
}
