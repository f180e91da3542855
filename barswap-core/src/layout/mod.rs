//! Where each die can sit: the slot table, and the bridges that lead to it.
//!
//! A die that barswap **manages** is **swapped** through the slots, **fixed** at a place of its
//! own, or **paged**, which to all but the backend is like being fixed beyond the CPU's limit. Any
//! other die is left as the kernel has it.

mod abilities;
mod arrange;
mod avoided;
mod by_kernel;
mod companions;
mod draft;
mod fit;
mod fixed;
mod hindrance;
mod low;
mod page_table;
mod paging;
mod place;
mod resident;
mod rules;
mod tree;

use std::collections::{BTreeMap, BTreeSet};

use barswap_protocol::Access;
use serde::{Deserialize, Serialize};

pub use abilities::Abilities;
pub use avoided::avoided;
pub(crate) use avoided::without_avoided_bars;
pub(crate) use hindrance::can_be_moved;
pub use hindrance::{Hindrance, LayoutError, ResidentError};
pub(crate) use low::LowSpace;
pub use page_table::{PageTable, PagedBar, PagedBridge};
pub(crate) use place::parking_address;
use place::{Fixed, Place};

pub use rules::Rules;
pub(crate) use tree::{Node, Role, Tree};

use barswap_protocol::size::{GIB, Size};
use barswap_protocol::text::joined;
use barswap_protocol::{Backend, DieIndex, PciAddress, Range, SlotIndex};

use crate::config::Config;
use crate::machine::Machine;
use crate::machine::inventory::{Die, Inventory};
use crate::pci::BarId;

/// The smallest slot. A window's edge takes two registers, and can be moved past live dies one
/// write at a time only if it moves at least this far.
pub const MIN_SLOT: u64 = 4 * GIB;

/// A place where a die is, or could be, routed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seat {
    /// The die that sits there.
    pub die: DieIndex,
    /// The slots that it takes. The big BAR is at their start.
    pub slots: Range,
    /// Where its companions are, if they lie beside the slots.
    pub flank: Option<Range>,
}

impl Seat {
    /// Returns what the bridges above the die must forward.
    pub fn span(&self) -> Range {
        self.flank
            .map_or(self.slots, |flank| flank.join(self.slots))
    }
}

/// A die that can be leased.
#[derive(Clone, Debug)]
pub(crate) struct Usable {
    pub big_bar: BarId,
    pub(crate) big_bar_size: u64,
    /// Its bridges, as indices into the tree, root first. There are none unless it is swapped.
    pub path: Vec<usize>,
    /// Its seats, lowest first.
    pub seats: Vec<Seat>,
    /// Its seats that have room for its companions, unless they need none.
    pub(crate) flanked: Option<Vec<Seat>>,
}

impl Usable {
    /// Describes a die whose big BAR is always at `range`.
    pub fn at(die: &Die, big_bar: BarId, range: Range) -> Self {
        let seats = vec![Seat {
            die: die.index,
            slots: range,
            flank: None,
        }];
        Self {
            big_bar,
            big_bar_size: range.size(),
            path: Vec::new(),
            seats,
            flanked: None,
        }
    }
}

/// Every seat that each die could have on one machine.
#[derive(Clone, Debug)]
pub struct Layout {
    machine: Machine,
    inventory: Inventory,
    slots: Vec<Range>,
    dies: Vec<Result<Usable, Hindrance>>,
    /// The managed dies that can never be routed. They are kept parked, or switched off.
    barred: BTreeMap<DieIndex, Hindrance>,
    pub(crate) fixed: BTreeMap<DieIndex, Fixed>,
    residents: Vec<Seat>,
    resident_error: Option<ResidentError>,
    pub(crate) tree: Tree,
    neighbours: Vec<(PciAddress, Range)>,
    /// The bridges directly below each bridge, or on the root buses.
    bridges_below: BTreeMap<Option<PciAddress>, Vec<PciAddress>>,
    pub(crate) low: LowSpace,
    config: Config,
    page_table: Option<PageTable>,
    /// The layout that a paged one was made from.
    unpaged: Option<Box<Self>>,
    forbids_peers: bool,
}

