//! The checker can fail: each rule is broken by a plan that is wrong on purpose.

use barswap_core::pci::{PciAddress, reg};
use barswap_core::routing::bus::{Bus, BusError};
use barswap_core::routing::check::Violation;
use barswap_core::routing::plan::Plan;
use barswap_core::{DieIndex, routing};

use crate::host::Host;
use crate::rigs::{K80, OLD_BOARD, P100, card, k80x8, layout, request};

fn root_port(device: u8) -> PciAddress {
    PciAddress { domain: 0, bus: 0, device, function: 0 }
}

#[track_caller]
fn violation(outcome: Result<(), BusError>) -> Violation {
    match outcome {
        Err(BusError::Unsafe(violation)) => violation,
        other => panic!("expected a violation, not {other:?}"),
    }
}

/// A machine with card 0 routed, and the plan that swaps it for card 1.
fn swap() -> (Host, Plan) {
    let mut host = Host::started(k80x8());
    let lease = host.acquire(request(0, card(0)));
    host.scheduler.end(lease.id).unwrap();
    host.wire.checked.leased.clear();
    host.scheduler.request(request(1, card(1)), host.now).unwrap();
    host.scheduler.next_action(host.now).unwrap();
    let plan = routing::plan_all(&mut host.wire, host.scheduler.layout(), host.scheduler.seating());
    (host, plan.unwrap())
}

/// A P100 on a riser, beside a network card whose BAR is at 12 GiB.
fn riser_with_a_neighbour() -> Host {
    let neighbour = "[[neighbour]]\nbar = '4G'\nhigh = true\nriser = 'a'";
    Host::started(layout(&format!("{OLD_BOARD}{P100}riser = 'a'\n{neighbour}")))
}

#[test]
fn a_real_swap_passes_but_in_reverse_order_reaches_two_devices() {
    let (mut host, plan) = swap();
    plan.apply(&mut host.wire).unwrap();

    let (mut host, mut plan) = swap();
    plan.writes.reverse();
    let found = violation(plan.apply(&mut host.wire));
    assert!(matches!(found, Violation::TwoDevices { .. }), "{found}");
}

#[test]
fn sibling_windows_may_not_overlap_even_with_nothing_behind_one() {
    let (mut host, mut plan) = swap();
    for die in [2, 3].map(DieIndex) {
        let address = host.layout().inventory().die(die).address;
        host.wire.write(address, reg::COMMAND, 0).unwrap();
    }
    plan.writes.remove(0);
    let found = violation(plan.apply(&mut host.wire));
    let Violation::SiblingsOverlap { first, second, .. } = found else { panic!("{found}") };
    assert_eq!([first, second], [root_port(0), root_port(1)]);
}

#[test]
fn a_window_over_ram_is_caught() {
    let mut host = Host::started(k80x8());
    let found = violation(host.wire.write(root_port(0), reg::PREFETCH_BASE_UPPER, 1));
    assert!(matches!(&found, Violation::Covers { owner, .. } if owner == "RAM"), "{found}");
}

#[test]
fn closing_the_gate_of_a_leased_card_is_caught() {
    let mut host = Host::started(k80x8());
    host.acquire(request(0, card(3)));
    let found = violation(host.wire.write(root_port(3), reg::PREFETCH_LIMIT_UPPER, 1));
    assert!(matches!(found, Violation::NotRouted { .. }), "{found}");
}

#[test]
fn cutting_off_a_neighbour_is_caught() {
    let mut host = riser_with_a_neighbour();
    let found = violation(host.wire.write(root_port(0), reg::PREFETCH_LIMIT_UPPER, 1));
    assert!(matches!(found, Violation::NeighbourLost { .. }), "{found}");
}

#[test]
fn a_write_to_an_unmanaged_device_is_caught_before_it_arrives() {
    let mut host = Host::started(layout(&format!("{OLD_BOARD}{K80}{P100}boot_display = true")));
    let display = host.layout().inventory().die(DieIndex(2)).address;
    let before = host.wire.header(display).unwrap();
    let found = violation(host.wire.write(display, reg::bar(0), 0));
    assert_eq!(found, Violation::NeighbourWritten(display));
    assert_eq!(host.wire.header(display).unwrap(), before);
}

#[test]
fn a_write_that_does_not_stick_stops_the_plan() {
    let (mut host, plan) = swap();
    let fabric = &mut host.wire.checked.bus;
    fabric.registers.remove(&root_port(0));
    let before = fabric.registers.clone();
    assert!(matches!(plan.apply(fabric), Err(BusError::ReadBack { .. })));
    assert_eq!(fabric.registers, before);
}
