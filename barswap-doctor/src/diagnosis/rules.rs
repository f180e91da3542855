//! All that doctor knows: each cause, the evidence that proves it, and its fixes, best first.
//!
//! A new cause is an entry in [`CONCLUSIVE`] or [`PARTIAL`], and a paste in `tests/pastes`.

use serde::Serialize;

use super::advice::Remedy;
use super::case::Case;
use super::evidence;
use super::remedies::{Fix, card, firmware, guest, kernel};

/// A reason why a GPU has no BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// Firmware declares no root window above 4 GiB.
    NoHighWindow,
    /// RAM leaves no aligned place at all for the BAR below the CPU's limit.
    RamInTheWay,
    /// Every BAR would fit in the declared windows, packed tightly.
    KernelOversizing,
    /// At least one die fits, but not all at once, even in undeclared space.
    TooManyDies,
    /// A high root window exists but cannot hold them all, and undeclared space could.
    WindowTooSmall,
    /// The big BARs would fit, but the BARs that must lie below 4 GiB do not.
    LowWindowFull,
    /// A bridge above the GPU has no 64-bit prefetchable window.
    #[serde(rename = "no-64-bit-bridge")]
    No64BitBridge,
    /// The root windows of a board's device tree cannot hold its BARs.
    DeviceTreeWindow,
    /// Firmware had placed the BAR, and the kernel lost it as it laid the windows out again.
    LostInReallocation,
    /// A window that several GPUs share has the sum of their sizes, and no room to align them.
    MisalignedWindow,
    /// The GPU is below a hot-plug port that reserves too little.
    HotPlugWindow,
    /// A bridge's window is too small, though the root window has room.
    BridgeWindowTooSmall,
    /// Hyper-V gives the guest too little space for the GPU.
    HyperVWindow,
}

struct Rule {
    cause: Cause,
    /// A sentence with the figures, if the report proves the cause.
    evidence: fn(&Case) -> Option<String>,
    /// The fixes, each of which is offered only where it can work.
    fixes: &'static [Fix],
}

/// The causes that explain everything. The first that is proved is the only one given.
const CONCLUSIVE: [Rule; 6] = [
    Rule {
        cause: Cause::HyperVWindow,
        evidence: evidence::hyper_v_window,
        fixes: &[guest::setting],
    },
    Rule {
        cause: Cause::DeviceTreeWindow,
        evidence: evidence::device_tree_window,
        fixes: &[firmware::device_tree, card::resize],
    },
    Rule {
        cause: Cause::LostInReallocation,
        evidence: evidence::lost_in_reallocation,
        fixes: &[kernel::no_realloc, firmware::no_sr_iov],
    },
    Rule {
        cause: Cause::MisalignedWindow,
        evidence: evidence::misaligned_window,
        fixes: &[kernel::another, kernel::realloc, card::resize],
    },
    Rule {
        cause: Cause::HotPlugWindow,
        evidence: evidence::hot_plug_window,
        fixes: &[
            guest::hot_plug,
            kernel::hot_plug,
            kernel::rescan,
            card::resize,
        ],
    },
    Rule {
        cause: Cause::BridgeWindowTooSmall,
        evidence: evidence::bridge_window,
        fixes: &[kernel::realloc, kernel::rescan, card::resize, card::barswap],
    },
];

/// The causes that may hold together.
const PARTIAL: [Rule; 7] = [
    Rule {
        cause: Cause::NoHighWindow,
        evidence: evidence::no_high_window,
        fixes: &[
            guest::setting,
            kernel::big_root_window,
            firmware::above_4g,
            kernel::nocrs,
            firmware::above_4g_on_an_old_board,
            card::resize,
            card::barswap,
        ],
    },
    Rule {
        cause: Cause::RamInTheWay,
        evidence: evidence::ram_in_the_way,
        fixes: &[guest::wider_cpu, card::resize, card::less_ram],
    },
    Rule {
        cause: Cause::TooManyDies,
        evidence: evidence::too_many_dies,
        fixes: &[
            guest::wider_cpu,
            card::resize,
            card::barswap,
            card::less_ram_for_more_slots,
            card::fewer_cards,
        ],
    },
    Rule {
        cause: Cause::WindowTooSmall,
        evidence: evidence::window_too_small,
        fixes: &[
            guest::setting,
            firmware::high_window,
            kernel::nocrs,
            card::resize,
            card::barswap,
        ],
    },
    Rule {
        cause: Cause::KernelOversizing,
        evidence: evidence::kernel_oversizing,
        fixes: &[
            guest::setting,
            kernel::realloc_if_it_fits,
            firmware::high_window,
            card::resize,
            card::barswap,
        ],
    },
    Rule {
        cause: Cause::LowWindowFull,
        evidence: evidence::low_window_full,
        fixes: &[kernel::realloc, card::barswap, firmware::low_window],
    },
    Rule {
        cause: Cause::No64BitBridge,
        evidence: evidence::narrow_bridge,
        fixes: &[card::move_card, card::resize],
    },
];

/// The fixes for when no cause is proved: what has most often worked, but for what the report rules
/// out.
const LIKELY: &[Fix] = &[
    firmware::device_tree,
    kernel::no_realloc_if_suspected,
    guest::hot_plug,
    guest::setting,
    kernel::hot_plug,
    kernel::big_root_window,
    firmware::above_4g,
    kernel::realloc,
    firmware::high_window,
    guest::in_case_it_is_one,
    kernel::nocrs,
    firmware::above_4g_on_an_old_board,
    card::resize,
    card::barswap,
    firmware::low_window_if_suspected,
];

/// Returns the proved causes with their sentences, and the remedies in the order to try them.
pub fn apply(case: &Case, is_failing: bool) -> (Vec<(Cause, String)>, Vec<Remedy>) {
    let prove = |rule: &'static Rule| Some((rule, (rule.evidence)(case)?));
    let mut proved = Vec::new();
    if is_failing {
        proved.extend(CONCLUSIVE.iter().find_map(prove));
        if proved.is_empty() {
            proved.extend(PARTIAL.iter().filter_map(prove));
        }
    }
    let mut remedies = offered(case, proved.iter().flat_map(|(rule, _)| rule.fixes));
    if remedies.is_empty() {
        remedies = offered(case, LIKELY);
    }
    // Whatever is short of room, a K80 needs far less of it once it is shrunk.
    remedies.splice(..0, card::shrink_k80(case));
    // This fix comes last, since it rewrites the card's firmware.
    remedies.extend(card::small_bar_mode(case));
    let causes = proved.into_iter().map(|(rule, text)| (rule.cause, text));
    (causes.collect(), remedies)
}

/// Returns the remedies that can work, with only the first of each kind.
fn offered<'a>(case: &Case, fixes: impl IntoIterator<Item = &'a Fix>) -> Vec<Remedy> {
    let mut remedies: Vec<Remedy> = Vec::new();
    for remedy in fixes.into_iter().filter_map(|fix| fix(case)) {
        if remedies.iter().all(|old| old.kind != remedy.kind) {
            remedies.push(remedy);
        }
    }
    remedies
}
