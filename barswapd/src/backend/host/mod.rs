//! The machine that the daemon drives: this one, or a simulated one.

mod die_memory;
mod live;
mod marked;
mod simulated;
mod simulated_disk;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use barswap_core::layout::PageTable;
use barswap_core::lease::Lease;
use barswap_core::machine::Machine;
use barswap_core::pci::{BarId, Header, PrefetchWindow, reg};
use barswap_core::routing::bus::{Bus, BusError, Controls, Register};
use barswap_core::trial::Outcome;
use barswap_memory::Mapping;
use barswap_protocol::{OpenedWindow, PagingCounters, PciAddress, Range};
pub use live::Live;
use rustc_hash::FxHashMap;
pub use simulated::Simulated;
pub use simulated_disk::SimulatedDisk;

use crate::linux::job::Job;
use crate::linux::setting::{Attribute, Setting};

pub trait Host {
    fn machine(&self) -> Result<Machine>;

    /// Makes ready for config writes to these functions, dies first. Fails, with the reason, if
    /// they are not going to work.
    fn prepare_writes(&self, functions: &[PciAddress]) -> Result<()>;

    /// Returns some of a header's bytes. A function that is not there reads as all ones.
    fn read(&self, device: PciAddress, offset: u8, bytes: &mut [u8]) -> io::Result<()>;

    /// Makes one config write, as [`Bus::write`] does.
    fn write(&self, device: PciAddress, offset: u8, value: u32) -> io::Result<()>;

    fn get(&self, device: PciAddress, attribute: Attribute) -> Result<String>;

    fn set(&self, setting: &Setting) -> Result<()>;

    fn driver(&self, device: PciAddress) -> Option<String>;

    fn has_iommu(&self) -> bool;

    fn has_module(&self) -> bool;

    /// Whether its drivers make device nodes, which must be guarded.
    fn has_device_nodes(&self) -> bool {
        false
    }

    /// Finds the job that an earlier daemon made for a lease.
    fn find_job(&self, lease: &Lease) -> Result<Box<dyn Job>>;

    /// Makes an empty job for a lease.
    fn create_job(&self, lease: &Lease) -> Result<Box<dyn Job>> {
        self.find_job(lease)
    }

    /// Maps whatever answers at these CPU addresses, which are in this die's big BAR.
    fn map(&self, die: PciAddress, addresses: Range) -> Result<Mapping>;

    /// Reads a few bytes of a die's big BAR, where nothing may answer.
    fn peek(&self, die: PciAddress, addresses: Range) -> Result<Vec<u8>>;

    /// Whether a simulated rig's description gives it a driver, whatever the config says.
    fn has_own_driver(&self) -> bool {
        false
    }

    /// Returns what a simulated driver makes of a GPU whose big BAR is at these addresses.
    fn start_gpu(&self, _: Range) -> Outcome {
        Outcome::Unknown
    }

    /// Returns the file that is a simulated die's memory.
    fn memory_file(&self, _: BarId) -> Option<PathBuf> {
        None
    }

    /// Reads a register, as [`Controls::read_register`] does.
    fn read_register(&self, device: PciAddress, register: Register) -> Result<u32>;

    /// Writes a register, as [`Controls::write_register`] does.
    fn write_register(&self, bar: BarId, register: Register, value: u32) -> Result<()>;

    /// Returns a descriptor with which a client can map a die there. There is none without the
    /// module.
    fn open_window(
        &self,
        die: PciAddress,
        addresses: Range,
    ) -> Result<Option<(OpenedWindow, OwnedFd)>>;

    /// Cuts off the window descriptors of these big BARs.
    fn revoke(&self, bars: &[BarId]) -> Result<()>;

    /// Fails, with the reason, if paging is not going to work.
    fn prepare_paging(&self) -> Result<()> {
        Ok(())
    }

    /// From here on the far addresses lead to their dies. It does nothing if they do so already.
    fn start_paging(&self, table: &PageTable) -> Result<()>;

    /// Ends paging, and leaves the gates as they happen to be.
    fn stop_paging(&self) -> Result<()>;

    fn paging_counters(&self) -> Result<PagingCounters>;
}

/// A host's config space.
#[derive(Clone)]
pub struct ConfigSpace {
    host: Rc<dyn Host>,
    /// What the windows that paging owns seem to hold.
    paged_windows: FxHashMap<PciAddress, PrefetchWindow>,
}

impl ConfigSpace {
    pub fn new(host: Rc<dyn Host>) -> Self {
        Self {
            host,
            paged_windows: FxHashMap::default(),
        }
    }

    /// The module changes these windows at any time, and keeps them right. So they are shown as
    /// they were when paging began, and no plan, check or watch for drift finds anything to do
    /// about them.
    pub fn hide_gates_of(&mut self, table: Option<&PageTable>) {
        let addresses = table
            .iter()
            .flat_map(|table| &table.bridges)
            .map(|bridge| bridge.address);
        self.paged_windows = addresses
            .filter_map(|address| Some((address, table?.first_window(address)?)))
            .collect();
    }

    /// Returns a header of which only `offsets` are read.
    fn part(&self, device: PciAddress, offsets: std::ops::Range<u8>) -> Result<Header, BusError> {
        let mut bytes = [0; 64];
        let part = &mut bytes[offsets.start.into()..offsets.end.into()];
        self.host
            .read(device, offsets.start, part)
            .map_err(|error| BusError::Io { device, error })?;
        let mut header = Header::from_bytes(&bytes);
        if let Some(&window) = self.paged_windows.get(&device) {
            header.set_prefetch_window(window);
        }
        Ok(header)
    }
}

impl Bus for ConfigSpace {
    fn header(&mut self, device: PciAddress) -> Result<Header, BusError> {
        // The last four registers decide no address, and each is a config cycle.
        let header = self.part(device, 0..reg::PREFETCH_LIMIT_UPPER + 4)?;
        Ok(if header.get(reg::ID) == u32::MAX {
            Header::ABSENT
        } else {
            header
        })
    }

    fn read(&mut self, device: PciAddress, offset: u8) -> Result<u32, BusError> {
        Ok(self.part(device, offset..offset + 4)?.get(offset))
    }

    fn prefetch_window(&mut self, bridge: PciAddress) -> Result<PrefetchWindow, BusError> {
        Ok(self
            .part(bridge, reg::PREFETCH_LOW..reg::PREFETCH_LIMIT_UPPER + 4)?
            .prefetch_window())
    }

    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError> {
        self.host
            .write(device, offset, value)
            .map_err(|error| BusError::Io { device, error })
    }
}

impl Controls for ConfigSpace {
    fn read_register(&mut self, device: PciAddress, register: Register) -> Result<u32, BusError> {
        self.host
            .read_register(device, register)
            .map_err(|error| unreachable_register(device, &error))
    }

    fn write_register(
        &mut self,
        bar: BarId,
        register: Register,
        value: u32,
    ) -> Result<(), BusError> {
        let written = self.host.write_register(bar, register, value);
        written.map_err(|error| unreachable_register(bar.device, &error))
    }
}

fn unreachable_register(device: PciAddress, error: &anyhow::Error) -> BusError {
    BusError::Register {
        device,
        error: io::Error::other(format!("{error:#}")),
    }
}
