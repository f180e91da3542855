//! The register values that a seating calls for.

use crate::layout::{Layout, Node, Role, Seat};
use crate::pci::{Header, PciAddress, PrefetchWindow};
use crate::seating::Seating;
use crate::{DieIndex, Range};

/// Sets a managed bridge's registers.
pub(crate) fn set_bridge(layout: &Layout, seating: &Seating, node: &Node, header: &mut Header) {
    let below = |seats: &[Seat]| {
        Range::hull(seats.iter().filter(|seat| node.dies.contains(&seat.die)).map(Seat::span))
    };
    let within_card = || below(&joined_to_gate(layout, seating, node.dies[0]));
    let (open, next) = match node.role {
        Role::Shared => (Range::hull(below(seating.routed()).into_iter().chain(node.pinned)), None),
        Role::Gate => (below(seating.routed()), within_card()),
        Role::Inner => (within_card(), None),
    };
    let home = node.dies.first().and_then(|&die| seating.home(die)).map(Seat::span);
    header.set_prefetch_window(match (open, next.or(home)) {
        (Some(window), _) => PrefetchWindow::open(window),
        (None, Some(window)) => PrefetchWindow::ready_for(window),
        (None, None) => PrefetchWindow::UNUSED,
    });
    if !node.dies.is_empty() {
        header.set_decodes(true);
    }
}

/// Sets the registers of one function of a swapped die.
pub(crate) fn set_function(
    layout: &Layout,
    seating: &Seating,
    die: DieIndex,
    function: PciAddress,
    header: &mut Header,
) {
    let Some((big_bar, window)) = seating.home(die).and_then(|home| layout.window(home)) else {
        return;
    };
    let machine = layout.machine();
    let bridge = machine.ancestors(function).next().and_then(|parent| parent.bridge);
    let low_window = bridge.and_then(|bridge| bridge.memory);
    // Past the CPU's limit no window reaches a BAR. Each gets a place of its own there.
    let mut parking = (1..).map(|place| machine.address_limit() + place * window.size());
    for (id, bar) in layout.inventory().die(die).bars(machine).filter(|(_, bar)| bar.goes_high()) {
        let is_low = bar.assigned && low_window.is_some_and(|low| low.has(bar.address));
        let address = match parking.next() {
            _ if id == big_bar => window.start(),
            Some(parked) if !is_low => parked,
            _ => bar.address,
        };
        if id.device == function {
            header.set_bar_address(id.index, address);
        }
    }
    header.set_decodes(true);
}

/// The dies behind the same gate as `die` whose inner windows are open.
///
/// Those are the routed ones, and each parked one that the gate still hides. A parked card thus
/// stays whole inside: its dies can reach each other, and one write to the gate routes it again.
fn joined_to_gate(layout: &Layout, seating: &Seating, die: DieIndex) -> Vec<Seat> {
    let Some(gate) = layout.gate(die) else { return Vec::new() };
    let mut joined: Vec<_> =
        gate.dies.iter().filter_map(|&die| seating.routed_seat(die)).copied().collect();
    let gate_window = Range::hull(joined.iter().map(Seat::span));
    for home in gate.dies.iter().filter_map(|&die| seating.home(die)) {
        let hidden = !gate_window.is_some_and(|window| window.overlaps(home.span()));
        if hidden && layout.fits(&joined, home) {
            joined.push(*home);
        }
    }
    joined
}
