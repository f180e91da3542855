//! What the parts of a diagnosis work from.

use barswap_core::config::Config;
use barswap_core::layout::MIN_SLOT;
use barswap_core::machine::Machine;
use barswap_core::machine::history::History;
use barswap_core::machine::host_bridge::Host;
use barswap_core::machine::live::ASSUMED_BIG_BAR;
use barswap_core::machine::platform::Kind;
use barswap_core::machine::report::{Facts, Missing, Report};
use barswap_protocol::size::{GIB, MIB};
use barswap_protocol::{PciAddress, Range};

use super::demand::kernel_demand;
use super::driver::{self, DriverReason};
use super::potential::Potential;
use super::shortfall::{self, Shortfall};
use crate::gpus::{Gpu, GpuBar, lspci_name};

/// A report, and what has been worked out from it for the rules to use.
pub struct Case<'a> {
    pub report: &'a Report,
    pub machine: &'a Machine,
    pub facts: &'a Facts,
    pub history: &'a History,
    pub gpus: &'a [Gpu],
    /// The GPUs that lack a BAR, except those that barswapd serves and those that have fallen off
    /// the bus, which no address would help.
    pub lacking: Vec<&'a Gpu>,
    /// The GPUs that may lack a BAR: the report breaks off, or has only their driver's failure.
    pub suspects: Vec<&'a Gpu>,
    /// What barswap could do, or `None` if no GPU lacks a BAR, or the report is too thin to lay
    /// out.
    pub potential: Option<Potential>,
    /// The same with the usual size for each BAR whose own is unknown. It proves no cause.
    pub assumed: Option<Potential>,
    pub shortfalls: Vec<Shortfall>,
    pub driver_reasons: Vec<DriverReason>,
    pub host: Host,
    /// Whether the host is known to forward undeclared space, or the owner has asked for it.
    pub may_use_undeclared: bool,
}

impl<'a> Case<'a> {
    pub fn new(report: &'a Report, config: &Config, gpus: &'a [Gpu]) -> Self {
        let facts = &report.facts;
        let history = &facts.history;
        let is_served = |gpu: &Gpu| {
            facts.served.iter().any(|dies| dies.contains(&gpu.address))
                || facts.unavailable.contains_key(&gpu.address)
        };
        let open = gpus
            .iter()
            .filter(|gpu| !facts.lost.contains(&gpu.address) && !is_served(gpu));
        let (lacking, mut suspects): (Vec<_>, Vec<_>) = open.partition(|gpu| gpu.lacks_a_bar());
        suspects.retain(|gpu| {
            let has_complaint = history.complaints.contains_key(&gpu.address);
            let is_unsettled = history
                .unsettled
                .iter()
                .any(|bar| bar.device == gpu.address);
            // When a resize fails, the kernel puts the BARs back as they were.
            let is_back = history.not_resized.contains(&gpu.address) && !has_complaint;
            is_unsettled && !is_back || has_complaint && facts.unlisted_bars.contains(&gpu.address)
        });
        let potential = if lacking.is_empty() {
            None
        } else {
            Potential::of(report, config, gpus)
        };
        let mut assumed = None;
        if potential.is_none() && !lacking.is_empty() {
            let mut report = report.clone();
            report.machine.assume_bar_sizes(&config.board_table());
            let mut sized = crate::gpus::gpus(&report, config);
            for gpu in sized.iter_mut().filter(|gpu| gpu.lacks_a_bar()) {
                gpu.big_bar.get_or_insert(ASSUMED_BIG_BAR);
            }
            assumed = Potential::of(&report, config, &sized);
        }
        let shortfalls = shortfall::find(report, &lacking);
        let host = Host::of(report);
        let may_use_undeclared = host.forwards() || config.allow_undeclared_space;
        Self {
            report,
            machine: &report.machine,
            facts,
            history,
            gpus,
            lacking,
            suspects,
            potential,
            assumed,
            shortfalls,
            driver_reasons: driver::reasons(report, gpus),
            host,
            may_use_undeclared,
        }
    }

    pub fn platform(&self) -> Option<Kind> {
        self.facts.platform.kind
    }

    pub fn is_lost(&self, gpu: &Gpu) -> bool {
        self.facts.lost.contains(&gpu.address)
    }

    /// Returns the GPUs that have kept a small BAR, where their driver asked for a larger one.
    pub fn not_resized(&self) -> impl Iterator<Item = &Gpu> {
        let tried = &self.history.not_resized;
        self.gpus.iter().filter(|gpu| {
            tried.contains(&gpu.address) && !gpu.lacks_a_bar() && !self.suspects.contains(gpu)
        })
    }

    pub fn address_bits(&self) -> Option<u8> {
        self.report
            .knows(Missing::AddressBits)
            .then_some(self.machine.address_bits)
    }

    /// Whether the kernel was booted with `pci=NAME`.
    pub fn has_option(&self, name: &str) -> bool {
        let mut options = self.facts.pci_options.iter().flatten();
        options.any(|option| option == name || option.strip_suffix("=on") == Some(name))
    }

    pub fn kernel_demand(&self) -> u64 {
        kernel_demand(self.gpus)
    }

