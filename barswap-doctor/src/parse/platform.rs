//! Signs of the kind of machine, in the log, lscpu and lspci.

use barswap_core::machine::Device;
use barswap_core::machine::lines::fields::after;
use barswap_core::machine::platform::{Kind, Platform};
use barswap_protocol::PciId;

use super::has_any;

const HYPERVISOR_LABELS: [&str; 3] = [
    "Hypervisor detected: ",
    "Hypervisor vendor: ",
    "paravirtualized kernel on ",
];
const DEVICE_TREE: [&str; 5] = [
    "Machine model: ",
    "OF: fdt:",
    "host bridge /",
    "brcm-pcie ",
    "Raspberry Pi",
];

#[derive(Default)]
pub struct Signs {
    platform: Platform,
    /// The kind by the firmware's name for the machine, which a hypervisor may borrow from its
    /// host.
    named: Option<Kind>,
    is_arm: bool,
    has_acpi: bool,
}

impl Signs {
    pub fn take(&mut self, line: &str) {
        let platform = &mut self.platform;
        if let Some(name) = HYPERVISOR_LABELS
            .iter()
            .find_map(|label| after(line, label))
        {
            let kind = if name == "Microsoft" {
                Kind::HyperV
            } else {
                Kind::named(name)
            };
            platform.kind = platform.kind.or(kind.is_guest().then_some(kind));
        } else if let Some(name) = after(line, "DMI: ").or_else(|| after(line, "Hardware name: ")) {
            // Only the first such line counts, since the same label begins one about memory slots.
            self.named = self.named.or(Some(Kind::named(name)));
        } else if let Some(release) = after(line, "Linux version ") {
            platform.set_kernel(release);
        } else if line.contains("hv_pci ") || line.contains("hv_vmbus") {
            platform.kind = Some(Kind::HyperV);
        } else if line.contains("QEMU Virtual Machine") {
            platform.kind = Some(Kind::Qemu);
        }
        platform.efi |= line.contains("efi: EFI v");
        self.has_acpi |= line.contains("ACPI: ");
        self.is_arm |= line.contains("aarch64") || has_any(line, &DEVICE_TREE);
    }

    pub fn finish(self, devices: &[Device]) -> Platform {
        let mut bridges = devices.iter().filter(|device| device.bridge.is_some());
        let by_bridge = bridges.find_map(|bridge| kind_with_bridge(bridge.id));
        let board = (self.is_arm && !self.has_acpi).then_some(Kind::DeviceTree);
        let guest = self.named.filter(|kind| kind.is_guest());
        let kind = guest
            .or(self.platform.kind)
            .or(by_bridge)
            .or(board)
            .or(self.named);
        Platform {
            kind,
            ..self.platform
        }
    }
}

/// Recognises the bridges that only an emulator or a small board has.
fn kind_with_bridge(id: PciId) -> Option<Kind> {
    match (id.vendor, id.device) {
        (0x15ad, _) => Some(Kind::Vmware),
        (0x1b36, _) => Some(Kind::Qemu),
        // These are the root ports of Raspberry Pis, and all of Rockchip's.
        (0x14e4, 0x2711 | 0x2712) | (0x1d87, _) => Some(Kind::DeviceTree),
        _ => None,
    }
}
