//! Config space with read-only bits where hardware has them, and BARs that can change their size.

use std::collections::BTreeMap;
use std::path::Path;

use barswap_protocol::{PciAddress, Range};

use super::chip::{Chip, ChipState};
use crate::config::Config;
use crate::machine::report::ResizableBar;
use crate::machine::{Device, Machine};
use crate::pci::{BarId, Header, MemoryWindow, PrefetchWindow, Registers, reg};
use crate::rig::{Description, Fate, Faults, Rig, RigError};
use crate::routing::bus::{Bus, BusError, Controls, Register};
use crate::routing::decode::reachable;

/// Why an access reached no memory.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum AccessError {
    #[error("no device answers all of {0}")]
    Unrouted(Range),
    #[error("several devices answer {0}")]
    Contested(Range),
    #[error("no device answers {0}, which lies in a dead range of this rig")]
    Dead(Range),
    #[error("an access to {0} hangs this rig")]
    Hang(Range),
}

/// The PCI functions of a simulated machine.
#[derive(Clone, Debug)]
pub struct Fabric {
    /// The machine, with each BAR at the size that it has now.
    machine: Machine,
    chips: BTreeMap<PciAddress, Chip>,
    /// The ranges that are dead.
    pub faults: Faults,
    /// Each function's header. Changing these directly is how a test plays firmware, a reset or a
    /// lost card.
    pub registers: Registers,
}

impl Fabric {
    /// Simulates a machine, with its registers as it describes them.
    pub fn new(machine: Machine) -> Self {
        Self::with_resizable(machine, &[])
    }

    /// Simulates a machine on which these BARs have the Resizable BAR capability.
    pub fn with_resizable(machine: Machine, resizable: &[ResizableBar]) -> Self {
        let registers = machine
            .devices
            .iter()
            .map(|d| (d.address, header_of(d)))
            .collect();
        let chip = |device: &Device| {
            let own = resizable
                .iter()
                .filter(|resizable| resizable.bar.device == device.address);
            let largest = own.max_by_key(|resizable| resizable.sizes.last());
            Some((device.address, Chip::of(device, largest)?))
        };
        let chips = machine.devices.iter().filter_map(chip).collect();
        Self {
            machine,
            chips,
            faults: Faults::default(),
            registers,
        }
    }

    /// Loads a rig as hardware to drive. Its own boards are added to `config`, so that they count
    /// as dies.
    pub fn load(name: &Path, config: &mut Config) -> Result<Self, RigError> {
        let description = Rig::load_for_simulation(name, &config.board_table())?;
        config.boards.extend(description.boards.iter().cloned());
        Ok(Self::of(&description))
    }

    /// Simulates a rig, with its faults.
    pub fn of(rig: &Description) -> Self {
        let mut fabric =
            Self::with_resizable(rig.report.machine.clone(), &rig.report.facts.resizable);
        fabric.faults.clone_from(&rig.faults);
        for (device, chip) in &mut fabric.chips {
            chip.is_stuck = rig.stuck.contains(device);
        }
        fabric
    }

    /// Returns the registers that set the size of a die's big BAR.
    pub fn chip_state(&self, die: PciAddress) -> Option<ChipState> {
        Some(self.chips.get(&die)?.state)
    }

    /// Sets the registers that size a die's big BAR all at once, as a reset does.
    pub fn set_chip_state(&mut self, die: PciAddress, state: ChipState) {
        self.change_chip(die, |chip| chip.state = state);
    }

    /// A BAR that grows loses the address bits that now lie within it.
    fn change_chip(&mut self, device: PciAddress, change: impl FnOnce(&mut Chip)) {
        let Some(chip) = self.chips.get_mut(&device) else {
            return;
        };
        change(chip);
        let index = chip.bar;
        let size = chip.size();
        self.machine.set_bar_size(BarId { device, index }, size);
        if let Some(header) = self.registers.get_mut(&device) {
            header.set_bar_address(index, header.bar_address(index) & size.wrapping_neg());
        }
    }

    /// Returns the die whose BAR0 a word lies in, and the offset there.
    fn registers_at(&self, address: u64) -> Option<(PciAddress, u64)> {
        let (bar, offset) = self.decode(Range::sized(address, 4)?).ok()?;
        (bar.index == 0).then_some((bar.device, offset))
    }

