//! The PCI functions, from sysfs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use barswap_protocol::{Link, PciAddress, PciId, Range};

use super::{LiveError, System, read, unreadable};
use crate::machine::lines::fields::hex;
use crate::machine::{Bar, Bridge, Device};
use crate::pci::{Header, reg};

// These are the kernel's flags in a line of `resource`.
pub(super) const MEMORY: u64 = 0x200;
const PREFETCHABLE: u64 = 0x2000;
pub(super) const WIDE: u64 = 0x10_0000;
pub(super) const UNSET: u64 = 0x2000_0000;

impl System {
    /// Returns every function, in PCI order.
    ///
    /// # Errors
    /// If sysfs cannot be read.
    pub fn addresses(&self) -> Result<Vec<PciAddress>, LiveError> {
        let dir = self.root.join("sys/bus/pci/devices");
        let mut addresses = Vec::new();
        for entry in fs::read_dir(&dir).map_err(unreadable(&dir))? {
            addresses.extend(PciAddress::from_path(
                &entry.map_err(unreadable(&dir))?.path(),
            ));
        }
        addresses.sort_unstable();
        Ok(addresses)
    }

    /// Returns the id that the kernel saw, which a function that has stopped answering still has.
    ///
    /// # Errors
    /// If the function is not in sysfs.
    pub fn id(&self, address: PciAddress) -> Result<PciId, LiveError> {
        let dir = self.device_dir(address);
        Ok(PciId {
            vendor: number(&dir.join("vendor"))?,
            device: number(&dir.join("device"))?,
        })
    }

    /// Returns the driver that is bound to a function.
    pub fn driver(&self, address: PciAddress) -> Option<String> {
        let target = fs::read_link(self.device_dir(address).join("driver")).ok()?;
        Some(target.file_name()?.to_string_lossy().into_owned())
    }

    pub(super) fn devices(&self) -> Result<Vec<Device>, LiveError> {
        self.addresses()?
            .into_iter()
            .map(|address| self.device(address))
            .collect()
    }

    /// Reads some bytes of config space. Past the first 64, only root may read them.
    pub(super) fn config<const N: usize>(
        &self,
        address: PciAddress,
        offset: u64,
    ) -> Result<[u8; N], LiveError> {
        let path = self.device_dir(address).join("config");
        let mut bytes = [0; N];
        let read = File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset));
        read.map_err(unreadable(&path))?;
        Ok(bytes)
    }

    /// Returns a function with what the kernel knows of it, but for its addresses.
    pub(super) fn listed_device(&self, address: PciAddress) -> Result<Device, LiveError> {
        let dir = self.device_dir(address);
        let place = fs::read_link(&dir).map_err(unreadable(&dir))?;
        Ok(Device {
            parent: place.parent().and_then(PciAddress::from_path),
            driver: self.driver(address),
            boot_display: read(&dir.join("boot_vga")).is_ok_and(|flag| flag == "1"),
            ..Device::new(address, self.id(address)?, number(&dir.join("class"))?)
        })
    }

    pub(super) fn device(&self, address: PciAddress) -> Result<Device, LiveError> {
        let dir = self.device_dir(address);
        let header = Header::from_bytes(&self.config(address, 0)?);
        let link = || {
            let speed = read(&dir.join("current_link_speed")).ok()?;
            let width = read(&dir.join("current_link_width")).ok()?.parse().ok()?;
            Link::from_rate(speed.split_whitespace().next()?, width)
        };
        Ok(Device {
            decodes: header != Header::ABSENT && header.decodes(),
            bars: bars(&header, &read(&dir.join("resource"))?),
            bridge: header.is_bridge().then(|| Bridge {
                memory: header.memory_window().range(),
                prefetch: header.prefetch_window().range(),
                wide_prefetch: header.prefetch_is_wide(),
            }),
            acs_redirect: header.is_bridge() && self.acs_redirects(address),
            link: link(),
            ..self.listed_device(address)?
        })
    }
}

fn number<T: TryFrom<u64>>(path: &Path) -> Result<T, LiveError> {
    hex(&read(path)?).ok_or_else(|| LiveError::Unexpected {
        path: path.to_owned(),
        expected: "a number",
    })
}

/// Returns the first address, last address and flags in a line of `resource`.
pub(super) fn resource(line: &str) -> Option<(u64, u64, u64)> {
    let mut fields = line.split_whitespace().map(hex);
    Some((fields.next()??, fields.next()??, fields.next()??))
}

/// Returns the memory BARs. The kernel erases its record of one that it could not place, but the
/// register still shows that there is one.
pub(super) fn bars(header: &Header, resources: &str) -> Vec<Bar> {
    let bar = |(index, line): (u8, &str)| {
        let (start, last, flags) = resource(line)?;
        let range = if flags & MEMORY == 0 {
            None
        } else {
            Range::new(start, last)
        };
        let Some(range) = range else {
            let exists = header
                .memory_bars()
                .any(|i| i == index && header.get(reg::bar(i)) != 0);
            return exists.then(|| Bar::unassigned(header, index));
        };
        let assigned = start != 0 && flags & UNSET == 0;
        Some(Bar {
            index,
            size: Some(range.size()),
            wide: flags & WIDE != 0 && index < 5,
            prefetchable: flags & PREFETCHABLE != 0,
            address: if assigned {
                start
            } else {
                header.bar_address(index)
            },
            assigned,
        })
    };
    (0..6).zip(resources.lines()).filter_map(bar).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_that_the_kernel_erased_is_found_in_its_register() {
        let mut header = Header::default();
        for (index, value) in (0..).zip([0xfe80_0000, 0, 0xc, 0x7c]) {
            header.set(reg::bar(index), value);
        }
        let resources = format!(
            "0xfe800000 0xfe8000ff 0x40200\n{}",
            "0x0 0x0 0x0\n".repeat(12)
        );
        let found: Vec<_> = (bars(&header, &resources).iter())
            .map(|bar| {
                (
                    bar.index,
                    bar.size,
                    bar.address,
                    bar.assigned,
                    bar.goes_high(),
                )
            })
            .collect();
        let expected = [
            (0, Some(256), 0xfe80_0000, true, false),
            (2, None, 0x7c_0000_0000, false, true),
        ];
        assert_eq!(found, expected);
    }
}
