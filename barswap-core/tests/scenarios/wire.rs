//! A checked bus that counts its writes, and can be cut as a kill would cut it.

use std::io;

use barswap_core::pci::{Header, PciAddress};
use barswap_core::routing::bus::{Bus, BusError};
use barswap_core::routing::check::Checked;
use barswap_core::sim::Fabric;

pub struct Wire {
    pub checked: Checked<Fabric>,
    pub writes: usize,
    /// How many more writes arrive before one fails with [`BusError::Io`].
    pub cut_after: Option<usize>,
}

impl Bus for Wire {
    fn header(&mut self, device: PciAddress) -> Result<Header, BusError> {
        self.checked.header(device)
    }

    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError> {
        if self.cut_after == Some(0) {
            self.cut_after = None;
            return Err(BusError::Io { device, error: io::ErrorKind::Interrupted.into() });
        }
        self.cut_after = self.cut_after.map(|left| left - 1);
        self.writes += 1;
        self.checked.write(device, offset, value)
    }
}
