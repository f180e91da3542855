//! Published figures that the model must reproduce, and some that it must not believe.

use barswap_plan::cost::{all_reduce, estimate, estimate_for_prompt};
use barswap_plan::rig::Rig;
use barswap_plan::settings::SplitMode::{Layer, Tensor};
use barswap_protocol::DieIndex;

use crate::support::*;

const KB: u64 = 1000;
const MB: u64 = 1000 * KB;

/// Returns a rig of two dies with one link between them.
fn linked(rate: &str, latency: &str) -> Rig {
    server(&format!(
        "{A100}count = 2\n[[nvlink]]\npairs = [[0, 1]]\nrate = '{rate}'\nlatency = '{latency}'"
    ))
}

fn switched(links: usize) -> Rig {
    server(&format!("{A100}count = 8\n[nvswitch]\nlinks = {links}"))
}

#[test]
fn a_pcie_link_carries_its_rate_times_its_lanes_less_line_coding() {
    assert_near(route(&built_in("rtx3060x2-x1"), 0, 1).ceiling, 985e6);
    assert_near(route(&built_in("k80x8"), 0, 1).ceiling, 15.75e9);
    assert_near(route(&built_in("l40s-2-2-4"), 0, 3).ceiling, 31.5e9);
}

#[test]
fn a_riser_delivers_four_fifths_of_gen2_x1() {
    let across = route(&built_in("k80x8"), 0, 2);
    assert_eq!((across.ceiling, across.bandwidth), (0.5e9, 0.4e9));
}

#[test]
fn a_large_copy_takes_its_size_over_the_bandwidth() {
    let same_card = |rate| {
        route(
            &amended(
                &built_in("k80x8"),
                &format!("measured.same_card = '{rate}'"),
            ),
            0,
            1,
        )
    };
    assert_near(same_card("15.75GB/s").time(1500 * MB), 95e-3);
    let slower = same_card("15GB/s");
    assert_near(slower.time(MB) - slower.latency, 0.0667e-3);
}

#[test]
fn ten_kilobytes_are_in_flight_at_20_gb_s_and_500_ns() {
    let link = route(&linked("20GB/s", "500ns"), 0, 1);
    assert_near(link.time(10 * KB), 2.0 * link.time(0));
}

#[test]
fn a_copy_takes_the_latency_plus_size_over_bandwidth() {
    let (slow, fast) = (linked("32GB/s", "2us"), linked("40GB/s", "0.5us"));
    for (rig, bytes, nanoseconds) in [
        (&slow, 4 * KB, 2125.0),
        (&fast, 4 * KB, 600.0),
        (&slow, 4 * MB, 127_000.0),
        (&fast, 4 * MB, 100_500.0),
    ] {
        assert_eq!((route(rig, 0, 1).time(bytes) * 1e9).round(), nanoseconds);
    }
}

#[test]
fn nvlink_on_an_a100_and_an_a800_is_12_and_8_times_a_200_gigabit_network() {
    let network = built_in("l40s-2-2-4")
        .network_route(DieIndex(0), DieIndex(2))
        .unwrap();
    assert_eq!(network.bandwidth, 25e9);
    let times = |links| route(&switched(links), 0, 7).bandwidth / network.bandwidth;
    assert_eq!([times(12), times(8)], [12.0, 8.0]);
}

#[test]
fn nvlink_2_3_and_4_carry_25_gb_s_a_link() {
    let rates = [6, 12, 18].map(|links| route(&switched(links), 0, 1).bandwidth);
    assert_eq!(rates, [150e9, 300e9, 450e9]);
}

#[test]
fn a_tensor_split_of_a_70b_model_sends_108_mb_a_second() {
    let tensor = estimate(&rtx5060ti_pair(), &IQ3_71B.on(&[0, 1]), Tensor);
    assert_near(
        tensor.link_bytes_per_s / tensor.decode_tokens_per_s * 20.7,
        108.5e6,
    );
    assert!(
        (90e6..110e6).contains(&tensor.link_bytes_per_s),
        "{tensor:?}"
    );
}

