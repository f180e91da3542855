//! RAM, root windows and reserved ranges.

use std::fs;

use barswap_protocol::size::{GIB, MIB};
use barswap_protocol::{PciAddress, Range};

use super::{LiveError, System, read};
use crate::machine::host_bridge::HOST_BRIDGE;
use crate::machine::lines::fields::hex;
use crate::machine::lines::iomem::{self, Owner};
use crate::machine::{FIXED_RANGES, Machine, RootWindow};
use crate::pci::RootBus;

/// The register of Intel's desktop host bridges that holds the top of upper usable DRAM.
const TOUUD: u64 = 0xa8;

impl System {
    /// `may_read` tells whether a function's config space may be read.
    pub(super) fn read_memory_map(
        &self,
        machine: &mut Machine,
        may_read: impl Fn(PciAddress) -> bool,
    ) -> Result<(), LiveError> {
        let grown = add_iomem(machine, &read(&self.root.join("proc/iomem"))?);
        if machine.ram.iter().all(|range| range.last() == 0) {
            return Err(LiveError::NeedsRoot);
        }
        // Firmware's own map still has the RAM that `mem=` hides from the kernel.
        for entry in fs::read_dir(self.root.join("sys/firmware/memmap"))
            .into_iter()
            .flatten()
        {
            let field = |name| read(&entry.as_ref().ok()?.path().join(name)).ok();
            let range = || Range::new(hex(&field("start")?)?, hex(&field("end")?)?);
            match field("type").as_deref() {
                Some("System RAM") => machine.ram.extend(range()),
                Some(_) => {
                    let was_grown =
                        |range: &Range| grown.iter().any(|other| other.overlaps(*range));
                    machine.reserved.extend(range().filter(was_grown));
                }
                None => {}
            }
        }
        if may_read(HOST_BRIDGE) {
            machine.ram.extend(self.remapped_ram(machine));
        }
        machine.ram = Range::ALL.without(Range::ALL.without(machine.ram.iter().copied()));

        if self.pci_options()?.iter().any(|option| option == "nocrs") {
            add_nocrs_windows(machine);
        }
        Ok(())
    }

    /// Returns the RAM above 4 GiB by the memory controller's account, with what firmware keeps.
    fn remapped_ram(&self, machine: &Machine) -> Option<Range> {
        let host = machine.device(HOST_BRIDGE)?;
        let top = u64::from_le_bytes(self.config(host.address, TOUUD).ok()?) & !(MIB - 1);
        // Other host bridges keep something else in that register.
        let plausible = machine.ram_top()..=machine.ram_top().max(4 * GIB) + 4 * GIB;
        if host.id.vendor != 0x8086 || !plausible.contains(&top) {
            return None;
        }
        Range::new(4 * GIB, top.checked_sub(1)?)
    }
}

/// Sorts the lines of /proc/iomem. PCI devices and bridges are left out: sysfs has them.
///
/// The kernel grows a reserved entry that overlaps a root window until it holds all of the window.
/// Those entries are returned, since only firmware's own map tells what they really reserve.
fn add_iomem(machine: &mut Machine, text: &str) -> Vec<Range> {
    let entry = |line: &str| {
        let (range, owner) = iomem::entry(line.trim_start())?;
        Some((line.len() - line.trim_start().len(), range, owner))
    };
    let entries: Vec<_> = text.lines().filter_map(entry).collect();
    let roots: Vec<RootBus> = machine
        .children(None)
        .map(|device| device.address.into())
        .collect();
    let is_root = |owner: &Owner| matches!(owner, Owner::Bus(bus) if roots.contains(bus));
    let mut grown = Vec::new();
    // Only a root window's children matter, so lines indented further than this are skipped.
    let mut max_depth = usize::MAX;
    for (position, &(depth, range, ref owner)) in entries.iter().enumerate() {
        if depth > max_depth {
            continue;
        }
        max_depth = depth;
        match *owner {
            Owner::Bus(bus) if is_root(owner) => {
                machine.root_windows.push(RootWindow { bus, range });
                max_depth = usize::MAX;
            }
            Owner::Bus(_) | Owner::Function(_) => {}
            Owner::Ram => machine.ram.push(range),
            Owner::Other | Owner::Garbled => {
                let inside = entries[position + 1..]
                    .iter()
                    .take_while(|inner| inner.0 > depth);
                let windows: Vec<_> = inside
                    .filter(|entry| is_root(&entry.2))
                    .map(|entry| entry.1)
                    .collect();
                if !windows.is_empty() {
                    grown.push(range);
                    max_depth = usize::MAX;
                }
                machine.reserved.extend(range.without(windows));
            }
        }
    }
    grown
}

/// With `pci=nocrs` the owner has told the kernel to use any free space, and it lists no windows.
fn add_nocrs_windows(machine: &mut Machine) {
    if machine.root_windows.is_empty() {
        let claims = machine.children(None).flat_map(|device| device.claims());
        let lowest = claims.map(Range::start).filter(|&start| start >= MIB).min();
        let low = lowest.and_then(|start| Range::new(start, FIXED_RANGES - 1));
        let bus = RootBus { domain: 0, bus: 0 };
        let windows = low.into_iter().chain(machine.high_space());
        machine.root_windows = windows.map(|range| RootWindow { bus, range }).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::Device;

    #[test]
    fn iomem_gives_ram_root_windows_and_what_others_own() {
        let host = Device::new(
            "00:00.0".parse().unwrap(),
            "8086:0150".parse().unwrap(),
            0x06_0000,
        );
        let mut machine = Machine {
            address_bits: 36,
            devices: vec![host],
            ..Machine::default()
        };
        let iomem = "\
00100000-dbffffff : System RAM
  01000000-01ffffff : Kernel code
e0000000-feafffff : PCI Bus 0000:00
  f0000000-f0ffffff : PCI Bus 0000:01
    f0000000-f0ffffff : 0000:01:00.0
      f0000000-f0ffffff : nvidia
  f7000000-f7000fff : 0000:00:1f.2
    f7000000-f7000fff : ahci
  f8000000-fbffffff : PCI MMCONFIG 0000 [bus 00-3f]
100000000-21e5fffff : System RAM
21e600000-21fffffff : RAM buffer
400000000-fffffffff : PCI Bus 0000:00
";
        add_iomem(&mut machine, iomem);
        assert_eq!(machine.ram_top(), 0x2_2000_0000);
        assert_eq!(
            machine.reserved,
            [Range::new(0xf800_0000, 0xfbff_ffff).unwrap()]
        );
        let starts: Vec<_> = machine
            .root_windows
            .iter()
            .map(|w| w.range.start())
            .collect();
        assert_eq!(starts, [0xe000_0000, 0x4_0000_0000]);
    }
}
