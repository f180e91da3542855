//! This machine, through sysfs and /dev/mem, or under lockdown through the module.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use barswap_core::layout::PageTable;
use barswap_core::lease::Lease;
use barswap_core::machine::Machine;
use barswap_core::machine::live::System;
use barswap_core::pci::{BarId, Header, reg};
use barswap_core::routing::bus::Register;
use barswap_memory::{Mapping, MemoryType};
use barswap_protocol::{OpenedWindow, PagingCounters, PciAddress, Range};

use super::Host;
use crate::linux::job::{Cgroup, Job};
use crate::linux::module::Module;
use crate::linux::paging::PagingModule;
use crate::linux::setting::{Attribute, Setting};
use crate::linux::syscalls::open_memory;

const PAGE: u64 = 4096;

#[derive(Default)]
pub struct Live {
    pub system: System,
    /// Opening a config file costs more than the access does.
    configs: RefCell<HashMap<PciAddress, File>>,
    is_locked_down: OnceCell<bool>,
    writer: OnceCell<Module>,
    /// While dies are paged, /dev/mem can map neither their far addresses nor the slots.
    is_paging: Cell<bool>,
}

impl Live {
    /// Accesses a function's config file. The file of a function that has been removed fails even
    /// if the function is back, so it is then opened again.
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
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .open(self.system.device_dir(device).join("config"))?;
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

    fn is_locked_down(&self) -> bool {
        *self
            .is_locked_down
            .get_or_init(|| self.system.lockdown().is_some())
    }

    /// Returns the module under lockdown, where it must make every write.
    fn writer(&self) -> Result<Option<&Module>> {
        if !self.is_locked_down() || self.writer.get().is_some() {
            return Ok(self.writer.get());
        }
        let module = Module::load().context(
            "the kernel is in lockdown, where barswap needs its kernel module, signed with a key \
             that is enrolled; `sudo barswap setup` leads you through that",
        )?;
        Ok(Some(self.writer.get_or_init(|| module)))
    }

    fn write_config(&self, device: PciAddress, offset: u16, value: u32) -> io::Result<()> {
        if let Some(module) = self.writer().map_err(io::Error::other)? {
            return module.write_config(device, offset, value);
        }
        let width = if offset == u16::from(reg::COMMAND) {
            2
        } else {
            4
        };
        self.with_config(device, |config| {
            config.write_all_at(&value.to_le_bytes()[..width], offset.into())
        })
    }

    fn offset_in_bar0(&self, device: PciAddress, address: u64) -> Result<u32> {
        let mut bytes = [0; 64];
        self.read(device, 0, &mut bytes[..reg::bar(2).into()])?;
        let offset = address.checked_sub(Header::from_bytes(&bytes).bar_address(0));
        offset
            .and_then(|offset| offset.try_into().ok())
            .context("BAR0 has moved")
    }
}

fn map_memory(addresses: Range) -> Result<Mapping> {
    let map = |memory| {
        Mapping::new(
            &memory,
            addresses.start(),
            addresses.size(),
            MemoryType::Device,
        )
    };
    open_memory()
        .and_then(map)
        .with_context(|| format!("cannot map {addresses} through /dev/mem"))
}

fn paging_module() -> Result<PagingModule> {
    PagingModule::open()?.context("the paging module is not loaded")
}

fn map_word(address: u64) -> Result<Mapping> {
    map_memory(Range::sized(address, 4).context("BAR0 has no address")?)
}

impl Host for Live {
    fn machine(&self) -> Result<Machine> {
        Ok(self.system.machine()?)
    }

    fn prepare_writes(&self, functions: &[PciAddress]) -> Result<()> {
        let Some(module) = self.writer()? else {
            return Ok(());
        };
        functions
            .iter()
            .try_for_each(|&function| module.manage(function))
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
        self.write_config(device, offset.into(), value)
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

    fn has_device_nodes(&self) -> bool {
        true
    }

    fn find_job(&self, lease: &Lease) -> Result<Box<dyn Job>> {
        Ok(Box::new(Cgroup::find(lease)?))
    }

    fn create_job(&self, lease: &Lease) -> Result<Box<dyn Job>> {
        Ok(Box::new(Cgroup::create(lease)?))
    }

    fn read_register(&self, device: PciAddress, register: Register) -> Result<u32> {
        match register {
            Register::Memory(address) => match self.writer()? {
                Some(module) => module.read_strap(device, self.offset_in_bar0(device, address)?),
                None => Ok(map_word(address)?.read_register(0)?),
            },
            Register::Extended(offset) => {
                let mut bytes = [0; 4];
                match self.with_config(device, |config| {
                    config.read_exact_at(&mut bytes, offset.into())
                }) {
                    // With pci=nommconf the file ends where extended config space would begin.
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(u32::MAX),
                    read => Ok(read.map(|()| u32::from_le_bytes(bytes))?),
                }
            }
        }
    }

    fn write_register(&self, bar: BarId, register: Register, value: u32) -> Result<()> {
        let device = bar.device;
        match (register, self.writer()?) {
            (Register::Memory(address), Some(module)) => {
                module.write_strap(device, self.offset_in_bar0(device, address)?, value)
            }
            (Register::Memory(address), None) => Ok(map_word(address)?.write_register(0, value)?),
            (Register::Extended(offset), _) => Ok(self.write_config(device, offset, value)?),
        }
    }

    fn open_window(
        &self,
        die: PciAddress,
        addresses: Range,
    ) -> Result<Option<(OpenedWindow, OwnedFd)>> {
        let window = Module::open()?
            .map(|module| module.open_window(die, addresses))
            .transpose()?;
        Ok(window.map(|window| {
            (
                OpenedWindow {
                    write_combined: true,
                },
                window,
            )
        }))
    }

    fn revoke(&self, bars: &[BarId]) -> Result<()> {
        let Some(module) = Module::open()? else {
            return Ok(());
        };
        bars.iter().try_for_each(|bar| module.revoke(bar.device))
    }

    fn map(&self, die: PciAddress, addresses: Range) -> Result<Mapping> {
        if !self.is_paging.get() && !self.is_locked_down() {
            return map_memory(addresses);
        }
        let module = Module::open()?.context("barswap's kernel module is not loaded")?;
        let pages = addresses.rounded_out(PAGE);
        let window = File::from(module.open_window(die, pages)?);
        let offset = addresses.start() - pages.start();
        Ok(Mapping::new(
            &window,
            offset,
            addresses.size(),
            MemoryType::Device,
        )?)
    }

    fn prepare_paging(&self) -> Result<()> {
        ensure!(
            !self.is_locked_down(),
            "the kernel is in lockdown, which a page table could get round"
        );
        Module::load()?;
        PagingModule::load().map(drop)
    }

    fn start_paging(&self, table: &PageTable) -> Result<()> {
        paging_module()?.start(table)?;
        self.is_paging.set(true);
        Ok(())
    }

    fn stop_paging(&self) -> Result<()> {
        PagingModule::open()?.map_or(Ok(()), |module| module.stop())?;
        self.is_paging.set(false);
        Ok(())
    }

    fn paging_counters(&self) -> Result<PagingCounters> {
        paging_module()?.counters()
    }

    fn peek(&self, die: PciAddress, addresses: Range) -> Result<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(addresses.size())?];
        self.map(die, addresses)?.read(0, &mut bytes)?;
        Ok(bytes)
    }
}
