//! What a logged BAR or bridge window means for its function.

use barswap_core::Range;
use barswap_core::machine::lines::log::{Event, Resource};
use barswap_core::pci::reg::BAR_COUNT;

use crate::parse::function::{Function, Width, bar};

/// A bridge's memory windows are resources 14 and 15, or 8 and 9 in a kernel without SR-IOV.
const WINDOWS: [u8; 2] = [14, 15];
const WINDOWS_WITHOUT_IOV: [u8; 2] = [8, 9];
const BRIDGE_CLASS: u32 = 0x0604;

/// Whether this is a BAR as the kernel first found it.
pub fn is_listing(resource: &Resource) -> bool {
    resource.event == Event::Listed && resource.number.is_some()
}

/// Whether the function's BARs have all been listed by now. A GPU's last register is for I/O.
pub fn ends_listing(resource: &Resource) -> bool {
    let registers = if resource.wide == Some(true) { 2 } else { 1 };
    !is_listing(resource) || resource.number.is_some_and(|index| index >= BAR_COUNT - 1 - registers)
}

pub fn apply(resource: &Resource, function: &mut Function) {
    let placed =
        resource.range.filter(|range| resource.event != Event::Unplaced && range.start() != 0);
    let is_bridge = function.class.is_some_and(|class| class >> 8 == BRIDGE_CLASS);
    let is_window = |n| WINDOWS.contains(&n) || is_bridge && WINDOWS_WITHOUT_IOV.contains(&n);
    match resource.number {
        Some(index) if index < BAR_COUNT => {
            let known = function.bars.get(&index);
            let size = resource.size.filter(|size| size.is_power_of_two());
            let size = size.or(known.and_then(|bar| bar.size));
            let needs_64_bits = size.is_some_and(|size| size > u32::MAX.into());
            let wide = resource.wide.or(known.map(|bar| bar.wide)).unwrap_or(needs_64_bits);
            let address = placed.map_or(0, Range::start);
            function.bars.insert(index, bar(index, address, size, wide, resource.prefetchable));
        }
        Some(number) if !is_window(number) => {}
        _ if resource.prefetchable => {
            function.prefetch_window = Some(placed);
            if let Some(wide) = resource.wide {
                function.show_width(if wide { Width::Shown64 } else { Width::Shown32 });
            }
        }
        _ => function.memory_window = Some(placed),
    }
}