impl Layout {
    /// Checks that barswapd could serve this layout.
    ///
    /// # Errors
    /// If no die at all can be leased, the resident ones do not fit, or the backend cannot work.
    pub fn check_usable(&self) -> Result<(), LayoutError> {
        let dies = &self.inventory.dies;
        let hindrances: Option<Vec<_>> = dies.iter().map(|die| self.hindrance(die.index)).collect();
        match (hindrances.as_deref(), &self.resident_error) {
            (Some([]), _) => Err(LayoutError::NoDies),
            (Some([first, ..]), _) => Err(LayoutError::NoSlots(dies[0].address, (*first).clone())),
            (None, Some(error)) => Err(error.clone().into()),
            (None, None) if self.is_by_kernel() && self.swapped_dies().next().is_some() => {
                self.check_neighbours()
            }
            (None, None) => Ok(()),
        }
    }

    /// Returns the seats of the resident dies that take slots. They are routed for as long as
    /// barswap has the hardware, leased or not.
    pub fn residents(&self) -> &[Seat] {
        &self.residents
    }

    /// Whether a die is routed and bound from the start, in slots or at a fixed place.
    pub fn is_resident(&self, die: DieIndex) -> bool {
        let is_fixed = self.fixed.contains_key(&die) && self.hindrance(die).is_none();
        is_fixed && self.config.wants_resident(die)
            || self.residents.iter().any(|seat| seat.die == die)
    }

    /// Returns the dies that are routed and bound from the start.
    pub fn resident_dies(&self) -> impl Iterator<Item = &Die> {
        self.inventory
            .dies
            .iter()
            .filter(|die| self.is_resident(die.index))
    }

    /// Returns the seats of the dies that barswap keeps routed at a place of their own, and never
    /// swaps.
    pub fn fixed_seats(&self) -> impl Iterator<Item = &Seat> {
        let usable = self
            .fixed
            .keys()
            .filter(|&&die| self.hindrance(die).is_none());
        usable
            .filter(|&&die| !self.is_paged(die))
            .flat_map(|&die| self.seats(die))
    }

    /// Whether a die is routed whenever it is touched.
    pub fn is_paged(&self, die: DieIndex) -> bool {
        self.fixed
            .get(&die)
            .is_some_and(|fixed| fixed.place == Place::Paged)
    }

    /// Returns the dies that are paged.
    pub fn paged_dies(&self) -> impl Iterator<Item = &Die> {
        self.inventory
            .dies
            .iter()
            .filter(|die| self.is_paged(die.index))
    }

    /// Returns the table for the paging module, if any die is paged.
    pub fn page_table(&self) -> Option<&PageTable> {
        self.page_table.as_ref()
    }

    /// Returns the layout with the real slots, in which the paged dies are swapped. Trials use it.
    pub fn unpaged(&self) -> &Self {
        self.unpaged.as_deref().unwrap_or(self)
    }

    /// Returns what a BAR's register holds, where the layout has it at `known`.
    pub fn real_address(&self, bar: BarId, known: Range) -> u64 {
        let paged = self.page_table().and_then(|table| table.bar(bar));
        paged.map_or(known, |paged| paged.real).start()
    }

    /// Whether no die may write to another. A write to a far address would be lost in silence.
    pub fn forbids_peers(&self) -> bool {
        self.forbids_peers
    }

    /// Whether barswap has made a die's big BAR small.
    pub fn is_shrunk(&self, die: DieIndex) -> bool {
        self.inventory.die(die).shrunk_from(&self.machine).is_some()
    }

    /// Whether a lease is what routes this die.
    pub(crate) fn is_routed_by_lease(&self, die: DieIndex) -> bool {
        self.is_swapped(die) && !self.is_resident(die)
    }

    /// Whether a lease is what binds this die's driver, and gives out its nodes.
    pub fn is_bound_by_lease(&self, die: DieIndex) -> bool {
        self.is_managed(die) && !self.is_resident(die)
    }

