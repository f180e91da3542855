//! The ioctls of the kernel module. `kmod/barswap.h` describes them.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result, bail};
use barswap_protocol::{PciAddress, Range};
use nix::errno::Errno;

use super::tools::load_module;

const NAME: &str = "barswap";
const DEVICE: &str = "/dev/barswap";
const OUT_OF_DATE: &str = "the kernel module that is loaded is older than barswapd; reboot";

// These are the places in a description after the six BARs.
pub const MEMORY_WINDOW: u8 = 6;
pub const PREFETCH_WINDOW: u8 = 7;

mod ioctl {
    #[repr(C)]
    #[derive(Clone, Copy, Default)]
    pub struct Range {
        pub start: u64,
        pub size: u64,
    }

    #[repr(C)]
    pub struct Device {
        pub domain: u32,
        pub bus: u8,
        pub devfn: u8,
        pub mask: u16,
        pub ranges: [Range; 8],
    }

    #[repr(C)]
    pub struct Register {
        pub domain: u32,
        pub bus: u8,
        pub devfn: u8,
        pub unused: u16,
        pub offset: u32,
        pub value: u32,
    }

    #[repr(C)]
    pub struct Window {
        pub range: Range,
        pub owner: u64,
    }

    const TYPE: u8 = 0xb5;
    nix::ioctl_write_ptr!(describe, TYPE, 0x40, Device);
    nix::ioctl_write_ptr!(reserve, TYPE, 0x41, Range);
    nix::ioctl_none!(forget, TYPE, 0x42);
    nix::ioctl_write_ptr!(open_window, TYPE, 0x46, Window);
    nix::ioctl_write_ptr!(revoke, TYPE, 0x47, Window);
    nix::ioctl_write_ptr!(manage, TYPE, 0x48, Register);
    nix::ioctl_write_ptr!(write_config, TYPE, 0x49, Register);
    nix::ioctl_readwrite!(read_strap, TYPE, 0x4a, Register);
    nix::ioctl_write_ptr!(write_strap, TYPE, 0x4b, Register);
}

impl From<Range> for ioctl::Range {
    fn from(range: Range) -> Self {
        Self {
            start: range.start(),
            size: range.size(),
        }
    }
}

fn register(function: PciAddress, offset: u32, value: u32) -> ioctl::Register {
    let PciAddress { domain, bus, .. } = function;
    ioctl::Register {
        domain,
        bus,
        devfn: function.devfn(),
        unused: 0,
        offset,
        value,
    }
}

/// Opens a module's device, or returns `None` if the module is not loaded.
pub(super) fn open_device(device: &str) -> Result<Option<File>> {
    match File::open(device) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file
            .map(Some)
            .with_context(|| format!("cannot open {device}")),
    }
}

/// Opens a module's device, and loads the module first if need be.
pub(super) fn load_device(module: &str, device: &str) -> Result<File> {
    if open_device(device)?.is_none() {
        load_module(module, None)?;
    }
    open_device(device)?.with_context(|| format!("the {module} module has made no {device}"))
}

/// An open descriptor of the module, which cannot be unloaded meanwhile.
pub struct Module(File);

impl Module {
    /// Returns `None` if the module is not loaded.
    pub fn open() -> Result<Option<Self>> {
        Ok(open_device(DEVICE)?.map(Self))
    }

    /// Opens the module, and loads it first if need be.
    pub fn load() -> Result<Self> {
        load_device(NAME, DEVICE).map(Self)
    }

    /// Tells the kernel where some of a function's BARs and windows are, or that they are nowhere.
    pub fn describe(&self, function: PciAddress, places: &[(u8, Option<Range>)]) -> Result<()> {
        let PciAddress { domain, bus, .. } = function;
        let ranges = Default::default();
        let mut request = ioctl::Device {
            domain,
            bus,
            devfn: function.devfn(),
            mask: 0,
            ranges,
        };
        for &(index, range) in places {
            request.mask |= 1 << index;
            request.ranges[usize::from(index)] = range.map(Into::into).unwrap_or_default();
        }
        // SAFETY: the struct is laid out as in the header, and the kernel only reads it.
        unsafe { ioctl::describe(self.0.as_raw_fd(), &request) }
            .with_context(|| format!("the kernel module refused the addresses of {function}"))?;
        Ok(())
    }

