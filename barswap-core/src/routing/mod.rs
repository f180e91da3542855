//! Plans that start from what the hardware holds now. No register is cached, so a plan also repairs
//! whatever has been changed behind barswap's back among the registers that it covers.

pub mod bus;
pub mod cache;
pub mod check;
pub(crate) mod decode;
pub mod paging;
pub mod peer;
pub mod plan;
mod target;
mod violation;
mod write;

use std::collections::BTreeSet;

use barswap_protocol::{DieIndex, PciAddress, Range};

use crate::layout::{Layout, Role, Seat, parking_address};
use crate::machine::Machine;
use crate::pci::{BarId, Header, Registers, reg};
use crate::routing::bus::{Bus, BusError};
use crate::routing::plan::{Plan, PlanError, Steps};
use crate::seating::Seating;

/// Returns the writes that give every managed register its value for `seating`.
///
/// # Errors
/// If the registers cannot be read, or no safe plan exists.
pub fn plan_all(bus: &mut dyn Bus, layout: &Layout, seating: &Seating) -> Result<Plan, PlanError> {
    plan_whole(
        bus,
        layout,
        seating,
        seating.live().chain(layout.fixed_seats()).collect(),
    )
}

/// Plans as [`plan_all`] does, but from the kernel's own placing. A resident or fixed die may be
/// where the kernel had it, but nothing uses it yet, so its windows may close on the way.
///
/// # Errors
/// As [`plan_all`].
pub fn plan_start(
    bus: &mut dyn Bus,
    layout: &Layout,
    seating: &Seating,
) -> Result<Plan, PlanError> {
    plan_whole(bus, layout, seating, seating.routed().iter().collect())
}

fn plan_whole(
    bus: &mut dyn Bus,
    layout: &Layout,
    seating: &Seating,
    in_use: Vec<&Seat>,
) -> Result<Plan, PlanError> {
    let dies = layout.managed_dies().map(|die| die.index).collect();
    plan(
        bus,
        layout,
        seating,
        &dies,
        (0..layout.tree.nodes.len()).collect(),
        &[],
        in_use,
    )
}

/// Returns the writes that route or park the dies of `seats`, whichever `seating` says.
///
/// Making the plan reads from each of them, and a read pushes out the writes posted before it.
///
/// # Errors
/// As [`plan_all`], and if a function that the change depends on has gone.
pub fn plan_change(
    bus: &mut dyn Bus,
    layout: &Layout,
    seating: &Seating,
    seats: &[Seat],
) -> Result<Plan, PlanError> {
    let mut needed = Vec::new();
    let mut dies = BTreeSet::new();
    let mut nodes = BTreeSet::new();
    for seat in seats.iter().filter(|seat| layout.is_swapped(seat.die)) {
        let die = layout.inventory().die(seat.die);
        let siblings = &layout.inventory().card_of(seat.die).dies;
        // Parking takes only the bridges down to the gate, so a dead card gives up its slots.
        let routed = seating.routed_seat(seat.die).is_some();
        let path = layout.path(seat.die).iter();
        let path = path.filter(|&&node| routed || layout.tree.nodes[node].role != Role::Inner);
        needed.extend(path.clone().map(|&node| layout.tree.nodes[node].address));
        if routed {
            needed.extend(&die.functions);
        }

        let is_parked_as_it_is = |&die: &DieIndex| {
            seating.routed_seat(die).is_none()
                && seating.home(die).is_some_and(|home| seats.contains(home))
        };
        // Nothing behind the gate changes then.
        if siblings.iter().all(is_parked_as_it_is) {
            bus.read(die.address, reg::ID)?;
            nodes.extend(path);
        } else {
            // A sibling's bridges may change, but its own registers are left to whoever holds it.
            nodes.extend(siblings.iter().flat_map(|&die| layout.path(die)));
            dies.insert(seat.die);
        }
    }
    // A fixed or paged die needs no write, but is granted only if it and its bridges are as they
    // should be.
    let is_unswapped = |seat: &&Seat| layout.is_managed(seat.die) && !layout.is_swapped(seat.die);
    for seat in seats
        .iter()
        .filter(is_unswapped)
        .filter(|seat| seating.routed().contains(seat))
    {
        let die = layout.inventory().die(seat.die);
        let path = layout.tree.path(layout.machine(), die);
        needed.extend(path.iter().map(|&node| layout.tree.nodes[node].address));
        needed.extend(&die.functions);
        nodes.extend(path);
        dies.insert(seat.die);
    }
    plan(
        bus,
        layout,
        seating,
        &dies,
        nodes,
        &needed,
        seating.live().chain(layout.fixed_seats()).collect(),
    )
}

