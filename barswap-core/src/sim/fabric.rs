//! Config space with read-only bits where hardware has them.

use crate::Range;
use crate::machine::{Device, Machine};
use crate::pci::{BarId, Header, MemoryWindow, PciAddress, PrefetchWindow, Registers, reg};
use crate::routing::bus::{Bus, BusError};
use crate::routing::decode::reachable;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccessError {
    #[error("no device answers all of {0}")]
    Unrouted(Range),
    #[error("several devices answer {0}")]
    Contested(Range),
}

#[derive(Clone, Debug)]
pub struct Fabric {
    machine: Machine,
    /// Changing these directly is how a test plays firmware, a reset or a lost card.
    pub registers: Registers,
}

impl Fabric {
    /// The machine with its registers as described.
    pub fn new(machine: Machine) -> Self {
        let registers = machine.devices.iter().map(|d| (d.address, header_of(d))).collect();
        Self { machine, registers }
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The BAR that a CPU access to `addresses` lands in, and the offset there.
    ///
    /// # Errors
    /// Unless exactly one BAR gets all of it. Real hardware would not say.
    pub fn decode(&self, addresses: Range) -> Result<(BarId, u64), AccessError> {
        let mut hits = reachable(&self.machine, &self.registers);
        hits.retain(|reach| reach.addresses.overlaps(addresses));
        match hits.as_slice() {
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
        Ok(self.registers.get(&device).copied().unwrap_or(Header::ABSENT))
    }

    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError> {
        if let Some((header, device)) =
            self.registers.get_mut(&device).zip(self.machine.device(device))
        {
            header.set_bits(offset, writable_bits(device).get(offset), value);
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
        let prefetchable = if bar.prefetchable { reg::BAR_PREFETCHABLE } else { 0 };
        header.set(reg::bar(bar.index), wide | prefetchable);
        header.set_bar_address(bar.index, bar.address);
    }
    if let Some(bridge) = device.bridge {
        header.set(0x0c, 1 << 16);
        header.set_memory_window(MemoryWindow::new(bridge.memory));
        header.set(reg::PREFETCH_LOW, if bridge.wide_prefetch { 0x0001_0001 } else { 0 });
        header.set_prefetch_window(
            bridge.prefetch.map_or(PrefetchWindow::UNUSED, PrefetchWindow::open),
        );
    }
    header
}

fn writable_bits(device: &Device) -> Header {
    let mut bits = Header::default();
    bits.set(reg::COMMAND, 0x0547);
    for bar in &device.bars {
        // The flag makes the upper half follow, and is read-only itself.
        bits.set(reg::bar(bar.index), if bar.wide { reg::BAR_WIDE } else { 0 });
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
