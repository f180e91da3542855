//! Which functions doctor cares for.

use barswap_core::machine::Device;
use barswap_core::machine::report::Report;
use barswap_protocol::{PciAddress, PciId};
use serde::Serialize;

use super::bars::look_like_a_gpus;
use super::lspci_name;

const DISPLAY_CLASS: u32 = 0x03;
const ACCELERATOR_CLASS: u32 = 0x12;
const COPROCESSOR_CLASS: u32 = 0x0b40;
const INTEL: u16 = 0x8086;
/// AMD's number for what is in its CPUs.
const AMD_CPU: u16 = 0x1022;

/// Makers of the displays of BMCs and of virtual machines, by number and by name.
const CONSOLE_MAKERS: [(u16, &str); 12] = [
    (0x1a03, "ASPEED"),
    (0x102b, "Matrox"),
    (0x19e5, "iBMC"),
    (0x18ca, "XGI"),
    (0x126f, "Silicon Motion"),
    (0x1013, "Cirrus"),
    (0x1234, "Device 1234"),
    (0x15ad, "VMware"),
    (0x1af4, "Virtio"),
    (0x1b36, "QXL"),
    (0x1414, "Hyper-V"),
    (0x80ee, "VirtualBox"),
];
/// ATI's chips on older servers' boards, and the graphics in AMD's CPUs.
const BUILT_IN_CHIPS: [&str; 17] = [
    "ES1000",
    "Rage",
    "Kaveri",
    "Kabini",
    "Wani",
    "Raven",
    "Picasso",
    "Renoir",
    "Lucienne",
    "Cezanne",
    "Barcelo",
    "Rembrandt",
    "Mendocino",
    "Raphael",
    "Phoenix",
    "Granite Ridge",
    "Strix",
];

/// The kind of device that a GPU is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A display or 3D controller.
    Gpu,
    /// A processing accelerator or a coprocessor.
    Accelerator,
    /// The report gives no class, and its BARs are like a GPU's.
    Unknown,
    /// A BMC's display, a virtual machine's, or what is part of the CPU. It is no die.
    BuiltIn,
}

impl Kind {
    /// Classifies a function that is not in the board table.
    pub(crate) fn of(device: &Device, report: &Report) -> Option<Self> {
        let kind = match device.class >> 16 {
            _ if device.bridge.is_some() => return None,
            DISPLAY_CLASS => Self::Gpu,
            _ if report
                .facts
                .history
                .complaints
                .contains_key(&device.address) =>
            {
                Self::Gpu
            }
            ACCELERATOR_CLASS => Self::Accelerator,
            _ if !look_like_a_gpus(&device.bars) => return None,
            _ if device.class >> 8 == COPROCESSOR_CLASS => Self::Accelerator,
            _ if device.class == 0 => Self::Unknown,
            _ => return None,
        };
        Some(if is_built_in(device, report) {
            Self::BuiltIn
        } else {
            kind
        })
    }
}

fn is_built_in(device: &Device, report: &Report) -> bool {
    let vendor = device.id.vendor;
    let name = lspci_name(device, report);
    let is_console = CONSOLE_MAKERS
        .iter()
        .any(|&(id, maker)| id == vendor || name.contains(maker));
    let is_intels = vendor == INTEL || name.starts_with("Intel");
    let is_amds = vendor == PciId::AMD || name.contains("AMD");
    let sibling = |function| {
        report.machine.device(PciAddress {
            function,
            ..device.address
        })
    };
    let is_in_cpu = (1..8)
        .filter_map(sibling)
        .any(|other| other.id.vendor == AMD_CPU);
    is_console && device.class >> 16 == DISPLAY_CLASS
        || is_intels && device.address.bus == 0
        || is_amds && (is_in_cpu || BUILT_IN_CHIPS.iter().any(|chip| name.contains(chip)))
}
