//! What a logged BAR or bridge window means for its function.

use std::ops::RangeInclusive;

use barswap_core::machine::lines::log::{Event, Resource};
use barswap_core::pci::reg::BAR_COUNT;
use barswap_protocol::Range;

use crate::parse::function::{BRIDGE_CLASS, Function, Width, bar};
use crate::parse::has_any;

/// A bridge's memory windows are resources 14 and 15, or 8 and 9 in a kernel without SR-IOV.
const WINDOWS: [u8; 2] = [14, 15];
const WINDOWS_WITHOUT_IOV: [u8; 2] = [8, 9];
const VIRTUAL_BARS: RangeInclusive<u8> = 7..=12;

/// Whether this is a BAR as the kernel first found it.
pub fn is_listing(resource: &Resource) -> bool {
    resource.event == Event::Listed && resource.number.is_some()
}

/// Whether the function's BARs have all been listed by now. A GPU's last register is for I/O.
pub fn ends_listing(resource: &Resource) -> bool {
    let registers = if resource.wide == Some(true) { 2 } else { 1 };
    !is_listing(resource)
        || resource
            .number
            .is_some_and(|index| index >= BAR_COUNT - 1 - registers)
}

/// Whether it is a virtual function's BAR, in the older wording.
pub fn is_virtual(resource: &Resource, function: &Function) -> bool {
    resource
        .number
        .is_some_and(|number| VIRTUAL_BARS.contains(&number) && !is_window(number, function))
}

/// Returns the addresses that a resource has after this line.
fn placed(resource: &Resource) -> Option<Range> {
    let has_place = matches!(resource.event, Event::Listed | Event::Placed);
    resource
        .range
        .filter(|range| has_place && range.start() != 0)
}

fn is_window(number: u8, function: &Function) -> bool {
    let is_bridge = function.has_class(BRIDGE_CLASS);
    WINDOWS.contains(&number) || is_bridge && WINDOWS_WITHOUT_IOV.contains(&number)
}

/// Records a line in its function. `is_drivers` says that the line came while the GPU's driver had
/// the function.
pub fn apply(resource: &Resource, function: &mut Function, is_drivers: bool) {
    let placed = placed(resource);
    let refused = if resource.event == Event::Failed {
        resource.size
    } else {
        None
    };
    match resource.number {
        Some(index) if index < BAR_COUNT => apply_to_bar(resource, index, function, is_drivers),
        Some(number) if !is_window(number, function) => {}
        _ if resource.prefetchable => {
            function.prefetch_window = Some(placed);
            function.logged.refused_prefetch = refused;
            if let Some(wide) = resource.wide {
                function.show_width(if wide { Width::Shown64 } else { Width::Shown32 });
            }
        }
        _ => {
            function.memory_window = Some(placed);
            function.logged.refused_memory = refused;
        }
    }
}

fn apply_to_bar(resource: &Resource, index: u8, function: &mut Function, is_drivers: bool) {
    let placed = placed(resource);
    let known = function.bars.get(&index);
    let logged = &mut function.logged;
    let old_size = known.and_then(|bar| bar.size);
    let mut size = resource
        .size
        .filter(|size| size.is_power_of_two())
        .or(old_size);
    if resource.event == Event::Failed && old_size.is_none() && is_drivers {
        // A driver has BARs placed only to resize one, and this excerpt lacks their old sizes.
        logged.is_resizing = true;
        logged.refused_resize = logged.refused_resize.max(size.take());
    } else if resource.event == Event::Failed && old_size.is_some() {
        let is_largest = function.bars.values().all(|bar| bar.size <= old_size);
        if size > old_size {
            logged.is_resizing = true;
            logged.is_not_resized = true;
            logged.refused_resize = logged.refused_resize.max(size);
            size = old_size;
        } else if is_largest {
            logged.is_resizing = false;
        }
    }
    if placed.is_some() || resource.event == Event::Failed && !logged.is_resizing {
        logged.unsettled.remove(&index);
    } else {
        logged.unsettled.insert(index);
    }
    match resource.event {
        Event::Listed if placed.is_some() => _ = logged.placed_by_firmware.insert(index),
        Event::Unplaced => _ = logged.placed_by_firmware.remove(&index),
        _ => {}
    }
    let needs_64_bits = size.is_some_and(|size| size > u32::MAX.into());
    let wide = resource
        .wide
        .or(known.map(|bar| bar.wide))
        .unwrap_or(needs_64_bits);
    let address = placed.map_or(0, Range::start);
    function.bars.insert(
        index,
        bar(index, address, size, wide, resource.prefetchable),
    );
}

/// Marks a BAR as unsettled, since a line that has lost its end may have placed the BAR, or taken
/// its place away.
pub fn unsettle(index: u8, message: &str, function: &mut Function) {
    let may_be_placed = !has_any(message, &["no s", "fail", "can't a"]);
    let has_failed = function.bars.get(&index).is_some_and(|bar| !bar.assigned);
    if may_be_placed || !has_failed {
        function.logged.unsettled.insert(index);
    }
}
