//! The lines below a function's heading.

use std::collections::BTreeSet;

use barswap_core::machine::lines::fields::{after, between, first_word, hex, range};
use barswap_core::pci::reg;
use barswap_protocol::{Link, PciAddress, Range};

use super::dump::Dump;
use crate::parse::function::{Function, Width, bar};

const MAX_DRIVER_CHARS: usize = 64;

#[derive(Default)]
pub struct Entry {
    /// The function's address, or `None` for lines that have lost their heading.
    pub address: Option<PciAddress>,
    pub has_iommu_group: bool,
    pub has_open_64_bit_tag: bool,
    function: Function,
    dump: Dump,
    part: Part,
    /// Whether it has the lines of `-v`, and so a line for each BAR.
    is_verbose: bool,
    /// Whether it may have ACS settings that it does not show.
    hides_acs: bool,
    is_unreadable: bool,
    next_bar: u8,
    /// The least number that the next line may have. Some versions print a line for the upper half
    /// of a BAR too.
    next_line: u8,
    virtual_bars: usize,
}

/// The parts of an entry, in order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Part {
    #[default]
    Bars,
    AfterBars,
    ResizableBars,
    Driver,
}

impl Entry {
    pub fn new(address: PciAddress, function: Function) -> Self {
        Self {
            address: Some(address),
            function,
            ..Self::default()
        }
    }

    /// Whether a line is about a BAR that this function can no longer have, and so is the next
    /// one's.
    pub fn has_passed(&self, line: &str) -> bool {
        let number = line
            .strip_prefix("Region ")
            .and_then(|rest| rest.get(..1)?.parse().ok());
        let is_counted = line.starts_with("Memory at ") && self.next_bar >= reg::BAR_COUNT;
        // Regions within a capability belong to virtual functions.
        let is_earlier = number.is_some_and(|number: u8| number < self.next_line);
        self.part == Part::Bars && (is_counted || is_earlier)
    }

    pub fn take(&mut self, line: &str) -> bool {
        if self.dump.take(line) {
            return true;
        }
        let bare = line.trim_start_matches("[virtual] ");
        if bare.starts_with("Memory at ") || bare.starts_with("I/O ports at ") {
            self.function.counted_bars = true;
            self.add_region(self.next_bar, line);
            return true;
        }
        if line.starts_with("!!! Unknown header type 7f") {
            self.is_unreadable = true;
            return true;
        }
        line.split_once(':')
            .is_some_and(|(label, value)| self.take_field(label, value.trim()))
    }

    fn take_field(&mut self, label: &str, value: &str) -> bool {
        let function = &mut self.function;
        match label {
            "Control" if value.starts_with("I/O") => function.decodes = flag(value, "Mem"),
            // The Control line does not show that an entry is verbose, since `grep VGA` finds its
            // VGASnoop.
            "Status" if value.starts_with("Cap") => self.is_verbose = true,
            "Flags" if value.contains("devsel") => {
                self.is_verbose = true;
                self.has_iommu_group |= value.contains("IOMMU group");
                let node = after(value, "NUMA node ").and_then(|rest| rest.split(',').next());
                function.numa_node = node.and_then(|node| node.parse().ok());
            }
            "NUMA node" => function.numa_node = value.parse().ok(),
            "IOMMU group" => self.has_iommu_group = true,
            "Bus" if value.starts_with("primary=") => {
                function.secondary_bus = between(value, "secondary=", ',').and_then(hex);
                self.part = Part::AfterBars;
            }
            "Memory behind bridge" => function.memory_window = Some(window(value)),
            "Prefetchable memory behind bridge" => self.set_prefetch_window(value),
            "Capabilities" => self.begin_capability(value),
            "LnkSta" => function.link = link(value),
            "ACSCtl" => {
                let redirects = flag(value, "ReqRedir").zip(flag(value, "CmpltRedir"));
                function.acs_redirect = redirects.map(|(requests, replies)| requests || replies);
            }
            "Kernel driver in use" => {
                function.driver = Some(value.chars().take(MAX_DRIVER_CHARS).collect());
                self.part = Part::Driver;
            }
            "Kernel modules" => self.part = Part::Driver,
            _ => match label
                .split_once(' ')
                .map(|(word, index)| (word, index.parse()))
            {
                Some(("Region", Ok(index))) => self.add_region(index, value),
                Some(("BAR", Ok(index))) => self.add_resizable(index, value),
                _ => return false,
            },
        }
        true
    }

    /// Reads `Memory at e0000000 (64-bit, prefetchable) [size=256M]`.
    fn add_region(&mut self, index: u8, text: &str) {
        // Regions within a capability belong to virtual functions.
        if self.part != Part::Bars || index >= reg::BAR_COUNT {
            return;
        }
        self.next_bar = index + 1;
        self.next_line = index + 1;
        let place = after(text, "Memory at ").map(first_word);
        let (Some(place), Some(kind)) = (place, between(text, "(", ')')) else {
            return;
        };
        // A line that is broken after the sign looks like quoted-printable, and loses it.
        let size = between(text, "[size", ']').and_then(|text| size(text.trim_start_matches('=')));
        let wide = kind.starts_with("64-bit");
        // Once grep has removed the capability's line, only the padding marks such a region.
        let is_of_virtual_function = size.is_none() && place.len() == 16;
        // A legacy IDE port is shown as memory below 4 KiB.
        let is_port = hex::<u64>(place).is_some_and(|address| (1..0x1000).contains(&address));
        if is_of_virtual_function || is_port || self.function.is_upper_half(index) {
            return;
        }
        self.next_bar += u8::from(wide);
        self.virtual_bars += usize::from(text.contains("[virtual]"));
        let found = bar(
            index,
            hex(place).unwrap_or(0),
            size,
            wide,
            kind.ends_with(" prefetchable"),
        );
        self.function.bars.entry(index).or_insert(found);
    }

