//! This machine, through sysfs and /dev/mem.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use barswap_core::Range;
use barswap_core::machine::Machine;
use barswap_core::machine::live::System;
use barswap_core::pci::{BarId, PciAddress, reg};
use barswap_core::protocol::OpenedWindow;
use barswap_core::routing::bus::Register;
use barswap_core::schedule::Lease;
use barswap_memory::{Mapping, MemoryType};

use super::Host;
use crate::linux::job::{Cgroup, Job};
use crate::linux::module::Module;
use crate::linux::setting::{Attribute, Setting};
use crate::linux::syscalls::open_memory;

#[derive(Default)]
pub struct Live {
    pub system: System,
    /// Opening a config file costs more than the access does.
    configs: RefCell<HashMap<PciAddress, File>>,
}

impl Live {
    fn config(&self, device: PciAddress) -> PathBuf {
        self.system.device_dir(device).join("config")
    }

    /// The file of a function that has been removed fails, even if the function is back.
    fn with_config(
        &self,
        device: PciAddress,
        mut access: impl FnMut(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut configs = self.configs.borrow_mut();
        match configs.get(&device).map(&mut access) {
            Some(Err(error)) if error.raw_os_error() == Some(libc::ENODEV) => {}
            Some(done) => return done,
            None => {}
        }
        let file = OpenOptions::new().read(true).write(true).open(self.config(device))?;
        access(configs.entry(device).insert_entry(file).get())
    }

    fn path(&self, device: PciAddress, attribute: Attribute) -> PathBuf {
        self.system.device_dir(device).join(match attribute {
            Attribute::PowerControl => "power/control",
            Attribute::DriverOverride => "driver_override",
            Attribute::ResetMethod => "reset_method",
            Attribute::D3ColdAllowed => "d3cold_allowed",
        })
    }

    fn map_word(&self, address: u64) -> Result<Mapping> {
        self.map(Range::sized(address, 4).context("BAR0 has no address")?)
    }

    fn refuse_under_lockdown(&self, what: &str, remedy: &str) -> Result<()> {
        if let Some(mode) = self.system.lockdown() {
            bail!(
                "the kernel is in lockdown ({mode}), which forbids {what}; {remedy}, turn off Secure Boot, or \
                 take lockdown= off the kernel's command line"
            );
        }
        Ok(())
    }
}

impl Host for Live {
    fn machine(&self) -> Result<Machine> {
        Ok(self.system.machine()?)
    }

    fn check_writable(&self) -> Result<()> {
        self.refuse_under_lockdown(
            "writes to PCI config space",
            "set backend = \"rescan\" in the config",
        )
    }

    /// A function that the kernel has removed is like one that fell off the bus.
    fn read(&self, device: PciAddress, offset: u8, bytes: &mut [u8]) -> io::Result<()> {
        match self.with_config(device, |config| config.read_exact_at(bytes, offset.into())) {
            Err(error) if error.kind() == ErrorKind::NotFound => bytes.fill(0xff),
            read => read?,
        }
        Ok(())
    }

    fn write(&self, device: PciAddress, offset: u8, value: u32) -> io::Result<()> {
        let width = if offset == reg::COMMAND { 2 } else { 4 };
        self.with_config(device, |config| {
            config.write_all_at(&value.to_le_bytes()[..width], offset.into())
        })
    }

    fn get(&self, device: PciAddress, attribute: Attribute) -> Result<String> {
        let path = self.path(device, attribute);
        let text =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(text.trim_end().replace("(null)", ""))
    }

    fn set(&self, setting: &Setting) -> Result<()> {
        let path = self.path(setting.device, setting.attribute);
        // An empty write does nothing: it takes a newline to clear an override.
        let mut written = fs::write(&path, format!("{}\n", setting.value));
        // The kernel lists the ways to reset a function before it has seen the rest of the bus, and
        // may refuse that very list later.
        if written.is_err()
            && setting.attribute == Attribute::ResetMethod
            && !setting.value.is_empty()
        {
            written = fs::write(&path, "default\n");
        }
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    fn driver(&self, device: PciAddress) -> Option<String> {
        self.system.driver(device)
    }

    fn has_iommu(&self) -> bool {
        fs::read_dir("/sys/kernel/iommu_groups").is_ok_and(|mut groups| groups.next().is_some())
    }

    fn has_module(&self) -> bool {
        matches!(Module::open(), Ok(Some(_)))
    }

    fn job(&self, lease: &Lease) -> Result<Box<dyn Job>> {
        Ok(Box::new(Cgroup::open(lease)?))
    }

    fn read_register(&self, device: PciAddress, register: Register) -> Result<u32> {
        match register {
            Register::Memory(address) => Ok(self.map_word(address)?.read_register(0)?),
            Register::Extended(offset) => {
                let mut bytes = [0; 4];
                match self
                    .with_config(device, |config| config.read_exact_at(&mut bytes, offset.into()))
                {
                    // With pci=nommconf the file ends where extended config space would begin.
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(u32::MAX),
                    read => Ok(read.map(|()| u32::from_le_bytes(bytes))?),
                }
            }
        }
    }

    fn write_register(&self, bar: BarId, register: Register, value: u32) -> Result<()> {
        match register {
            Register::Memory(address) => self.map_word(address)?.write_register(0, value)?,
            Register::Extended(offset) => self.with_config(bar.device, |config| {
                config.write_all_at(&value.to_le_bytes(), offset.into())
            })?,
        }
        Ok(())
    }

    fn open_window(
        &self,
        die: PciAddress,
        addresses: Range,
        _: bool,
    ) -> Result<Option<(OpenedWindow, OwnedFd)>> {
        let window =
            Module::open()?.map(|module| module.open_window(die, addresses)).transpose()?;
        Ok(window.map(|window| (OpenedWindow { write_combined: true }, window)))
    }

    fn revoke(&self, bars: &[BarId], slots: &[Range]) -> Result<()> {
        Module::open()?
            .map_or(Ok(()), |module| module.revoke(bars.iter().map(|bar| bar.device), slots))
    }

    fn map(&self, addresses: Range) -> Result<Mapping> {
        let map =
            |memory| Mapping::new(&memory, addresses.start(), addresses.size(), MemoryType::Device);
        open_memory().and_then(map).or_else(|error| {
            self.refuse_under_lockdown("/dev/mem", "use a driver")?;
            Err(error).with_context(|| format!("cannot map {addresses} through /dev/mem"))
        })
    }
}