    /// Returns the machine, with each BAR at the size that it has now.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Returns the BAR that a CPU access to `addresses` lands in, and the offset there.
    ///
    /// # Errors
    /// Unless exactly one BAR gets all of it. Real hardware would not say.
    pub fn decode(&self, addresses: Range) -> Result<(BarId, u64), AccessError> {
        let mut hits = reachable(&self.machine, &self.registers);
        hits.retain(|reach| reach.addresses.overlaps(addresses));
        let is_gpu = |device| {
            self.machine
                .device(device)
                .is_some_and(|device| device.class >> 16 == 3)
        };
        let fate = match hits.as_slice() {
            [hit] if is_gpu(hit.bar.device) => self.faults.of_access(addresses),
            _ => Fate::Works,
        };
        match hits.as_slice() {
            _ if fate == Fate::Fails => Err(AccessError::Dead(addresses)),
            _ if fate == Fate::Hangs => Err(AccessError::Hang(addresses)),
            [hit] if hit.addresses.covers(addresses) => {
                Ok((hit.bar, addresses.start() - hit.bar_start))
            }
            [] | [_] => Err(AccessError::Unrouted(addresses)),
            _ => Err(AccessError::Contested(addresses)),
        }
    }
}

impl Bus for Fabric {
    fn header(&mut self, device: PciAddress) -> Result<Header, BusError> {
        Ok(self
            .registers
            .get(&device)
            .copied()
            .unwrap_or(Header::ABSENT))
    }

    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError> {
        if let Some((header, device)) = self
            .registers
            .get_mut(&device)
            .zip(self.machine.device(device))
        {
            header.set_bits(offset, writable_bits(device).get(offset), value);
        }
        Ok(())
    }
}

impl Controls for Fabric {
    fn read_register(&mut self, device: PciAddress, register: Register) -> Result<u32, BusError> {
        let value = match register {
            Register::Memory(address) => self
                .registers_at(address)
                .and_then(|(die, offset)| Some(self.chips.get(&die)?.read_memory(offset))),
            Register::Extended(offset) => self
                .chips
                .get(&device)
                .map(|chip| chip.read_extended(offset)),
        };
        Ok(value.unwrap_or(u32::MAX))
    }

    fn write_register(
        &mut self,
        bar: BarId,
        register: Register,
        value: u32,
    ) -> Result<(), BusError> {
        match register {
            Register::Memory(address) => {
                if let Some((die, offset)) = self.registers_at(address) {
                    self.change_chip(die, |chip| chip.write_memory(offset, value));
                }
            }
            Register::Extended(offset) => {
                self.change_chip(bar.device, |chip| chip.write_extended(offset, value));
            }
        }
        Ok(())
    }
}

fn header_of(device: &Device) -> Header {
    let mut header = Header::default();
    header.set(reg::ID, device.id.register());
    header.set(0x08, device.class << 8);
    header.set_decodes(device.decodes);
    for bar in &device.bars {
        let wide = if bar.wide { reg::BAR_WIDE } else { 0 };
        let prefetchable = if bar.prefetchable {
            reg::BAR_PREFETCHABLE
        } else {
            0
        };
        header.set(reg::bar(bar.index), wide | prefetchable);
        header.set_bar_address(bar.index, bar.address);
    }
    if let Some(bridge) = device.bridge {
        header.set(0x0c, 1 << 16);
        header.set_memory_window(MemoryWindow::new(bridge.memory));
        header.set(
            reg::PREFETCH_LOW,
            if bridge.wide_prefetch { 0x0001_0001 } else { 0 },
        );
        header.set_prefetch_window(
            bridge
                .prefetch
                .map_or(PrefetchWindow::UNUSED, PrefetchWindow::open),
        );
    }
    header
}

fn writable_bits(device: &Device) -> Header {
    let mut bits = Header::default();
    bits.set(reg::COMMAND, 0x0547);
    for bar in &device.bars {
        // The flag makes the upper half follow, and is read-only itself.
        bits.set(
            reg::bar(bar.index),
            if bar.wide { reg::BAR_WIDE } else { 0 },
        );
        bits.set_bar_address(bar.index, bar.size.map_or(0, u64::wrapping_neg));
        bits.set_bits(reg::bar(bar.index), reg::BAR_FLAGS, 0);
    }
    if let Some(bridge) = device.bridge {
        let upper = if bridge.wide_prefetch { u32::MAX } else { 0 };
        bits.set(reg::MEMORY_WINDOW, 0xfff0_fff0);
        bits.set(reg::PREFETCH_LOW, 0xfff0_fff0);
        bits.set(reg::PREFETCH_BASE_UPPER, upper);
        bits.set(reg::PREFETCH_LIMIT_UPPER, upper);
    }
    bits
}
