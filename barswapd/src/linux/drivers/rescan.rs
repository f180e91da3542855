//! Removing a card from the kernel, and having it found again.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use barswap_core::layout::Layout;
use barswap_core::machine::live::System;
use barswap_core::pci::BarId;
use barswap_protocol::size::Size;
use barswap_protocol::{DieIndex, PciAddress, PciId, Range};
use serde::{Deserialize, Serialize};

use super::{sysfs, unbind, write};
use crate::linux::lock;

/// It is also the lock that is held during each of barswap's rescans.
const RESCAN_ALL: &str = "/sys/bus/pci/rescan";

/// All that is behind one gate.
#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    gate: PciAddress,
    /// The functions directly below the gate.
    tops: Vec<PciAddress>,
    functions: Vec<(PciAddress, PciId)>,
    big_bars: Vec<(DieIndex, BarId)>,
    /// The BARs that must all be placed, and their sizes where known.
    bars: Vec<(BarId, Option<u64>)>,
}

impl Card {
    /// Returns the card that a swapped die is on.
    pub fn of(layout: &Layout, die: DieIndex) -> Option<Self> {
        let machine = layout.machine();
        let gate = layout.gate_address(die)?;
        let dies = || {
            layout
                .swapped_dies()
                .filter(|die| layout.gate_address(die.index) == Some(gate))
        };
        Some(Self {
            gate,
            tops: machine
                .children(Some(gate))
                .map(|device| device.address)
                .collect(),
            functions: dies()
                .flat_map(|die| die.devices(machine))
                .map(|d| (d.address, d.id))
                .collect(),
            big_bars: dies()
                .filter_map(|die| Some((die.index, die.big_bar(machine)?.0)))
                .collect(),
            bars: dies()
                .flat_map(|die| die.bars(machine))
                .map(|(id, bar)| (id, bar.size))
                .collect(),
        })
    }

    /// Returns each card once, without those that hold one of the `spared` dies.
    pub fn all(layout: &Layout, spared: &[DieIndex]) -> Vec<Self> {
        let mut cards: Vec<_> = layout
            .swapped_dies()
            .filter_map(|d| Self::of(layout, d.index))
            .collect();
        cards.dedup_by_key(|card| card.gate);
        cards.retain(|card| !card.big_bars.iter().any(|(die, _)| spared.contains(die)));
        cards
    }

    /// Has the kernel find the card, and returns where its big BARs are. The functions that are not
    /// `wanted` lose any driver that took them at once, as one will: a rescan drops the overrides.
    pub fn bring_in(&self, wanted: &[PciAddress]) -> Result<Vec<(DieIndex, Range)>> {
        // The kernel never asks for less than a switch's windows held before, and those can be
        // too wide for any root window. A failed attempt closes them.
        self.rescan(wanted).or_else(|_| self.rescan(wanted))
    }

    fn rescan(&self, wanted: &[PciAddress]) -> Result<Vec<(DieIndex, Range)>> {
        // Only an empty bus makes the kernel size the gate's window afresh.
        self.remove()?;
        rescan(&self.bus()?.join("rescan"))?;
        let system = System::default();
        for &(function, id) in &self.functions {
            check_found(function, id)?;
            if !wanted.contains(&function) {
                unbind(function)?;
            }
        }
        let machine = system.machine()?;
        let placed = |id: BarId| machine.bar(id).and_then(|bar| bar.assigned_range());
        if let Some(&(id, size)) = self.bars.iter().find(|(id, _)| placed(*id).is_none()) {
            let size = size
                .map(|size| format!(" ({})", Size(size)))
                .unwrap_or_default();
            let cause = match machine.device(self.gate).and_then(|gate| gate.parent) {
                Some(_) => "the card is behind a riser switch, whose window a rescan does not grow",
                None => {
                    "it wants a free root window half as large again as the card's big BARs, or \
                     48 GiB for a K80; boot with pci=nocrs, or take out RAM"
                }
            };
            bail!(
                "the kernel found no room for {id}{size}: {cause}. The direct backend needs less"
            );
        }
        Ok(self
            .big_bars
            .iter()
            .filter_map(|&(die, id)| Some((die, placed(id)?)))
            .collect())
    }

    pub fn remove(&self) -> Result<()> {
        // A removal that hung in a driver would hold the lock that every rescan needs.
        unbind_all(&self.functions)?;
        remove(&self.tops)
    }

    fn bus(&self) -> Result<PathBuf> {
        let gate = self.gate;
        let number = fs::read_to_string(sysfs(gate, "secondary_bus_number"))
            .with_context(|| format!("bridge {gate} has gone"))?;
        let number: u8 = number.trim().parse()?;
        Ok(format!("/sys/class/pci_bus/{:04x}:{number:02x}", gate.domain).into())
    }
}

/// Has the kernel size and place afresh all that is behind some root ports.
#[derive(Serialize, Deserialize)]
pub struct Reassign {
    /// It reprograms no bridge that is enabled, so the ports themselves are removed.
    pub ports: Vec<PciAddress>,
    /// The dies' functions, which must come back, and are left with no driver.
    pub functions: Vec<(PciAddress, PciId)>,
}

impl Reassign {
    pub fn run(&self) -> Result<()> {
        // udev's hook waits for this, and so finds the overrides set and leaves them alone.
        let _lock = lock::wait_for(Path::new(RESCAN_ALL))?;
        unbind_all(&self.functions)?;
        remove(&self.ports)?;
        write(Path::new(RESCAN_ALL), "1")?;
        unbind_all(&self.functions)?;
        self.functions
            .iter()
            .try_for_each(|&(function, id)| check_found(function, id))
    }
}

fn unbind_all(functions: &[(PciAddress, PciId)]) -> Result<()> {
    functions
        .iter()
        .try_for_each(|&(function, _)| unbind(function))
}

/// Removes those of these functions that the kernel has, with all that is below them.
fn remove(functions: &[PciAddress]) -> Result<()> {
    let switches = functions.iter().map(|&function| sysfs(function, "remove"));
    switches
        .filter(|path| path.exists())
        .try_for_each(|path| write(&path, "1"))
}

fn check_found(function: PciAddress, id: PciId) -> Result<()> {
    ensure!(
        System::default()
            .id(function)
            .is_ok_and(|found| found == id),
        "the rescan did not find {id} at {function}; check the card's power and riser"
    );
    Ok(())
}

fn rescan(switch: &Path) -> Result<()> {
    let _lock = lock::wait_for(Path::new(RESCAN_ALL))?;
    write(switch, "1")
}

/// Waits for a rescan, for udev's hook. The kernel announces a function before it assigns its BARs.
/// If a later rule let the function suspend in between, as Ubuntu's does, it would wake with the
/// BARs that it had then.
pub fn wait_for_rescan() -> Result<()> {
    lock::wait_for(Path::new(RESCAN_ALL)).map(drop)
}

/// Has the kernel find the cards again, placed or not, and keeps drivers off them.
pub fn bring_back(cards: &[Card]) -> Result<()> {
    if !cards.is_empty() {
        rescan(Path::new(RESCAN_ALL))?;
    }
    cards
        .iter()
        .try_for_each(|card| unbind_all(&card.functions))
}
