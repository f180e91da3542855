//! The registers by which a simulated die sizes its big BAR.

use barswap_protocol::PciId;
use barswap_protocol::size::MIB;

use crate::machine::Device;
use crate::machine::report::ResizableBar;
use crate::pci::extended;
use crate::shrink::strap::{self, OVERRIDE, StrapLayout};
use crate::shrink::{SIZE_MASK, size_bits};

const K80_CHIP: u32 = 0x0f22_d0a1;
/// Every other board is given a Pascal's.
const OTHER_CHIP: u32 = 0x1320_00a1;
const CAPABILITY: u16 = extended::FIRST + 4;
const CONTROL: u16 = extended::FIRST + 8;

/// The registers that a write can change: the two straps, and the control of a resizable BAR.
pub type ChipState = [u32; 3];

#[derive(Clone, Debug)]
pub(super) struct Chip {
    /// The index of the big BAR.
    pub bar: u8,
    pub state: ChipState,
    /// Whether its BAR keeps its size, whatever the registers say.
    pub(crate) is_stuck: bool,
    board: PciId,
    first_size: u64,
    /// The sizes of a resizable BAR. With any, the straps do nothing.
    sizes: Vec<u64>,
}

impl Chip {
    /// Returns the chip of a function that has NVIDIA's registers or a resizable BAR.
    pub fn of(device: &Device, resizable: Option<&ResizableBar>) -> Option<Self> {
        let size_of = |index| device.bars.iter().find(|bar| bar.index == index)?.size;
        let has_straps = device.id.vendor == PciId::NVIDIA && size_of(0) >= Some(16 * MIB);
        let bar = resizable
            .map(|resizable| resizable.bar.index)
            .or(has_straps.then_some(1))?;
        let mut chip = Self {
            bar,
            state: ChipState::default(),
            is_stuck: false,
            board: device.id,
            first_size: size_of(bar)?,
            sizes: resizable
                .map(|resizable| resizable.sizes.clone())
                .unwrap_or_default(),
        };
        chip.state = chip.first_state();
        Some(chip)
    }

    /// Returns the registers at power-on, and after a reset.
    pub(crate) fn first_state(&self) -> ChipState {
        // A K80's override is set already. Its other bits are made up, to show that they are kept.
        let others = if strap::is_proven(self.board) {
            [OVERRIDE | 0x40_0096, 0]
        } else {
            [0xc000, 0]
        };
        let [first, second] = StrapLayout::usual_for(self.board).with_size(others, self.first_size);
        [
            first,
            second,
            size_bits(self.first_size) | 1 << 5 | u32::from(self.bar),
        ]
    }

    pub fn size(&self) -> u64 {
        let first = self.first_state();
        if self.is_stuck || self.state == first {
            self.first_size
        } else if self.sizes.is_empty() {
            let straps = [0, 1].map(|i| {
                if self.state[i] & OVERRIDE == 0 {
                    first[i]
                } else {
                    self.state[i]
                }
            });
            StrapLayout::usual_for(self.board).size(straps)
        } else {
            MIB << ((self.state[2] & SIZE_MASK) >> 8).min(40)
        }
    }

    /// Returns the word at an offset in BAR0.
    pub(crate) fn read_memory(&self, offset: u64) -> u32 {
        match Self::strap_at(offset) {
            Some(i) => self.state[i],
            None if offset != u64::from(strap::CHIP_ID) => 0,
            None if strap::is_proven(self.board) => K80_CHIP,
            None => OTHER_CHIP,
        }
    }

    pub(crate) fn write_memory(&mut self, offset: u64, value: u32) {
        if let Some(i) = Self::strap_at(offset) {
            self.state[i] = value;
        }
    }

    /// Returns the word at an offset in extended config space.
    pub(crate) fn read_extended(&self, offset: u16) -> u32 {
        match offset {
            _ if self.sizes.is_empty() => 0,
            extended::FIRST => 1 << 16 | u32::from(extended::RESIZABLE_BAR),
            CAPABILITY => {
                let bits = self.sizes.iter().map(|&size| (size_bits(size) >> 8) + 4);
                bits.filter_map(|bit| 1u32.checked_shl(bit))
                    .fold(0, |all, bit| all | bit)
            }
            CONTROL => self.state[2],
            _ => 0,
        }
    }

    pub(crate) fn write_extended(&mut self, offset: u16, value: u32) {
        if offset == CONTROL && !self.sizes.is_empty() {
            self.state[2] = self.state[2] & !SIZE_MASK | value & SIZE_MASK;
        }
    }

    fn strap_at(offset: u64) -> Option<usize> {
        strap::OFFSETS
            .iter()
            .position(|&known| u64::from(known) == offset)
    }
}
