//! Reading the machine that this runs on. Nothing here writes.

mod acs;
mod cached;
mod devices;
mod kernel_log;
mod memory_map;
mod report;
#[cfg(test)]
mod tests;
mod watchers;

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::machine::Machine;
use crate::machine::boards::Boards;
use crate::machine::inventory::Inventory;
use crate::machine::lines::cpu;
use crate::pci::PciAddress;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LiveError {
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{} does not hold {expected}", path.display())]
    Unexpected { path: PathBuf, expected: &'static str },
    #[error("/proc/iomem hides its addresses from this user; run as root")]
    NeedsRoot,
}

/// Where sysfs and procfs are.
#[derive(Clone, Debug)]
pub struct System {
    root: PathBuf,
}

impl Default for System {
    fn default() -> Self {
        Self::at("/")
    }
}

impl System {
    /// A tree with `sys` and `proc` in it.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn device_dir(&self, device: PciAddress) -> PathBuf {
        self.root.join(format!("sys/bus/pci/devices/{device}"))
    }

    /// The PCI tree and the address map.
    ///
    /// # Errors
    /// If they cannot be read, as without root.
    pub fn machine(&self) -> Result<Machine, LiveError> {
        let mut machine = Machine {
            address_bits: self.address_bits()?,
            ram: Vec::new(),
            reserved: Vec::new(),
            root_windows: Vec::new(),
            devices: self.devices()?,
        };
        self.read_memory_map(&mut machine, |_| true)?;
        Ok(machine)
    }

    /// Fills in the sizes of BARs that the kernel could not place without asking the hardware,
    /// which takes writes: from the kernel's log, and failing that from the board table.
    pub fn recall_bar_sizes(&self, machine: &mut Machine, boards: &Boards) {
        let logged = self.logged_bar_sizes();
        for device in &mut machine.devices {
            for bar in device.bars.iter_mut().filter(|bar| bar.size.is_none()) {
                bar.size = logged.get(&(device.address, bar.index)).copied();
            }
        }
        let inventory = Inventory::of(machine, boards);
        for die in &inventory.dies {
            let Some((big_bar, _)) = die.big_bar(machine) else { continue };
            let device = machine.devices.iter_mut().filter(|d| d.address == big_bar.device);
            for bar in device.flat_map(|d| &mut d.bars).filter(|bar| bar.index == big_bar.index) {
                bar.size = bar.size.or(inventory.card_of(die.index).board.big_bar.map(|s| s.0));
            }
        }
    }

    /// The kernel's lockdown mode, unless it is off.
    pub fn lockdown(&self) -> Option<String> {
        let modes = read(&self.root.join("sys/kernel/security/lockdown")).ok()?;
        let (mode, _) = modes.split_once('[')?.1.split_once(']')?;
        (mode != "none").then(|| mode.to_owned())
    }

    /// # Errors
    /// If the kernel does not say.
    pub fn boot_id(&self) -> Result<String, LiveError> {
        read(&self.root.join("proc/sys/kernel/random/boot_id"))
    }

    /// What follows `pci=` on the kernel's command line.
    fn pci_options(&self) -> Result<Vec<String>, LiveError> {
        let command_line = read(&self.root.join("proc/cmdline"))?;
        let lists = command_line.split_whitespace().filter_map(|word| word.strip_prefix("pci="));
        Ok(lists.flat_map(|list| list.split(',')).map(str::to_owned).collect())
    }

    fn address_bits(&self) -> Result<u8, LiveError> {
        let path = self.root.join("proc/cpuinfo");
        let bits = read(&path)?.lines().find_map(cpu::address_bits);
        bits.ok_or(LiveError::Unexpected { path, expected: "the CPU's address sizes" })
    }
}

/// A file's text, without the final newline.
fn read(path: &Path) -> Result<String, LiveError> {
    let text = fs::read_to_string(path).map_err(unreadable(path))?;
    Ok(text.trim_end().to_owned())
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> LiveError {
    move |error| LiveError::Unreadable { path: path.to_owned(), error }
}
