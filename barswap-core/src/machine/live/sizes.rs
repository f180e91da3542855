//! What can be known of the BARs that the kernel could not place, without a write to the hardware.

use barswap_protocol::PciId;
use barswap_protocol::size::{GIB, MIB, Size};

use super::System;
use crate::machine::boards::Boards;
use crate::machine::inventory::{Die, Inventory};
use crate::machine::{Bar, Device, Machine};
use crate::pci::BarId;

const DISPLAY_CLASS: u32 = 0x03;

/// The commonest size, for a rehearsal to go by where nothing tells the real one.
pub const ASSUMED_BIG_BAR: u64 = 16 * GIB;

impl Machine {
    /// Sizes the dies' BARs that are still unknown. Returns a warning if one of them is a big BAR.
    pub fn assume_bar_sizes(&mut self, boards: &Boards) -> Option<String> {
        let mut guessed = Vec::new();
        for die in &Inventory::of(self, boards).dies {
            let is_sized = die
                .bars(self)
                .any(|(_, bar)| bar.size.is_some_and(|size| size >= GIB));
            let big_bar = die.big_bar(self).map(|(id, _)| id);
            for id in unknown_sizes(self, die) {
                let is_big = !is_sized && big_bar == Some(id);
                self.set_bar_size(id, if is_big { ASSUMED_BIG_BAR } else { 32 * MIB });
                if is_big {
                    guessed.push(die.index);
                }
            }
        }
        (!guessed.is_empty()).then(|| {
            format!(
                "the kernel's log no longer tells the size of the big BAR of {}, so {} is assumed. \
                 barswapd asks the hardware; to rehearse with another size, set `big_bar` in a \
                 [[board]] entry",
                barswap_protocol::text::named("die", guessed),
                Size(ASSUMED_BIG_BAR)
            )
        })
    }
}

impl System {
    /// Adds the register BARs that show nowhere: unplaced, a 32-bit one reads as no BAR at all.
    pub fn reveal_bars(&self, machine: &mut Machine) {
        let logged = self.logged_bars(machine);
        for device in machine
            .devices
            .iter_mut()
            .filter(|device| device.bridge.is_none())
        {
            let own = logged.range((device.address, 0)..(device.address, 6));
            let plain = own
                .filter(|(_, bar)| bar.is_plain)
                .map(|(&(_, index), _)| index);
            for index in plain.chain(register_bar(device)) {
                if let Err(place) = device.bars.binary_search_by_key(&index, |bar| bar.index) {
                    device
                        .bars
                        .insert(place, Bar::unassigned(&Default::default(), index));
                }
            }
        }
    }

    /// Fills in the unknown sizes: from the kernel's log, or else from a like device that has the
    /// BAR, or else from the board table.
    pub fn recall_bar_sizes(&self, machine: &mut Machine, boards: &Boards) {
        self.reveal_bars(machine);
        let logged = self.logged_bars(machine);
        let found = machine.devices.clone();
        for device in &mut machine.devices {
            let kind = (device.id, device.address.function);
            let twins = found
                .iter()
                .filter(|other| (other.id, other.address.function) == kind);
            for bar in device.bars.iter_mut().filter(|bar| bar.size.is_none()) {
                let bars = twins.clone().flat_map(|twin| &twin.bars);
                let of_twin = bars
                    .filter(|twin| twin.index == bar.index)
                    .find_map(|twin| twin.size);
                bar.size = logged
                    .get(&(device.address, bar.index))
                    .map(|logged| logged.size)
                    .or(of_twin);
            }
        }
        let inventory = Inventory::of(machine, boards);
        for die in &inventory.dies {
            let board = &inventory.card_of(die.index).board;
            let big_bar = die.big_bar(machine).map(|(id, _)| id);
            for id in unknown_sizes(machine, die)
                .into_iter()
                .filter(|id| id.device == die.address)
            {
                let size = match (board.id.vendor, id.index) {
                    (PciId::NVIDIA, 0) => 16 * MIB,
                    (PciId::NVIDIA, 3) => 32 * MIB,
                    _ if big_bar == Some(id)
                        && let Some(size) = board.big_bar =>
                    {
                        size.0
                    }
                    _ => continue,
                };
                machine.set_bar_size(id, size);
            }
        }
    }
}

fn unknown_sizes(machine: &Machine, die: &Die) -> Vec<BarId> {
    die.bars(machine)
        .filter(|(_, bar)| bar.size.is_none())
        .map(|(id, _)| id)
        .collect()
}

/// Returns the BAR in which its maker puts a GPU's registers, if the GPU does not show that one. A
/// GPU that shows no BAR at all was not read, and so gives `None`.
fn register_bar(device: &Device) -> Option<u8> {
    let has_wide = device.bars.iter().any(Bar::goes_high);
    let has_registers = device.bars.iter().any(|bar| !bar.prefetchable);
    match device.id.vendor {
        _ if device.class >> 16 != DISPLAY_CLASS || !has_wide || has_registers => None,
        PciId::NVIDIA => Some(0),
        PciId::AMD => Some(5),
        _ => None,
    }
}