    /// Whether a die's addresses are barswap's choice, so that the kernel must be told of them.
    pub fn is_moved(&self, die: DieIndex) -> bool {
        self.is_swapped(die)
            || self
                .fixed
                .get(&die)
                .is_some_and(|fixed| fixed.place != Place::Kernel)
    }

    /// Whether the driver that barswap binds to a die needs the kernel module.
    pub fn needs_module(&self, die: DieIndex) -> bool {
        !self.is_by_kernel() && self.is_moved(die) && self.driver_for(die).is_some()
    }

    /// Whether the resident dies would notice no change from this layout to `other`.
    pub fn has_the_residents_of(&self, other: &Self) -> bool {
        let drivers = |layout: &Self| -> Vec<_> {
            let driver = |die: &Die| (die.index, layout.driver_for(die.index).map(str::to_owned));
            layout.resident_dies().map(driver).collect()
        };
        (
            &self.residents,
            &self.fixed,
            &self.low,
            self.managed(),
            drivers(self),
        ) == (
            &other.residents,
            &other.fixed,
            &other.low,
            other.managed(),
            drivers(other),
        ) && self.page_table == other.page_table
    }

    /// Whether a managed die can lie outside every root window that firmware declares.
    pub fn uses_undeclared_space(&self) -> bool {
        let real = self.unpaged();
        let seats = real.swapped_dies().flat_map(|die| real.seats(die.index));
        let fixed = real.fixed.values().flat_map(Fixed::ranges);
        let mut ranges = seats.map(|seat| seat.slots).chain(fixed);
        ranges.any(|range| !self.machine.declares(range))
    }

    /// Returns the machine that it was made for.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Returns the config that it was made with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Returns the machine's dies and cards.
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// Returns the slots, lowest first.
    pub fn slots(&self) -> &[Range] {
        &self.slots
    }

    /// Returns the first slot of a seat.
    pub fn slot_of(&self, seat: &Seat) -> SlotIndex {
        SlotIndex(
            self.slots
                .partition_point(|slot| slot.last() < seat.slots.start()),
        )
    }

    /// Returns why a die cannot be leased.
    pub fn hindrance(&self, die: DieIndex) -> Option<&Hindrance> {
        self.dies
            .get(die.0)?
            .as_ref()
            .err()
            .or(self.barred.get(&die))
    }

    pub(crate) fn usable(&self, die: DieIndex) -> Option<&Usable> {
        self.dies.get(die.0)?.as_ref().ok()
    }

    /// Whether the kernel does the placing. Seats then only say how many dies go together.
    fn is_by_kernel(&self) -> bool {
        self.config.backend == Backend::Rescan
    }

    /// Returns what the backend lets leases do.
    pub fn abilities(&self) -> Abilities {
        Abilities::of(self.config.backend)
    }

    /// Returns the driver that barswap binds to a die for a lease.
    pub fn driver_for(&self, die: DieIndex) -> Option<&str> {
        let own = self.inventory.card_of(die).board.driver.as_deref();
        if self.is_managed(die) {
            own.or(self.config.driver.as_deref())
        } else {
            None
        }
    }

    /// Returns the seats of a die that suit a lease.
    pub fn seats_for(&self, die: DieIndex, access: Access) -> &[Seat] {
        let needs_companions = match access {
            Access::Raw => false,
            Access::Driver => self.driver_for(die).is_some(),
            // It keeps its driver.
            Access::Vfio if self.is_resident(die) => return &[],
            // vfio-pci resets it, which would give it its old size.
            Access::Vfio if self.is_shrunk(die) => return &[],
            Access::Vfio => true,
        };
        match self.usable(die).and_then(|die| die.flanked.as_deref()) {
            Some(flanked) if needs_companions => flanked,
            _ => self.seats(die),
        }
    }

    /// Whether a die may be seated like this in some mode.
    pub(crate) fn allows(&self, seat: &Seat) -> bool {
        let flanked = self.usable(seat.die).and_then(|die| die.flanked.as_deref());
        self.is_by_kernel() && self.is_swapped(seat.die)
            || self
                .seats(seat.die)
                .iter()
                .chain(flanked.unwrap_or(&[]))
                .any(|known| known == seat)
    }

