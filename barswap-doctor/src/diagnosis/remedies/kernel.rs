//! The kernel's options, another kernel, and a rescan.

use barswap_core::machine::host_bridge::Host;
use barswap_core::machine::platform::Kind;
use barswap_core::machine::report::Missing;
use barswap_protocol::size::{GIB, MIB};

use super::{Case, Remedy, remedy};
use crate::diagnosis::demand::kernel_demand;

/// The first kernel with a hot-plug option for each kind of window.
const SEPARATE_HOT_PLUG_SIZES: [u32; 2] = [5, 5];
/// A reservation that is enough for a GPU's registers.
const USUAL_MEMORY: u64 = 64 * MIB;
/// A reservation that is enough for a big BAR that is not resized.
const USUAL_PREFETCH: u64 = GIB;

/// Offers a kernel option, except on a board that has no GRUB, and whose windows no option changes.
fn option(case: &Case, option: &'static str, text: &str) -> Option<Remedy> {
    option_as(case, option, option, text)
}

fn option_as(case: &Case, kind: &'static str, option: &str, text: &str) -> Option<Remedy> {
    let edit = format!("sudo sed -i 's/^GRUB_CMDLINE_LINUX=\"/&{option} /' /etc/default/grub");
    let commands = vec![edit, "sudo update-grub && sudo reboot".into()];
    (case.platform() != Some(Kind::DeviceTree))
        .then(|| remedy(kind, format!("Boot with {option}. {text}"), commands))
}

pub fn realloc(case: &Case) -> Option<Remedy> {
    let text = "The kernel may then resize the bridge windows that firmware set up.";
    if case.has_option("realloc") {
        None
    } else {
        option(case, "pci=realloc", text)
    }
}

pub fn realloc_if_it_fits(case: &Case) -> Option<Remedy> {
    realloc(case).filter(|_| case.has_window_for_demand())
}

pub fn no_realloc(case: &Case) -> Option<Remedy> {
    let also = if case.has_option("realloc") {
        " Take pci=realloc out."
    } else {
        ""
    };
    let text = format!("The kernel then keeps what firmware set up.{also}");
    option(case, "pci=realloc=off", &text)
}

/// Offers [`no_realloc`] on a suspicion, since an excerpt may show the retry, but not where
/// firmware had the BAR.
pub fn no_realloc_if_suspected(case: &Case) -> Option<Remedy> {
    let is_retry = case.history.has_reallocated || case.lacks_only_low_bars();
    if is_retry && case.history.has_unplaced_virtual_function {
        no_realloc(case)
    } else {
        None
    }
}

pub fn nocrs(case: &Case) -> Option<Remedy> {
    let text = "The kernel may then use space that firmware does not declare, so you may need no \
                barswap, and no BIOS flash. If the machine misbehaves, take it out again.";
    let is_cramped = !case.has_high_space() || case.report.knows(Missing::RootWindows);
    let could_help = is_cramped && case.could_kernel_fit() && !case.has_option("nocrs");
    let is_safe = !case.platform().is_some_and(Kind::is_guest) && case.host.forwards();
    if could_help && is_safe {
        option(case, "pci=nocrs", text)
    } else {
        None
    }
}

pub fn big_root_window(case: &Case) -> Option<Remedy> {
    let text =
        "The kernel then opens a window of 256 GiB on this AMD host, and marks itself as tainted.";
    let could_help = !case.has_high_space() && !case.has_option("big_root_window");
    let is_supported = case.host == Host::AmdFamily15h;
    if could_help && is_supported {
        option(case, "pci=big_root_window", text)
    } else {
        None
    }
}

pub fn hot_plug(case: &Case) -> Option<Remedy> {
    let gpus = case.lacking.iter().chain(&case.suspects).copied();
    let plugged: Vec<_> = gpus
        .filter(|gpu| case.is_hot_plugged(gpu.address))
        .collect();
    if plugged.is_empty() {
        return None;
    }
    let usual_prefetch = USUAL_PREFETCH.max(kernel_demand(plugged));
    let memory = case
        .short_needs(false)
        .max()
        .unwrap_or(USUAL_MEMORY)
        .div_ceil(MIB);
    let prefetch = case
        .short_needs(true)
        .max()
        .unwrap_or(usual_prefetch)
        .div_ceil(MIB);
    let sizes = match case.facts.platform.kernel {
        Some(version) if version < SEPARATE_HOT_PLUG_SIZES => {
            format!("hpmemsize={}M", memory.max(prefetch))
        }
        _ => format!("hpmmiosize={memory}M,hpmmioprefsize={prefetch}M"),
    };
    let text =
        "Hot-plug ports then reserve enough. Plugging the card in before you switch on may do too.";
    option_as(case, "hot-plug", &format!("pci=realloc,{sizes}"), text)
}

pub fn rescan(case: &Case) -> Option<Remedy> {
    let port = case.top(case.shortfalls.first()?.gpu);
    let text = "Remove the root port and rescan, so that the kernel sizes its windows afresh. That \
                disconnects all below the port, disks too, and lasts until the next boot.";
    let commands = vec![
        format!("echo 1 | sudo tee /sys/bus/pci/devices/{port}/remove"),
        "echo 1 | sudo tee /sys/bus/pci/rescan".to_owned(),
    ];
    case.report
        .knows(Missing::Tree)
        .then(|| remedy("rescan", text, commands))
}

pub fn another(case: &Case) -> Option<Remedy> {
    let version = case.facts.platform.kernel;
    let text = match version.filter(|&version| version > [6, 12]) {
        Some([major, minor]) => format!(
            "Boot another kernel than {major}.{minor}, such as 6.12, which rounds such a window \
             up. Or try a newer one."
        ),
        None => "Boot another kernel: releases differ in how they size such a window.".to_owned(),
    };
    // Without that option an older kernel keeps firmware's window, and is not to blame.
    let is_firmwares =
        version.is_some_and(|version| version <= [6, 12]) && !case.has_option("realloc");
    (!is_firmwares).then(|| remedy("another-kernel", text, Vec::new()))
}
