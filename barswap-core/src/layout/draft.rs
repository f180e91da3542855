//! A layout while it is being made: the managed dies, their seats, and the space below 4 GiB.

use std::collections::{BTreeMap, BTreeSet};

use barswap_protocol::{Backend, DieIndex, Range};

use super::avoided::{avoided, unreplaced};
use super::place::{Fixed, Place};
use super::rules::would_page;
use super::{Hindrance, LowSpace, MIN_SLOT, Rules, Seat, Tree, Usable, companions, hindrance};
use crate::config::Config;
use crate::machine::Machine;
use crate::machine::inventory::{Die, Inventory};
use crate::pci::BarId;

/// The most seats considered for one die.
const MAX_SEATS: usize = 512;

pub(super) struct Draft<'a> {
    pub machine: &'a Machine,
    pub inventory: &'a Inventory,
    pub config: &'a Config,
    rules: Rules,
    avoided: Vec<Range>,
    /// The managed dies, in PCI order.
    pub dies: Vec<&'a Die>,
    pub fixed: BTreeMap<DieIndex, Fixed>,
    pub low: LowSpace,
}

impl<'a> Draft<'a> {
    pub fn new(
        machine: &'a Machine,
        inventory: &'a Inventory,
        config: &'a Config,
        rules: Rules,
        dies: Vec<&'a Die>,
    ) -> Self {
        let fixed = BTreeMap::new();
        let low = LowSpace::default();
        let avoided = avoided(machine, config);
        Self {
            machine,
            inventory,
            config,
            rules,
            avoided,
            dies,
            fixed,
            low,
        }
    }

    fn is_by_kernel(&self) -> bool {
        self.config.backend == Backend::Rescan
    }

    pub(crate) fn may_use_undeclared_space(&self) -> bool {
        self.config.allow_undeclared_space && !self.is_by_kernel()
    }

    pub fn tree(&self) -> Tree {
        self.tree_within(self.may_use_undeclared_space())
    }

    pub(crate) fn tree_within(&self, undeclared: bool) -> Tree {
        Tree::new(
            self.machine,
            self.inventory,
            &self.dies,
            &self.fixed,
            undeclared,
            &self.avoided,
        )
    }