/// Returns the writes that put the dies which sat in `seats`, and their bridges, as `seating` has
/// them.
///
/// # Errors
/// As [`plan_all`].
pub fn plan_return(
    bus: &mut dyn Bus,
    layout: &Layout,
    seating: &Seating,
    seats: &[Seat],
) -> Result<Plan, PlanError> {
    let cards = seats
        .iter()
        .flat_map(|seat| &layout.inventory().card_of(seat.die).dies);
    let nodes = cards.flat_map(|&die| layout.path(die)).copied().collect();
    let dies = seats.iter().map(|seat| seat.die).collect();
    let in_use = seating.live().chain(layout.fixed_seats()).collect();
    plan(bus, layout, seating, &dies, nodes, &[], in_use)
}

/// Returns the writes that route a managed die's registers, and park its big BAR beyond the CPU's
/// limit. The bridges above it must be as `seating` has them.
///
/// # Errors
/// As [`plan_all`].
pub fn plan_registers(
    bus: &mut dyn Bus,
    layout: &Layout,
    seating: &Seating,
    die: DieIndex,
) -> Result<Plan, PlanError> {
    let machine = layout.machine();
    let Some((bar, _)) = layout.inventory().die(die).big_bar(machine) else {
        return Ok(Plan::default());
    };
    let from = read_present(bus, machine, [bar.device])?;
    let mut header = *from.get(&bar.device).ok_or(PlanError::Gone(bar.device))?;
    target::set_function(layout, seating, die, bar.device, &mut header);
    header.set_bar_address(bar.index, parking_address(machine, 0));
    Plan::between(
        machine,
        &from,
        &Registers::from([(bar.device, header)]),
        &[],
    )
}

/// Whether the hardware hides every die of `seats`. In doubt, it does not.
pub fn are_parked(bus: &mut dyn Bus, layout: &Layout, seats: &[Seat]) -> bool {
    seats.iter().all(|seat| {
        if layout.is_resident(seat.die) {
            return true;
        }
        let Some(gate) = layout.gate(seat.die) else {
            return true;
        };
        let path = layout
            .path(seat.die)
            .iter()
            .map(|&i| layout.tree.nodes[i].address);
        let headers = read_present(bus, layout.machine(), path).unwrap_or_default();
        let Some(gate) = headers.get(&gate.address) else {
            return false;
        };
        let hides = |bridge: &Header, range: Range| {
            let window = bridge.prefetch_window().range();
            !window.is_some_and(|window| window.overlaps(range))
        };
        let is_hidden = |range: Range| headers.values().any(|bridge| hides(bridge, range));
        let span = seat.span();
        // A gate must span a die that lies between two routed ones. An inner window parks that.
        let is_between = |window: Range| window.start() < span.start() && span.end() < window.end();
        let is_seat_closed = hides(gate, span)
            || gate.prefetch_window().range().is_some_and(is_between) && is_hidden(span);
        // A plan that failed may have left the die where it sat before.
        is_seat_closed
            && high_bars(bus, layout, seat.die).is_ok_and(|bars| bars.into_iter().all(is_hidden))
    })
}

/// Returns where a die's 64-bit prefetchable BARs are now. A die that has gone has none.
fn high_bars(bus: &mut dyn Bus, layout: &Layout, die: DieIndex) -> Result<Vec<Range>, PlanError> {
    let machine = layout.machine();
    let die = layout.inventory().die(die);
    let headers = read_present(bus, machine, die.functions.iter().copied())?;
    let high = die.bars(machine).filter(|(_, bar)| bar.goes_high());
    let places = high.filter_map(|(id, bar)| {
        Range::sized(headers.get(&id.device)?.bar_address(id.index), bar.size?)
    });
    Ok(places.collect())
}

/// Whether the hardware leads to a seat's die, or would if it were paged in. In doubt, it does not.
pub fn is_routed(bus: &mut dyn Bus, layout: &Layout, seat: &Seat) -> bool {
    if !layout.is_managed(seat.die) {
        return true;
    }
    let Some((bar, window)) = layout.window(seat) else {
        return true;
    };
    let mut header = |device| {
        bus.header(device)
            .ok()
            .filter(|header| *header != Header::ABSENT && header.decodes())
    };
    let forwards = |bridge: Header| {
        layout.is_paged(seat.die) || bridge.open_windows().any(|open| open.covers(window))
    };
    header(bar.device)
        .is_some_and(|die| die.bar_address(bar.index) == layout.real_address(bar, window))
        && layout
            .machine()
            .ancestors(bar.device)
            .all(|bridge| header(bridge.address).is_some_and(forwards))
}

