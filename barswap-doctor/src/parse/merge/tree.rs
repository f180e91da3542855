//! Which bridge leads to which bus.

use std::collections::{BTreeMap, BTreeSet};

use barswap_core::machine::{Device, Machine};
use barswap_core::pci::RootBus;
use barswap_protocol::PciAddress;

use crate::parse::function::Functions;

/// Returns the bridge that leads to each bus.
pub fn bridges(functions: &Functions) -> BTreeMap<RootBus, PciAddress> {
    let bridges = functions.iter().filter_map(|(&address, function)| {
        // Bus numbers grow downwards, and holding to that rules out a cycle.
        let bus = function.secondary_bus.filter(|&bus| bus > address.bus)?;
        Some((
            RootBus {
                domain: address.domain,
                bus,
            },
            address,
        ))
    });
    bridges.collect()
}

/// Whether the path from a GPU to its root bus is known. `roots` are the buses that some source
/// calls root buses, and bus 0 always is one. lspci does not name root buses, so a top bridge is a
/// root port unless it is in a switch.
pub fn reaches_root(
    machine: &Machine,
    gpu: PciAddress,
    roots: &BTreeSet<RootBus>,
    functions: &Functions,
) -> bool {
    let top = machine.ancestors(gpu).last();
    let is_root_port = top.is_some_and(|top| !functions[&top.address].is_switch_port);
    let bus = machine.root_bus(gpu);
    bus.bus == 0 || roots.contains(&bus) || is_root_port
}

/// Whether the ACS settings of every bridge above the GPUs are known.
pub fn shows_acs(machine: &Machine, gpus: &[PciAddress], functions: &Functions) -> bool {
    let shows = |device: &Device| functions[&device.address].acs_redirect.is_some();
    machine.devices.iter().any(shows) && gpus.iter().all(|&gpu| machine.ancestors(gpu).all(shows))
}
