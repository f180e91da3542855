//! Settings of a hypervisor, which makes its guest's root windows.

use barswap_core::machine::platform::Kind;
use barswap_protocol::size::{GIB, MIB};

use super::{Case, Remedy, remedy};
use crate::diagnosis::demand::total;

/// The window for a GPU whose BAR's size is unknown. It holds one of 32 GiB with its companion.
const USUAL_WINDOW: u64 = 64 * GIB;

/// Returns a power of two that is more than the GPUs need, and than the guest has now.
fn window(case: &Case) -> u64 {
    let unknown = case
        .lacking
        .iter()
        .chain(&case.suspects)
        .filter(|gpu| gpu.big_bar.is_none());
    let assumed = total(unknown.map(|_| USUAL_WINDOW - GIB));
    let now = case.high_windows().iter().map(|window| window.size()).max();
    let refused = case.history.refused_by_hyper_v;
    let needed = total([case.kernel_demand(), assumed]).max(now.max(refused).unwrap_or(0));
    needed
        .saturating_add(1)
        .checked_next_power_of_two()
        .unwrap_or(1 << 63)
        .max(USUAL_WINDOW)
}

fn esxi(size: u64) -> [String; 2] {
    [
        "pciPassthru.use64bitMMIO = \"TRUE\"".into(),
        format!("pciPassthru.64bitMMIOSizeGB = \"{}\"", size / GIB),
    ]
}

fn ovmf(size: u64) -> String {
    format!("-fw_cfg name=opt/ovmf/X-PciMmio64Mb,string={}", size / MIB)
}

fn hyper_v(size: u64) -> String {
    format!(
        "Set-VM NAME -LowMemoryMappedIoSpace 3GB -HighMemoryMappedIoSpace {}GB",
        size / GIB
    )
}

pub fn setting(case: &Case) -> Option<Remedy> {
    let size = window(case);
    let gib = size / GIB;
    Some(match case.platform()? {
        Kind::Vmware => remedy(
            "esxi",
            format!(
                "This is a VMware guest. Have it boot by EFI, and give it {gib} GiB above 4 GiB, \
                 in its advanced parameters."
            ),
            esxi(size).into(),
        ),
        Kind::Qemu => remedy(
            "ovmf",
            format!(
                "This is a QEMU guest. Have it boot by OVMF with the host's CPU type, and give \
                 it {gib} GiB above 4 GiB. The option goes into `args:` in Proxmox, and \
                 <qemu:commandline> in libvirt."
            ),
            vec![ovmf(size)],
        ),
        Kind::HyperV => remedy(
            "hyper-v",
            format!(
                "This is a Hyper-V guest. Shut it down, and in the host's PowerShell give it \
                 {gib} GiB above 4 GiB."
            ),
            vec![hyper_v(size)],
        ),
        Kind::OtherGuest => remedy(
            "guest",
            format!(
                "This is a guest. Have it boot by EFI, and have its hypervisor give it {gib} GiB \
                 of 64-bit MMIO space."
            ),
            Vec::new(),
        ),
        _ => return None,
    })
}

pub fn in_case_it_is_one(case: &Case) -> Option<Remedy> {
    let size = window(case);
    let text =
        "If this is a virtual machine, have it boot by EFI and give it more space above 4 GiB.";
    let commands = vec![
        format!("ESXi:             {}", esxi(size).join(", ")),
        format!("Proxmox, libvirt: {}", ovmf(size)),
        format!("Hyper-V:          {}", hyper_v(size)),
    ];
    case.platform()
        .is_none()
        .then(|| remedy("guest", text, commands))
}

pub fn hot_plug(case: &Case) -> Option<Remedy> {
    let is_plugged = case
        .lacking
        .iter()
        .any(|gpu| case.is_hot_plugged(gpu.address));
    let text = "Have the GPU in the guest when it boots, or give QEMU's root ports a reservation.";
    let size = window(case) / GIB;
    let options = format!(
        "-global pcie-root-port.pref64-reserve={size}G -global pcie-root-port.mem-reserve=64M"
    );
    (is_plugged && case.platform() == Some(Kind::Qemu))
        .then(|| remedy("hot-plug", text, vec![options]))
}

pub fn wider_cpu(case: &Case) -> Option<Remedy> {
    let text = "Give the guest the host's address bits, which are likely to be more.";
    (case.platform() == Some(Kind::Qemu)).then(|| {
        remedy(
            "guest-cpu",
            text,
            vec!["-cpu host,host-phys-bits=on".to_owned()],
        )
    })
}
