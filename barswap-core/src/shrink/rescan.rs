//! Having the kernel place the shrunk dies, which tells it their addresses with no module.
//!
//! It does so only for a root port that has been removed and found again, and only in the windows
//! that firmware declares.

use barswap_protocol::size::{GIB, MIB};
use barswap_protocol::{PciAddress, Range};

use crate::machine::{Device, Machine, Shrinking};
use crate::pci::{MemoryWindow, PrefetchWindow, Registers};

/// Returns the root ports that lead to shrunk dies and to nothing else, provided that the kernel
/// has room for them all. When it is short of room, it gives one die what several others need for
/// their registers.
pub fn ports_to_rescan(machine: &Machine) -> Vec<PciAddress> {
    let is_shrunk = |device: &Device| {
        let mut dies = machine
            .shrinking
            .iter()
            .filter(|(_, shrinking)| matches!(shrinking, Shrinking::Shrunk { .. }));
        dies.any(|(die, _)| die.same_device(device.address))
    };
    let leads_only_to_them = |port: &&Device| {
        let mut endpoints = machine
            .below(port.address)
            .filter(|device| device.bridge.is_none())
            .peekable();
        endpoints.peek().is_some() && endpoints.all(is_shrunk)
    };
    let (ports, others): (Vec<_>, Vec<_>) = machine.children(None).partition(leads_only_to_them);

    let mut taken = [machine.ram.as_slice(), &machine.reserved].concat();
    taken.extend(others.iter().flat_map(|device| device.claims()));
    taken.extend(ports.iter().flat_map(|port| port.assigned_ranges()));
    // The kernel places the larger windows first.
    for is_prefetchable in [true, false] {
        for port in &ports {
            let Some(window) = find_room(machine, port, is_prefetchable, &taken) else {
                return Vec::new();
            };
            taken.push(window);
        }
    }
    ports.into_iter().map(|port| port.address).collect()
}

/// Returns where the kernel would put one of a port's windows. Up to Linux 6.12 at least, it rounds
/// each window up to a multiple of half the largest BAR in it, and aligns it so.
fn find_room(
    machine: &Machine,
    port: &Device,
    is_prefetchable: bool,
    taken: &[Range],
) -> Option<Range> {
    let sizes = |device: &Device| -> Vec<u64> {
        let bars = device
            .bars
            .iter()
            .filter(|bar| bar.goes_high() == is_prefetchable);
        bars.filter_map(|bar| bar.size).collect()
    };
    let step = (machine.below(port.address).flat_map(sizes).max()? / 2).max(MIB);
    let rounded = |device| sizes(device).iter().sum::<u64>().next_multiple_of(step);
    let size = machine.below(port.address).map(rounded).sum();

    let mut bridges = machine
        .below(port.address)
        .chain([port])
        .filter_map(|device| device.bridge);
    let may_go_high = is_prefetchable && bridges.all(|bridge| bridge.wide_prefetch);
    let spaces = [
        may_go_high.then(|| machine.high_space()).flatten(),
        Range::new(MIB, 4 * GIB - 1),
    ];
    let windows = machine
        .root_windows
        .iter()
        .filter(|window| window.bus == port.address.into());
    let declared = |space| {
        windows
            .clone()
            .filter_map(move |window| window.range.intersection(space))
    };
    let mut rooms = spaces
        .into_iter()
        .flatten()
        .flat_map(declared)
        .flat_map(|window| window.without(taken.to_vec()));
    rooms.find_map(|room| {
        Range::sized(room.start().next_multiple_of(step), size).filter(|block| room.covers(*block))
    })
}

/// Returns `registers`, with all that is at or below `ports` made ready for a rescan.
///
/// The kernel never asks for less than a window holds when it finds it, so each is closed. A BAR
/// that it cannot place keeps its old address, which may become another's, so no die decodes.
pub fn closed_for_rescan(
    machine: &Machine,
    registers: &Registers,
    ports: &[PciAddress],
) -> Registers {
    let mut closed = registers.clone();
    for (&device, header) in &mut closed {
        if !ports
            .iter()
            .any(|&port| port == device || machine.is_below(device, port))
        {
            continue;
        }
        if header.is_bridge() {
            header.set_memory_window(MemoryWindow::new(None));
            header.set_prefetch_window(PrefetchWindow::UNUSED);
        } else {
            header.set_decodes(false);
        }
    }
    closed
}
