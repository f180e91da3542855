//! A simulated machine whose registers and die memory are files, so that like hardware it outlives
//! the daemon.

use std::cell::RefCell;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use barswap_core::Range;
use barswap_core::machine::Machine;
use barswap_core::pci::{BarId, Header, PciAddress};
use barswap_core::protocol::{OpenedWindow, Straps};
use barswap_core::routing::bus::Bus;
use barswap_core::schedule::Lease;
use barswap_core::sim::Fabric;
use barswap_memory::{Mapping, MemoryType};

use rustc_hash::FxHashMap;

use super::Host;
use super::die_memory::DieMemory;
use super::marked::Marked;
use crate::linux::job::Job;
use crate::linux::setting::{Attribute, Setting};

const HEADER_BYTES: usize = 64;

pub struct Simulated {
    machine: Machine,
    dir: PathBuf,
    /// Each function's header, in PCI order.
    registers: Mapping,
    positions: FxHashMap<PciAddress, usize>,
    /// Knows which bits take a write, and where an address leads. Its registers are scratch.
    fabric: RefCell<Fabric>,
}

impl Simulated {
    /// With `resume` the registers are those that an earlier daemon left, and otherwise firmware's.
    pub fn open(machine: Machine, state_dir: &Path, resume: bool) -> Result<Self> {
        let dir = state_dir.join("sim");
        let path = dir.join("registers");
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            if !resume {
                let headers = Fabric::new(machine.clone()).registers.into_values();
                let words = headers.flat_map(|h| (0..64).step_by(4).map(move |at| h.get(at)));
                fs::write(&path, words.flat_map(u32::to_le_bytes).collect::<Vec<_>>())?;
            }
            let file = OpenOptions::new().read(true).write(true).open(&path)?;
            let length = (machine.devices.len() * HEADER_BYTES) as u64;
            Mapping::new(&file, 0, length, MemoryType::Cached)
        };
        let registers = open().with_context(|| format!("cannot set up {}", path.display()))?;
        let positions =
            machine.devices.iter().map(|it| it.address).zip((0..).step_by(HEADER_BYTES));
        Ok(Self {
            positions: positions.collect(),
            fabric: Fabric::new(machine.clone()).into(),
            machine,
            dir,
            registers,
        })
    }

    fn position(&self, device: PciAddress) -> Option<usize> {
        self.positions.get(&device).copied()
    }

    fn header(&self, device: PciAddress) -> io::Result<Header> {
        let mut bytes = [0; HEADER_BYTES];
        self.read(device, 0, &mut bytes).map(|()| Header::from_bytes(&bytes))
    }

    fn memory(&self, bar: BarId) -> DieMemory {
        let size = self.machine.bar(bar).and_then(|bar| bar.size).unwrap_or(0);
        DieMemory { path: self.dir.join(format!("{}-bar{}", bar.device, bar.index)), size }
    }

    /// What the registers lead these addresses to, and the offset there.
    fn memory_at(&self, addresses: Range) -> Result<(DieMemory, u64)> {
        let mut fabric = self.fabric.borrow_mut();
        let headers =
            self.machine.devices.iter().map(|it| Ok((it.address, self.header(it.address)?)));
        fabric.registers = headers.collect::<io::Result<_>>()?;
        fabric.registers.retain(|_, header| *header != Header::ABSENT);
        let (bar, offset) = fabric.decode(addresses)?;
        Ok((self.memory(bar), offset))
    }
}

impl Host for Simulated {
    fn machine(&self) -> Result<Machine> {
        Ok(self.machine.clone())
    }

    fn check_writable(&self) -> Result<()> {
        Ok(())
    }

    fn read(&self, device: PciAddress, offset: u8, bytes: &mut [u8]) -> io::Result<()> {
        let Some(position) = self.position(device) else {
            bytes.fill(0xff);
            return Ok(());
        };
        self.registers.read(position + usize::from(offset), bytes).map_err(io::Error::other)
    }

    fn write(&self, device: PciAddress, offset: u8, value: u32) -> io::Result<()> {
        let Some(position) = self.position(device) else { return Ok(()) };
        let (header, mut fabric) = (self.header(device)?, self.fabric.borrow_mut());
        if header == Header::ABSENT {
            return Ok(());
        }
        fabric.registers.insert(device, header);
        let stored = (fabric.write(device, offset, value))
            .and_then(|()| fabric.read(device, offset))
            .map_err(io::Error::other)?;
        self.registers
            .write(position + usize::from(offset), &stored.to_le_bytes())
            .map_err(io::Error::other)
    }

    /// The simulator has no kernel that could suspend a bridge or bind a driver.
    fn get(&self, _: PciAddress, _: Attribute) -> Result<String> {
        Ok(String::new())
    }

    fn set(&self, _: &Setting) -> Result<()> {
        Ok(())
    }

    fn driver(&self, device: PciAddress) -> Option<String> {
        self.machine.device(device)?.driver.clone()
    }

    fn has_iommu(&self) -> bool {
        false
    }

    fn has_module(&self) -> bool {
        false
    }

    fn job(&self, lease: &Lease) -> Result<Box<dyn Job>> {
        Ok(Box::new(Marked::open(&self.dir, lease.id)?))
    }

    fn map(&self, addresses: Range) -> Result<Mapping> {
        let (memory, offset) = self.memory_at(addresses)?;
        let file = memory.open(offset + addresses.size())?;
        Ok(Mapping::new(&file, offset, addresses.size(), MemoryType::Cached)?)
    }

    fn straps(&self, _: u64, big_bar: Range) -> Result<Straps> {
        Ok(Straps::for_size(big_bar.size()))
    }

    fn open_window(
        &self,
        _: PciAddress,
        addresses: Range,
        is_shared: bool,
    ) -> Result<Option<(OpenedWindow, OwnedFd)>> {
        // It would lend whichever die is there now, for good.
        ensure!(!is_shared, "the simulator maps no window of a shared lease; use Read and Write");
        Ok(Some((
            OpenedWindow { write_combined: false },
            self.memory_at(addresses)?.0.lend()?.into(),
        )))
    }

    fn revoke(&self, bars: &[BarId], _: &[Range]) -> Result<()> {
        bars.iter().try_for_each(|&bar| self.memory(bar).revoke())
    }
}
