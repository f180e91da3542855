//! Which dies a model gets, and what the plan says when it cannot have them.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::collections::BTreeSet;

use barswap_core::config::Config;
use barswap_plan::model::Model;
use barswap_plan::rig::{Remote, Rig};
use barswap_plan::settings::{CacheType, SplitMode};
use barswap_plan::{Instance, Launch, Plan, PlanError, Planner, Request};
use barswap_protocol::CardIndex;
use proptest::prelude::*;

const GB: u64 = 1_000_000_000;

fn built_in(name: &str) -> Rig {
    Rig::load(name.as_ref(), &Config::default()).unwrap()
}

fn rig_file(text: &str) -> Rig {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Rig::load(file.path(), &Config::default()).unwrap()
}

fn plan(rig: &Rig, bytes: u64, change: impl FnOnce(&mut Request)) -> Result<Plan, PlanError> {
    let mut request = Request::default();
    change(&mut request);
    Planner::new(rig, &[], Launch::default()).plan(&Model::of_size(bytes, 62).unwrap(), &request)
}

fn dies(instance: &Instance) -> Vec<usize> {
    instance.dies.iter().map(|die| die.index.0).collect()
}

fn flag<'a>(instance: &'a Instance, name: &str) -> Option<&'a str> {
    Some(&instance.args[instance.args.iter().position(|arg| arg == name)? + 1])
}

