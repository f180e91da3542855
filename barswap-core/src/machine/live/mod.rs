//! Reading the machine that this runs on. Nothing here writes.

mod acs;
mod cached;
mod devices;
mod kernel_log;
mod memory_map;
mod report;
mod sizes;
#[cfg(test)]
mod tests;
mod watchers;

use std::path::{Path, PathBuf};
use std::{fs, io};

pub use sizes::ASSUMED_BIG_BAR;

use barswap_protocol::PciAddress;

use crate::machine::Machine;
use crate::machine::lines::cpu;

/// Why this machine could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum LiveError {
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{} does not hold {expected}", path.display())]
    Unexpected {
        path: PathBuf,
        expected: &'static str,
    },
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
    /// Reads from a tree that has `sys` and `proc` in it.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Returns a function's folder in sysfs.
    pub fn device_dir(&self, device: PciAddress) -> PathBuf {
        self.root.join(format!("sys/bus/pci/devices/{device}"))
    }

    /// Returns the PCI tree and the address map.
    ///
    /// # Errors
    /// If they cannot be read, as without root.
    pub fn machine(&self) -> Result<Machine, LiveError> {
        let mut machine = Machine {
            address_bits: self.address_bits()?,
            devices: self.devices()?,
            ..Machine::default()
        };
        self.read_memory_map(&mut machine, |_| true)?;
        Ok(machine)
    }

    /// Returns the kernel's lockdown mode, unless it is off.
    pub fn lockdown(&self) -> Option<String> {
        let modes = read(&self.root.join("sys/kernel/security/lockdown")).ok()?;
        let (mode, _) = modes.split_once('[')?.1.split_once(']')?;
        (mode != "none").then(|| mode.to_owned())
    }

    /// Returns the kernel's name for this boot.
    ///
    /// # Errors
    /// If the kernel does not say.
    pub fn boot_id(&self) -> Result<String, LiveError> {
        read(&self.root.join("proc/sys/kernel/random/boot_id"))
    }

    /// Whether the kernel's command line has this word.
    pub fn was_booted_with(&self, word: &str) -> bool {
        let command_line = read(&self.root.join("proc/cmdline")).unwrap_or_default();
        command_line
            .split_whitespace()
            .any(|own| own.eq_ignore_ascii_case(word))
    }

    /// Whether an IOMMU gives a function's DMA other addresses than those of RAM.
    pub fn translates_dma(&self, device: PciAddress) -> bool {
        let kind = read(&self.device_dir(device).join("iommu_group/type"));
        kind.is_ok_and(|kind| kind.starts_with("DMA"))
    }

    /// Returns what follows `pci=` on the kernel's command line.
    fn pci_options(&self) -> Result<Vec<String>, LiveError> {
        let command_line = read(&self.root.join("proc/cmdline"))?;
        let lists = command_line
            .split_whitespace()
            .filter_map(|word| word.strip_prefix("pci="));
        Ok(lists
            .flat_map(|list| list.split(','))
            .map(str::to_owned)
            .collect())
    }

    fn address_bits(&self) -> Result<u8, LiveError> {
        let path = self.root.join("proc/cpuinfo");
        let bits = read(&path)?.lines().find_map(cpu::address_bits);
        bits.ok_or(LiveError::Unexpected {
            path,
            expected: "the CPU's address sizes",
        })
    }
}

/// Returns a file's text, without the final newline.
fn read(path: &Path) -> Result<String, LiveError> {
    let text = fs::read_to_string(path).map_err(unreadable(path))?;
    Ok(text.trim_end().to_owned())
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> LiveError {
    move |error| LiveError::Unreadable {
        path: path.to_owned(),
        error,
    }
}
