//! A description of a machine, wherever it came from: sysfs, the simulator or a file.

pub mod boards;
pub mod findings;
pub mod history;
pub mod host_bridge;
pub mod inventory;
pub mod lines;
pub mod live;
pub mod platform;
pub mod report;
pub mod snapshot;

use std::collections::BTreeMap;

use barswap_protocol::size::GIB;
use barswap_protocol::{Link, PciAddress, PciId, Range};
use serde::{Deserialize, Serialize};

use self::findings::Findings;
use crate::pci::{BarId, Header, RootBus, reg};

/// Where a PC's interrupt controllers and flash begin.
pub const FIXED_RANGES: u64 = 0xfec0_0000;

/// A PCI tree has at most this many levels, since each takes a bus number.
const MAX_ANCESTORS: usize = 256;

/// An address map and a PCI tree.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    /// The CPU's physical address width.
    pub address_bits: u8,
    /// The RAM, with what firmware keeps and what is remapped from the hole below 4 GiB.
    pub ram: Vec<Range>,
    /// What firmware and devices outside the PCI tree own.
    pub reserved: Vec<Range>,
    /// The addresses that firmware declares for PCI.
    pub root_windows: Vec<RootWindow>,
    /// The functions, in PCI order.
    pub devices: Vec<Device>,
    /// The functions whose big BAR barswap has tried to shrink.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shrinking: BTreeMap<PciAddress, Shrinking>,
    /// What trials have shown.
    #[serde(default, skip_serializing_if = "Findings::is_empty")]
    pub findings: Findings,
    /// Why its kernel cannot page, where barswapd has tried to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paging_obstacle: Option<String>,
}

/// What came of trying to shrink a BAR.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shrinking {
    /// The machine shows the BAR of this index at its new size.
    Shrunk {
        /// The index of the BAR.
        index: u8,
        /// The size that it had.
        from: u64,
    },
    /// The BAR has kept its size.
    Failed {
        /// Why it has.
        reason: String,
    },
}

/// Addresses that firmware says a host bridge forwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RootWindow {
    /// The bus below the host bridge.
    pub bus: RootBus,
    /// The addresses.
    pub range: Range,
}

/// One PCI function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// Its place on the bus.
    pub address: PciAddress,
    /// Its vendor and device numbers.
    pub id: PciId,
    /// Its base class, subclass and programming interface.
    pub class: u32,
    /// The bridge above it, unless it is on a root bus.
    pub parent: Option<PciAddress>,
    /// Whether memory decoding is on.
    pub decodes: bool,
    /// Its memory BARs.
    pub bars: Vec<Bar>,
    /// Its windows, if it is a bridge.
    pub bridge: Option<Bridge>,
    /// Its own link.
    pub link: Option<Link>,
    /// The driver that is bound to it.
    pub driver: Option<String>,
    /// Whether firmware used it for the screen.
    pub boot_display: bool,
    /// Whether this port sends peer-to-peer traffic upstream.
    pub acs_redirect: bool,
}

/// A base address register, which gives a function some addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bar {
    /// Its place among the function's six registers.
    pub index: u8,
    /// Its size, which the kernel forgets if it could not place the BAR.
    pub size: Option<u64>,
    /// Whether it takes a 64-bit address.
    pub wide: bool,
    /// Whether reading it has no side effects.
    pub prefetchable: bool,
    /// What the register holds, which is a leftover unless the BAR is assigned.
    pub address: u64,
    /// Whether the kernel placed it.
    pub assigned: bool,
}

/// The addresses that a bridge forwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bridge {
    /// Its non-prefetchable window, if that is open.
    pub memory: Option<Range>,
    /// Its prefetchable window, if that is open.
    pub prefetch: Option<Range>,
    /// Whether the prefetchable window takes 64-bit addresses.
    pub wide_prefetch: bool,
}

