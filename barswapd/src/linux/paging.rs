//! The ioctls of the paging module. `kmod/paging/barswap_paging.h` describes them.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use barswap_core::layout::{PageTable, PagedBar, PagedBridge};
use barswap_protocol::{PagingCounters, PciAddress};
use nix::errno::Errno;

use super::module::{load_device, open_device};

const NAME: &str = "barswap_paging";
const DEVICE: &str = "/dev/barswap-paging";

mod ioctl {
    use super::PagingCounters;

    #[repr(C)]
    pub struct Bridge {
        pub bus: u8,
        pub devfn: u8,
        pub unused: u16,
        pub low: u32,
        pub base_upper: u32,
        pub open: u32,
        pub closed: u32,
    }

    #[repr(C)]
    pub struct Bar {
        pub bus: u8,
        pub devfn: u8,
        pub unused: [u8; 6],
        pub real: u64,
        pub far: u64,
        pub size: u64,
    }

    #[repr(C)]
    pub struct Table {
        pub bridge_count: u32,
        pub bar_count: u32,
        pub bridges: *const Bridge,
        pub bars: *const Bar,
    }

    const TYPE: u8 = 0xb5;
    nix::ioctl_write_ptr!(start, TYPE, 0x60, Table);
    nix::ioctl_none!(stop, TYPE, 0x61);
    nix::ioctl_read!(count, TYPE, 0x62, PagingCounters);
}

fn bus_and_devfn(address: PciAddress) -> Result<(u8, u8)> {
    ensure!(address.domain == 0, "{address} is outside PCI domain 0");
    Ok((address.bus, address.devfn()))
}

fn bridge_entry(bridge: &PagedBridge) -> Result<ioctl::Bridge> {
    let (bus, devfn) = bus_and_devfn(bridge.address)?;
    let open = bridge.open();
    Ok(ioctl::Bridge {
        bus,
        devfn,
        unused: 0,
        low: open.low,
        base_upper: open.base_upper,
        open: open.limit_upper,
        closed: bridge.closed().limit_upper,
    })
}

fn bar_entry(PagedBar { id, real, far, .. }: &PagedBar) -> Result<ioctl::Bar> {
    let (bus, devfn) = bus_and_devfn(id.device)?;
    let size = real.size();
    Ok(ioctl::Bar {
        bus,
        devfn,
        unused: [0; 6],
        real: real.start(),
        far: far.start(),
        size,
    })
}

/// An open descriptor of the module. Paging goes on when this is closed.
pub struct PagingModule(File);

impl PagingModule {
    /// Opens the module, or returns `None` if it is not loaded.
    pub fn open() -> Result<Option<Self>> {
        Ok(open_device(DEVICE)?.map(Self))
    }

    /// Opens the module, and loads it first if need be.
    pub fn load() -> Result<Self> {
        load_device(NAME, DEVICE).map(Self)
    }

    /// Begins paging. It does nothing if the module has this table already.
    pub fn start(&self, table: &PageTable) -> Result<()> {
        let bridges = table
            .bridges
            .iter()
            .map(bridge_entry)
            .collect::<Result<Vec<_>>>()?;
        let bars = table
            .bars
            .iter()
            .map(bar_entry)
            .collect::<Result<Vec<_>>>()?;
        let request = ioctl::Table {
            bridge_count: bridges.len().try_into()?,
            bar_count: bars.len().try_into()?,
            bridges: bridges.as_ptr(),
            bars: bars.as_ptr(),
        };
        // SAFETY: the structs are laid out as in the header, and both lists outlive the call. The
        // kernel only reads them, and the mapping that it makes for its proof is gone when it
        // returns.
        unsafe { ioctl::start(self.0.as_raw_fd(), &request) }
            .context("the paging module would not start, and `dmesg` says why")?;
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        // SAFETY: this ioctl takes no argument.
        match unsafe { ioctl::stop(self.0.as_raw_fd()) } {
            busy @ Err(Errno::EBUSY) => {
                busy.context("a paged die still has a driver; unbind it")?
            }
            stopped => stopped.context("the paging module would not stop")?,
        };
        Ok(())
    }

    pub fn counters(&self) -> Result<PagingCounters> {
        let mut counters = PagingCounters::default();
        // SAFETY: the struct is laid out as in the header, and any bytes are valid in it.
        unsafe { ioctl::count(self.0.as_raw_fd(), &mut counters) }?;
        Ok(counters)
    }
}