    /// Lets the module write a function's registers. A bridge that has no die behind it must come
    /// after a die that is behind its parent.
    pub fn manage(&self, function: PciAddress) -> Result<()> {
        // SAFETY: as in `describe`.
        match unsafe { ioctl::manage(self.0.as_raw_fd(), &register(function, 0, 0)) } {
            // A function that has gone is never written to.
            Ok(_) | Err(Errno::ENODEV) => Ok(()),
            Err(Errno::EPERM) => bail!(
                "under lockdown the kernel module writes only to GPUs that have a bridge of their \
                 own, and to those bridges, which {function} is not"
            ),
            Err(error) => {
                Err(error).context(format!("the kernel module cannot take on {function}"))
            }
        }
    }

    pub fn write_config(&self, function: PciAddress, offset: u16, value: u32) -> io::Result<()> {
        let request = register(function, offset.into(), value);
        // SAFETY: as in `describe`.
        Ok(unsafe { ioctl::write_config(self.0.as_raw_fd(), &request) }.map(drop)?)
    }

    /// Reads the register at `offset` in BAR0.
    pub fn read_strap(&self, die: PciAddress, offset: u32) -> Result<u32> {
        let mut request = register(die, offset, 0);
        // SAFETY: the struct is laid out as in the header, and any bytes are valid in it.
        unsafe { ioctl::read_strap(self.0.as_raw_fd(), &mut request) }
            .context("the kernel module refused the read")?;
        Ok(request.value)
    }

    pub fn write_strap(&self, die: PciAddress, offset: u32, value: u32) -> Result<()> {
        // SAFETY: as in `describe`.
        unsafe { ioctl::write_strap(self.0.as_raw_fd(), &register(die, offset, value)) }
            .context("the kernel module refused the write")?;
        Ok(())
    }

    pub fn reserve(&self, range: Range) -> Result<()> {
        // SAFETY: as in `describe`.
        unsafe { ioctl::reserve(self.0.as_raw_fd(), &range.into()) }
            .with_context(|| format!("the kernel module cannot reserve {range}"))?;
        Ok(())
    }

    pub fn forget(&self) -> Result<()> {
        // SAFETY: this ioctl takes no argument.
        unsafe { ioctl::forget(self.0.as_raw_fd()) }
            .context("the kernel module cannot put the kernel's own addresses back")?;
        Ok(())
    }

    /// Dies follow each other at the same addresses, so each window is marked with its die.
    pub fn open_window(&self, die: PciAddress, range: Range) -> Result<OwnedFd> {
        let request = ioctl::Window {
            range: range.into(),
            owner: owner(die),
        };
        // SAFETY: as in `describe`.
        let open = || unsafe { ioctl::open_window(self.0.as_raw_fd(), &request) };
        let descriptor = match open() {
            // Under lockdown, a die that the kernel has placed is not yet managed.
            Err(Errno::EPERM) if self.manage(die).is_ok() => open(),
            Err(Errno::ENOTTY) => bail!(OUT_OF_DATE),
            opened => opened,
        }
        .with_context(|| format!("the kernel module refused a window on {range}"))?;
        // SAFETY: on success the ioctl returns a new descriptor, which nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    /// Cuts off every window of a die.
    pub fn revoke(&self, die: PciAddress) -> Result<()> {
        let request = ioctl::Window {
            range: ioctl::Range::default(),
            owner: owner(die),
        };
        // SAFETY: as in `describe`.
        match unsafe { ioctl::revoke(self.0.as_raw_fd(), &request) } {
            Err(Errno::ENOTTY) => bail!(OUT_OF_DATE),
            revoked => revoked
                .map(drop)
                .context("the kernel module cannot revoke the windows"),
        }
    }
}

/// Returns the number that marks a die's windows.
fn owner(
    PciAddress {
        domain,
        bus,
        device,
        function,
    }: PciAddress,
) -> u64 {
    u64::from(domain) << 32 | u64::from(u32::from_be_bytes([1, bus, device, function]))
}
