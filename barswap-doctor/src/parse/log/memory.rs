//! Firmware's memory map, and what the kernel reserves besides.

use barswap_core::machine::lines::fields::{after, between, hex, range};
use barswap_protocol::Range;
use barswap_protocol::size::GIB;

use crate::parse::has_any;

#[derive(Default)]
pub struct Memory {
    pub ram: Vec<Range>,
    firmware_reserved: Vec<Range>,
    /// What the kernel took out of `firmware_reserved`, for PCI to use.
    freed: Vec<Range>,
    device_reserved: Vec<Range>,
    has_low_ram: bool,
    has_high_ram: bool,
    is_followed: bool,
    ends_mid_line: bool,
}

impl Memory {
    pub fn take(&mut self, line: &str) {
        if let Some(text) = after(line, "BIOS-e820:") {
            return self.add_entry(text.trim());
        }
        if line.contains("BIOS-provided physical RAM map") {
            *self = Self::default();
        }
        let Some(range) = between(line, "[mem ", ']').and_then(range) else {
            return;
        };
        self.move_on();
        if line.contains("reserve RAM buffer") {
            self.ram.push(range);
        } else if line.contains("e820: remove") && line.ends_with("reserved") {
            self.freed.push(range);
        } else if has_any(line, &["has been reserved", "PCI: MMCONFIG", "PCI: ECAM"]) {
            self.device_reserved.push(range);
        }
    }

    fn add_entry(&mut self, text: &str) {
        let entry =
            entry(text).filter(|&(_, kind)| kind == "usable" || !"usable".starts_with(kind));
        self.is_followed = false;
        self.ends_mid_line = entry.is_none();
        match entry {
            Some((range, "usable")) => {
                self.has_low_ram |= range.start() < 4 * GIB;
                self.has_high_ram |= range.last() >= 4 * GIB;
                self.ram.push(range);
            }
            Some((range, _)) => self.firmware_reserved.push(range),
            None => {}
        }
    }

    /// Notes that the log goes on after the map.
    pub fn move_on(&mut self) {
        self.is_followed = true;
    }

    /// Whether the map is complete. It is in order of address, so a cut loses the RAM that matters
    /// most.
    pub fn is_whole(&self) -> bool {
        self.has_low_ram && !self.ends_mid_line && (self.has_high_ram || self.is_followed)
    }

    pub fn reserved(&self) -> Vec<Range> {
        let free = Range::ALL.without(self.firmware_reserved.iter().copied());
        let mut reserved = Range::ALL.without(free.into_iter().chain(self.freed.iter().copied()));
        reserved.extend(&self.device_reserved);
        reserved
    }
}

/// Reads `[mem 0x0-0x9ffff] usable`, or before 3.5 `0000 - a0000 (usable)`.
fn entry(text: &str) -> Option<(Range, &str)> {
    if let Some(rest) = text.strip_prefix("[mem ") {
        let (addresses, kind) = rest.split_once("] ")?;
        return Some((range(addresses)?, kind));
    }
    let (start, rest) = text.split_once(" - ")?;
    let (end, kind) = rest.split_once(' ')?;
    let range = Range::new(hex(start)?, hex::<u64>(end)?.checked_sub(1)?)?;
    Some((range, kind.trim_matches(['(', ')'])))
}
