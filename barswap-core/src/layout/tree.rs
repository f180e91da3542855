//! The bridges above the managed dies, and the addresses that each one's window may take.

use std::collections::{BTreeMap, BTreeSet};

use barswap_protocol::{DieIndex, PciAddress, Range};

use super::MIN_SLOT;
use super::place::{Fixed, Place};
use crate::machine::inventory::{Die, Inventory};
use crate::machine::{Device, Machine};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It serves several cards, or a device that is not ours, or nothing.
    Shared,
    /// The highest bridge that is one card's alone. Closing it parks all that is below.
    Gate,
    /// It is below a gate.
    Inner,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub address: PciAddress,
    pub role: Role,
    /// The swapped dies below it.
    pub dies: Vec<DieIndex>,
    /// Whether any managed die is below it, swapped or fixed.
    pub(crate) leads_to_a_die: bool,
    /// What its prefetchable window must always cover, for fixed dies and devices that are not
    /// ours.
    pub pinned: Option<Range>,
    /// Its window must lie within one of these.
    pub rooms: Vec<Range>,
}

impl Node {
    pub(crate) fn has_room_for(&self, window: Range) -> bool {
        self.rooms.iter().any(|room| room.covers(window))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Tree {
    /// The bridges, each after its parent.
    pub nodes: Vec<Node>,
    index: BTreeMap<PciAddress, usize>,
}

impl Tree {
    /// Those of `dies` that are not in `fixed` are swapped.
    pub fn new(
        machine: &Machine,
        inventory: &Inventory,
        dies: &[&Die],
        fixed: &BTreeMap<DieIndex, Fixed>,
        undeclared: bool,
        avoided: &[Range],
    ) -> Self {
        let mut below: BTreeMap<PciAddress, Vec<DieIndex>> = BTreeMap::new();
        for die in dies {
            for bridge in machine.ancestors(die.address) {
                below.entry(bridge.address).or_default().push(die.index);
            }
        }
        let idle: Vec<_> = (machine.devices.iter())
            .filter(|device| {
                device
                    .parent
                    .is_some_and(|parent| below.contains_key(&parent))
            })
            .filter(|device| has_idle_window(machine, inventory, device))
            .map(|device| (device.address, Vec::new()))
            .collect();
        below.extend(idle);

        let mut nodes: Vec<_> = (below.into_iter())
            .map(|(address, dies)| Node {
                address,
                role: Role::Shared,
                leads_to_a_die: !dies.is_empty(),
                dies: dies
                    .into_iter()
                    .filter(|die| !fixed.contains_key(die))
                    .collect(),
                pinned: None,
                rooms: Vec::new(),
            })
            .collect();
        nodes.sort_by_cached_key(|node| machine.ancestors(node.address).count());
        let index = nodes
            .iter()
            .enumerate()
            .map(|(i, node)| (node.address, i))
            .collect();
        let mut tree = Self { nodes, index };

        // A die that keeps the kernel's addresses keeps its windows too, as a neighbour does.
        let is_moved = |die: &&&Die| {
            fixed
                .get(&die.index)
                .is_none_or(|fixed| fixed.place != Place::Kernel)
        };
        let ours = dies
            .iter()
            .filter(is_moved)
            .flat_map(|die| die.functions.clone())
            .collect();
        for i in (0..tree.nodes.len()).rev() {
            tree.nodes[i].pinned = tree.pinned(machine, &ours, tree.nodes[i].address);
        }
        for (&die, fixed) in fixed.iter().filter(|(_, fixed)| fixed.place == Place::High) {
            for i in tree.path(machine, inventory.die(die)) {
                let pinned = &mut tree.nodes[i].pinned;
                *pinned = Range::hull(fixed.ranges().chain(*pinned));
            }
        }
        for i in 0..tree.nodes.len() {
            let address = tree.nodes[i].address;
            let parent = machine.device(address).and_then(|bridge| bridge.parent);
            let above = parent.and_then(|parent| tree.node(parent));
            let root_space = || root_space(machine, address, undeclared, avoided);
            let outer = above.map_or_else(root_space, |node| node.rooms.clone());
            let taken: Vec<_> = (machine.children(parent))
                .flat_map(|sibling| {
                    if sibling.address == address {
                        sibling.assigned_ranges().collect()
                    } else {
                        tree.kept_ranges(&ours, sibling)
                    }
                })
                .collect();
            let node = &tree.nodes[i];
            let cards: BTreeSet<_> = node
                .dies
                .iter()
                .map(|&die| inventory.die(die).card)
                .collect();
            let role = match above.map(|parent| parent.role) {
                _ if cards.len() != 1 || node.pinned.is_some() => Role::Shared,
                None | Some(Role::Shared) => Role::Gate,
                Some(Role::Gate | Role::Inner) => Role::Inner,
            };
            tree.nodes[i].role = role;
            tree.nodes[i].rooms = outer
                .iter()
                .flat_map(|r| r.without(taken.clone()))
                .collect();
        }
        tree
    }

    pub fn node(&self, address: PciAddress) -> Option<&Node> {
        self.index.get(&address).map(|&i| &self.nodes[i])
    }

    /// Returns the nodes above a die, root first.
    pub fn path(&self, machine: &Machine, die: &Die) -> Vec<usize> {
        let above = machine.ancestors(die.address);
        let mut path: Vec<_> = above
            .filter_map(|b| self.index.get(&b.address).copied())
            .collect();
        path.reverse();
        path
    }

    /// Whether every bridge on `path` could forward `span`, with no other die routed.
    pub fn reaches(&self, path: &[usize], span: Range) -> bool {
        path.iter()
            .map(|&i| &self.nodes[i])
            .all(|node| node.has_room_for(node.pinned.map_or(span, |pinned| pinned.join(span))))
    }

    /// Whether each window on `path` that is in use can be stretched over `span`, and back. An edge
    /// takes two registers to cross a 4 GiB line, which no order makes safe in a shorter move.
    pub(crate) fn can_stretch(&self, machine: &Machine, path: &[usize], span: Range) -> bool {
        let can_move = |from: u64, to: u64| from >> 32 == to >> 32 || from.abs_diff(to) >= MIN_SLOT;
        path.iter().map(|&i| &self.nodes[i]).all(|node| {
            let found = machine
                .device(node.address)
                .and_then(|device| device.bridge?.prefetch);
            let in_use = found
                .zip(node.pinned)
                .filter(|(found, pinned)| found.overlaps(*pinned));
            in_use.is_none_or(|(found, pinned)| {
                let wanted = pinned.join(span);
                can_move(found.start(), wanted.start()) && can_move(found.last(), wanted.last())
            })
        })
    }

    /// Returns what a function goes on claiming on its bus, whatever barswap routes.
    fn kept_ranges(&self, ours: &BTreeSet<PciAddress>, device: &Device) -> Vec<Range> {
        match self.node(device.address) {
            Some(node) => device.assigned_ranges().chain(node.pinned).collect(),
            None if ours.contains(&device.address) => Vec::new(),
            None => device.claims().collect(),
        }
    }

    fn pinned(
        &self,
        machine: &Machine,
        ours: &BTreeSet<PciAddress>,
        bridge: PciAddress,
    ) -> Option<Range> {
        let found = machine.device(bridge)?.bridge?.prefetch?;
        let kept = machine
            .children(Some(bridge))
            .flat_map(|child| self.kept_ranges(ours, child));
        let needed = Range::hull(kept.filter_map(|range| range.intersection(found)))?;
        let needed = needed.rounded_out(barswap_protocol::size::MIB);
        // An edge that is close to where it must end up stays put: see MIN_SLOT.
        let settle = |found: u64, needed: u64| match found.abs_diff(needed) {
            ..MIN_SLOT => found,
            _ => needed,
        };
        Range::new(
            settle(found.start(), needed.start()),
            settle(found.last(), needed.last()),
        )
    }
}

/// Whether a bridge has a prefetchable window that nothing uses, as the kernel gives to hot-plug
/// ports. Left open, it would tie down the window of a bridge that we need.
fn has_idle_window(machine: &Machine, inventory: &Inventory, device: &Device) -> bool {
    let Some(window) = device.bridge.and_then(|bridge| bridge.prefetch) else {
        return false;
    };
    let mut used = machine
        .below(device.address)
        .flat_map(Device::assigned_ranges);
    !inventory
        .dies
        .iter()
        .any(|die| machine.is_below(die.address, device.address))
        && !used.any(|range| range.overlaps(window))
}

/// Returns the addresses above RAM that reach the root bus of `port`.
fn root_space(
    machine: &Machine,
    port: PciAddress,
    undeclared: bool,
    avoided: &[Range],
) -> Vec<Range> {
    let Some(high) = machine.high_space() else {
        return Vec::new();
    };
    let windows = |own: bool| {
        let windows = machine.root_windows.iter();
        windows
            .filter(move |window| (window.bus == port.into()) == own)
            .map(|window| window.range)
    };
    let closed = if undeclared {
        windows(false).collect()
    } else {
        high.without(windows(true))
    };
    high.without(
        closed
            .into_iter()
            .chain(machine.reserved.iter().chain(avoided).copied()),
    )
}
