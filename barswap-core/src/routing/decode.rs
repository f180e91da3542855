//! Where an address goes, worked out from the registers as bridges do it.
//!
//! This knows nothing of slots, seats or plans, which is why it can catch a wrong one.

use std::collections::BTreeMap;

use barswap_protocol::{PciAddress, Range};

use crate::machine::Machine;
use crate::pci::{BarId, Registers};

/// A run of addresses that the CPU can send all the way to a BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub bar: BarId,
    pub addresses: Range,
    /// Where the BAR starts, which is lower than `addresses` if a window cuts off its start.
    pub(crate) bar_start: u64,
}

/// Returns everything that the CPU can reach. Of `machine`, only the tree and the BAR sizes are
/// used.
pub(crate) fn reachable(machine: &Machine, registers: &Registers) -> Vec<Reach> {
    let mut on_bus: BTreeMap<Option<PciAddress>, Vec<_>> = BTreeMap::new();
    for device in &machine.devices {
        on_bus.entry(device.parent).or_default().push(device);
    }
    let mut reaches = Vec::new();
    let mut arrivals = Vec::from_iter(Range::sized(0, machine.address_limit()).map(|r| (None, r)));
    while let Some((bus, arriving)) = arrivals.pop() {
        for device in on_bus.get(&bus).into_iter().flatten() {
            let header = registers.get(&device.address);
            let Some(header) = header.filter(|h| h.get(0) != u32::MAX && h.decodes()) else {
                continue;
            };
            for (id, bar) in device.named_bars() {
                let bar_start = header.bar_address(bar.index);
                let range = bar.size.and_then(|size| Range::sized(bar_start, size));
                let addresses = range.and_then(|range| range.intersection(arriving));
                reaches.extend(addresses.map(|addresses| Reach {
                    bar: id,
                    addresses,
                    bar_start,
                }));
            }
            if header.is_bridge() {
                let passed = header
                    .open_windows()
                    .filter_map(|window| window.intersection(arriving));
                arrivals.extend(passed.map(|range| (Some(device.address), range)));
            }
        }
    }
    reaches
}
