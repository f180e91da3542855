//! What the paging module is told: the window of each bridge, and the two addresses of each BAR.
//!
//! A paged BAR holds a **real** address, which others have too. The kernel and everything above the
//! backend know it by a **far** one, which is its alone and lies beyond the CPU's limit. Two
//! bridges on one bus whose windows overlap are **rivals**, and at most one of them is open.

use barswap_protocol::{DieIndex, PciAddress, Range};
use serde::{Deserialize, Serialize};

use crate::pci::{BarId, PrefetchWindow};

/// The bridges and BARs that the paging module is in charge of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageTable {
    /// The bridges, each after the one above it.
    pub bridges: Vec<PagedBridge>,
    /// The BARs, in the order of their far addresses.
    pub bars: Vec<PagedBar>,
}

/// A bridge above a paged die.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PagedBridge {
    /// Its place on the bus.
    pub address: PciAddress,
    /// The position in the table of the bridge above it.
    pub above: Option<usize>,
    /// What it forwards while it is open.
    pub window: Range,
    /// Whether it may be closed, which it may not if it also serves a device that is not paged.
    pub(crate) can_close: bool,
}

/// A prefetchable BAR of a paged die.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PagedBar {
    /// The die that it belongs to.
    pub die: DieIndex,
    /// Its function and index.
    pub id: BarId,
    /// The position in the table of the nearest bridge above it.
    pub bridge: usize,
    /// The addresses that its register holds.
    pub real: Range,
    /// The addresses that the kernel knows it by.
    pub far: Range,
}

impl PagedBridge {
    /// Returns its open window.
    pub fn open(&self) -> PrefetchWindow {
        PrefetchWindow::open(self.window)
    }

    /// Returns its closed window, which differs from the open one in one register at most.
    pub fn closed(&self) -> PrefetchWindow {
        if self.can_close {
            PrefetchWindow::ready_for(self.window)
        } else {
            self.open()
        }
    }

    pub(crate) fn is_rival_of(&self, other: &Self) -> bool {
        self.above == other.above
            && self.address != other.address
            && self.window.overlaps(other.window)
    }
}

impl PageTable {
    /// Returns a BAR, if it is paged.
    pub fn bar(&self, id: BarId) -> Option<&PagedBar> {
        self.bars.iter().find(|bar| bar.id == id)
    }

    /// Returns the BAR that these far addresses lie in, and the real ones for them.
    pub fn translate(&self, far: Range) -> Option<(&PagedBar, Range)> {
        let bar = self.bars.iter().find(|bar| bar.far.covers(far))?;
        let start = bar.real.start() + (far.start() - bar.far.start());
        Some((bar, Range::sized(start, far.size())?))
    }

    /// Returns the window that a bridge has when paging begins: closed if it has a rival, and
    /// otherwise open.
    pub fn first_window(&self, address: PciAddress) -> Option<PrefetchWindow> {
        let bridge = self
            .bridges
            .iter()
            .find(|bridge| bridge.address == address)?;
        let has_rival = self.rivals_of(bridge).next().is_some();
        Some(if has_rival {
            bridge.closed()
        } else {
            bridge.open()
        })
    }

    fn rivals_of<'a>(&'a self, bridge: &'a PagedBridge) -> impl Iterator<Item = &'a PagedBridge> {
        self.bridges
            .iter()
            .filter(|other| other.is_rival_of(bridge))
    }

    /// Returns the bridges above a die, root first. There are none unless it is paged.
    pub fn path(&self, die: DieIndex) -> Vec<&PagedBridge> {
        let nearest = self
            .bars
            .iter()
            .find(|bar| bar.die == die)
            .map(|bar| bar.bridge);
        let positions = std::iter::successors(nearest, |&position| self.bridges[position].above);
        let mut path: Vec<_> = positions.map(|position| &self.bridges[position]).collect();
        path.reverse();
        path
    }

    /// Whether routing one of two dies parks the other.
    pub fn are_rivals(&self, a: DieIndex, b: DieIndex) -> bool {
        self.path(a)
            .iter()
            .zip(self.path(b))
            .any(|(own, other)| own.is_rival_of(other))
    }

    /// Returns the windows that route a die, in the order in which the module sets those that
    /// differ.
    pub fn steps_to_route(&self, die: DieIndex) -> Vec<(PciAddress, PrefetchWindow)> {
        let mut steps = Vec::new();
        for bridge in self.path(die) {
            steps.extend(
                self.rivals_of(bridge)
                    .map(|rival| (rival.address, rival.closed())),
            );
            steps.push((bridge.address, bridge.open()));
        }
        steps
    }

    /// Returns the swaps of one round through these dies in order, once rounds repeat.
    pub fn swaps_in_a_round(&self, dies: &[DieIndex]) -> usize {
        let has_rival = |own: &[DieIndex]| dies.iter().any(|&other| self.are_rivals(own[0], other));
        let goes_with = |&a: &DieIndex, &b: &DieIndex| {
            let is_alike =
                |&other: &DieIndex| self.are_rivals(a, other) == self.are_rivals(b, other);
            self.path(a).first() == self.path(b).first() && dies.iter().all(is_alike)
        };
        dies.chunk_by(goes_with)
            .filter(|together| has_rival(together))
            .count()
    }
}
