//! What each command prints, and its exit status.

use serde_json::{Value, json};

use barswap_tests::sim::sandbox::Sandbox;

const GIB: u64 = 1 << 30;

#[test]
fn the_demo_needs_no_daemon_and_says_that_it_is_a_simulation() {
    let sandbox = Sandbox::k80x8();
    let text = sandbox.text("demo");
    for words in [
        "simulation",
        "16 of 16 dies intact",
        "2 config writes",
        "die 6, card 3",
    ] {
        assert!(text.contains(words), "no {words:?} in\n{text}");
    }
    let demo = sandbox.json("demo");
    assert_eq!(demo["simulated"], true);
    assert_eq!(demo["verified_shrunk_dies"], 16);
    assert_eq!(demo["verified_dies"], 16);
    assert_eq!(demo["writes_per_card_swap"], 2);
}

#[test]
fn status_follows_a_reservation_from_grant_to_release() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    let slot = |index: u64, die: Option<u64>| {
        let base = (index + 1) * 16 * GIB;
        json!({ "index": index, "base": base, "size": 16 * GIB, "die": die, "companion_of": null })
    };
    let idle = json!([slot(0, None), slot(1, None), slot(2, None)]);
    assert_eq!(sandbox.json("status")["slots"], idle);

    let window = |index: u64, address: &str, base: u64| {
        json!({
            "index": index, "address": address, "base": base, "size": 16 * GIB,
            "nodes": [], "uuid": null,
        })
    };
    let windows = json!([
        window(6, "0000:0f:00.0", 16 * GIB),
        window(7, "0000:10:00.0", 32 * GIB)
    ]);
    let environment = json!({
        "BARSWAP_LEASE": "1",
        "BARSWAP_DIES": "0000:0f:00.0 0000:10:00.0",
        "BARSWAP_BASES": "0x400000000 0x800000000",
    });
    assert_eq!(
        sandbox.json("reserve --card 3"),
        json!({ "lease": 1, "access": "raw", "dies": windows, "environment": environment })
    );
    let status = sandbox.json("status");
    assert_eq!(
        status["slots"],
        json!([slot(0, Some(6)), slot(1, Some(7)), slot(2, None)])
    );
    assert_eq!(status["cards"][3]["dies"][1]["slot"], 1);
    assert_eq!(status["cards"][2]["dies"][1]["slot"], Value::Null);
    assert_eq!(status["leases"][0]["dies"], windows);
    assert_eq!(status["counters"]["swaps"], 1);
    sandbox.assert_status_is_true();

    assert_eq!(
        sandbox.json("release 1"),
        json!({ "lease": 1, "leases": [1] })
    );
    assert_eq!(sandbox.json("status")["slots"], idle);
    sandbox.assert_status_is_true();
}

#[test]
fn the_text_of_each_command_tells_a_person_what_they_need() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    for (args, expected) in [
        (
            "reserve --card 3 --for 2h",
            &["for 2h", "barswap release 1", "0x400000000"][..],
        ),
        (
            "status",
            &[
                "Simulated",
                "16 dies on 8 cards, 3 slots",
                "die 7, card 3",
                "Tesla K80",
            ],
        ),
        ("write 1 --die 7 --hex 4142", &["Wrote 2 B to die 7"]),
        ("release 1", &["Released lease 1"]),
    ] {
        let text = sandbox.text(args);
        assert!(
            expected.iter().all(|words| text.contains(words)),
            "barswap {args}:\n{text}"
        );
        assert!(!text.contains('\x1b'), "a pipe gets no colours");
    }
}

#[test]
fn each_kind_of_refusal_has_its_exit_status() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    sandbox.text("reserve --card 3");
    for (args, status, words) in [
        ("reserve --die 7", 75, "held by lease 1 of"),
        ("reserve --card 4", 75, "queue with --wait"),
        ("reserve --card 8", 1, "there is no card 8"),
        (
            "reserve --dies 4 --wait",
            1,
            "at most 3 dies can be routed at once",
        ),
        ("reserve --die 0 --for 0s", 1, "a time limit of zero"),
        ("release 9", 1, "lease 9 does not exist"),
        ("reserve", 2, "required"),
        ("reserve --card 1 --die 0", 2, "cannot be used with"),
        ("reserve --card 1 --for soon", 2, "invalid value"),
        ("release one", 2, "invalid value"),
    ] {
        sandbox.assert_fails(args, status, words);
    }
    assert_eq!(sandbox.lease_numbers(), [1]);
}

#[test]
fn with_json_a_refusal_is_json_too() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    sandbox.text("reserve --card 3");
    let output = sandbox.barswap("reserve --card 3 --json").output().unwrap();
    let refusal: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(75));
    assert_eq!(
        (&refusal["error"], &refusal["holders"]),
        (&json!("Busy"), &json!([1]))
    );

    let output = sandbox
        .barswap("read 9 --length 1 --json")
        .output()
        .unwrap();
    let refusal: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(refusal["error"], "NoSuchLease");
}

#[test]
fn with_no_daemon_a_command_says_how_to_start_one() {
    let sandbox = Sandbox::k80x8();
    sandbox.assert_fails("status", 1, "systemctl start barswapd");
    // A killed daemon leaves its socket behind.
    drop(sandbox.start());
    sandbox.assert_fails("reserve --card 0", 1, "barswapd is not running");
}