impl Bar {
    /// Returns what a header alone tells of a BAR.
    pub fn unassigned(header: &Header, index: u8) -> Self {
        Self {
            index,
            size: None,
            wide: header.bar_is_wide(index),
            prefetchable: header.get(reg::bar(index)) & reg::BAR_PREFETCHABLE != 0,
            address: header.bar_address(index),
            assigned: false,
        }
    }

    /// Returns where the kernel placed it.
    pub fn assigned_range(&self) -> Option<Range> {
        if self.assigned {
            Range::sized(self.address, self.size?)
        } else {
            None
        }
    }

    /// Whether it belongs in a prefetchable window above 4 GiB.
    pub fn goes_high(&self) -> bool {
        self.wide && self.prefetchable
    }
}

impl Device {
    /// Returns a function with nothing known of it but its place and id.
    pub fn new(address: PciAddress, id: PciId, class: u32) -> Self {
        Self {
            address,
            id,
            class,
            parent: None,
            decodes: true,
            bars: Vec::new(),
            bridge: None,
            link: None,
            driver: None,
            boot_display: false,
            acs_redirect: false,
        }
    }

    /// Returns its BARs, each with its id.
    pub fn named_bars(&self) -> impl Iterator<Item = (BarId, &Bar)> {
        self.bars.iter().map(|bar| {
            (
                BarId {
                    device: self.address,
                    index: bar.index,
                },
                bar,
            )
        })
    }

    /// Returns the ranges that the kernel gave its BARs.
    pub fn assigned_ranges(&self) -> impl Iterator<Item = Range> {
        self.bars.iter().filter_map(Bar::assigned_range)
    }

    /// Returns all that the function may answer or forward on its own bus.
    ///
    /// That includes a BAR that the kernel gave up on but left decoding. Its size may be unknown,
    /// but cannot exceed the alignment of its address.
    pub fn claims(&self) -> impl Iterator<Item = Range> {
        let stale = (self
            .bars
            .iter()
            .filter(|bar| self.decodes && !bar.assigned && bar.address != 0))
        .filter_map(|bar| {
            let alignment = bar.address & bar.address.wrapping_neg();
            Range::sized(bar.address, bar.size.unwrap_or(alignment))
        });
        let windows = self
            .bridge
            .iter()
            .flat_map(|bridge| [bridge.memory, bridge.prefetch]);
        self.assigned_ranges().chain(stale).chain(windows.flatten())
    }
}

impl Machine {
    /// Returns the function at this place.
    pub fn device(&self, address: PciAddress) -> Option<&Device> {
        let index = self
            .devices
            .binary_search_by_key(&address, |device| device.address)
            .ok()?;
        self.devices.get(index)
    }

    /// Returns one BAR of one function.
    pub fn bar(&self, id: BarId) -> Option<&Bar> {
        self.device(id.device)?
            .bars
            .iter()
            .find(|bar| bar.index == id.index)
    }

    fn bar_mut(&mut self, id: BarId) -> Option<&mut Bar> {
        let device = self
            .devices
            .iter_mut()
            .find(|device| device.address == id.device)?;
        device.bars.iter_mut().find(|bar| bar.index == id.index)
    }

    pub(crate) fn set_bar_size(&mut self, id: BarId, size: u64) {
        if let Some(bar) = self.bar_mut(id) {
            bar.size = Some(size);
        }
    }

    pub(crate) fn mark_shrunk(&mut self, bar: BarId, from: u64, size: u64) {
        self.set_bar_size(bar, size);
        self.shrinking.insert(
            bar.device,
            Shrinking::Shrunk {
                index: bar.index,
                from,
            },
        );
    }

    /// Returns the machine as a first boot would find it, with no BAR shrunk and no address tried.
    #[must_use]
    pub fn untouched(mut self) -> Self {
        self.findings = Findings::default();
        for (device, shrinking) in std::mem::take(&mut self.shrinking) {
            if let Shrinking::Shrunk { index, from } = shrinking
                && let Some(bar) = self.bar_mut(BarId { device, index })
            {
                *bar = Bar {
                    size: Some(from),
                    address: 0,
                    assigned: false,
                    ..*bar
                };
            }
        }
        self
    }

