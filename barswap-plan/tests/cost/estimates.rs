//! How estimates answer to a workload, and which split they recommend.

use barswap_plan::cost::{Workload, all_reduce, estimate, recommend};
use barswap_plan::rig::Rig;
use barswap_plan::settings::SplitMode::{self, Layer, Tensor};
use barswap_protocol::DieIndex;
use proptest::prelude::*;

use crate::support::{dense_stage, dense_workload, *};

const GB: u64 = 1_000_000_000;

fn recommended(rig: &Rig, workload: &Workload) -> (SplitMode, String) {
    recommend(
        &estimate(rig, workload, Layer),
        &estimate(rig, workload, Tensor),
    )
}

#[test]
fn loading_goes_at_the_pace_of_the_riser_or_the_disk() {
    let load = |rig: &Rig| estimate(rig, &DENSE_16GB.on(&[0, 1]), Layer).load_s;
    assert_near(load(&built_in("k80x8")), 40.0);
    assert_near(
        load(&amended(&built_in("k80x8"), "measured.disk = '100MB/s'")),
        160.0,
    );
    assert_near(load(&built_in("dgx1")), 8.0);
}

#[test]
fn the_cache_is_read_like_weights() {
    let rig = built_in("k80x8");
    let mut workload = DENSE_16GB.on(&[0, 1]);
    let token = |workload: &Workload| 1.0 / estimate(&rig, workload, Layer).decode_tokens_per_s;
    let empty = token(&workload);
    workload.stages[1].work.cache_bytes = GB;
    assert_near(
        token(&workload) - empty,
        1e9 / rig.dies()[1].gpu.decode_bandwidth,
    );
}

#[test]
fn a_batch_reads_all_the_experts_and_a_token_only_its_own() {
    let rig = built_in("dgx1");
    let mut dense = model("active part", 24, 2048, 1000, 100).on(&[0]);
    dense.stages[0].work.weights = 15 * GB;
    let mut moe = dense.clone();
    moe.is_moe = true;
    let [dense, moe] = [dense, moe].map(|workload| estimate(&rig, &workload, Layer));
    assert_eq!(moe.decode_tokens_per_s, dense.decode_tokens_per_s);
    assert!(moe.prefill_tokens_per_s < dense.prefill_tokens_per_s / 4.0);
}

#[test]
fn embeddings_on_the_host_cost_nothing_but_layers_there_do() {
    let rig = built_in("rtx3060x2-x1");
    let alone = Q5_31B.on(&[0, 1]);
    let with = |stage| {
        let mut workload = alone.clone();
        workload.stages.insert(0, stage);
        workload
    };
    let mut embeddings = dense_stage(None, 0, GB, 0);
    embeddings.work.read_bytes = 0;
    for split in [Layer, Tensor] {
        let [before, after] = [&alone, &with(embeddings)].map(|w| estimate(&rig, w, split));
        assert_eq!(after.typical_request_s(), before.typical_request_s());
        assert_eq!(after.obstacle, None);
    }
    let spilled = with(dense_stage(None, 6, 2 * GB, 3 * GB));
    let [before, after] = [&alone, &spilled].map(|w| estimate(&rig, w, Layer));
    assert_near(
        1.0 / after.decode_tokens_per_s - 1.0 / before.decode_tokens_per_s,
        0.1008,
    );
    assert_eq!(
        after.notes,
        ["the CPU is assumed to read weights at 20 GB/s"]
    );
    assert!(
        recommended(&rig, &spilled)
            .1
            .contains("needs every layer on a GPU")
    );
}

#[test]
fn swaps_are_added_to_each_token() {
    let mut workload = DENSE_16GB.on(&[0, 1, 2, 3]);
    workload.swaps_per_pass = 2;
    let rig = built_in("k80x8");
    assert!(estimate(&rig, &workload, Layer).notes[0].contains("2.5 ms is from an emulator"));
    let slow = estimate(&amended(&rig, "measured.swap = '350ms'"), &workload, Layer);
    let unswapped = estimate(&rig, &DENSE_16GB.on(&[0, 1, 2, 3]), Layer);
    assert_near(
        1.0 / slow.decode_tokens_per_s - 1.0 / unswapped.decode_tokens_per_s,
        0.7,
    );
    assert_eq!(slow.notes, [""; 0]);
    let tensor = estimate(&rig, &workload, Tensor);
    assert_near(tensor.exposed_swap_s, 128.0 * 5e-3);
    assert_eq!(
        tensor.obstacle.unwrap(),
        "would swap its dies at every layer"
    );
}

