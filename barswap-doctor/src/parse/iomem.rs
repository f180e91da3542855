//! /proc/iomem. Forums lose its indentation, so nesting is worked out from the addresses.

use std::cmp::Reverse;

use barswap_core::machine::RootWindow;
use barswap_core::machine::lines::iomem::{self, Owner};
use barswap_core::pci::RootBus;
use barswap_protocol::size::{GIB, MIB};
use barswap_protocol::{PciAddress, Range};

/// The kernel pads the end of RAM to a multiple of this with a "RAM buffer".
const RAM_PADDING: u64 = 64 * MIB;

#[derive(Default)]
pub struct Listing {
    entries: Vec<(Range, Owner)>,
    /// Whether it was read without root.
    pub has_hidden_addresses: bool,
    ends_mid_line: bool,
    follows_entry: bool,
    /// Whether it has lines that nobody would pick out with grep.
    is_unfiltered: bool,
}

#[derive(Default)]
pub struct Map {
    pub ram: Vec<Range>,
    pub reserved: Vec<Range>,
    pub root_windows: Vec<RootWindow>,
    /// BARs and ROMs, which it does not number.
    pub regions: Vec<(PciAddress, Range)>,
    /// Whether it goes on past 4 GiB and shows no sign of a cut.
    pub reaches_the_end: bool,
}

impl Listing {
    pub fn take(&mut self, line: &str) -> bool {
        let digits = line.bytes().take_while(u8::is_ascii_hexdigit).count();
        let entry = if digits >= 8 {
            iomem::entry(line)
        } else {
            None
        };
        let Some((range, owner)) = entry.filter(|&(_, owner)| owner != Owner::Garbled) else {
            if std::mem::take(&mut self.follows_entry) {
                let rest = &line[digits..];
                self.ends_mid_line = rest.is_empty() || rest.starts_with('-') && digits >= 8;
            }
            return false;
        };
        if range.last() == 0 {
            self.has_hidden_addresses = true;
        } else {
            self.entries.push((range, owner));
            self.is_unfiltered |= line.ends_with("Kernel code");
            self.follows_entry = true;
            self.ends_mid_line = false;
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Works out the nesting. `is_behind_bridge` tells which buses are known not to be root buses.
    pub fn into_map(mut self, is_behind_bridge: impl Fn(RootBus) -> bool) -> Map {
        self.entries
            .sort_by_key(|&(range, _)| (range.start(), Reverse(range.last())));
        // With `pci=nocrs` there are no root windows, and bridges' windows are outermost.
        let has_roots = self
            .entries
            .iter()
            .any(|e| matches!(e.1, Owner::Bus(b) if b.bus == 0));
        let mut map = Map::default();
        let mut window: Option<Range> = None;
        let mut taken: Option<(Range, Owner)> = None;
        let mut grown = Vec::new();
        for &(range, owner) in &self.entries {
            let is_taken = taken.is_some_and(|(outer, _)| outer.covers(range));
            let is_in_window = window.is_some_and(|outer| outer.covers(range));
            match owner {
                Owner::Bus(bus) if has_roots && !is_in_window && !is_behind_bridge(bus) => {
                    map.root_windows.push(RootWindow { bus, range });
                    window = Some(range);
                    // If a reserved entry overlaps a window, the kernel grows the entry until it
                    // holds the whole window.
                    if is_taken && let Some((outer, Owner::Other)) = taken.take() {
                        grown.push(outer);
                    }
                    continue;
                }
                Owner::Function(address) => map.regions.push((address, range)),
                Owner::Ram if !is_taken => map.ram.push(range),
                Owner::Other if !is_taken => map.reserved.push(range),
                _ => {}
            }
            if !is_taken {
                taken = Some((range, owner));
            }
        }
        let windows = map.root_windows.iter().map(|window| window.range);
        let outside = |entry: &Range| {
            if grown.contains(entry) {
                entry.without(windows.clone())
            } else {
                vec![*entry]
            }
        };
        map.reserved = map.reserved.iter().flat_map(outside).collect();
        let top = self
            .entries
            .iter()
            .map(|(range, _)| range.end())
            .max()
            .unwrap_or(0);
        let lacks_padding = self.is_unfiltered
            && map
                .ram
                .last()
                .is_some_and(|ram| ram.end() == top && top % RAM_PADDING != 0);
        map.reaches_the_end = top > 4 * GIB && !lacks_padding && !self.ends_mid_line;
        map
    }
}
