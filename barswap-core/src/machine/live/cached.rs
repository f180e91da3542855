//! Describing a function from what the kernel remembers, without a word to the hardware.

use barswap_protocol::{PciAddress, Range};

use super::devices::{MEMORY, UNSET, WIDE, bars, resource};
use super::{LiveError, System, read};
use crate::machine::{Bridge, Device};
use crate::pci::Header;

const BRIDGE_CLASSES: [u32; 2] = [0x0604, 0x0609];
/// The lines of `resource` for the BARs and the ROM, which every function has.
const OWN_RESOURCES: usize = 7;

impl System {
    /// Whether reading its config space, its link or its resizable BARs could power something up.
    pub(super) fn is_asleep(&self, address: PciAddress) -> bool {
        ["power/runtime_status", "../power/runtime_status"]
            .iter()
            .any(|file| {
                read(&self.device_dir(address).join(file)).is_ok_and(|s| s.starts_with("suspend"))
            })
    }

    /// Returns the function, and the indices of the BARs that the kernel may have erased its record
    /// of.
    pub(super) fn cached_device(
        &self,
        address: PciAddress,
    ) -> Result<(Device, Vec<u8>), LiveError> {
        let mut device = self.listed_device(address)?;
        let resources = read(&self.device_dir(address).join("resource"))?;
        device.bars = bars(&Header::default(), &resources);
        device.bridge = BRIDGE_CLASSES
            .contains(&(device.class >> 8))
            .then(|| bridge(&resources));
        let is_upper_half = |index| device.bars.iter().any(|b| b.wide && b.index + 1 == index);
        let blank = (0..if device.bridge.is_some() { 2 } else { 6 })
            .zip(resources.lines().filter_map(resource))
            .filter(|&(index, (_, _, flags))| flags == 0 && !is_upper_half(index))
            .map(|(index, _)| index)
            .collect();
        Ok((device, blank))
    }
}

/// The last four lines are the windows: I/O, memory, prefetchable memory and a spare.
fn bridge(resources: &str) -> Bridge {
    let lines: Vec<_> = resources
        .lines()
        .skip(OWN_RESOURCES)
        .filter_map(resource)
        .collect();
    let [_, memory, prefetch, _] = lines.last_chunk().copied().unwrap_or_default();
    let window = |(start, last, flags): (u64, u64, u64)| {
        if start != 0 && flags & (MEMORY | UNSET) == MEMORY {
            Range::new(start, last)
        } else {
            None
        }
    };
    Bridge {
        memory: window(memory),
        prefetch: window(prefetch),
        // An unused window has no flags left, but ports new enough to suspend have wide ones.
        wide_prefetch: prefetch.2 == 0 || prefetch.2 & WIDE != 0,
    }
}