#[test]
fn a_generation_without_published_speeds_is_a_guess_until_its_owner_measures_both() {
    let on = |rig: &Rig| estimate(rig, &DENSE_16GB.on(&[0]), Layer);
    let rig = rtx5060ti_pair();
    assert!(on(&rig).is_guess);
    assert!(on(&rig).notes[0].ends_with("is a guess"));
    let rig = amended(
        &rig,
        "gpu = [{ id = '10de:2d04', decode_bandwidth = '300GB/s' }]",
    );
    assert!(on(&rig).is_guess);
    let rig = amended(&rig, "gpu = [{ id = '10de:2d04', prefill_tflops = 40 }]");
    assert!(!on(&rig).is_guess);
    assert_eq!(on(&rig).notes, [""; 0]);
}

#[test]
fn a_model_unlike_the_fitted_ones_is_a_guess() {
    let rig = built_in("k80x8");
    let of_bits = |bits: u64| model("8B", 32, 4096, bits * 1000, 8000).on(&[0]);
    let is_guess = |workload| estimate(&rig, &workload, Layer).is_guess;
    assert_eq!(
        [3, 4, 8, 16].map(of_bits).map(is_guess),
        [true, false, false, true]
    );
    assert!(is_guess(Workload {
        is_moe: true,
        ..of_bits(4)
    }));
}

#[test]
fn dies_that_relay_over_one_riser_share_it() {
    let rig = amended(&built_in("k80x8"), "measured.peer_to_peer = false");
    let time = |dies: [usize; 2]| all_reduce(&rig, &dies.map(DieIndex), GB);
    assert_near(time([0, 1]), 2.0 * time([0, 2]));
}

#[test]
fn a_tensor_split_evens_out_uneven_stages() {
    let rig = built_in("dgx1");
    let stage = |die, blocks, gigabytes| {
        dense_stage(
            Some(DieIndex(die)),
            blocks,
            gigabytes * GB,
            2 * gigabytes * GB,
        )
    };
    let uneven = dense_workload(vec![stage(0, 48, 12), stage(1, 16, 4)], 5120, 512);
    assert_eq!(
        estimate(&rig, &uneven, Tensor),
        estimate(&rig, &DENSE_16GB.on(&[0, 1]), Tensor)
    );
}

#[test]
fn nvlink_earns_a_tensor_split_and_the_reason_has_the_numbers() {
    let (rig, workload) = (built_in("dgx1"), IQ3_71B.on(&[0, 1, 2, 3]));
    let (split, reason) = recommended(&rig, &workload);
    assert_eq!(split, Tensor);
    for estimate in [Layer, Tensor].map(|split| estimate(&rig, &workload, split)) {
        assert!(
            reason.contains(&format!("{:.1} s", estimate.typical_request_s())),
            "{reason}"
        );
        assert!(estimate.notes[0].contains("V100"), "{:?}", estimate.notes);
    }
}

#[test]
fn a_riser_does_not_earn_a_tensor_split() {
    assert_eq!(
        recommended(&built_in("rtx3060x2-x1"), &Q5_31B.on(&[0, 1])).0,
        Layer
    );
}

#[test]
fn a_k80_keeps_the_layer_split_since_the_other_needs_flash_attention() {
    let (split, reason) = recommended(&built_in("k80x8"), &DENSE_16GB.on(&[0, 1]));
    assert_eq!(split, Layer);
    assert!(
        reason.ends_with("needs flash attention, which is slow on Tesla K80."),
        "{reason}"
    );
}

proptest! {
    #[test]
    fn any_workload_has_finite_figures(
        stages in prop::collection::vec(
            (prop::option::of(0..16usize), any::<usize>(), any::<u64>(), any::<u64>()), 0..6),
        hidden in prop_oneof![Just(0), any::<u64>()],
        ubatch in prop_oneof![0..4096u32, any::<u32>()],
        is_moe: bool,
        swaps in 0..4usize,
    ) {
        let stages = stages.into_iter().map(|(die, blocks, weights, parameters)| {
            dense_stage(die.map(DieIndex), blocks, weights, parameters)
        });
        let mut workload = dense_workload(stages.collect(), hidden, ubatch);
        (workload.is_moe, workload.swaps_per_pass) = (is_moe, swaps);
        let rig = built_in("k80x8");
        for e in [Layer, Tensor].map(|split| estimate(&rig, &workload, split)) {
            let figures = [e.load_s, e.typical_request_s(), e.swap_s, e.link_bytes_per_s];
            prop_assert!(figures.iter().all(|x| x.is_finite() && *x >= 0.0), "{e:?}");
        }
    }
}
