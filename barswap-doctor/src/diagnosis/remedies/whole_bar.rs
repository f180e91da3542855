//! For a GPU that works with a small BAR, since its driver's resize has failed.

use barswap_protocol::size::Size;

use super::firmware::{ABOVE_4G_WARNING, has_settings, has_window_setting};
use super::{Case, Remedy, kernel, remedy};

/// Returns the fixes in the order to try them, or none if no resize has failed.
pub fn remedies(case: &Case) -> Vec<Remedy> {
    if case.not_resized().next().is_none() {
        return Vec::new();
    }
    let text = "Or set the BAR's size with no driver bound, and then remove the card's root port \
                and rescan, so that the kernel sizes its windows afresh.";
    let rescan = remedy("resize-and-rescan", text, Vec::new());
    let fixes = [
        high_window(case),
        resizable_bar(case),
        kernel::realloc(case),
        Some(rescan),
    ];
    fixes.into_iter().flatten().collect()
}

fn high_window(case: &Case) -> Option<Remedy> {
    let wanted = case.history.largest_refused_resize?;
    let window = case
        .history
        .largest_high_window
        .filter(|&size| size <= wanted)?;
    let text = format!(
        "To get the whole BAR, raise MMIO High Granularity or MMIO High Size in the firmware's \
         settings to {} or more. The driver asked for {}, and no root window has over {}.",
        Size(wanted.checked_mul(2)?),
        Size(wanted),
        Size(window)
    );
    has_window_setting(case).then(|| remedy("high-window", text, Vec::new()))
}

fn resizable_bar(case: &Case) -> Option<Remedy> {
    let mut text =
        "To get the whole BAR, turn on Resizable BAR in the firmware's settings.".to_owned();
    if !case.has_high_space() {
        text += &format!(" It needs Above 4G Decoding. {ABOVE_4G_WARNING}");
    }
    has_settings(case).then(|| remedy("resizable-bar", text, Vec::new()))
}