#[test]
fn over_pcie_a_tensor_split_decodes_faster_and_prefills_slower() {
    let x1 = built_in("rtx3060x2-x1");
    for (rig, model, prompt, decode, prefill) in [
        (&x1, Q5_31B, 512, 0.43, -0.41),
        (&x1, Q5_31B, 7600, 0.43, -0.37),
        (&rtx5060ti_pair(), IQ3_71B, 2048, 0.77, -0.215),
    ] {
        let [layer, tensor] = [Layer, Tensor]
            .map(|split| estimate_for_prompt(rig, &model.on(&[0, 1]), split, prompt));
        for (gain, published) in [
            (
                tensor.decode_tokens_per_s / layer.decode_tokens_per_s - 1.0,
                decode,
            ),
            (
                tensor.prefill_tokens_per_s / layer.prefill_tokens_per_s - 1.0,
                prefill,
            ),
        ] {
            assert!(
                (0.5..2.0).contains(&(gain / published)),
                "{gain} against {published}"
            );
        }
    }
}

#[test]
fn crossing_cards_costs_a_token_0_8_ms_unless_the_owner_measured_otherwise() {
    let lost = |rig: &Rig| {
        let token = |dies| 1.0 / estimate(rig, &DENSE_16GB.on(dies), Layer).decode_tokens_per_s;
        token(&[0, 2]) - token(&[0, 1])
    };
    let rig = built_in("k80x8");
    assert_near(lost(&rig), 0.8e-3);
    assert_near(lost(&amended(&rig, "measured.hop = '3ms'")), 3e-3);
}

#[test]
fn a_rate_of_77_88_gb_s_between_a_k80s_dies_is_capped_and_warned_of() {
    let rig = amended(&built_in("k80x8"), "measured.same_card = '77.88 GB/s'");
    assert_warns(&rig, &["77.88 GB/s", "Gen3 x16", "15.75 GB/s"]);
    assert_near(route(&rig, 0, 1).bandwidth, 15.75e9);
    assert_eq!(
        (route(&rig, 0, 1).bandwidth / route(&rig, 0, 2).bandwidth).round(),
        39.0
    );
}

#[test]
fn a_16_gb_dense_model_decodes_3_to_5_tokens_a_second_and_not_the_peaks_15() {
    let (rig, workload) = (built_in("k80x8"), DENSE_16GB.on(&[0, 1]));
    let rate = estimate(&rig, &workload, Layer).decode_tokens_per_s;
    assert!((3.0..5.0).contains(&rate), "{rate}");
    let peak = "gpu = [{ id = '10de:102d', decode_bandwidth = '240GB/s', block_overhead = '0s' }]";
    assert_near(
        estimate(&amended(&rig, peak), &workload, Layer).decode_tokens_per_s,
        15.0,
    );
}

#[test]
fn in_decode_neither_a_swap_nor_a_hop_hides_under_compute() {
    let rig = built_in("k80x8");
    let mut workload = DENSE_16GB.on(&[0, 2]);
    let routed = estimate(&rig, &workload, Layer);
    workload.swaps_per_pass = 2;
    let swapped = estimate(&rig, &workload, Layer);
    assert_eq!((swapped.swap_s, swapped.exposed_swap_s), (5e-3, 5e-3));
    assert_near(
        1.0 / swapped.decode_tokens_per_s - 1.0 / routed.decode_tokens_per_s,
        5e-3,
    );

    let slow_hop = estimate(&amended(&rig, "measured.hop = '10.8ms'"), &workload, Layer);
    assert_near(
        1.0 / slow_hop.decode_tokens_per_s - 1.0 / swapped.decode_tokens_per_s,
        10e-3,
    );
}

#[test]
fn in_prefill_a_hop_hides_after_the_first_batch_unless_dies_are_swapped() {
    let rig = built_in("k80x8");
    let slow = amended(&rig, "[measured]\nhop = '1s'");
    for (swaps, exposed) in [(0, 1.0), (2, 10.0)] {
        let mut workload = DENSE_16GB.on(&[0, 2]);
        workload.swaps_per_pass = swaps;
        let seconds =
            |rig| 5120.0 / estimate_for_prompt(rig, &workload, Layer, 5120).prefill_tokens_per_s;
        let usual_hop = route(&rig, 0, 2).time(512 * 5120 * 4);
        assert_near(seconds(&slow) - seconds(&rig), exposed * (1.0 - usual_hop));
    }
}

#[test]
fn a_ring_all_reduce_of_1_5_gb_over_8_gpus_takes_131_ms_at_20_gb_s() {
    let rig = amended(&switched(1), "measured.nvlink = '20GB/s'");
    let dies: Vec<_> = (0..8).map(DieIndex).collect();
    assert_near(all_reduce(&rig, &dies, 1500 * MB), 131e-3);
}
