//! Where a die's other prefetchable BARs go when a driver needs them.
//!
//! They go below 4 GiB where there is room. Otherwise they flank the big BAR inside its window,
//! which costs the neighbouring slot unless the free addresses there belong to none.

use std::cmp::Reverse;

use super::{Hindrance, Layout, LowSpace, Rules, Seat};
use crate::machine::inventory::Die;
use crate::pci::BarId;
use crate::size::MIB;
use crate::{DieIndex, Range};

impl Layout {
    /// Gives the dies what they lack below 4 GiB, and bars those whose registers get no place.
    pub(super) fn pack_low_space(&mut self, rules: Rules) {
        let mut wishes = if rules == Rules::First { Vec::new() } else { self.register_wishes() };
        wishes.extend(self.companion_wishes());
        self.low = LowSpace::plan(&self.machine, &self.tree, &self.managed(), &wishes, rules);

        let lacking = |die: &Die| {
            let bar = self.unplaced_registers(die).find(|bar| !self.low.bars.contains_key(bar))?;
            (rules != Rules::First).then_some((die.index, Hindrance::NoLowSpace(bar)))
        };
        self.barred = self.swapped_dies().filter_map(lacking).collect();
        for die in (0..self.dies.len()).map(DieIndex) {
            let flanked = self.flank_size(die).map(|size| self.flanked_seats(die, size));
            if let Ok(usable) = &mut self.dies[die.0] {
                usable.flanked = flanked;
            }
        }
    }

    /// The BARs that can only lie below 4 GiB, and that the kernel found no room for.
    fn unplaced_registers<'a>(&'a self, die: &'a Die) -> impl Iterator<Item = BarId> {
        let bars = die.bars(&self.machine);
        bars.filter(|(_, bar)| !bar.goes_high() && !bar.assigned).map(|(id, _)| id)
    }

    /// Whole cards first, then single dies. A switch that lacks its own BAR gets one with them.
    fn register_wishes(&self) -> Vec<Vec<BarId>> {
        let of_die = |die: &Die| {
            let mut bars: Vec<_> = self.unplaced_registers(die).collect();
            let has_none = bars.is_empty();
            let above = self.machine.ancestors(die.address);
            for bridge in above.filter(|bridge| bridge.parent.is_some() && !has_none) {
                let own = bridge.bars.iter().filter(|bar| !bar.goes_high() && bar.size.is_some());
                bars.extend(own.map(|bar| BarId { device: bridge.address, index: bar.index }));
            }
            bars
        };
        let dies: Vec<_> = self.swapped_dies().collect();
        let cards = dies.chunk_by(|a, b| a.card == b.card).chain(dies.chunks(1));
        let wishes = cards.map(|dies| dies.iter().copied().flat_map(of_die).collect::<Vec<_>>());
        wishes.filter(|bars| !bars.is_empty()).collect()
    }

    fn companion_wishes(&self) -> Vec<Vec<BarId>> {
        // With no driver there is no module either, and the kernel would not know of the move.
        let mut dies: Vec<_> = self.swapped_dies().map(|die| die.index).collect();
        dies.retain(|&die| self.driver_for(die).is_some() && !self.companions(die).is_empty());
        // One low companion lets a pair be live in two slots, but sharing takes them all.
        dies.sort_by_key(|&die| {
            let later = self.inventory.card_of(die).dies.iter().filter(|&&other| other > die);
            let round = if self.config.allow_shared { 0 } else { later.count() };
            (!self.config.wants_resident(die), round)
        });
        let wish = |die| self.companions(die).into_iter().map(|(bar, _)| bar).collect();
        dies.into_iter().map(wish).collect()
    }

    /// A swapped die's companions and their sizes, largest first.
    pub(crate) fn companions(&self, die: DieIndex) -> Vec<(BarId, u64)> {
        let usable = match self.usable(die) {
            Some(usable) if self.is_swapped(die) => usable,
            _ => return Vec::new(),
        };
        let mut companions: Vec<_> = (self.inventory.die(die).bars(&self.machine))
            .filter(|(id, bar)| bar.goes_high() && *id != usable.big_bar)
            .map(|(id, bar)| (id, bar.size.unwrap_or(MIB)))
            .collect();
        companions.sort_by_key(|&(_, size)| Reverse(size));
        companions
    }

    /// Where a BAR is in the non-prefetchable window, if that is where it stays.
    pub(crate) fn low_address(&self, id: BarId) -> Option<u64> {
        let port = self.machine.ancestors(id.device).next()?;
        if self.low.windows.contains_key(&port.address) {
            return self.low.bars.get(&id).copied();
        }
        let found = self.machine.bar(id)?.assigned_range()?;
        port.bridge?.memory?.covers(found).then_some(found.start())
    }

    /// Whether a die's companions answer even while its big BAR is parked.
    pub fn has_low_companions(&self, die: DieIndex) -> bool {
        self.flank_size(die).is_none()
    }

    /// Where each companion of a seated die answers.
    pub fn companion_windows(&self, seat: &Seat) -> Vec<(BarId, Range)> {
        let mut next = seat.flank.map(Range::start);
        let place = |(id, size): (BarId, u64)| {
            let beside = || next.and_then(|address| next.replace(address + size));
            Some((id, Range::sized(self.low_address(id).or_else(beside)?, size)?))
        };
        self.companions(seat.die).into_iter().filter_map(place).collect()
    }

    /// The aligned room that the companions need beside the big BAR, unless they are all low.
    fn flank_size(&self, die: DieIndex) -> Option<u64> {
        let high =
            self.companions(die).into_iter().filter(|(id, _)| self.low_address(*id).is_none());
        let total = high.map(|(_, size)| size).reduce(u64::saturating_add)?;
        total.max(MIB).checked_next_power_of_two()
    }

    fn flanked_seats(&self, die: DieIndex, size: u64) -> Vec<Seat> {
        let both_sides = |seat: &Seat| {
            let starts = [seat.slots.start().checked_sub(size), Some(seat.slots.end())];
            let flanks = starts.map(|start| Range::sized(start.filter(|s| s % size == 0)?, size));
            let seat = *seat;
            flanks.into_iter().flatten().map(move |flank| Seat { flank: Some(flank), ..seat })
        };
        let seats = self.seats(die).iter().flat_map(both_sides);
        seats.filter(|seat| self.tree.reaches(self.path(die), seat.span())).collect()
    }
}
