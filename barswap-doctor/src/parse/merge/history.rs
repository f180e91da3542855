//! What the log tells beyond how things stand, and the signs that a paste is only an excerpt.

use std::collections::BTreeSet;

use barswap_core::machine::history::{Complaint, History};
use barswap_core::pci::BarId;
use barswap_protocol::size::GIB;
use barswap_protocol::{PciAddress, Range};

use crate::parse::Sources;
use crate::parse::function::{BRIDGE_CLASS, Function, Functions};

const HOST_CLASS: u32 = 0x0600;
const ISA_CLASS: u32 = 0x0601;

/// Gathers the history. This must be called before the sources are merged.
pub fn of(sources: &Sources) -> History {
    let log = &sources.log;
    let lspci = &sources.lspci;

    let is_said = log.drivers.pending == Some(Complaint::BarIsMissing);
    let has_nameless_failure = is_said || log.history.refused_by_hyper_v.is_some();

    let devices = BTreeSet::from_iter(
        lspci
            .functions
            .keys()
            .map(|address| (address.bus, address.device)),
    );
    // One device alone is what `lspci -s` prints, and all that its poster asks about.
    let starts_late = devices.len() > 1 && devices.iter().all(|&(bus, _)| bus > 0);
    let has_lspci = !lspci.functions.is_empty()
        && !lspci.headless.is_seen
        && !lspci.has_hole
        && !starts_late
        && !is_cut(&lspci.functions);
    // The kernel lists all of a bus before it goes below the bridges there.
    let is_followed =
        |function: &Function| !function.has_class(BRIDGE_CLASS) || function.secondary_bus.is_some();
    let has_start = log
        .roots
        .buses()
        .next()
        .is_some_and(|root| root.bus == 0 || log.has_begun);
    let has_log =
        has_start && !log.has_hole && log.enumerates && log.functions.values().all(is_followed);
    let has_tree = !sources.tree.functions.is_empty() || !sources.hwloc.functions.is_empty();

    // The log begins with firmware's addresses, which the kernel may then refuse.
    let is_listed = |address| {
        lspci
            .functions
            .get(address)
            .is_some_and(|function| function.lists_bars)
    };
    let has_end = log.allocation.has_ended && !log.has_hole
        || log
            .functions
            .iter()
            .all(|(address, function)| function.bars.is_empty() || is_listed(address))
            && lspci.functions.keys().any(is_listed);
    let windows = log.roots.windows().into_iter().map(|window| window.range);
    let high_windows = windows.filter(|window| window.start() >= 4 * GIB);
    History {
        largest_high_window: high_windows.map(Range::size).max(),
        has_high_address: log.history.has_high_address || lspci.headless.has_high_address,
        statements: log.statements.found.clone(),
        nameless_failures: lspci.headless.failures.max(has_nameless_failure.into()),
        has_nameless_complaint: log.drivers.pending.is_some(),
        lists_one_device: devices.len() == 1 && !has_log && !has_tree,
        omits_devices: !has_lspci && !has_log && !has_tree,
        ends_early: log.enumerates && !has_end,
        ..log.history.clone()
    }
}

/// Whether an lspci listing stops before the end.
fn is_cut(functions: &Functions) -> bool {
    let Some(last) = functions.keys().next_back() else {
        return false;
    };
    let leads_on = |(address, bridge): (&PciAddress, &Function)| {
        let is_later = bridge.secondary_bus.is_some_and(|bus| bus > last.bus);
        address.domain == last.domain && is_later && bridge.memory_window.flatten().is_some()
    };
    let has = |class| functions.values().any(|function| function.has_class(class));
    functions.iter().any(leads_on) || last.bus == 0 && has(HOST_CLASS) && !has(ISA_CLASS)
}

pub fn add_logged(history: &mut History, device: PciAddress, function: &Function) {
    let logged = &function.logged;
    let bar = |&index| BarId { device, index };
    history
        .refused_prefetch
        .extend(logged.refused_prefetch.map(|size| (device, size)));
    history
        .refused_memory
        .extend(logged.refused_memory.map(|size| (device, size)));
    history
        .placed_by_firmware
        .extend(logged.placed_by_firmware.iter().map(bar));
    history.unsettled.extend(logged.unsettled.iter().map(bar));
    if logged.is_hot_plugged {
        history.hot_plugged.insert(device);
    }
    if logged.is_not_resized {
        history.not_resized.insert(device);
        history.largest_refused_resize = history.largest_refused_resize.max(logged.refused_resize);
    }
    history
        .complaints
        .extend(logged.complaint.map(|complaint| (device, complaint)));
}