    /// Returns the dies that have no fixed place, or none yet.
    pub(crate) fn unfixed(&self) -> impl Iterator<Item = &'a Die> {
        self.dies
            .iter()
            .copied()
            .filter(|die| !self.fixed.contains_key(&die.index))
    }

    /// Returns those of them that have at least one seat in the slots.
    pub fn seats(&self, tree: &Tree) -> BTreeMap<DieIndex, Usable> {
        let machine = self.machine;
        let big_bar = |die: &Die| {
            die.big_bar(machine)
                .and_then(|(id, bar)| Some((id, bar.size?)))
        };
        // Twice what all dies take at once is ample, and keeps a wide CPU's table short.
        let ample = (self.unfixed().filter_map(big_bar))
            .fold(0u64, |sum, (_, size)| {
                sum.saturating_add(size.max(MIN_SLOT).saturating_mul(2))
            })
            .saturating_sub(unreplaced(machine));
        let seat = |die: &Die| {
            let (big_bar, big_bar_size) = big_bar(die)?;
            let size = big_bar_size.max(MIN_SLOT);
            let path = tree.path(machine, die);
            let most = usize::try_from(ample / size).map_or(MAX_SEATS, |most| most.min(MAX_SEATS));
            let blocks = self.blocks(&tree.nodes[*path.last()?].rooms, size);
            let mut seats: Vec<_> = (blocks
                .filter(|&slots| tree.reaches(&path, slots))
                .take(most))
            .map(|slots| Seat {
                die: die.index,
                slots,
                flank: None,
            })
            .collect();
            seats.sort_unstable();
            let usable = Usable {
                big_bar,
                big_bar_size,
                path,
                seats,
                flanked: None,
            };
            (!usable.seats.is_empty()).then_some((die.index, usable))
        };
        let reachable = self
            .unfixed()
            .filter(|die| hindrance::narrow_bridge(machine, die).is_none());
        reachable.filter_map(seat).collect()
    }

    /// Returns the aligned blocks in `rooms`. Declared ones come first, so that a short table has
    /// them.
    fn blocks(&self, rooms: &[Range], size: u64) -> impl Iterator<Item = Range> {
        let machine = self.machine;
        // A journal of the earlier rules may have leases in the lowest seats.
        let windows = if self.rules >= Rules::Third {
            machine.root_windows.iter()
        } else {
            [].iter()
        };
        let declared: Vec<_> = (Range::merged(windows.map(|window| window.range)).into_iter())
            .flat_map(|window| {
                rooms
                    .iter()
                    .filter_map(move |room| room.intersection(window))
            })
            .collect();
        let blocks = move |room: Range| room.aligned_blocks(size).take(MAX_SEATS);
        let first = declared.clone().into_iter().flat_map(blocks);
        let is_other = move |block: &Range| !declared.iter().any(|room| room.covers(*block));
        first.chain(rooms.iter().copied().flat_map(blocks).filter(is_other))
    }

    /// Returns the dies that have neither a fixed place nor a seat, and why.
    pub(crate) fn seatless(&self) -> Vec<(DieIndex, Hindrance)> {
        let tree = self.tree();
        let seated = self.seats(&tree);
        let seatless: Vec<_> = self
            .unfixed()
            .filter(|die| !seated.contains_key(&die.index))
            .collect();
        if seatless.is_empty() {
            return Vec::new();
        }
        let possible = self.seats(&self.tree_within(true));
        let undeclared = self.may_use_undeclared_space();
        let open = Tree::new(
            self.machine,
            self.inventory,
            &self.dies,
            &self.fixed,
            undeclared,
            &[],
        );
        let had_a_place = |die: &Die| {
            let path = open.path(self.machine, die);
            let big_bar = die.big_bar(self.machine);
            let size = big_bar
                .and_then(|(_, bar)| bar.size)
                .unwrap_or(0)
                .max(MIN_SLOT);
            let rooms = path.last().map_or(&[][..], |&port| &open.nodes[port].rooms);
            self.blocks(rooms, size)
                .any(|slots| open.reaches(&path, slots))
        };
        let why = |die: &Die| {
            let fits_undeclared = !undeclared && possible.contains_key(&die.index);
            match hindrance::of_space(self.machine, &tree, die, fits_undeclared) {
                Hindrance::Undeclared(size) if self.is_by_kernel() => Hindrance::NoRootWindow(size),
                narrow @ Hindrance::NarrowBridge(_) => narrow,
                _ if !self.avoided.is_empty() && had_a_place(die) => {
                    Hindrance::Avoided(self.avoided.clone())
                }
                other => other,
            }
        };
        seatless
            .into_iter()
            .map(|die| (die.index, why(die)))
            .collect()
    }

    /// Makes room below 4 GiB: for registers first, then for `shrunk`, and then for companions.
    pub(crate) fn pack_low_space(&mut self, shrunk: Vec<Vec<BarId>>) {
        if self.is_by_kernel() {
            return;
        }
        let mut groups = if self.rules == Rules::First {
            Vec::new()
        } else {
            self.register_groups()
        };
        groups.extend(shrunk);
        groups.extend(self.companion_groups());

        // Moving anything above a die that has the kernel's addresses would take the module.
        let tree = self.tree();
        let mut movable: BTreeSet<_> = tree.nodes.iter().map(|node| node.address).collect();
        for die in &self.dies {
            if self
                .fixed
                .get(&die.index)
                .is_none_or(|fixed| fixed.place != Place::Kernel)
            {
                movable.extend(&die.functions);
            }
        }
        self.low = LowSpace::plan(self.machine, &tree, &movable, &groups, self.rules);
    }

    /// Returns the dies whose registers have found no place, and so can never be used.
    pub(crate) fn without_registers(&self) -> BTreeMap<DieIndex, Hindrance> {
        let is_checked = self.rules != Rules::First && !self.is_by_kernel();
        let lacking = |die: &&Die| {
            let bar = self
                .unplaced_registers(die)
                .find(|bar| !self.low.bars.contains_key(bar))?;
            is_checked.then_some((die.index, Hindrance::NoLowSpace(bar)))
        };
        self.dies.iter().filter_map(lacking).collect()
    }

    /// Returns the BARs that can only lie below 4 GiB, and that the kernel found no room for.
    fn unplaced_registers(&self, die: &'a Die) -> impl Iterator<Item = BarId> {
        let bars = die.bars(self.machine);
        bars.filter(|(_, bar)| !bar.goes_high() && !bar.assigned)
            .map(|(id, _)| id)
    }

    /// Returns the register BARs that need a place, by whole cards and then by single dies. A
    /// switch that lacks its own BAR gets one with them.
    fn register_groups(&self) -> Vec<Vec<BarId>> {
        let of_die = |die: &'a Die| {
            let mut bars: Vec<_> = self.unplaced_registers(die).collect();
            let has_none = bars.is_empty();
            let above = self.machine.ancestors(die.address);
            for bridge in above.filter(|bridge| bridge.parent.is_some() && !has_none) {
                let own = bridge
                    .named_bars()
                    .filter(|(_, bar)| !bar.goes_high() && bar.size.is_some());
                bars.extend(own.map(|(id, _)| id));
            }
            bars
        };
        let cards = self
            .dies
            .chunk_by(|a, b| a.card == b.card)
            .chain(self.dies.chunks(1));
        let groups = cards.map(|dies| dies.iter().copied().flat_map(of_die).collect::<Vec<_>>());
        groups.filter(|bars| !bars.is_empty()).collect()
    }

    /// Returns the companions that should lie below 4 GiB. Those of a shrunk die lie beside its big
    /// BAR instead.
    fn companion_groups(&self) -> Vec<Vec<BarId>> {
        // With no driver there is no module either, and the kernel would not know of the move.
        let pages = would_page(self.machine, self.config, self.rules);
        let has_driver = |die: &Die| {
            self.inventory.card_of(die.index).board.driver.is_some() || self.config.driver.is_some()
        };
        let mut dies: Vec<_> = self.unfixed().collect();
        dies.retain(|die| (has_driver(die) || pages) && die.shrunk_from(self.machine).is_none());
        // One low companion lets a pair be live in two slots, so each card gets one first.
        let is_by_card = self.config.allow_shared && self.rules < Rules::Third;
        dies.sort_by_key(|die| {
            let siblings = &self.inventory.card_of(die.index).dies;
            let later = siblings.iter().filter(|&&other| other > die.index);
            let round = if is_by_card { 0 } else { later.count() };
            (!self.config.wants_resident(die.index), round)
        });
        let group = |die| {
            companions::of_die(self.machine, die)
                .into_iter()
                .map(|(bar, _)| bar)
        };
        let groups = dies.into_iter().map(|die| group(die).collect::<Vec<_>>());
        groups.filter(|bars| !bars.is_empty()).collect()
    }
}
