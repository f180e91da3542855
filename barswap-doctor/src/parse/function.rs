//! What one source tells of one PCI function. `None` means that it does not say.

use std::collections::{BTreeMap, BTreeSet};

use barswap_core::machine::Bar;
use barswap_core::machine::history::Complaint;
use barswap_protocol::{Link, PciAddress, PciId, Range};

pub const BRIDGE_CLASS: u32 = 0x0604;

pub type Functions = BTreeMap<PciAddress, Function>;

#[derive(Clone, Default)]
pub struct Function {
    pub id: Option<PciId>,
    /// The vendor and product, in words.
    pub name: Option<String>,
    pub class: Option<u32>,
    pub decodes: Option<bool>,
    pub bars: BTreeMap<u8, Bar>,
    /// Whether `bars` is all of them.
    pub lists_bars: bool,
    /// Whether the BARs were numbered by counting lines, which a missing line upsets.
    pub counted_bars: bool,
    pub resizable: BTreeMap<u8, Vec<u64>>,
    pub secondary_bus: Option<u8>,
    /// The memory window. The inner `None` is a closed window.
    pub memory_window: Option<Option<Range>>,
    pub prefetch_window: Option<Option<Range>>,
    pub prefetch_width: Option<Width>,
    pub is_switch_port: bool,
    pub link: Option<Link>,
    pub driver: Option<String>,
    pub acs_redirect: Option<bool>,
    pub numa_node: Option<u32>,
    pub is_lost: bool,
    pub logged: Logged,
}

/// What only the log tells. [`History`](barswap_core::machine::history::History) explains the
/// parts.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Logged {
    pub refused_prefetch: Option<u64>,
    pub refused_memory: Option<u64>,
    pub placed_by_firmware: BTreeSet<u8>,
    pub unsettled: BTreeSet<u8>,
    pub is_hot_plugged: bool,
    pub is_not_resized: bool,
    pub refused_resize: Option<u64>,
    /// After a resize has failed, the kernel puts the old sizes back.
    pub is_resizing: bool,
    pub complaint: Option<Complaint>,
}

/// Evidence of how wide a prefetchable window's addresses are, weakest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    /// lspci may put `[32-bit]` on every open window, whatever its width.
    Tagged32,
    Shown32,
    Shown64,
    Register32,
    Register64,
}

impl Function {
    /// Adds what `other` tells and this does not.
    pub fn fill_from(&mut self, other: Self) {
        if self
            .id
            .zip(other.id)
            .is_some_and(|(ours, theirs)| ours != theirs)
        {
            // The two differ because the other source is from a boot with different cards.
            return;
        }
        self.id = self.id.or(other.id);
        self.name = self.name.take().or(other.name);
        self.class = match (self.class, other.class) {
            // Some sources leave out the programming interface.
            (Some(ours), Some(theirs)) if ours == theirs & !0xff => Some(theirs),
            (ours, theirs) => ours.or(theirs),
        };
        self.decodes = self.decodes.or(other.decodes);
        // Only the log tells what happened, and lspci shows how it ended.
        if other.logged != Logged::default() {
            self.logged = other.logged;
            self.logged
                .unsettled
                .retain(|index| !self.lists_bars && !self.bars.contains_key(index));
        }
        self.fill_bars(other.bars, other.counted_bars, other.lists_bars);
        for (index, sizes) in other.resizable {
            self.resizable.entry(index).or_insert(sizes);
        }
        self.secondary_bus = self.secondary_bus.or(other.secondary_bus);
        self.memory_window = self.memory_window.or(other.memory_window);
        self.prefetch_window = self.prefetch_window.or(other.prefetch_window);
        self.prefetch_width = self.prefetch_width.max(other.prefetch_width);
        self.is_switch_port |= other.is_switch_port;
        self.link = self.link.or(other.link);
        self.driver = self.driver.take().or(other.driver);
        self.acs_redirect = self.acs_redirect.or(other.acs_redirect);
        self.numa_node = self.numa_node.or(other.numa_node);
        self.is_lost |= other.is_lost;
    }

    fn fill_bars(&mut self, mut theirs: BTreeMap<u8, Bar>, are_counted: bool, are_all: bool) {
        if self.counted_bars && !are_counted && are_all {
            self.bars = renumbered(&self.bars, &theirs);
            self.counted_bars = false;
        } else if are_counted && !self.counted_bars && self.lists_bars {
            theirs = renumbered(&theirs, &self.bars);
        } else if self.bars.is_empty() {
            self.counted_bars = are_counted;
        }
        for (index, their) in theirs {
            let our = self.bars.entry(index).or_insert(their);
            // An address with no size comes from the register, which may hold a leftover.
            if our.assigned && our.size.is_none() && !their.assigned {
                *our = their;
            }
            our.size = our.size.or(their.size);
        }
        self.lists_bars |= are_all;
    }

    /// Whether the function has this class and subclass, whatever its programming interface.
    pub fn has_class(&self, class: u32) -> bool {
        self.class.is_some_and(|own| own >> 8 == class)
    }

    pub fn show_width(&mut self, width: Width) {
        self.prefetch_width = self.prefetch_width.max(Some(width));
    }

    /// Whether register `index` holds the upper half of a 64-bit BAR.
    pub fn is_upper_half(&self, index: u8) -> bool {
        index
            .checked_sub(1)
            .and_then(|lower| self.bars.get(&lower))
            .is_some_and(|bar| bar.wide)
    }
}

/// Makes a BAR that is assigned unless its address is zero.
pub fn bar(index: u8, address: u64, size: Option<u64>, wide: bool, prefetchable: bool) -> Bar {
    Bar {
        index,
        size,
        wide,
        prefetchable,
        address,
        assigned: address != 0,
    }
}

/// Gives BARs that were numbered by counting the numbers of their likes in `known`.
fn renumbered(counted: &BTreeMap<u8, Bar>, known: &BTreeMap<u8, Bar>) -> BTreeMap<u8, Bar> {
    let mut result = BTreeMap::new();
    for bar in counted.values() {
        let likes = known.values().filter(|like| {
            (like.wide, like.prefetchable) == (bar.wide, bar.prefetchable)
                && !result.contains_key(&like.index)
        });
        let best = likes.min_by_key(|like| (like.address != bar.address, like.size != bar.size));
        let index = best.map_or(bar.index, |like| like.index);
        result.entry(index).or_insert(Bar { index, ..*bar });
    }
    result
}
