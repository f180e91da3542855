//! Whether a host passes on to PCI the addresses that its firmware does not declare.

use std::ops::RangeInclusive;

use barswap_protocol::{PciAddress, PciId};

use super::Device;
use super::platform::Kind;
use super::report::Report;

/// The place of the host bridge on the bus.
pub const HOST_BRIDGE: PciAddress = PciAddress {
    domain: 0,
    bus: 0,
    device: 0,
    function: 0,
};

const HOST_BRIDGE_CLASS: u32 = 0x0600;
const INTEL: u16 = 0x8086;
const AMD_CPU: u16 = 0x1022;
/// The host bridges and root ports of Ivy Bridge and Haswell, desktop and mobile. On both, owners
/// have run an M40 in space that stock firmware did not declare (xCuri0/ReBarUEFI).
const FORWARDING: [RangeInclusive<u16>; 4] = [
    0x0150..=0x015d,
    0x0a04..=0x0a04,
    0x0c00..=0x0c09,
    0x0d00..=0x0d09,
];
/// What lspci calls those, where a report has no ids.
const FORWARDING_NAMES: [&str; 3] = ["3rd Gen Core", "4th Gen Core", "v2/Ivy Bridge"];
/// The root ports of their chipsets, Intel's 7, 8 and 9 series, for a report with no host bridge.
const THEIR_CHIPSETS: [RangeInclusive<u16>; 3] =
    [0x1e10..=0x1e1e, 0x8c10..=0x8c1e, 0x8c90..=0x8c9e];
const DESKTOP_ADDRESS_BITS: u8 = 39;
/// The functions that hold the routing registers which `pci=big_root_window` can program.
const FAMILY_15H: [u16; 5] = [0x1401, 0x141b, 0x1571, 0x15b1, 0x1601];
/// A second socket has its functions at this device number.
const SECOND_SOCKET: u8 = 0x19;

/// A family of hosts that treat undeclared addresses alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    /// It sends every address above RAM to PCI.
    Forwarding,
    /// Another of Intel's desktop chipsets. It decodes alike, but nobody has reported trying it.
    IntelDesktop,
    /// Nehalem, a Xeon or an X79 and its heirs, which forward only what firmware has set up.
    IntelServer,
    /// One socket of AMD's family 15h, on which the kernel can add a window.
    AmdFamily15h,
    /// Any other of AMD's, which forwards only what firmware has set up.
    Amd,
    /// The report does not show which family it is.
    Unknown,
}

impl Host {
    /// Tells the family from the devices on the root bus.
    pub fn of(report: &Report) -> Self {
        let machine = &report.machine;
        let routers: Vec<_> = (machine.children(None))
            .filter(|device| device.id.vendor == AMD_CPU && FAMILY_15H.contains(&device.id.device))
            .collect();
        if !routers.is_empty() {
            let is_alone = routers
                .iter()
                .all(|router| router.address.device < SECOND_SOCKET);
            return if is_alone {
                Self::AmdFamily15h
            } else {
                Self::Amd
            };
        }
        let has_one_of = |list: &[RangeInclusive<u16>]| {
            let mut intels = machine
                .children(None)
                .filter(|child| child.id.vendor == INTEL);
            intels.any(|intel| list.iter().any(|ids| ids.contains(&intel.id.device)))
        };
        let is_named = |name: &String| FORWARDING_NAMES.iter().any(|words| name.contains(words));
        if report.facts.platform.kind == Some(Kind::Qemu)
            || has_one_of(&FORWARDING)
            || report.facts.names.values().any(is_named)
        {
            return Self::Forwarding;
        }
        let is_host_bridge = |device: &&Device| {
            device.class >> 8 == HOST_BRIDGE_CLASS
                || device.address == HOST_BRIDGE && device.bridge.is_none()
        };
        match machine
            .children(None)
            .find(is_host_bridge)
            .map(|bridge| bridge.id)
        {
            Some(PciId {
                vendor: INTEL,
                device,
            }) => Self::of_intel(device),
            Some(PciId {
                vendor: AMD_CPU | PciId::AMD,
                ..
            }) => Self::Amd,
            None if has_one_of(&THEIR_CHIPSETS) && machine.address_bits <= DESKTOP_ADDRESS_BITS => {
                Self::Forwarding
            }
            _ => Self::Unknown,
        }
    }