/// Returns the first BAR of a routed die that is not where its seat has it, and where it is
/// instead.
///
/// # Errors
/// If the registers cannot be read.
pub fn misplaced_bar(
    bus: &mut dyn Bus,
    layout: &Layout,
    seating: &Seating,
    die: DieIndex,
) -> Result<Option<(BarId, u64)>, BusError> {
    for &device in &layout.inventory().die(die).functions {
        let found = bus.header(device)?;
        let mut wanted = found;
        target::set_function(layout, seating, die, device, &mut wanted);
        let differs = |&index: &u8| found.bar_address(index) != wanted.bar_address(index);
        if let Some(index) = found.memory_bars().find(differs) {
            return Ok(Some((BarId { device, index }, found.bar_address(index))));
        }
    }
    Ok(None)
}

/// Returns the writes that put back the BARs, windows and decoding of `original`.
///
/// # Errors
/// As [`plan_all`].
pub fn plan_restore(
    bus: &mut dyn Bus,
    machine: &Machine,
    original: &Registers,
) -> Result<Plan, PlanError> {
    let from = read_present(bus, machine, original.keys().copied())?;
    let mut to = from.clone();
    for (device, header) in &mut to {
        let found = &original[device];
        header.set_decodes(found.decodes());
        for index in found.memory_bars() {
            header.set_bar_address(index, found.bar_address(index));
        }
        if found.is_bridge() {
            header.set_memory_window(found.memory_window());
            header.set_prefetch_window(found.prefetch_window());
        }
    }
    let reachable: Vec<_> = machine
        .neighbours(|device| original.contains_key(&device))
        .collect();
    Plan::between(machine, &from, &to, &reachable)
}

fn plan(
    bus: &mut dyn Bus,
    layout: &Layout,
    seating: &Seating,
    dies: &BTreeSet<DieIndex>,
    nodes: BTreeSet<usize>,
    needed: &[PciAddress],
    in_use: Vec<&Seat>,
) -> Result<Plan, PlanError> {
    let machine = layout.machine();
    let nodes = nodes.iter().map(|&i| &layout.tree.nodes[i]);
    let dies = dies.iter().map(|&die| layout.inventory().die(die));
    let functions = dies.clone().flat_map(|die| die.functions.iter().copied());
    let mut from = read_present(
        bus,
        machine,
        nodes.clone().map(|node| node.address).chain(functions),
    )?;
    if let Some(&gone) = needed.iter().find(|device| !from.contains_key(device)) {
        return Err(PlanError::Gone(gone));
    }

    let mut to = Registers::new();
    let mut pending: Vec<_> = nodes.collect();
    while let Some(node) = pending.pop() {
        let Some(mut header) = from.get(&node.address).copied() else {
            continue;
        };
        target::set_bridge(layout, seating, node, &mut header);
        to.insert(node.address, header);
        let Some(own) = header.prefetch_window().range() else {
            continue;
        };
        // No window may open on top of that of a bridge beside it.
        for &bridge in layout
            .bridges_beside(node.address)
            .iter()
            .filter(|bridge| !to.contains_key(bridge))
        {
            let window = match from.get(&bridge) {
                Some(header) => header.prefetch_window(),
                None => bus.prefetch_window(bridge)?,
            };
            let Some(window) = window.range().filter(|window| window.overlaps(own)) else {
                continue;
            };
            from.append(&mut read_present(bus, machine, [bridge])?);
            if from.contains_key(&bridge) {
                let sibling = layout.tree.node(bridge);
                pending.push(sibling.ok_or(PlanError::SpaceTaken { bridge, window })?);
            }
        }
    }
    for die in dies {
        for &function in &die.functions {
            let Some(mut header) = from.get(&function).copied() else {
                continue;
            };
            target::set_function(layout, seating, die.index, function, &mut header);
            to.insert(function, header);
        }
    }

    let address = |seat: &Seat| layout.inventory().die(seat.die).address;
    let routed = in_use.into_iter().map(|seat| (address(seat), seat.span()));
    let reachable: Vec<_> = routed.chain(layout.neighbours().iter().copied()).collect();
    Plan::search(machine, &from, &to, &reachable, Steps::Within).or_else(|_| {
        let bridges = to.iter().filter(|(_, header)| header.is_bridge());
        let beside = bridges.flat_map(|(&bridge, _)| layout.bridges_beside(bridge).iter().copied());
        let unread: BTreeSet<_> = beside.filter(|bridge| !from.contains_key(bridge)).collect();
        from.append(&mut read_present(bus, machine, unread)?);
        Plan::between(machine, &from, &to, &reachable)
    })
}

/// Returns the headers of those functions that are still what `machine` says they are.
fn read_present(
    bus: &mut dyn Bus,
    machine: &Machine,
    devices: impl IntoIterator<Item = PciAddress>,
) -> Result<Registers, PlanError> {
    let mut headers = Registers::new();
    for device in devices {
        let header = bus.header(device)?;
        if machine
            .device(device)
            .is_some_and(|known| known.id.register() == header.get(reg::ID))
        {
            headers.insert(device, header);
        }
    }
    Ok(headers)
}
