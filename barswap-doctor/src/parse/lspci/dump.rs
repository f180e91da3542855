//! The config space that `lspci -x` to `-xxxx` prints.

use std::convert::Infallible;

use barswap_core::machine::Bar;
use barswap_core::machine::lines::fields::hex;
use barswap_core::pci::{Header, extended, reg};
use barswap_protocol::size::MIB;
use barswap_protocol::{Link, PciId};

use crate::parse::function::{Function, Width};

const ROW_BYTES: usize = 16;
const SPACE_BYTES: usize = 4096;
const BUS_NUMBERS: u8 = 0x18;
const CAPABILITY_POINTER: u8 = 0x34;

/// A limit above any real function's capabilities, which ends a list that loops.
const MAX_CAPABILITIES: usize = 64;

const EXPRESS: u32 = 0x10;
const LINK_CONTROL_AND_STATUS: usize = 0x10;

/// Request and completion redirect, in the control register.
const ACS_REDIRECT: u32 = 0b1100 << 16;

#[derive(Default)]
pub struct Dump(Vec<u8>);

impl Dump {
    /// Reads `10: 0c 00 00 e0 ...`, if that is the next row.
    pub fn take(&mut self, line: &str) -> bool {
        let Some((offset, row)) = line.split_once(':') else {
            return false;
        };
        if row.len() != 3 * ROW_BYTES || offset.len() > 3 || hex(offset) != Some(self.0.len()) {
            return false;
        }
        let byte = |i: usize| hex::<u8>(row.get(3 * i + 1..3 * i + 3)?);
        let bytes: Option<Vec<_>> = (0..ROW_BYTES).map(byte).collect();
        self.0.extend(bytes.iter().flatten());
        bytes.is_some()
    }

    /// Adds what the entry's words left out.
    pub fn add_to(&self, function: &mut Function) {
        let Some(header) = self.0.first_chunk().map(Header::from_bytes) else {
            return;
        };
        let [vendor, device] = [0, 2].map(|at| u16::from_le_bytes([self.0[at], self.0[at + 1]]));
        if vendor == u16::MAX {
            // A virtual function has no id here, but does have a header.
            function.is_lost |= header == Header::ABSENT;
            return;
        }
        let mut dumped = Function {
            id: function.id.or(Some(PciId { vendor, device })),
            class: Some(header.class()),
            decodes: Some(header.decodes()),
            link: self.link(&header),
            acs_redirect: self.acs_redirect(),
            lists_bars: true,
            ..Function::default()
        };
        if header.is_bridge() {
            dumped.secondary_bus = Some(header.get(BUS_NUMBERS).to_le_bytes()[1]);
            dumped.memory_window = Some(header.memory_window().range().filter(|w| w.start() != 0));
            dumped.prefetch_window = Some(header.prefetch_window().range());
            let is_wide = header.prefetch_is_wide();
            dumped.show_width(if is_wide {
                Width::Register64
            } else {
                Width::Register32
            });
        }
        for index in header
            .memory_bars()
            .filter(|&index| header.get(reg::bar(index)) != 0)
        {
            let found = Bar::unassigned(&header, index);
            // The entry has a line for each BAR that the kernel placed, so others are leftovers.
            let is_leftover = function.lists_bars
                && !function.counted_bars
                && !function.bars.contains_key(&index);
            let address = if is_leftover { 0 } else { found.address };
            dumped.bars.insert(
                index,
                Bar {
                    address,
                    assigned: address != 0,
                    ..found
                },
            );
        }
        self.add_resizable(&mut dumped);
        function.fill_from(dumped);
    }

    fn register(&self, offset: usize) -> Option<u32> {
        self.0
            .get(offset..)?
            .first_chunk()
            .copied()
            .map(u32::from_le_bytes)
    }

    fn link(&self, header: &Header) -> Option<Link> {
        let pointer = |bits: u32| Some(bits as usize & 0xfc).filter(|&at| at != 0);
        let next = |&at: &usize| pointer(self.register(at)? >> 8);
        let express = std::iter::successors(pointer(header.get(CAPABILITY_POINTER)), next)
            .take(MAX_CAPABILITIES)
            .find(|&at| {
                self.register(at)
                    .is_some_and(|first| first & 0xff == EXPRESS)
            })?;
        let status = self.register(express + LINK_CONTROL_AND_STATUS)? >> 16;
        let generation = (status & 0xf) as u8;
        let width = (status >> 4 & 0x3f) as u8;
        ((1..=6).contains(&generation) && width > 0).then_some(Link { generation, width })
    }

    fn extended_capability(&self, id: u16) -> Option<usize> {
        let read = |at: u16| Ok::<_, Infallible>(self.register(at.into()).unwrap_or(u32::MAX));
        let Ok(found) = extended::find(id, read);
        found.map(usize::from)
    }

    fn acs_redirect(&self) -> Option<bool> {
        match self.extended_capability(extended::ACS) {
            Some(at) => Some(self.register(at + 4)? & ACS_REDIRECT != 0),
            None => (self.0.len() == SPACE_BYTES).then_some(false),
        }
    }

    /// Reads the resizable BARs. Each has a register of supported sizes, then one with its index
    /// and size.
    fn add_resizable(&self, function: &mut Function) {
        let Some(start) = self.extended_capability(extended::RESIZABLE_BAR) else {
            return;
        };
        let count = self
            .register(start + 8)
            .map_or(0, |control| control >> 5 & 7);
        for at in (start..).step_by(8).take(count as usize) {
            let Some((supported, control)) = self.register(at + 4).zip(self.register(at + 8))
            else {
                return;
            };
            let index = (control & 7) as u8;
            let powers = (0..28).filter(|power| supported >> (4 + power) & 1 == 1);
            let sizes: Vec<_> = powers.map(|power| MIB << power).collect();
            if index < reg::BAR_COUNT && !sizes.is_empty() {
                function.resizable.insert(index, sizes);
            }
            if let Some(bar) = function.bars.get_mut(&index) {
                bar.size = 1u64.checked_shl(20 + (control >> 8 & 0x3f));
            }
        }
    }
}
