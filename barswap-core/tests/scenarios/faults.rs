//! Faults that the engine must not have, each in its smallest form.

use std::time::Duration;

use barswap_core::lease::{ClientId, Event, Kind, Refusal};
use barswap_core::seating::{DieSelector, SeatRequest};
use barswap_protocol::{Access, DieIndex, LeaseId, Stage};

use crate::host::{Host, Seen};
use crate::rigs::{K80, OLD_BOARD, card, configured, dies, k80x8, layout, request, waiting};
use crate::wire::Countdown;

const SECOND: Duration = Duration::from_secs(1);
const M40_16G: &str = "[[card]]\nid = '10de:17fd'\nbig_bar = '16G'\n";

fn wide(cards: usize) -> Host {
    Host::started(layout(&format!(
        "address_bits = 39\nram = '8G'\n{K80}count = {cards}"
    )))
}

#[test]
fn a_hint_of_more_dies_than_may_be_idle_is_met_as_far_as_it_can_be() {
    let mut host = wide(9);
    host.run(Event::Prefetch(
        ClientId(0),
        (0..=16).map(DieIndex).collect(),
    ));
    host.settle();
    let mut idle: Vec<_> = host
        .engine
        .seating()
        .idle()
        .map(|seat| seat.die.0)
        .collect();
    idle.sort_unstable();
    assert_eq!((idle, host.engine.swaps()), (Vec::from_iter(0..16), 8));
}

#[test]
fn a_tick_makes_one_grant_and_no_other_event_makes_any() {
    let mut host = wide(16);
    for client in 0..100 {
        host.ask(waiting(
            client,
            DieSelector::Count(1 + usize::try_from(client).unwrap() % 3),
        ));
    }
    for grants in 0..10 {
        assert_eq!(host.engine.grants(), grants);
        host.tick();
    }
}

#[test]
fn a_request_that_does_not_wait_is_refused_though_the_queue_never_settles() {
    let mut host = Host::started(k80x8());
    host.acquire(request(0, card(0)));
    for client in 1..=30 {
        host.ask(waiting(client, DieSelector::Count(1)));
    }
    host.ask(request(31, card(0)));
    for lease in 2..=20 {
        host.tick();
        host.release(LeaseId(lease));
    }
    assert!(
        host.heard
            .iter()
            .any(|(client, answer)| client.0 == 31 && answer.is_err())
    );
}

#[test]
fn a_refused_request_neither_releases_nor_prefetches() {
    let mut host = Host::started(k80x8());
    let held = host
        .acquire(request(0, SeatRequest::new(card(0), Access::Raw)))
        .id;
    let writes = host.world.wire.writes;
    for (want, next) in [(card(8), 4), (DieSelector::Count(4), 4), (card(1), 16)] {
        let mut call = request(0, want);
        call.release = Some(held);
        call.next = Some(vec![DieIndex(next)]);
        assert!(host.refusal(call).is_some());
    }
    let mut busy = waiting(1, dies(&[0]));
    busy.wait = barswap_core::lease::Wait::For(SECOND);
    busy.next = Some(vec![DieIndex(4)]);
    host.submit(busy);
    assert!(matches!(
        host.wait(SECOND)[..],
        [Seen::Refuse(_, Refusal::Busy { .. })]
    ));
    assert_eq!(
        (host.engine.lease(held).stage(), host.world.wire.writes),
        (Stage::Active, writes)
    );
}

#[test]
fn a_journal_that_could_not_be_written_is_written_later() {
    let mut host = Host::started(k80x8());
    let mut call = request(0, card(1));
    call.kind = Kind::Reserved;
    let lease = host.acquire(call).id;
    host.world.trouble.failing_tasks = Countdown(0..1000);
    host.release(lease);
    host.wait(SECOND);
    assert_eq!(host.world.journal.1.len(), 1);
    host.world.trouble.failing_tasks = Countdown::default();
    host.wait(SECOND);
    assert_eq!(
        (host.world.journal.1.len(), host.engine.deadline()),
        (0, None)
    );
}

#[test]
fn a_die_that_failed_to_leave_its_old_seat_does_not_count_as_parked() {
    let rig = format!("{OLD_BOARD}{M40_16G}{K80}big_bar = '256M'");
    let mut host = Host::started(configured(&rig, "resident = [0]"));
    host.run(Event::Prefetch(ClientId(0), vec![DieIndex(2)]));
    host.settle();

    // The route fails, and so do the repair and the parking that follow it.
    host.world.wire.failing = Countdown(0..3);
    host.submit(request(0, card(1)));
    assert!(host.engine.lease(LeaseId(1)).quarantine().is_some());
    host.wait(SECOND);
    assert_eq!(host.engine.leases().count(), 0);
}
