//! Dies that are never parked. The host's checker holds them to that after every write.

use barswap_core::layout::Hindrance;
use barswap_core::lease::Refusal;
use barswap_protocol::size::GIB;
use barswap_protocol::{CardIndex, DieIndex};

use crate::host::Host;
use crate::rigs::{DRIVER, M40, card, configured, dies, k80x8_with, places, request};

#[test]
fn one_m40_is_routed_from_the_start_and_a_lease_only_keeps_others_off() {
    let rig = format!("address_bits = 36\nram = '16G'\nhigh_window = false\n{M40}");
    let layout = configured(
        &rig,
        &format!("{DRIVER}resident = true\nallow_undeclared_space = true"),
    );
    assert_eq!(layout.residents()[0].slots.start(), 32 * GIB);
    let mut host = Host::started(layout);
    let lease = host.acquire(request(0, card(0)));
    assert!(matches!(
        host.refusal(request(1, card(0))),
        Some(Refusal::Busy { .. })
    ));
    host.release(lease.id);
    host.stop();
}

#[test]
fn the_other_slots_go_on_swapping() {
    let mut host = Host::started(k80x8_with(
        "8G",
        "1280M",
        &format!("{DRIVER}resident = [4]"),
    ));
    for index in [0, 3, 7, 1] {
        let lease = host.acquire(request(0, card(index)));
        assert_eq!(places(&lease), [(2 * index, 32), (2 * index + 1, 48)]);
        host.release(lease.id);
    }
    assert_eq!(
        places(&host.acquire(request(0, card(2)))),
        [(4, 16), (5, 32)]
    );
    host.release_all();
    let refusal = host.refusal(request(0, dies(&[0, 1, 2])));
    assert!(
        matches!(&refusal, Some(Refusal::NeverFits(m)) if m.contains("`resident` keeps die 4")),
        "{refusal:?}"
    );
}

#[test]
fn a_list_that_cannot_be_followed_says_what_would_fit() {
    for (resident, words) in [
        ("true", "`resident = [0, 1, 2]` would"),
        ("[6, 7, 8, 9]", "`resident = [6, 7, 8]` would"),
        ("[16]", "names die 16, but this machine has 16 dies"),
    ] {
        let layout = k80x8_with("8G", "1280M", &format!("{DRIVER}resident = {resident}"));
        let message = layout.check_usable().unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    let full = k80x8_with("8G", "1280M", "resident = [0, 1, 2]");
    assert_eq!(
        full.hindrance(DieIndex(3)),
        Some(&Hindrance::ResidentsInTheWay)
    );
}

#[test]
fn a_lease_on_a_resident_die_and_its_siblings_ends_though_their_card_has_gone() {
    let rig =
        "address_bits = 37\nram = '8G'\n[[card]]\nid = '10de:13bd'\nbig_bar = '16G'\ncount = 2";
    let mut host = Host::started(configured(rig, "resident = [0]"));
    let lease = host.acquire(request(0, dies(&[0, 1])));
    // This one holds the gate open across die 1.
    host.acquire(request(1, dies(&[2])));
    host.world.remove_card(CardIndex(0));
    host.release(lease.id);
    assert!(host.engine.get(lease.id).is_none());
}