    /// Returns the root windows that the lacking GPUs could use.
    pub fn windows(&self) -> impl Iterator<Item = Range> {
        let knows_bus = self.report.knows(Missing::Tree) && !self.has_option("nocrs");
        let serves = move |bus| {
            self.lacking
                .iter()
                .any(|gpu| self.machine.root_bus(gpu.address) == bus)
        };
        let is_any_theirs = self
            .machine
            .root_windows
            .iter()
            .any(|window| serves(window.bus));
        (self.machine.root_windows.iter())
            .filter(move |window| !knows_bus || !is_any_theirs || serves(window.bus))
            .map(|window| window.range)
    }

    /// Returns the root windows' addresses above RAM and above 4 GiB that the CPU can reach.
    pub fn high_windows(&self) -> Vec<Range> {
        let limit = self
            .address_bits()
            .map_or(u64::MAX, |_| self.machine.address_limit());
        let high = Range::new(4 * GIB, limit - 1);
        let windows = self
            .windows()
            .filter_map(|window| window.intersection(high?));
        windows
            .flat_map(|window| window.without(self.machine.ram.iter().copied()))
            .collect()
    }

    /// Whether one of those windows is as large as what the kernel asks for.
    pub fn has_window_for_demand(&self) -> bool {
        self.high_windows()
            .iter()
            .any(|window| window.size() >= self.kernel_demand())
    }

    /// Returns the root windows below 4 GiB, without those in the first MiB, which are for VGA and
    /// option ROMs.
    pub fn low_windows(&self) -> Vec<Range> {
        let low = Range::new(MIB, 4 * GIB - 1);
        self.windows()
            .filter_map(|window| window.intersection(low?))
            .collect()
    }

    /// Returns what is left of some root windows, if the lacking GPUs' root ports gave up what they
    /// have.
    pub fn free(&self, windows: &[Range]) -> Vec<Range> {
        let ports: Vec<_> = self
            .lacking
            .iter()
            .map(|gpu| self.top(gpu.address))
            .collect();
        let others = self
            .machine
            .children(None)
            .filter(|device| !ports.contains(&device.address));
        let taken: Vec<_> = others.flat_map(|device| device.claims()).collect();
        windows
            .iter()
            .flat_map(|window| window.without(taken.iter().copied()))
            .collect()
    }

    /// Returns the highest known bridge above a function, or else the function.
    pub fn top(&self, function: PciAddress) -> PciAddress {
        self.machine
            .ancestors(function)
            .last()
            .map_or(function, |port| port.address)
    }

    /// Whether the report shows that addresses above 4 GiB are in use, or declared.
    pub fn has_high_space(&self) -> bool {
        if self.report.knows(Missing::RootWindows) {
            return !self.high_windows().is_empty();
        }
        let mut claims = self.machine.devices.iter().flat_map(|device| {
            device
                .assigned_ranges()
                .chain(device.bridge.and_then(|bridge| bridge.prefetch))
        });
        self.history.largest_high_window.is_some()
            || self.history.has_high_address
            || claims.any(|range| range.start() >= 4 * GIB)
    }

    pub fn is_hot_plugged(&self, gpu: PciAddress) -> bool {
        let is_thunderbolts = self.machine.ancestors(gpu).any(|bridge| {
            let name = lspci_name(bridge, self.report);
            name.contains("Thunderbolt") || name.contains("USB4")
        });
        is_thunderbolts
            || self.history.hot_plugged.contains(&gpu)
            || self.history.has_thunderbolt && !self.report.knows(Missing::Tree)
    }

    /// Returns the BARs of the lacking GPUs, placed or not.
    pub fn bars(&self) -> impl Iterator<Item = &GpuBar> {
        self.lacking.iter().flat_map(|gpu| &gpu.bars)
    }

    /// Returns what each short window of one kind needs.
    pub fn short_needs(&self, is_prefetch: bool) -> impl Iterator<Item = u64> {
        let of_kind = self
            .shortfalls
            .iter()
            .filter(move |short| short.is_prefetch == is_prefetch);
        of_kind.map(|short| short.needed)
    }

    pub fn largest_unplaced_bar(&self) -> Option<u64> {
        let unplaced = self
            .lacking
            .iter()
            .filter(|gpu| gpu.assigned == Some(false));
        unplaced.filter_map(|gpu| gpu.big_bar).max()
    }

    /// Returns the size of the largest unplaced BAR, if it has no place between RAM and the CPU's
    /// limit.
    pub fn bar_that_ram_shuts_out(&self) -> Option<u64> {
        let size = self
            .largest_unplaced_bar()
            .filter(|&size| size >= MIN_SLOT)?;
        let space = self.machine.high_space();
        let has_place = space
            .and_then(|space| space.aligned_blocks(size).next())
            .is_some();
        (self.address_bits().is_some() && self.report.knows(Missing::Ram) && !has_place)
            .then_some(size)
    }

    /// Whether the kernel could place all the GPUs. This is false only if the kernel could not
    /// place them all even with every free address.
    pub fn could_kernel_fit(&self) -> bool {
        let space = self.machine.high_space();
        self.bar_that_ram_shuts_out().is_none()
            && (self.potential.is_none()
                || space.is_some_and(|space| space.size() >= self.kernel_demand()))
    }

    pub fn lacks_only_low_bars(&self) -> bool {
        self.lacks_low_bar() && self.lacking.iter().all(|gpu| gpu.assigned == Some(true))
    }

    pub fn lacks_low_bar(&self) -> bool {
        self.bars().any(|bar| !bar.goes_high && bar.base.is_none())
    }
}
