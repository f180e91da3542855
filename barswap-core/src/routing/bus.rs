//! Config space: the one interface between barswap's logic and hardware.

use std::io;

use super::violation::Violation;
use crate::machine::{Bar, Device};
use crate::pci::{Header, PciAddress, PrefetchWindow, Registers, reg};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BusError {
    #[error("cannot reach the config space of {device}: {error}")]
    Io { device: PciAddress, error: io::Error },
    #[error("register {offset:#04x} of {device} reads {found:#x} after a write of {wrote:#x}")]
    ReadBack { device: PciAddress, offset: u8, wrote: u32, found: u32 },
    #[error("a safety rule is broken: {0}")]
    Unsafe(#[from] Violation),
}

pub trait Bus {
    /// A function's header, or [`Header::ABSENT`] if it is not there.
    fn header(&mut self, device: PciAddress) -> Result<Header, BusError>;

    fn read(&mut self, device: PciAddress, offset: u8) -> Result<u32, BusError> {
        Ok(self.header(device)?.get(offset))
    }

    /// A bridge's prefetchable window, in three config cycles rather than a header's sixteen.
    /// It means nothing if the bridge is not there.
    fn prefetch_window(&mut self, bridge: PciAddress) -> Result<PrefetchWindow, BusError> {
        Ok(self.header(bridge)?.prefetch_window())
    }

    /// One config cycle: 16 bits to the command register, 32 to any other.
    /// Success does not mean that the value arrived.
    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError>;
}

/// Writes a register and reads it back.
///
/// # Errors
/// If the write fails, or the register then holds something else.
pub fn write_verified(
    bus: &mut dyn Bus,
    device: PciAddress,
    offset: u8,
    value: u32,
) -> Result<(), BusError> {
    bus.write(device, offset, value)?;
    let found = bus.read(device, offset)?;
    let compared = if offset == reg::COMMAND { 0xffff } else { u32::MAX };
    if (found ^ value) & compared != 0 {
        return Err(BusError::ReadBack { device, offset, wrote: value, found });
    }
    Ok(())
}

/// # Errors
/// If one of the headers cannot be read.
pub fn read_headers(
    bus: &mut dyn Bus,
    devices: impl IntoIterator<Item = PciAddress>,
) -> Result<Registers, BusError> {
    devices.into_iter().map(|device| Ok((device, bus.header(device)?))).collect()
}

/// Asks a function for the size of each BAR that the kernel did not place, and updates `device`.
///
/// No driver may be bound: the function stops decoding meanwhile. Its registers end as they began.
///
/// # Errors
/// If a write fails, which leaves the registers for the caller to restore.
pub fn measure_bars(bus: &mut dyn Bus, device: &mut Device) -> Result<(), BusError> {
    let address = device.address;
    let found = bus.header(address)?;
    let command = found.get(reg::COMMAND) & 0xffff;
    if found.decodes() {
        write_verified(bus, address, reg::COMMAND, command & !reg::COMMAND_MEMORY)?;
    }
    device.bars.retain(|bar| bar.assigned);
    for index in found.memory_bars() {
        if device.bars.iter().any(|bar| bar.index == index) {
            continue;
        }
        // The address bits that will not take a one are those within the BAR.
        let wide = found.bar_is_wide(index);
        let mut probed = found;
        for offset in (index..=index + u8::from(wide)).map(reg::bar) {
            bus.write(address, offset, u32::MAX)?;
            probed.set(offset, bus.read(address, offset)?);
            if probed.get(offset) != found.get(offset) {
                write_verified(bus, address, offset, found.get(offset))?;
            }
        }
        let writable = probed.bar_address(index);
        if writable != 0 {
            let size = Some(1 << writable.trailing_zeros());
            device.bars.push(Bar { size, ..Bar::unassigned(&found, index) });
        }
    }
    device.bars.sort_by_key(|bar| bar.index);
    if found.decodes() {
        write_verified(bus, address, reg::COMMAND, command)?;
    }
    Ok(())
}