    fn of_intel(device: u16) -> Self {
        match device {
            // On Nehalem and Westmere, declaring the space has failed (pufengdu/RetroFuns).
            0x0040..=0x006f | 0x3400..=0x3407 | 0xd130..=0xd13f => Self::IntelServer,
            // These are the Xeon 5000 chipsets, Xeon E5 from v1 to v4, and Xeon Scalable.
            0x25c0..=0x25d8 | 0x4000..=0x4003 => Self::IntelServer,
            0x3c00 | 0x0e00 | 0x2f00 | 0x6f00 | 0x2020 | 0x09a2 => Self::IntelServer,
            _ => Self::IntelDesktop,
        }
    }

    /// Whether it is known to send undeclared addresses to PCI.
    pub fn forwards(self) -> bool {
        self == Self::Forwarding
    }

    /// Returns how to get room above 4 GiB on a host that is not known to forward it unasked.
    pub fn remedy(self) -> Option<&'static str> {
        Some(match self {
            Self::Forwarding => return None,
            Self::IntelDesktop => {
                "turn on Above 4G Decoding in the firmware's settings. Without it, this Intel \
                 chipset probably forwards undeclared addresses, but nobody has reported that; to \
                 try them, put `allow_undeclared_space = true` in barswap's config"
            }
            Self::IntelServer => {
                "turn on Above 4G Decoding in the firmware's settings, and raise MMIO High Size if \
                 it is there. This Intel host forwards only the addresses that firmware sets up"
            }
            Self::AmdFamily15h => {
                "boot with pci=big_root_window, which has the kernel open a window of 256 GiB. \
                 This AMD host forwards only the addresses that are set up so"
            }
            Self::Amd => {
                "turn on Above 4G Decoding in the firmware's settings. This AMD host forwards only \
                 the addresses that firmware sets up"
            }
            Self::Unknown => {
                "turn on Above 4G Decoding in the firmware's settings. Only Intel's Ivy Bridge and \
                 Haswell desktops are known to do without it, and `lspci -nn` shows whether this \
                 is one"
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ivy_bridge_and_haswell_desktops_are_known_to_forward() {
        for (devices, host) in [
            (&["00:00.0 8086:0154"][..], Host::Forwarding),
            (&["00:01.0 8086:0c01"], Host::Forwarding),
            (&["00:1c.0 8086:1e10"], Host::Forwarding),
            (
                &["00:00.0 8086:0100", "00:1c.0 8086:1e10"],
                Host::IntelDesktop,
            ),
            (&["00:00.0 8086:3405"], Host::IntelServer),
            (&["00:00.0 8086:0040"], Host::IntelServer),
            (&["00:00.0 8086:0e00"], Host::IntelServer),
            (
                &["00:00.0 1002:5a14", "00:18.1 1022:1601"],
                Host::AmdFamily15h,
            ),
            (
                &[
                    "00:00.0 1002:5a10",
                    "00:18.1 1022:1601",
                    "00:19.1 1022:1601",
                ],
                Host::Amd,
            ),
            (&["00:00.0 1022:1450"], Host::Amd),
            (&[], Host::Unknown),
        ] {
            let mut report = Report::default();
            for (address, id) in devices.iter().filter_map(|line| line.split_once(' ')) {
                let device = Device::new(address.parse().unwrap(), id.parse().unwrap(), 0);
                report.machine.devices.push(device);
            }
            assert_eq!(Host::of(&report), host, "{devices:?}");
        }
    }
}
