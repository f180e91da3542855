//! This machine, through sysfs and /dev/mem.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use barswap_core::Range;
use barswap_core::live::System;
use barswap_core::machine::Machine;
use barswap_core::pci::{Header, PciAddress, reg};

use super::{Attribute, Host, Mapping, Setting};

#[derive(Default)]
pub struct Live {
    pub system: System,
}

impl Live {
    fn config(&self, device: PciAddress) -> PathBuf {
        self.system.device_dir(device).join("config")
    }

    fn path(&self, device: PciAddress, attribute: Attribute) -> PathBuf {
        self.system.device_dir(device).join(match attribute {
            Attribute::PowerControl => "power/control",
            Attribute::DriverOverride => "driver_override",
        })
    }

    /// A function that the kernel has removed reads as all ones, like one that fell off the bus.
    fn read_config<const N: usize>(&self, device: PciAddress, offset: u8) -> io::Result<[u8; N]> {
        let mut bytes = [0xff; N];
        match File::open(self.config(device)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            file => file?.read_exact_at(&mut bytes, offset.into())?,
        }
        Ok(bytes)
    }

    fn refuse_under_lockdown(&self, what: &str) -> Result<()> {
        if let Some(mode) = self.system.lockdown() {
            bail!(
                "the kernel is in lockdown ({mode}), which forbids {what}; turn off Secure Boot, or \
                 take lockdown= off the kernel's command line"
            );
        }
        Ok(())
    }
}

impl Host for Live {
    fn is_simulated(&self) -> bool {
        false
    }

    fn machine(&self) -> Result<Machine> {
        Ok(self.system.machine()?)
    }

    fn check_writable(&self) -> Result<()> {
        self.refuse_under_lockdown("writes to PCI config space")
    }

    fn header(&self, device: PciAddress) -> io::Result<Header> {
        Ok(Header::from_bytes(&self.read_config(device, 0)?))
    }

    fn read(&self, device: PciAddress, offset: u8) -> io::Result<u32> {
        self.read_config(device, offset).map(u32::from_le_bytes)
    }

    fn write(&self, device: PciAddress, offset: u8, value: u32) -> io::Result<()> {
        let width = if offset == reg::COMMAND { 2 } else { 4 };
        let config = OpenOptions::new().write(true).open(self.config(device))?;
        config.write_all_at(&value.to_le_bytes()[..width], offset.into())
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
        fs::write(&path, format!("{}\n", setting.value))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn driver(&self, device: PciAddress) -> Option<String> {
        self.system.driver(device)
    }

    fn map(&self, addresses: Range) -> Result<Mapping> {
        // Without O_SYNC the mapping may be cached, and a cache line would outlive a swap.
        let mut options = OpenOptions::new();
        let memory = options.read(true).write(true).custom_flags(libc::O_SYNC).open("/dev/mem");
        memory.and_then(|memory| Mapping::new(&memory, addresses)).or_else(|error| {
            self.refuse_under_lockdown("/dev/mem")?;
            Err(error).with_context(|| format!("cannot map {addresses} through /dev/mem"))
        })
    }
}