/// Returns the number after the flag that a remedy with these words begins with.
fn remedy(remedies: &[String], flag: &str, words: &str) -> u32 {
    let rest = remedies
        .iter()
        .filter(|line| line.contains(words))
        .find_map(|line| line.strip_prefix(flag));
    let rest = rest.unwrap_or_else(|| panic!("{remedies:?}"));
    rest.trim()
        .split([',', ' '])
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn a_large_rig_is_not_counted_and_seats_instances_as_the_scheduler_would() {
    let rig = rig_file(
        "address_bits = 46\nram = '8G'\nlow_window = '3G'\n[[card]]\nid = '10de:102d'\ncount = 24",
    );
    let apart = plan(&rig, GB, |request| request.instances = 24).unwrap();
    assert!(!apart.notes.concat().contains("Only") && apart.at_once.is_none());
    // Some of these share a card, and would find the slot beside their sibling taken.
    let crowded = plan(&rig, GB, |request| request.instances = 40).unwrap();
    assert!(crowded.notes.concat().contains("Only 39 of the 40"));
}

#[test]
fn one_die_comes_first_then_one_card_and_then_one_boundary() {
    let rig = built_in("k80x8");
    let placed = |bytes| dies(&plan(&rig, bytes, |_| {}).unwrap().first);
    assert_eq!(placed(5 * GB), [0]);
    assert_eq!(placed(16 * GB), [0, 1]);
    assert_eq!(placed(26 * GB), [0, 1, 2]);
}

#[test]
fn a_smaller_batch_is_taken_to_save_a_die_and_for_nothing_less() {
    let rig = built_in("k80x8");
    let shape = |context, ubatch| {
        let first = plan(&rig, 5 * GB, |r| {
            (r.context, r.ubatch) = (Some(context), ubatch)
        });
        let first = first.unwrap().first;
        (first.dies.len(), first.settings.ubatch)
    };
    assert_eq!(shape(8192, None), (1, 512));
    let tight = (8..128)
        .map(|k| k << 10)
        .find(|&context| shape(context, Some(512)).0 == 2)
        .unwrap();
    assert_eq!(shape(tight, None), (1, 256));
}

#[test]
fn eight_instances_get_a_card_each_and_need_paging() {
    let rig = built_in("k80x8");
    for (bytes, fit, exclusive) in [(16 * GB, 8, 1), (5 * GB, 16, 3)] {
        let plan = plan(&rig, bytes, |request| request.instances = 8).unwrap();
        let cards: Vec<_> = plan.instances.iter().map(|i| i.dies[0].card.0).collect();
        assert_eq!(cards, [0, 1, 2, 3, 4, 5, 6, 7]);
        assert!(plan.instances.iter().all(|i| i.shared));
        let ports: BTreeSet<_> = plan.instances.iter().map(|i| flag(i, "--port")).collect();
        assert_eq!(ports.len(), 8);
        let cache: u64 = flag(&plan.first, "--cache-ram").unwrap().parse().unwrap();
        assert!(
            (1..512).contains(&cache),
            "8 caches of {cache} MiB in 8 GiB of RAM"
        );
        let at_once = plan.at_once.unwrap();
        assert_eq!(
            (at_once.fit, at_once.exclusive, at_once.shared),
            (fit, exclusive, fit)
        );
        assert!(!plan.runs && plan.refusal.unwrap().contains("setup --paging"));
    }
    let three = plan(&rig, 5 * GB, |request| request.instances = 3).unwrap();
    assert!(three.instances.iter().all(|instance| !instance.shared));
}

#[test]
fn overflow_fills_the_sibling_then_host_ram_and_no_other_card() {
    let on_one_card = |request: &mut Request| request.cards = vec![CardIndex(3)];
    let first = plan(&built_in("k80x8"), 23 * GB, on_one_card)
        .unwrap()
        .first;
    assert_eq!(dies(&first), [6, 7]);
    assert!(
        (1..12).contains(&first.host.layers),
        "{}",
        first.host.layers
    );
    assert_eq!(
        flag(&first, "-ngl"),
        Some((63 - first.host.layers).to_string().as_str())
    );
    let too_much = plan(&built_in("k80x8"), 40 * GB, on_one_card).unwrap_err();
    assert!(
        matches!(too_much, PlanError::NothingFits { .. }),
        "{too_much}"
    );
}

#[test]
fn four_dies_are_paged_under_one_llama_server() {
    let rig = built_in("k80x8");
    let four = plan(&rig, 28 * GB, |request| request.context = Some(32 << 10)).unwrap();
    assert!(
        !four.runs && four.verdict.contains("paging is off"),
        "{}",
        four.verdict
    );
    assert!(four.notes.iter().any(|note| note.contains("selftest")));
    let first = &four.first;
    assert!(first.rpc_servers.is_empty() && !first.env.contains_key("GGML_CUDA_P2P"));
    assert_eq!(flag(first, "-dev"), Some("CUDA0,CUDA1,CUDA2,CUDA3"));
    assert!(
        first
            .command
            .as_ref()
            .unwrap()
            .starts_with("barswap run --die 0,1,2,3 -- ")
    );
    let estimate = first.estimate().unwrap();
    assert_eq!((estimate.hops, estimate.swaps), (3, 2));

    let largest = remedy(&four.without_sharing, "--ctx", "every layer on a die");
    let is_shared = |context| {
        plan(&rig, 28 * GB, |r| r.context = Some(context))
            .unwrap()
            .first
            .shared
    };
    assert_eq!([largest, largest + 256].map(is_shared), [false, true]);
}

#[test]
fn the_limit_that_was_hit_is_named() {
    let rig = built_in("k80x8");
    type Change = fn(&mut Request);
    let cases: [(u64, Change, &str); 5] = [
        (200, |_| {}, "on 15 dies"),
        (200, |_| {}, "the most that llama.cpp takes"),
        (
            60,
            |r| r.max_dies = Some(3),
            "on 3 dies (33.52 GiB), even with overflow into 8 GiB of RAM. That is all that --max-dies",
        ),
        (
            60,
            |r| r.cards = vec![CardIndex(1), CardIndex(5)],
            "all that --card and --die leave",
        ),
        (
            5,
            |r| r.instances = 17,
            "17 instances need a die each, and the rig has 16",
        ),
    ];
    for (gigabytes, change, words) in cases {
        let error = plan(&rig, gigabytes * GB, change).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn several_hosts_are_crossed_once_each_and_each_is_told_what_to_run() {
    let host = "address_bits = 36\nram = '8G'\ncard = [{ id = '10de:102d', count = 2 }]\n";
    let rig = rig_file(&format!(
        "{host}hosts = 3\nnic = [{{ protocol = 'ethernet', rate = '1Gb/s' }}]"
    ));
    let hosts = |instance: &Instance| {
        let mut hosts: Vec<_> = instance.dies.iter().map(|die| die.host).collect();
        hosts.dedup();
        hosts
    };
    assert_eq!(hosts(&plan(&rig, 30 * GB, |_| {}).unwrap().first), [0]);
    let first = plan(&rig, 100 * GB, |_| {}).unwrap().first;
    assert_eq!((hosts(&first).len(), first.workers.len()), (3, 2));
    for worker in &first.workers {
        let address = format!("HOST{}:50052", worker.host);
        assert!(
            worker.command.starts_with("barswap serve --worker --die 0"),
            "{worker:?}"
        );
        assert!(worker.command.contains(&address) && first.argv.join(" ").contains(&address));
    }

    let remote = |address: &str| Remote {
        address: address.to_owned(),
        memory: vec![11 << 30; 2],
    };
    let rig = rig_file(host)
        .with_remotes(&["a:1", "b:1", "a:2"].map(remote))
        .unwrap();
    let first = plan(&rig, 80 * GB, |_| {}).unwrap().first;
    assert_eq!(hosts(&first).len(), 3, "{:?}", first.rpc_servers);
    // The logits are far larger than what goes from layer to layer.
    assert_eq!(first.dies.last().unwrap().host, 0);
}

#[test]
fn just_past_the_largest_context_a_smaller_batch_or_a_quantised_cache_is_offered() {
    let rig = rig_file("address_bits = 36\nram = '1G'\n[[card]]\nid = '10de:102d'");
    let at = |context| plan(&rig, 16 * GB, |request| request.context = Some(context));
    let remedies = |context| match at(context) {
        Err(PlanError::NothingFits { remedies, .. }) => remedies,
        other => panic!("{other:?}"),
    };
    let largest = remedy(&remedies(1 << 20), "--ctx", "");
    assert!(at(largest).is_ok());
    let near = remedies(largest + 256);
    assert!(remedy(&near, "--ubatch", "") < 128);
    assert!(
        near.iter()
            .any(|remedy| remedy.starts_with("--cache-type-k q8_0")),
        "{near:?}"
    );
    let hopeless = plan(&rig, 400 * GB, |_| {}).unwrap_err().to_string();
    assert!(hopeless.contains("smaller quantisation"), "{hopeless}");
}

#[test]
fn peer_to_peer_is_on_for_a_pair_unless_acs_redirects_it() {
    let card = "address_bits = 36\nram = '8G'\n[[card]]\nid = '10de:102d'\n";
    let has_p2p = |rig: &Rig, bytes| {
        plan(rig, bytes, |_| {})
            .unwrap()
            .first
            .env
            .contains_key("GGML_CUDA_P2P")
    };
    assert!(has_p2p(&rig_file(card), 16 * GB));
    assert!(!has_p2p(&rig_file(card), 5 * GB));
    assert!(!has_p2p(
        &rig_file(&format!("{card}acs_redirect = true")),
        16 * GB
    ));
    assert!(!has_p2p(&built_in("rtx3060x2-x1"), 16 * GB));
}

#[test]
fn peer_to_peer_is_off_for_more_dies_than_can_be_peers() {
    let config = Config::parse("shrink = true\nresident = true").unwrap();
    let rig = Rig::load("k80x8".as_ref(), &config).unwrap();
    let outcome = |gigabytes: u64| {
        let (model, mut request) = (
            Model::of_size(gigabytes * GB, 179).unwrap(),
            Request::default(),
        );
        request.context = Some(512);
        let plan = Planner::new(&rig, &[], Launch::default())
            .plan(&model, &request)
            .unwrap();
        let is_told = plan.notes.iter().any(|note| note.contains("at most 8"));
        (
            plan.first.dies.len(),
            plan.first.env.contains_key("GGML_CUDA_P2P"),
            is_told,
        )
    };
    assert_eq!(
        [outcome(95), outcome(105)],
        [(9, true, false), (10, false, true)]
    );
}

#[test]
fn a_gpu_of_unknown_memory_is_never_planned_on() {
    let start = "address_bits = 46\nram = '8G'\nboard = [{ id = '10de:1c03' }]\n";
    let unknown = "[[card]]\nid = '10de:1c03'\nbig_bar = '8G'\n";
    let error = plan(&rig_file(&format!("{start}{unknown}")), GB, |_| {})
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("how much memory") && error.contains("10de:1c03"),
        "{error}"
    );

    let mixed = rig_file(&format!("{start}{unknown}[[card]]\nid = '10de:102d'"));
    let beside = plan(&mixed, GB, |_| {}).unwrap();
    assert_eq!(dies(&beside.first), [1]);
    assert!(
        beside.notes.iter().any(|note| note.contains("is left out")),
        "{:?}",
        beside.notes
    );

    let told = rig_file(&format!(
        "{start}{unknown}[[gpu]]\nid = '10de:1c03'\nmemory = '6000MiB'"
    ));
    assert_eq!(
        plan(&told, GB, |_| {}).unwrap().first.dies[0].memory_bytes,
        6000 << 20
    );
}

#[test]
fn the_tensor_split_is_chosen_over_nvlink_and_not_on_a_k80() {
    let first = |rig: &str, bytes| plan(&built_in(rig), bytes, |_| {}).unwrap().first;
    let k80 = first("k80x8", 16 * GB);
    assert_eq!(
        (k80.split, k80.estimates.tensor.is_some()),
        (SplitMode::Layer, true)
    );
    assert!(k80.reason.contains("flash attention"));
    let dgx = first("dgx1", 20 * GB);
    assert_eq!(
        [flag(&dgx, "-sm"), flag(&dgx, "-fa")],
        [Some("tensor"), Some("on")]
    );
    assert!(
        built_in("dgx1")
            .route(dgx.dies[0].index, dgx.dies[1].index)
            .is_peer()
    );
}

#[test]
fn an_older_server_gets_only_the_flags_that_it_has() {
    let rig = built_in("k80x8");
    let args = |help: &str| {
        let launch = Launch {
            server_help: Some(help.to_owned()),
            ..Launch::default()
        };
        let model = Model::of_size(5 * GB, 32).unwrap();
        Planner::new(&rig, &[], launch)
            .plan(&model, &Request::default())
            .map(|p| p.first.args)
    };
    let old = "$ llama-server --help\r\n-m, --model F\r\n-sm, --split-mode {none,layer,row}\r\n\
               -ngl, --gpu-layers N\r\n-ts, --tensor-split N\r\n-c, --ctx-size N\r\n\
               -ub, --ubatch-size N\r\n-np, --parallel N\r\n-fa, --flash-attn  enable it\r\n";
    let expected = "-m MODEL.gguf -sm layer -ngl 33 -ts 33 -c 8192 -ub 512 -np 1";
    assert_eq!(args(old).unwrap().join(" "), expected);
    assert!(
        args("command not found")
            .unwrap_err()
            .to_string()
            .contains("does not list -m")
    );

    // It counts -ngl in blocks, and leaves the output layer on the host with the first of them.
    let overflowing = |help: Option<&str>| {
        let (mut launch, mut request) = (Launch::default(), Request::default());
        (launch.server_help, request.max_dies) = (help.map(str::to_owned), Some(1));
        let model = Model::of_size(12 * GB, 32).unwrap();
        let first = Planner::new(&rig, &[], launch)
            .plan(&model, &request)
            .unwrap()
            .first;
        let ngl: usize = flag(&first, "-ngl").unwrap().parse().unwrap();
        (ngl - first.dies[0].part.layers, first.host.output)
    };
    assert_eq!(
        [overflowing(None), overflowing(Some(old))],
        [(1, false), (0, true)]
    );
}

#[test]
fn flags_that_move_memory_are_refused_or_need_room() {
    let rig = built_in("k80x8");
    let outcome = |flags: &str, margin: u64| {
        plan(&rig, 5 * GB, |request| {
            request.extra_args = flags.split(' ').map(str::to_owned).collect();
            request.margin = margin << 20;
        })
    };
    for flags in [
        "-ot exps=CPU",
        "--override_tensor=x",
        "--fit on",
        "--ctx_size 9",
        "-nkvo",
    ] {
        assert!(outcome(flags, 3072).is_err(), "{flags}");
    }
    for flags in ["--mmproj eyes.gguf", "--swa_full", "-md draft.gguf"] {
        assert!(
            outcome(flags, 512)
                .unwrap_err()
                .to_string()
                .contains("--margin"),
            "{flags}"
        );
        assert!(outcome(flags, 3072).is_ok(), "{flags}");
    }
    assert!(outcome("--fit off --jinja", 512).is_ok());
}

#[test]
fn a_request_that_makes_no_sense_is_refused() {
    let rig = built_in("k80x8");
    type Change = fn(&mut Request);
    let cases: [(Change, &str); 8] = [
        (|r| r.context = Some(0), "the context must be 1 to"),
        (|r| r.instances = 0, "at least one instance"),
        (|r| r.instances = 1024, "--instances 16"),
        (|r| r.instances = usize::MAX, "ask for fewer instances"),
        (|r| r.cards = vec![CardIndex(8)], "there is no card 8"),
        (
            |r| r.extra_args = vec!["--ctx-size=9".into()],
            "give the planner --ctx",
        ),
        (
            |r| (r.split, r.flash_attention) = (Some(SplitMode::Tensor), Some(false)),
            "a tensor split needs flash attention",
        ),
        (
            |r| (r.flash_attention, r.value_type) = (Some(false), CacheType::Q8_0),
            "flash attention",
        ),
    ];
    for (change, words) in cases {
        let error = plan(&rig, 5 * GB, change).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn every_plan_holds_each_layer_once_within_memory_and_on_the_fewest_cards(
        rig in prop::sample::select(vec!["k80x8", "l40s-2-2-4", "dgx1", "rtx3060x2-x1"]),
        gigabytes in 1..60u64,
        context in 1..70_000u32,
        instances in 1..4usize,
    ) {
        let rig = built_in(rig);
        let ask = |max_dies| plan(&rig, gigabytes * GB, |request| {
            (request.context, request.instances) = (Some(context), instances);
            (request.split, request.max_dies) = (Some(SplitMode::Layer), max_dies);
        });
        let Ok(plan) = ask(None) else { return Err(TestCaseError::reject("it does not fit")) };
        let mut used = BTreeSet::new();
        for instance in &plan.instances {
            let mut next = instance.host.layers;
            for die in &instance.dies {
                prop_assert!(used.insert(die.index));
                prop_assert_eq!(die.part.first_layer, next);
                prop_assert!(die.part.total_bytes() + die.margin_bytes <= die.memory_bytes);
                next += die.part.layers;
            }
            prop_assert_eq!(next, 62);
            let cards: BTreeSet<_> = instance.dies.iter().map(|die| die.card).collect();
            let boundaries = instance.dies.windows(2).filter(|two| two[0].card != two[1].card);
            prop_assert_eq!(boundaries.count(), cards.len() - 1);
        }
        if let Ok(fewer) = ask(Some(plan.first.dies.len() - 1)) {
            prop_assert!(fewer.first.host.layers > 0);
        }
    }
}