    /// Returns every place where a die could be routed without its companions, lowest first.
    pub fn seats(&self, die: DieIndex) -> &[Seat] {
        self.usable(die).map_or(&[], |die| &die.seats)
    }

    pub(crate) fn path(&self, die: DieIndex) -> &[usize] {
        self.usable(die).map_or(&[], |die| &die.path)
    }

    /// Returns the bridge whose window parks a swapped die.
    pub(crate) fn gate(&self, die: DieIndex) -> Option<&Node> {
        self.path(die)
            .iter()
            .map(|&i| &self.tree.nodes[i])
            .find(|node| node.role == Role::Gate)
    }

    /// Returns the address of that bridge.
    pub fn gate_address(&self, die: DieIndex) -> Option<PciAddress> {
        self.gate(die).map(|gate| gate.address)
    }

    /// Whether barswap has moved a bridge's non-prefetchable window, and all that is in it.
    pub fn has_repacked(&self, bridge: PciAddress) -> bool {
        self.low.windows.contains_key(&bridge)
    }

    /// Whether this die takes turns on the slots.
    pub fn is_swapped(&self, die: DieIndex) -> bool {
        !self.path(die).is_empty()
    }

    /// Returns the dies that take turns on the slots.
    pub fn swapped_dies(&self) -> impl Iterator<Item = &Die> {
        self.inventory
            .dies
            .iter()
            .filter(|die| self.is_swapped(die.index))
    }

    /// Whether barswap writes this die's registers and binds its driver.
    pub fn is_managed(&self, die: DieIndex) -> bool {
        self.is_swapped(die) || self.fixed.contains_key(&die)
    }

    /// Returns the dies whose registers barswap writes.
    pub fn managed_dies(&self) -> impl Iterator<Item = &Die> {
        self.inventory
            .dies
            .iter()
            .filter(|die| self.is_managed(die.index))
    }

    /// Returns every function whose registers barswap may write, in PCI order.
    pub fn managed(&self) -> BTreeSet<PciAddress> {
        let bridges = self.tree.nodes.iter().map(|node| node.address);
        bridges
            .chain(
                self.managed_dies()
                    .flat_map(|die| die.functions.iter().copied()),
            )
            .collect()
    }

    /// Returns the bridges on the same bus as this one, and itself.
    pub(crate) fn bridges_beside(&self, bridge: PciAddress) -> &[PciAddress] {
        let parent = self.machine.device(bridge).and_then(|device| device.parent);
        self.bridges_below.get(&parent).map_or(&[], Vec::as_slice)
    }

    /// Returns the BARs that stay where they are, and must stay reachable.
    pub(crate) fn neighbours(&self) -> &[(PciAddress, Range)] {
        &self.neighbours
    }

    /// Returns a seated die's big BAR, and the addresses at which it answers.
    pub fn window(&self, seat: &Seat) -> Option<(BarId, Range)> {
        let die = self.usable(seat.die)?;
        Some((
            die.big_bar,
            Range::sized(seat.slots.start(), die.big_bar_size)?,
        ))
    }

    /// Returns what bounds the slot table, as a sentence.
    pub fn slot_limit(&self) -> String {
        let machine = &self.machine;
        let mut text = format!(
            "Slots lie between the top of RAM ({}) and the CPU's {}-bit limit ({}), clear of other \
             devices",
            Size(machine.ram_top()),
            machine.address_bits,
            Size(machine.address_limit()),
        );
        let avoided = avoided(machine, &self.config);
        if !avoided.is_empty() {
            text += &format!(" and of the dead or avoided {}", joined(&avoided, ", "));
        }
        let mut blocks = (machine.high_space().into_iter().zip(self.slots.first()))
            .flat_map(|(space, slot)| space.aligned_blocks(slot.size().max(MIN_SLOT)).take(1024));
        if !self.config.allow_undeclared_space
            && !self.is_by_kernel()
            && blocks.any(|block| !machine.declares(block) && !block.overlaps_any(&avoided))
        {
            text += "; on some boards `allow_undeclared_space = true` adds space that firmware \
                     does not declare";
        }
        text
    }
}
