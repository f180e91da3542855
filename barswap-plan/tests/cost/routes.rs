//! Which way a copy goes.

use barswap_plan::rig::RouteKind;
use barswap_protocol::{CardIndex, DieIndex};

use crate::support::*;

#[test]
fn only_the_dies_of_one_card_are_peers_on_the_reference_rig() {
    let rig = built_in("k80x8");
    assert_eq!(
        (rig.dies().len(), rig.hosts(), rig.ram()),
        (16, 1, Some(8 << 30))
    );
    let gpu = &rig.dies()[15].gpu;
    assert_eq!((gpu.memory >> 20, gpu.flash_attention), (11441, false));
    for (a, b) in (0..16).flat_map(|a| (0..16).map(move |b| (a, b))) {
        assert_eq!(route(&rig, a, b).is_peer(), a / 2 == b / 2, "{a} and {b}");
    }
    assert_eq!(
        route(&rig, 4, 5).to_string(),
        "the card's switch (Gen3 x16) at 12.6 GB/s"
    );
}

#[test]
fn built_in_rigs_raise_no_warnings_and_their_routes_are_the_same_both_ways() {
    for rig in barswap_core::rig::Rig::built_in().map(built_in) {
        assert_eq!(rig.warnings(), [""; 0], "{}", rig.name());
        for (a, b) in (0..rig.dies().len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            assert_eq!(route(&rig, a, b), route(&rig, b, a));
        }
    }
}

#[test]
fn acs_sends_a_cards_own_traffic_over_its_riser() {
    let rig = server(&format!("{K80}{RISER}acs_redirect = true\n{K80}{RISER}"));
    assert_eq!(
        route(&rig, 0, 1).to_string(),
        "the host (Gen2 x1) at 400 MB/s"
    );
    assert!(route(&rig, 2, 3).is_peer());
    let redirects =
        [(0, 1), (2, 3), (0, 2)].map(|(a, b)| rig.acs_redirects(DieIndex(a), DieIndex(b)));
    assert_eq!(redirects, [Some(true), Some(false), Some(false)]);
}

#[test]
fn a_dgx1_has_six_links_a_gpu_and_needs_at_most_two_hops() {
    let rig = built_in("dgx1");
    for a in 0..8 {
        let others = (0..8).filter(|&b| b != a).map(|b| route(&rig, a, b));
        let (direct, relayed): (Vec<_>, Vec<_>) =
            others.partition(|route| route.kind == RouteKind::NvLink { hops: 1 });
        assert_eq!(
            direct.iter().map(|route| route.bandwidth).sum::<f64>(),
            6.0 * 25e9
        );
        let relayed: Vec<_> = relayed
            .iter()
            .map(|route| (route.kind, route.latency))
            .collect();
        assert_eq!(relayed, [(RouteKind::NvLink { hops: 2 }, 1e-6); 3]);
    }
    // Through die 4 both hops have two links, and through die 3 only one has.
    assert_eq!(route(&rig, 0, 7).to_string(), "NVLink (2 hops) at 50 GB/s");
}

#[test]
fn dies_that_nvlink_does_not_join_go_through_the_host() {
    let rig = server(&format!(
        "{A100}count = 4\n[[nvlink]]\nlinks = 12\npairs = [[0, 1], [2, 3]]"
    ));
    assert_eq!(route(&rig, 3, 2).to_string(), "NVLink at 300 GB/s");
    assert_eq!(
        route(&rig, 1, 2).to_string(),
        "the host (Gen3 x16) at 12.6 GB/s"
    );
}

#[test]
fn the_link_between_sockets_limits_only_what_crosses_it() {
    // The riser takes the first and third entries together, so dies are not in the file's order.
    let rig = server(&format!(
        "sockets = 2\nsocket_rate = '5GB/s'\n\
         {A100}riser = 'a'\n{A100}socket = 1\n{A100}riser = 'a'"
    ));
    assert_eq!(
        route(&rig, 0, 1).to_string(),
        "the host (Gen3 x16) at 12.6 GB/s"
    );
    assert_eq!(
        route(&rig, 1, 2).to_string(),
        "the host (Gen3 x16, across CPU sockets) at 5 GB/s"
    );
}

#[test]
fn later_hosts_follow_on_and_are_reached_by_the_nearest_nic() {
    let nic = "[[nic]]\nprotocol = 'InfiniBand'\nrate = '200 Gbps'\n";
    let rig = server(&format!(
        "hosts = 3\nsockets = 2\nsocket_rate = '5GB/s'\n\
         {A100}{GEN4}{A100}{GEN4}socket = 1\n{K80}{RISER}{nic}{nic}socket = 1"
    ));
    let die = &rig.dies()[11];
    assert_eq!(
        (rig.dies().len(), die.host, die.card),
        (12, 2, CardIndex(8))
    );
    assert_eq!(route(&rig, 0, 5).to_string(), "InfiniBand at 25 GB/s");
    assert_eq!(route(&rig, 0, 11).to_string(), "InfiniBand at 400 MB/s");
    assert!(route(&rig, 10, 11).is_peer() && !route(&rig, 2, 7).is_peer());
    assert_eq!(
        rig.network_route(DieIndex(0), DieIndex(1)),
        Some(route(&rig, 0, 5))
    );
}

#[test]
fn the_fastest_of_three_kinds_of_network_is_taken() {
    let nics = [("ethernet", 1), ("roce", 10), ("infiniband", 100)].map(|(protocol, rate)| {
        format!("[[nic]]\nprotocol = '{protocol}'\nrate = '{rate} Gbps'\n")
    });
    let rig = server(&format!("hosts = 2\n{A100}{GEN4}{}", nics.concat()));
    assert_eq!(route(&rig, 0, 1).to_string(), "InfiniBand at 12.5 GB/s");
}

#[test]
fn a_link_is_no_faster_than_its_gpu() {
    let rig = server(&format!("[[card]]\nid = '10de:1b38'\n{GEN4}"));
    assert_eq!(
        rig.host_route(DieIndex(0)).to_string(),
        "PCIe (Gen3 x16) at 12.6 GB/s"
    );
}

#[test]
fn a_rig_with_no_dies_or_too_many_is_refused() {
    let error = |rest: &str| try_server(rest).unwrap_err().to_string();
    assert!(error("card = []").contains("has no GPU"));
    let nic = "[[nic]]\nprotocol = 'roce'\nrate = '10Gb/s'";
    assert!(error(&format!("hosts = 64\n{K80}count = 9\n{nic}")).contains("has 1152 dies"));
}
