//! Making room below 4 GiB for register BARs that the kernel did not place, for shrunk BARs that
//! have no room above, and for companions.
//!
//! A driver needs all of a die's BARs. A companion that sits in the non-prefetchable window is
//! always routed and takes nothing from the slots, but firmware sized that window for the register
//! BARs alone. So everything below a root port that serves only managed dies is packed afresh.

use std::collections::{BTreeMap, BTreeSet};

use barswap_protocol::size::{GIB, MIB};
use barswap_protocol::{PciAddress, Range};

use super::{Node, Rules, Tree};
use crate::machine::{Device, Machine};
use crate::pci::BarId;

/// No two BARs share a page, so that each can be mapped alone.
const PAGE: u64 = 4096;
/// Each level at which two orders are tried doubles the work. Real trees are shallower.
const MAX_CHOICE_DEPTH: usize = 8;

/// New addresses below 4 GiB. What is not here stays as it was found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LowSpace {
    pub bars: BTreeMap<BarId, u64>,
    pub windows: BTreeMap<PciAddress, Option<Range>>,
}

impl LowSpace {
    /// Places as many of `groups` as fit, earlier ones first. A group is placed whole or not at
    /// all.
    pub fn plan(
        machine: &Machine,
        tree: &Tree,
        managed: &BTreeSet<PciAddress>,
        groups: &[Vec<BarId>],
        rules: Rules,
    ) -> Self {
        let is_ours = |device: &Device| {
            managed.contains(&device.address)
                || device.bridge.is_some() && device.claims().next().is_none()
        };
        let ports: Vec<_> = (machine.children(None))
            .filter(|port| {
                managed.contains(&port.address) && machine.below(port.address).all(is_ours)
            })
            .collect();
        let mut packer = Packer::new(machine, tree, ports, rules);
        let mut best = Self::default();
        for group in groups {
            let granted = packer.wished.clone();
            packer.wished.extend(group);
            match packer.pack_all() {
                Some(plan) if group.iter().all(|bar| plan.bars.contains_key(bar)) => best = plan,
                _ => packer.wished = granted,
            }
        }
        best.windows.retain(|bridge, _| managed.contains(bridge));
        best
    }

    fn merge(&mut self, other: Self) {
        self.bars.extend(other.bars);
        self.windows.extend(other.windows);
    }
}

/// One thing to place on a bus.
#[derive(Clone, Copy)]
enum Item {
    Bar(BarId, u64),
    Window(PciAddress),
}

struct Packer<'a> {
    machine: &'a Machine,
    ports: Vec<&'a Device>,
    on_bus: BTreeMap<PciAddress, Vec<&'a Device>>,
    /// What stays where it is.
    taken: Vec<Range>,
    wished: BTreeSet<BarId>,
    rules: Rules,
}

impl<'a> Packer<'a> {
    fn new(machine: &'a Machine, tree: &Tree, ports: Vec<&'a Device>, rules: Rules) -> Self {
        let mut on_bus: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for device in &machine.devices {
            if let Some(parent) = device.parent {
                on_bus.entry(parent).or_default().push(device);
            }
        }
        let mut taken = [machine.ram.as_slice(), &machine.reserved].concat();
        taken.extend(machine.findings.dead.iter().map(|dead| dead.range));
        for device in machine.children(None) {
            let mut freed = Vec::new();
            if let Some(bridge) = device.bridge {
                if ports.iter().any(|port| port.address == device.address) {
                    freed.extend(bridge.memory);
                }
                // Firmware puts the companions in it, but barswap moves it above 4 GiB.
                let is_pinned_low =
                    |node: &Node| node.pinned.is_some_and(|range| range.start() < 4 * GIB);
                let is_moved = tree
                    .node(device.address)
                    .is_some_and(|node| !is_pinned_low(node));
                if is_moved && rules != Rules::First {
                    freed.extend(bridge.prefetch);
                }
            }
            taken.extend(device.claims().filter(|range| !freed.contains(range)));
        }
        Self {
            machine,
            ports,
            on_bus,
            taken,
            wished: BTreeSet::new(),
            rules,
        }
    }

    fn pack_all(&self) -> Option<LowSpace> {
        let machine = self.machine;
        let mut taken = self.taken.clone();
        let mut plan = LowSpace::default();
        for port in &self.ports {
            let below_4_gib = Range::new(MIB, 4 * GIB - 1)?;
            let windows = machine
                .root_windows
                .iter()
                .filter(|w| w.bus == port.address.into());
            let mut free = (windows.filter_map(|window| window.range.intersection(below_4_gib)))
                .flat_map(|window| window.without(taken.iter().copied()));
            let packed = free.find_map(|free| {
                let (end, packed) = self.pack_window(port.address, free.start());
                (end <= free.end()).then_some(packed)
            })?;
            taken.extend(packed.windows.get(&port.address).copied().flatten());
            plan.merge(packed);
        }
        Some(plan)
    }

    /// Packs all that is below a bridge upwards from `start`, and returns where it ends.
    fn pack_window(&self, bridge: PciAddress, start: u64) -> (u64, LowSpace) {
        let mut bars = Vec::new();
        let mut windows = Vec::new();
        for device in self.on_bus.get(&bridge).into_iter().flatten() {
            if device.bridge.is_some() {
                windows.push(Item::Window(device.address));
            }
            for (id, bar) in device.named_bars() {
                let stays_low = !bar.goes_high() && (bar.assigned || self.rules == Rules::First);
                if stays_low || self.wished.contains(&id) {
                    bars.extend(bar.size.map(|size| (size.max(PAGE), id)));
                }
            }
        }
        bars.sort_unstable();
        let mut items: Vec<_> = bars
            .into_iter()
            .map(|(size, id)| Item::Bar(id, size))
            .collect();
        let has_choice =
            !items.is_empty() && self.machine.ancestors(bridge).count() < MAX_CHOICE_DEPTH;
        items.extend(windows);

        // Small things go first where they fill the gap before an aligned large one, and else last.
        let start = start.next_multiple_of(MIB);
        let mut packed = self.pack_row(items.iter(), start);
        if has_choice {
            let reversed = self.pack_row(items.iter().rev(), start);
            packed = std::cmp::min_by_key(packed, reversed, |(end, _)| *end);
        }
        let (end, mut plan) = packed;
        let end = end.next_multiple_of(MIB);
        let first = plan.bars.values().min().map(|address| address & !(MIB - 1));
        plan.windows
            .insert(bridge, first.and_then(|first| Range::new(first, end - 1)));
        (end, plan)
    }

    fn pack_row<'i>(&self, items: impl Iterator<Item = &'i Item>, start: u64) -> (u64, LowSpace) {
        let mut next = start;
        let mut plan = LowSpace::default();
        for &item in items {
            match item {
                Item::Bar(id, size) => {
                    let address = next.next_multiple_of(size);
                    plan.bars.insert(id, address);
                    next = address + size;
                }
                Item::Window(bridge) => {
                    let (end, below) = self.pack_window(bridge, next);
                    plan.merge(below);
                    next = end;
                }
            }
        }
        (next, plan)
    }
}
