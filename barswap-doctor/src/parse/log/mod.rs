//! The kernel's log. Each tool puts its own prefix on a line, so messages are found by their words.

mod allocation;
mod drivers;
mod memory;
mod resource;
mod roots;
mod settings;
mod statements;

use allocation::Allocation;
use barswap_core::machine::history::History;
use barswap_core::machine::lines::fields::{after, between, first_word, hex};
use barswap_core::machine::lines::log::{self, Event, device_message};
use barswap_protocol::PciAddress;
use barswap_protocol::size::GIB;
use drivers::Drivers;
use memory::Memory;
use roots::Roots;
use settings::Settings;
use statements::Statements;

use super::function::{Function, Functions};
use super::has_any;

/// What the last boot in the log tells.
#[derive(Default)]
pub struct Boot {
    pub functions: Functions,
    pub memory: Memory,
    pub roots: Roots,
    pub settings: Settings,
    pub allocation: Allocation,
    pub drivers: Drivers,
    pub statements: Statements,
    /// The parts of the history that single lines tell.
    pub history: History,
    /// Whether lines were left out between two that are about functions.
    pub has_hole: bool,
    is_interrupted: bool,
    pub boot_display: Option<PciAddress>,
    /// Whether it lists functions, rather than only mentioning some.
    pub enumerates: bool,
    /// Whether the lines that list BARs are there. grep may have removed them.
    pub lists_bars: bool,
    /// The function whose BARs are being listed.
    listing: Option<PciAddress>,
    pub has_begun: bool,
    saw_banner: bool,
}

impl Boot {
    pub fn take(&mut self, line: &str) {
        if let Some(message) = after(line, "NVRM:") {
            // syslog puts a message of several lines on one.
            for part in message.split("NVRM:") {
                self.drivers.take_nvrm(part, &mut self.functions);
            }
            return;
        }
        let device = device_message(line);
        let address = device.map(|(address, _)| address);
        let is_drivers = self.drivers.take(line, address, &mut self.functions);
        self.allocation.take(line, &mut self.history);
        if let Some((address, message)) = device {
            self.take_device_message(address, message, is_drivers);
        } else if line.contains("Linux version ") {
            self.saw_banner = true;
        } else {
            let early = ["Command line:", "BIOS-e820:", "PCI host bridge to bus"];
            if self.saw_banner && has_any(line, &early) {
                self.begin();
            }
            self.memory.take(line);
            if self.roots.take(line) {
                self.memory.move_on();
            }
            self.settings.take(line);
        }
    }

    /// Notes that lines were left out here.
    pub fn interrupt(&mut self) {
        self.roots.interrupt();
        self.listing = None;
        self.is_interrupted = self.roots.buses().next().is_some();
    }

    /// Starts afresh. A banner alone is not enough for that, since /proc/version reads the same.
    fn begin(&mut self) {
        if self.has_begun {
            *self = Self::default();
        }
        // What came before the first banner may be this boot's, picked out by another command.
        // But mere complaints about a function are an earlier boot's.
        self.functions.retain(|_, function| function.id.is_some());
        self.has_begun = true;
        self.saw_banner = false;
    }

    fn take_device_message(&mut self, address: PciAddress, message: &str, is_drivers: bool) {
        let found = enumerated(message);
        if found.is_some() && self.saw_banner {
            self.begin();
        }
        self.has_hole |= self.is_interrupted;
        self.memory.move_on();
        self.roots.move_on(address);
        if let Some(listed) = self.listing.take_if(|listed| *listed != address) {
            self.functions.entry(listed).or_default().lists_bars = true;
        }
        if let Some(mut function) = found {
            function.logged.is_hot_plugged = self.allocation.is_hot_plugging;
            self.functions.insert(address, function);
            self.listing = Some(address);
            self.enumerates = true;
        } else if let Some(buses) = between(message, "PCI bridge to [bus ", ']') {
            self.functions.entry(address).or_default().secondary_bus =
                buses.split('-').next().and_then(hex);
        } else if let Some(index) = log::cut_bar(message) {
            self.history.has_cut_line = true;
            resource::unsettle(index, message, self.functions.entry(address).or_default());
        } else if let Some(entry) = log::resource(message)
            && entry.event != Event::Other
        {
            let function = self.functions.entry(address).or_default();
            self.lists_bars |= resource::is_listing(&entry);
            function.lists_bars |= self.listing.is_some() && resource::ends_listing(&entry);
            let has_failed = entry.event == Event::Failed;
            function.logged.is_hot_plugged |= self.allocation.is_hot_plugging && has_failed;
            self.history.has_reallocated |= message.ends_with("released");
            self.history.has_unplaced_virtual_function |=
                has_failed && resource::is_virtual(&entry, function);
            self.history.has_high_address |=
                entry.range.is_some_and(|range| range.start() >= 4 * GIB);
            resource::apply(&entry, function, is_drivers);
        } else if message.contains("setting as boot") || message.contains("Boot video device") {
            self.boot_display = Some(address);
        } else if message.contains("Adding to iommu group") {
            self.settings.iommu = Some(true);
        }
    }
}

/// Reads `[10de:102d] type 00 class 0x030200`.
fn enumerated(message: &str) -> Option<Function> {
    let (id, rest) = message.strip_prefix('[')?.split_once("] type ")?;
    let class = after(rest, "class 0x")
        .map(first_word)
        .filter(|digits| digits.len() == 6);
    // Before 3.4 the programming interface was left out, and the rest padded to six digits.
    let is_padded = first_word(rest).len() == 1;
    Some(Function {
        id: Some(id.parse().ok()?),
        class: class
            .and_then(hex::<u32>)
            .map(|c| if is_padded { (c & 0xffff) << 8 } else { c }),
        is_switch_port: rest.contains("PCIe Switch"),
        ..Function::default()
    })
}
