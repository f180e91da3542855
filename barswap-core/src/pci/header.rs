//! The first 64 bytes of config space, which hold everything that decides where an address goes.

use std::collections::BTreeMap;

use barswap_protocol::Range;
use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::window::halves;
use super::{MemoryWindow, PciAddress, PrefetchWindow};

/// Register offsets and bits.
pub mod reg {
    /// The vendor and device numbers.
    pub const ID: u8 = 0x00;
    /// The command register, which is 16 bits wide. The status register above it is cleared by
    /// writing ones.
    pub const COMMAND: u8 = 0x04;
    /// The first BAR.
    pub const BAR0: u8 = 0x10;
    /// How many BARs a function has that is no bridge.
    pub const BAR_COUNT: u8 = 6;
    /// A bridge's non-prefetchable window.
    pub const MEMORY_WINDOW: u8 = 0x20;
    /// The low halves of a bridge's prefetchable window.
    pub const PREFETCH_LOW: u8 = 0x24;
    /// The upper half of that window's base.
    pub const PREFETCH_BASE_UPPER: u8 = 0x28;
    /// The upper half of that window's limit.
    pub const PREFETCH_LIMIT_UPPER: u8 = 0x2c;

    pub(crate) const COMMAND_MEMORY: u32 = 1 << 1;
    pub(crate) const BAR_IO: u32 = 1 << 0;
    pub(crate) const BAR_WIDE: u32 = 1 << 2;
    /// The bit of a BAR that says that it is prefetchable.
    pub const BAR_PREFETCHABLE: u32 = 1 << 3;
    /// The read-only bits of a memory BAR.
    pub(crate) const BAR_FLAGS: u32 = 0xf;

    /// Returns the offset of BAR `index`.
    pub fn bar(index: u8) -> u8 {
        BAR0 + 4 * index
    }
}

/// The headers of some functions.
pub type Registers = BTreeMap<PciAddress, Header>;

/// One BAR of one function.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, Serialize, Deserialize,
)]
#[display("BAR{index} of {device}")]
pub struct BarId {
    /// The function.
    pub device: PciAddress,
    /// The place of the BAR among its registers.
    pub index: u8,
}

/// A function's config header. Offsets are multiples of 4, below 64.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header([u32; 16]);

impl Header {
    /// What a function that is not there reads as.
    pub const ABSENT: Self = Self([u32::MAX; 16]);

    /// Reads the bytes of config space.
    pub fn from_bytes(bytes: &[u8; 64]) -> Self {
        let (words, _) = bytes.as_chunks();
        Self(std::array::from_fn(|i| u32::from_le_bytes(words[i])))
    }

    /// Returns a register.
    pub fn get(&self, offset: u8) -> u32 {
        self.0[usize::from(offset / 4)]
    }

    /// Sets a register.
    pub fn set(&mut self, offset: u8, value: u32) {
        self.0[usize::from(offset / 4)] = value;
    }

    /// Returns the base class, subclass and programming interface.
    pub fn class(&self) -> u32 {
        self.get(0x08) >> 8
    }

    /// Whether the function is a PCI-to-PCI bridge.
    pub fn is_bridge(&self) -> bool {
        self.get(0x0c) >> 16 & 0x7f == 1
    }

    /// Whether the function answers memory accesses, or forwards them if it is a bridge.
    pub fn decodes(&self) -> bool {
        self.get(reg::COMMAND) & reg::COMMAND_MEMORY != 0
    }

    /// Turns memory decoding on or off.
    pub fn set_decodes(&mut self, on: bool) {
        self.set_bits(
            reg::COMMAND,
            reg::COMMAND_MEMORY,
            if on { u32::MAX } else { 0 },
        );
    }

