//! /proc/iomem.

use barswap_protocol::{PciAddress, Range};

use super::fields::{address, bus, range};
use crate::pci::RootBus;

/// What a line says that its addresses belong to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// They are system RAM.
    Ram,
    /// They are a window that leads to this bus.
    Bus(RootBus),
    /// They are a BAR of this function.
    Function(PciAddress),
    /// They belong to something else.
    Other,
    /// The line has only the start of a name for RAM or a bus, as if it was cut short.
    Garbled,
}

/// Reads `e0000000-feafffff : PCI Bus 0000:00`, without its indentation.
pub fn entry(line: &str) -> Option<(Range, Owner)> {
    let (addresses, name) = line.split_once(" : ")?;
    let owner = if let Some(number) = name.strip_prefix("PCI Bus ") {
        bus(number).map_or(Owner::Garbled, Owner::Bus)
    } else if name.starts_with("System RAM") || name == "RAM buffer" {
        Owner::Ram
    } else if ["PCI Bus", "System RAM", "RAM buffer"]
        .iter()
        .any(|whole| whole.starts_with(name))
    {
        Owner::Garbled
    } else {
        address(name).map_or(Owner::Other, Owner::Function)
    };
    Some((range(addresses)?, owner))
}
