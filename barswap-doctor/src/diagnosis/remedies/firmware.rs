//! Settings of a physical machine's firmware, and its device tree.

use barswap_core::machine::platform::Kind;
use barswap_protocol::size::{GIB, Size};

use super::{Case, Remedy, remedy};

/// The address bits of the CPUs of boards that were made before the setting was usual.
const OLD_ADDRESS_BITS: u8 = 36;
/// Intel's desktop CPUs long had no more bits, and their boards had no setting for the window's
/// size.
pub const DESKTOP_ADDRESS_BITS: u8 = 39;

pub const ABOVE_4G_WARNING: &str = "A board up to Haswell may then not start with the card in. If so, \
     take the card out and turn the setting off again.";

pub fn has_settings(case: &Case) -> bool {
    matches!(case.platform(), None | Some(Kind::Pc))
}

/// Whether the firmware may have a setting for the size of the high window, as servers have.
pub fn has_window_setting(case: &Case) -> bool {
    has_settings(case)
        && case
            .address_bits()
            .is_none_or(|bits| bits > DESKTOP_ADDRESS_BITS)
}

/// Returns `None` if the setting could not help, and otherwise whether the board is too old to be
/// likely to have it.
fn wants_above_4g(case: &Case) -> Option<bool> {
    let is_old = case
        .address_bits()
        .is_some_and(|bits| bits <= OLD_ADDRESS_BITS);
    // Where undeclared space is of no use, even barswap needs the setting.
    let is_needed = !is_old || case.could_kernel_fit() || !case.may_use_undeclared;
    let could_help = !case.has_high_space() && is_needed && case.bar_that_ram_shuts_out().is_none();
    (has_settings(case) && could_help).then_some(is_old)
}

pub fn above_4g(case: &Case) -> Option<Remedy> {
    let text = "Turn on Above 4G Decoding in the firmware's settings, and turn off CSM if it is \
         hidden. Dell calls it Memory Mapped I/O above 4 GB, and HP PCI Express 64-Bit BAR \
         Support, under Ctrl+A.";
    let text = format!("{text} {ABOVE_4G_WARNING}");
    (!wants_above_4g(case)?).then(|| remedy("above-4g", text, Vec::new()))
}

pub fn above_4g_on_an_old_board(case: &Case) -> Option<Remedy> {
    let text = "Turn on Above 4G Decoding in the firmware's settings, if it is there. Few boards \
         of this age have it.";
    let text = format!("{text} {ABOVE_4G_WARNING}");
    wants_above_4g(case)?.then(|| remedy("above-4g", text, Vec::new()))
}

pub fn high_window(case: &Case) -> Option<Remedy> {
    let size = match case.kernel_demand().checked_next_power_of_two()? {
        _ if case.lacking.iter().any(|gpu| gpu.big_bar.is_none()) => String::new(),
        size if size >= 4 * GIB && !case.has_window_for_demand() => {
            format!(" to {} or more", Size(size))
        }
        _ => return None,
    };
    let text = format!(
        "In the firmware's settings, raise MMIO High Size or MMIO High Granularity{size}, if it \
         has such a setting."
    );
    (has_window_setting(case) && case.has_high_space())
        .then(|| remedy("high-window", text, Vec::new()))
}

pub fn low_window(case: &Case) -> Option<Remedy> {
    let text = "Make room below 4 GiB: in the firmware's settings lower Max TOLUD, or turn off the \
                integrated graphics and other devices that you do not use.";
    has_settings(case).then(|| remedy("low-window", text, Vec::new()))
}

pub fn low_window_if_suspected(case: &Case) -> Option<Remedy> {
    if case.lacks_only_low_bars() {
        low_window(case)
    } else {
        None
    }
}

pub fn no_sr_iov(case: &Case) -> Option<Remedy> {
    let text = "If you need the virtual functions, turn on SR-IOV in the firmware's settings, so \
         that it leaves room for them.";
    (has_settings(case) && case.history.has_unplaced_virtual_function)
        .then(|| remedy("sr-iov", text, Vec::new()))
}

pub fn device_tree(case: &Case) -> Option<Remedy> {
    let size = case.gpus.iter().filter_map(|gpu| gpu.big_bar).max();
    let size = size.and_then(|size| size.checked_mul(4));
    let size = size
        .map(|size| format!(" to {}, where the chip allows", Size(size)))
        .unwrap_or_default();
    let text = format!(
        "Enlarge `ranges` of the PCIe controller in the device tree{size}. The board's newest \
         kernel and device tree may have done so already, so update those first."
    );
    (case.platform() == Some(Kind::DeviceTree)).then(|| remedy("device-tree", text, Vec::new()))
}