    /// Returns the indices of the memory BARs, implemented or not. A 64-bit BAR takes two.
    pub fn memory_bars(&self) -> impl Iterator<Item = u8> {
        let count = if self.is_bridge() { 2 } else { 6 };
        let next = |&index: &u8| Some(index + 1 + u8::from(self.bar_is_wide(index)));
        std::iter::successors(Some(0), next)
            .take_while(move |&index| index + u8::from(self.bar_is_wide(index)) < count)
            .filter(|&index| self.get(reg::bar(index)) & reg::BAR_IO == 0)
    }

    /// Whether a BAR takes a 64-bit address.
    pub fn bar_is_wide(&self, index: u8) -> bool {
        self.get(reg::bar(index)) & (reg::BAR_IO | reg::BAR_WIDE) == reg::BAR_WIDE
    }

    /// Returns the address that a BAR holds.
    pub fn bar_address(&self, index: u8) -> u64 {
        let upper = if self.bar_is_wide(index) {
            self.get(reg::bar(index + 1))
        } else {
            0
        };
        u64::from(upper) << 32 | u64::from(self.get(reg::bar(index)) & !reg::BAR_FLAGS)
    }

    /// Sets a BAR's address, and keeps its flags.
    pub fn set_bar_address(&mut self, index: u8, address: u64) {
        let (low, upper) = halves(address);
        self.set_bits(reg::bar(index), !reg::BAR_FLAGS, low);
        if self.bar_is_wide(index) {
            self.set(reg::bar(index + 1), upper);
        }
    }

    /// Returns a bridge's non-prefetchable window.
    pub fn memory_window(&self) -> MemoryWindow {
        MemoryWindow::from_register(self.get(reg::MEMORY_WINDOW))
    }

    pub(crate) fn set_memory_window(&mut self, window: MemoryWindow) {
        self.set_bits(reg::MEMORY_WINDOW, 0xfff0_fff0, window.0);
    }

    /// Whether the bridge's prefetchable window takes 64-bit addresses.
    pub fn prefetch_is_wide(&self) -> bool {
        self.get(reg::PREFETCH_LOW) & 0xf == 1
    }

    /// Returns a bridge's prefetchable window.
    pub fn prefetch_window(&self) -> PrefetchWindow {
        // A bridge with no such window reads as zero, which would mean the first MiB.
        match self.get(reg::PREFETCH_LOW) {
            0 => PrefetchWindow::UNUSED,
            low => PrefetchWindow::from_registers(
                low,
                self.get(reg::PREFETCH_BASE_UPPER),
                self.get(reg::PREFETCH_LIMIT_UPPER),
            ),
        }
    }

    /// Returns what a bridge's two windows cover, whether or not it decodes.
    pub fn open_windows(&self) -> impl Iterator<Item = Range> + use<> {
        [self.memory_window().range(), self.prefetch_window().range()]
            .into_iter()
            .flatten()
    }

    /// Sets a bridge's prefetchable window.
    pub fn set_prefetch_window(&mut self, window: PrefetchWindow) {
        self.set_bits(reg::PREFETCH_LOW, 0xfff0_fff0, window.low);
        self.set(reg::PREFETCH_BASE_UPPER, window.base_upper);
        self.set(reg::PREFETCH_LIMIT_UPPER, window.limit_upper);
    }

    /// Replaces the bits of a register that `mask` selects.
    pub(crate) fn set_bits(&mut self, offset: u8, mask: u32, value: u32) {
        self.set(offset, self.get(offset) & !mask | value & mask);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_upper_half_of_a_wide_bar_is_not_a_bar() {
        // A K80's BARs are 32-bit, 64-bit, 64-bit and I/O. The upper halves look like BAR flags.
        let mut header = Header::default();
        for (index, value) in (0..).zip([0xf700_0000, 0xc, 0x4, 0xc, 0x5, 0xe001]) {
            header.set(reg::bar(index), value);
        }
        assert_eq!(header.memory_bars().collect::<Vec<_>>(), [0, 1, 3]);
        assert_eq!(header.bar_address(1), 0x4_0000_0000);
        header.set_bar_address(1, 0xc_0000_0000);
        assert_eq!([header.get(0x14), header.get(0x18)], [0xc, 0xc]);
    }
}