    /// Reads `current size: 256MB, supported: 64MB 128MB 256MB`.
    fn add_resizable(&mut self, index: u8, text: &str) {
        if self.part != Part::ResizableBars || index >= reg::BAR_COUNT {
            return;
        }
        if let Some(bar) = self.function.bars.get_mut(&index) {
            bar.size = bar
                .size
                .or(between(text, "current size: ", ',').and_then(size));
        }
        let words = after(text, "supported: ").unwrap_or("").split(' ');
        let sizes: BTreeSet<_> = words
            .filter(|w| w.ends_with('B'))
            .filter_map(size)
            .collect();
        if !sizes.is_empty() {
            self.function.resizable.insert(index, Vec::from_iter(sizes));
        }
    }

    fn set_prefetch_window(&mut self, text: &str) {
        let open = window(text);
        let digits = first_word(text)
            .split_once('-')
            .map(|(start, last)| (start.len(), last.len()));
        let is_high = open.is_some_and(|range| range.last() > u32::MAX.into());
        let width = if text.contains("[64-bit]") || is_high || matches!(digits, Some((16, _))) {
            Some(Width::Shown64)
        } else if text.contains("[32-bit]") {
            Some(if open.is_some() {
                Width::Tagged32
            } else {
                Width::Shown32
            })
        } else {
            // Before there were tags, the number of digits told the width.
            (digits == Some((8, 8))).then_some(Width::Shown32)
        };
        self.has_open_64_bit_tag |= open.is_some() && text.contains("[64-bit]");
        self.function.prefetch_window = Some(open);
        self.function.prefetch_width = width;
    }

    fn begin_capability(&mut self, text: &str) {
        let is_resizable = text.contains("Resizable BAR") && !text.contains("Virtual");
        self.part = if is_resizable {
            Part::ResizableBars
        } else {
            Part::AfterBars
        };
        self.hides_acs |= text.contains("Access Control") || !text.starts_with('[');
        self.function.is_switch_port |= text.contains("Express") && text.contains("stream Port");
    }

    /// Ends the entry. `is_whole` says that the next function's entry follows.
    pub fn finish(self, is_whole: bool) -> Function {
        let mut function = self.function;
        let is_whole = is_whole || self.part == Part::Driver;
        let is_verbose = self.is_verbose
            || function.decodes.is_some() && (self.next_line > 0 || self.part != Part::Bars);
        function.lists_bars = is_verbose && (is_whole || self.part != Part::Bars);
        if is_verbose && is_whole && !self.hides_acs {
            function.acs_redirect.get_or_insert(false);
        }
        // grep may have kept another function's line, and dropped the heading between.
        if !self.is_verbose && !function.bars.values().any(|bar| bar.prefetchable) {
            let unplaced = function.bars.values().filter(|bar| !bar.assigned);
            function
                .logged
                .unsettled
                .extend(unplaced.map(|bar| bar.index));
        }
        // A card that dropped off and came back has blank registers under a bound driver. So does
        // a virtual function, but that is never the first on its bus.
        let was_reset = self.virtual_bars > 0
            && self.virtual_bars == function.bars.len()
            && function.decodes == Some(false)
            && self
                .address
                .is_none_or(|address| address.device == 0 && address.function == 0);
        function.is_lost |= function.driver.is_some() && (was_reset || self.is_unreadable);
        self.dump.add_to(&mut function);
        function
    }
}

/// Reads `Mem+` or `Mem-`.
fn flag(flags: &str, name: &str) -> Option<bool> {
    flags
        .split(' ')
        .find_map(|word| match word.strip_prefix(name)? {
            "+" => Some(true),
            "-" => Some(false),
            _ => None,
        })
}

/// Reads a window, or returns `None` if it is closed. A bridge without the window reads as zero.
fn window(text: &str) -> Option<Range> {
    range(first_word(text)).filter(|range| range.start() != 0 && !text.contains("[disabled]"))
}

/// Reads `Speed 8GT/s (ok), Width x16 (ok)`.
fn link(text: &str) -> Option<Link> {
    let width = after(text, "Width x")?
        .split([' ', ','])
        .next()?
        .parse()
        .ok()?;
    Link::from_rate(between(text, "Speed ", 'G')?, width)
}

/// Reads a power of two, written `128`, `16M` or `16MB`.
fn size(text: &str) -> Option<u64> {
    let text = text.strip_suffix('B').unwrap_or(text);
    let (number, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let power = ["", "K", "M", "G", "T", "P", "E"]
        .iter()
        .position(|&known| known == unit)?;
    number
        .parse::<u64>()
        .ok()?
        .checked_mul(1 << (10 * power))
        .filter(|n| n.is_power_of_two())
}