    /// Takes from an earlier reading the BARs that the kernel has no size for, or does not show.
    pub fn recall_bars_of(&mut self, earlier: &Self) {
        for device in &mut self.devices {
            for known in earlier
                .device(device.address)
                .into_iter()
                .flat_map(|device| &device.bars)
            {
                match device
                    .bars
                    .binary_search_by_key(&known.index, |bar| bar.index)
                {
                    Ok(place) => device.bars[place].size = device.bars[place].size.or(known.size),
                    Err(place) => {
                        device.bars.insert(
                            place,
                            Bar {
                                address: 0,
                                assigned: false,
                                ..*known
                            },
                        );
                    }
                }
            }
        }
    }

    /// Returns the bridges above a function, nearest first.
    pub fn ancestors(&self, address: PciAddress) -> impl Iterator<Item = &Device> {
        let parent = |device: &Device| self.device(device.parent?);
        let first = self.device(address).and_then(parent);
        std::iter::successors(first, move |device| parent(device)).take(MAX_ANCESTORS)
    }

    /// Whether a function lies anywhere below a bridge.
    pub fn is_below(&self, address: PciAddress, bridge: PciAddress) -> bool {
        self.ancestors(address)
            .any(|ancestor| ancestor.address == bridge)
    }

    /// Returns the functions that lie anywhere below a bridge.
    pub fn below(&self, bridge: PciAddress) -> impl Iterator<Item = &Device> {
        self.devices
            .iter()
            .filter(move |device| self.is_below(device.address, bridge))
    }

    /// Returns the functions directly below a bridge, or on the root buses for `None`.
    pub fn children(&self, parent: Option<PciAddress>) -> impl Iterator<Item = &Device> {
        self.devices
            .iter()
            .filter(move |device| device.parent == parent)
    }

    /// Returns the BARs that barswap leaves where they are.
    pub(crate) fn neighbours(
        &self,
        is_managed: impl Fn(PciAddress) -> bool,
    ) -> impl Iterator<Item = (PciAddress, Range)> {
        (self.devices.iter())
            .filter(move |device| !device.bars.is_empty() && !self.may_move(device, &is_managed))
            .flat_map(|device| {
                device
                    .assigned_ranges()
                    .map(|range| (device.address, range))
            })
    }

    /// Whether barswap may move a function's BARs, given which functions it may write to.
    /// A bridge's own registers move only with all that is below its root port.
    pub(crate) fn may_move(
        &self,
        device: &Device,
        is_managed: impl Fn(PciAddress) -> bool,
    ) -> bool {
        let is_ours = |other: &Device| other.bridge.is_some() || is_managed(other.address);
        let port = || {
            self.ancestors(device.address)
                .last()
                .map(|port| port.address)
        };
        is_managed(device.address)
            && (device.bridge.is_none()
                || !device.bars.iter().any(Bar::goes_high)
                    && port().is_some_and(|port| self.below(port).all(is_ours)))
    }

    /// Returns the root bus above a function.
    pub fn root_bus(&self, address: PciAddress) -> RootBus {
        self.ancestors(address)
            .last()
            .map_or(address, |top| top.address)
            .into()
    }

    /// Whether one of the root windows holds all of `range`.
    pub fn declares(&self, range: Range) -> bool {
        self.root_windows
            .iter()
            .any(|window| window.range.covers(range))
    }

    /// Returns the first address above all RAM.
    pub fn ram_top(&self) -> u64 {
        self.ram.iter().map(|range| range.end()).max().unwrap_or(0)
    }

    /// Returns the first address that the CPU cannot reach.
    pub fn address_limit(&self) -> u64 {
        1 << self.address_bits.min(62)
    }

    /// Returns the addresses above RAM and above 4 GiB that the CPU can reach.
    pub fn high_space(&self) -> Option<Range> {
        Range::new(self.ram_top().max(4 * GIB), self.address_limit() - 1)
    }
}
