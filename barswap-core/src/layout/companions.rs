//! Where a die's other prefetchable BARs go when a driver needs them.
//!
//! They go below 4 GiB where there is room. Otherwise they flank the big BAR inside its window,
//! which costs the neighbouring slot unless the free addresses there belong to none.

use std::cmp::Reverse;

use barswap_protocol::size::MIB;
use barswap_protocol::{DieIndex, Range};

use super::{Layout, Seat};
use crate::machine::Machine;
use crate::machine::inventory::Die;
use crate::pci::BarId;

/// Returns a die's companions and their sizes, largest first.
pub(super) fn of_die(machine: &Machine, die: &Die) -> Vec<(BarId, u64)> {
    let big_bar = die.big_bar(machine).map(|(id, _)| id);
    let mut companions: Vec<_> = (die.bars(machine))
        .filter(|(id, bar)| bar.goes_high() && Some(*id) != big_bar)
        .map(|(id, bar)| (id, bar.size.unwrap_or(MIB)))
        .collect();
    companions.sort_by_key(|&(_, size)| Reverse(size));
    companions
}

/// Returns the aligned room that companions of these sizes take together, if there are any.
pub(super) fn room_for(sizes: impl Iterator<Item = u64>) -> Option<u64> {
    sizes
        .reduce(u64::saturating_add)?
        .max(MIB)
        .checked_next_power_of_two()
}

impl Layout {
    /// Gives each swapped die the seats that have room for its companions, if those are not low.
    pub(super) fn add_flanks(&mut self) {
        for die in (0..self.dies.len()).map(DieIndex) {
            let flanked = self
                .flank_size(die)
                .map(|size| self.flanked_seats(die, size));
            if let Ok(usable) = &mut self.dies[die.0] {
                usable.flanked = flanked;
            }
        }
    }

    /// Returns a swapped die's companions and their sizes, largest first.
    pub(crate) fn companions(&self, die: DieIndex) -> Vec<(BarId, u64)> {
        if self.is_swapped(die) {
            of_die(&self.machine, self.inventory.die(die))
        } else {
            Vec::new()
        }
    }

    /// Returns where a BAR is in the non-prefetchable window, if that is where it stays.
    pub(crate) fn low_address(&self, id: BarId) -> Option<u64> {
        let port = self.machine.ancestors(id.device).next()?;
        if self.low.windows.contains_key(&port.address) {
            return self.low.bars.get(&id).copied();
        }
        let found = self.machine.bar(id)?.assigned_range()?;
        port.bridge?.memory?.covers(found).then_some(found.start())
    }

    /// Returns where each companion of a seated die answers.
    pub fn companion_windows(&self, seat: &Seat) -> Vec<(BarId, Range)> {
        if let Some(fixed) = self.fixed.get(&seat.die) {
            return fixed.bars[1..].to_vec();
        }
        let mut next = seat.flank.map(Range::start);
        let place = |(id, size): (BarId, u64)| {
            let beside = || next.and_then(|address| next.replace(address + size));
            Some((
                id,
                Range::sized(self.low_address(id).or_else(beside)?, size)?,
            ))
        };
        self.companions(seat.die)
            .into_iter()
            .filter_map(place)
            .collect()
    }

    /// Returns the aligned room that the companions need beside the big BAR, unless they are all
    /// low.
    fn flank_size(&self, die: DieIndex) -> Option<u64> {
        let high = self
            .companions(die)
            .into_iter()
            .filter(|(id, _)| self.low_address(*id).is_none());
        room_for(high.map(|(_, size)| size))
    }

    fn flanked_seats(&self, die: DieIndex, size: u64) -> Vec<Seat> {
        let both_sides = |seat: &Seat| {
            let starts = [seat.slots.start().checked_sub(size), Some(seat.slots.end())];
            let flanks = starts.map(|start| Range::sized(start.filter(|s| s % size == 0)?, size));
            let seat = *seat;
            flanks.into_iter().flatten().map(move |flank| Seat {
                flank: Some(flank),
                ..seat
            })
        };
        let seats = self.seats(die).iter().flat_map(both_sides);
        seats
            .filter(|seat| self.tree.reaches(self.path(die), seat.span()))
            .collect()
    }
}
