//! Leases that take turns, among themselves and beside exclusive ones.

use barswap_core::layout::Layout;
use barswap_core::lease::Kind;
use barswap_core::schedule::{Action, Holder, Refusal, Request, Scheduler};
use barswap_core::seating::need::{Access, Mode, Need, Want};
use barswap_core::{ClientId, LeaseId, SlotIndex};

use crate::host::{Host, Seen};
use crate::rigs::{
    DRIVER, K80, OLD_BOARD, P100, SHARED_DRIVER, card, configured, dies, k80x8_with, places,
    request, shared, waiting,
};

fn reference_rig() -> Layout {
    k80x8_with("8G", "1280M", SHARED_DRIVER)
}

fn next_slice(host: &mut Host) -> Vec<Seen> {
    host.wait(std::time::Duration::from_millis(30))
}

fn release(host: &mut Host, lease: LeaseId) -> Vec<Seen> {
    host.release(lease);
    host.settle()
}

fn never_fits(layout: Layout, need: Need) -> String {
    match Host::started(layout).refusal(request(0, need)) {
        Some(Refusal::NeverFits(message)) => message,
        other => panic!("expected a refusal, not {other:?}"),
    }
}

#[test]
fn eight_cards_take_turns_in_order_at_two_writes_a_swap() {
    let mut host = Host::started(reference_rig());
    let leases: Vec<_> = (0..8).map(|i| host.acquire(request(0, shared(card(i)))).id).collect();
    for turn in 0..24 {
        let writes = host.world.wire.writes;
        assert!(host.scheduler().has_rival(leases[turn % 8]));
        assert_eq!(next_slice(&mut host), [Seen::Turn(leases[(turn + 1) % 8])]);
        // A first turn may move BARs.
        assert!(turn < 8 || host.world.wire.writes - writes == 2, "turn {turn}");
    }
}

#[test]
fn shared_leases_that_fit_side_by_side_are_not_rivals() {
    let mut host = Host::started(reference_rig());
    let pair = host.acquire(request(0, shared(card(0)))).id;
    let single = host.acquire(request(1, shared(dies(&[4])))).id;
    assert_eq!(host.running(), [pair, single]);
    assert!(!host.scheduler().has_rival(pair) && !host.scheduler().has_rival(single));
}

#[test]
fn an_exclusive_request_waits_for_a_parked_lease_and_later_shared_ones_wait_for_it() {
    let mut host = Host::started(reference_rig());
    let [first, second] = [0, 1].map(|i| host.acquire(request(0, shared(card(i)))).id);
    assert_eq!(host.submit(waiting(2, card(2))), []);
    assert_eq!(host.submit(waiting(3, shared(card(3)))), []);
    assert_eq!(next_slice(&mut host), [Seen::Turn(second)]);
    assert_eq!(release(&mut host, second), [Seen::Turn(first)]);
    assert_eq!(release(&mut host, first), [Seen::Grant(ClientId(2), LeaseId(3))]);
    let granted = [Seen::Grant(ClientId(3), LeaseId(4)), Seen::Turn(LeaseId(4))];
    assert_eq!(release(&mut host, LeaseId(3)), granted);
}

#[test]
fn a_shared_request_waits_for_an_exclusive_lease_and_later_exclusive_ones_wait_for_it() {
    let mut host = Host::started(reference_rig());
    let holder = host.acquire(request(0, card(0))).id;
    assert_eq!(host.submit(waiting(1, shared(card(1)))), []);
    assert_eq!(host.submit(waiting(2, card(2))), []);
    let granted = [Seen::Grant(ClientId(1), LeaseId(2)), Seen::Turn(LeaseId(2))];
    assert_eq!(release(&mut host, holder), granted);
}

#[test]
fn an_exclusive_die_keeps_the_third_slot_while_cards_take_turns() {
    let mut host = Host::started(reference_rig());
    let [_, second] = [0, 1].map(|i| host.acquire(request(0, shared(card(i)))).id);
    let single = host.acquire(request(1, dies(&[15])));
    assert_eq!(places(&single), [(15, 48)]);
    assert_eq!(next_slice(&mut host), [Seen::Turn(second)]);
    assert!(!host.scheduler().has_rival(single.id));
}

#[test]
fn a_shared_card_joins_the_others_in_their_slots_wherever_it_was_before() {
    let mut host = Host::started(reference_rig());
    let mut high = Need::from(card(1));
    high.slot = Some(SlotIndex(1));
    let earlier = host.acquire(request(0, high)).id;
    release(&mut host, earlier);
    host.acquire(request(0, shared(card(0))));
    assert_eq!(places(&host.acquire(request(1, shared(card(1))))), [(2, 16), (3, 32)]);
}

#[test]
fn shared_single_dies_do_not_starve_a_shared_request_for_any_card() {
    let mut host = Host::started(configured(&format!("{OLD_BOARD}{K80}"), SHARED_DRIVER));
    let holder = host.acquire(request(0, shared(dies(&[0])))).id;
    assert_eq!(host.submit(waiting(1, shared(Want::Count(2)))), []);
    assert_eq!(host.submit(waiting(2, shared(dies(&[1])))), []);
    assert_eq!(release(&mut host, holder)[0], Seen::Grant(ClientId(1), LeaseId(2)));
}

#[test]
fn cards_on_a_riser_cannot_keep_a_lease_between_them_from_its_turn() {
    let rig = format!("address_bits = 37\nram = '8G'\n{P100}count = 4\nriser = 'a'\n{P100}");
    let (mut scheduler, now) =
        (Scheduler::new(configured(&rig, SHARED_DRIVER), LeaseId(0)), Default::default());
    let settle = |scheduler: &mut Scheduler| {
        Vec::from_iter(std::iter::from_fn(|| scheduler.next_action(now)))
    };
    for (index, slot) in [(0, 0), (1, 1), (2, 3), (3, 4), (4, 2)] {
        let mut need = shared(card(index));
        need.slot = Some(SlotIndex(slot));
        scheduler.request(Request::new(ClientId(0), Holder::default(), need), now).unwrap();
        settle(&mut scheduler);
    }
    scheduler.end_turn(LeaseId(0));
    assert_eq!(settle(&mut scheduler), []);
    scheduler.end_turn(LeaseId(1));
    assert!(settle(&mut scheduler).contains(&Action::Turn(LeaseId(4))));
}

#[test]
fn acs_redirect_refuses_a_shared_pair_but_not_a_single_die() {
    let layout = || configured(&format!("{OLD_BOARD}{K80}acs_redirect = true"), SHARED_DRIVER);
    let message = never_fits(layout(), shared(card(0)));
    assert!(message.starts_with("card 0 cannot be shared: ACS redirects"), "{message}");
    let message = never_fits(layout(), shared(Want::Count(2)));
    assert!(message.contains("no such dies can be shared"), "{message}");
    assert!(Host::started(layout()).acquire(request(0, shared(dies(&[1])))).mode.shared);
}

#[test]
fn what_cannot_be_shared_is_refused_with_the_reason() {
    let vfio = Need::new(card(0), Mode { access: Access::Vfio, shared: true });
    let rescan = format!("{SHARED_DRIVER}backend = 'rescan'");
    for (layout, need, words) in [
        (k80x8_with("8G", "1280M", DRIVER), shared(Want::Count(1)), "shared mode is off"),
        (k80x8_with("8G", "1280M", &rescan), shared(card(0)), "the rescan backend cannot park"),
        (k80x8_with("8G", "500M", SHARED_DRIVER), shared(card(7)), "no room below 4 GiB"),
        (reference_rig(), vfio, "a VFIO lease cannot be shared"),
        (reference_rig(), shared(Want::Count(4)), "at most 3 dies can be routed at once"),
    ] {
        let message = never_fits(layout, need);
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_shared_request_for_any_dies_is_not_passed_and_has_a_kept_lease_recalled() {
    let rig = format!("address_bits = 40\nram = '8G'\n{K80}count = 2");
    let mut host = Host::started(configured(&rig, "allow_shared = true"));
    host.acquire(request(1, shared(card(0))));
    let mut keep = request(2, dies(&[2]));
    keep.ask.kind = Kind::Kept;
    let kept = host.acquire(keep).id;
    host.submit(waiting(3, shared(Want::Count(2))));
    assert_eq!(Vec::from_iter(host.world.recalled.clone()), [kept]);
    assert_eq!(host.submit(waiting(4, shared(dies(&[3])))), []);
}
