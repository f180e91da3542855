//! `barswap run --share`. The simulator freezes a job with SIGSTOP.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use barswap_tests::sim::background::Background;
use barswap_tests::sim::daemon::eventually;
use barswap_tests::sim::sandbox::Sandbox;

fn sandbox() -> Sandbox {
    Sandbox::k80x8().configured("allow_shared = true")
}

/// A job that runs `step` until the file `stop` exists, and fails if a step does.
fn job(sandbox: &Sandbox, card: usize, step: &str) -> Background {
    let script = format!(
        "set -e; card={card}; trap ': >woken-$card' CONT
         until [ -e stop ]; do {step}; echo >>steps-$card; done"
    );
    Background::spawn(&mut sandbox.run(&format!("--card {card} --share"), &script))
}

fn wait_for_more_steps(sandbox: &Sandbox, cards: usize, more: u64) {
    let steps = |card| sandbox.path(&format!("steps-{card}")).metadata().map_or(0, |m| m.len());
    for (card, before) in (0..cards).map(steps).collect::<Vec<_>>().into_iter().enumerate() {
        eventually("every job goes on", || (steps(card) >= before + more).then_some(()));
    }
}

fn finish(sandbox: &Sandbox, jobs: &mut [Background]) {
    fs::write(sandbox.path("stop"), "").unwrap();
    for job in jobs {
        assert_eq!(job.wait().code(), Some(0));
    }
    eventually("the leases end", || sandbox.lease_numbers().is_empty().then_some(()));
    sandbox.assert_status_is_true();
}

#[test]
fn sharing_is_refused_unless_the_config_allows_it() {
    let sandbox = Sandbox::k80x8();
    let _daemon = sandbox.start();
    sandbox.assert_fails("run --card 0 --share -- /bin/true", 1, "allow_shared");
}

#[test]
fn a_lone_job_is_never_stopped() {
    let sandbox = sandbox();
    let _daemon = sandbox.start();
    let lone = job(&sandbox, 0, "sleep 0.02");
    wait_for_more_steps(&sandbox, 1, 10);
    assert_eq!(sandbox.status().counters.swaps, 1);
    assert!(!sandbox.path("woken-0").exists());
    // The control: with a rival it does notice.
    let rival = job(&sandbox, 1, "sleep 0.02");
    sandbox.wait_for_file("woken-0");
    finish(&sandbox, &mut [lone, rival]);
}

#[test]
fn eight_jobs_all_go_on_and_each_reaches_only_its_own_die() {
    let sandbox = sandbox();
    let _daemon = sandbox.start();
    // Each writes to an offset of its own, so that a stray write leaves a trace.
    let step = r#"at="$BARSWAP_LEASE --die $((2 * card)) --offset $card"
        barswap write $at --hex 3$card >/dev/null
        [ "$(barswap read $at --length 1)" = $card ]"#;
    let mut jobs: Vec<_> = (0..8).map(|card| job(&sandbox, card, step)).collect();
    wait_for_more_steps(&sandbox, 8, 3);
    let leases = sandbox.status().leases;
    assert_eq!(leases.len(), 8);
    assert!(leases.iter().filter(|lease| lease.parked).count() >= 7);
    finish(&sandbox, &mut jobs);
    for (card, status) in (0u8..).zip(sandbox.status().cards) {
        let memory = sandbox.path(&format!("state/sim/{}-bar1", status.dies[0].address));
        assert_eq!(fs::read(memory).unwrap(), [vec![0; card.into()], vec![b'0' + card]].concat());
    }
}

#[test]
fn rotation_resumes_after_each_kill_of_the_daemon() {
    let sandbox = sandbox();
    let mut daemon = sandbox.start();
    let mut jobs: Vec<_> = (0..3).map(|card| job(&sandbox, card, "sleep 0.01")).collect();
    for _ in 0..5 {
        wait_for_more_steps(&sandbox, 3, 3);
        drop(daemon);
        daemon = sandbox.start();
        assert_eq!(sandbox.lease_numbers(), [1, 2, 3]);
    }
    wait_for_more_steps(&sandbox, 3, 3);
    finish(&sandbox, &mut jobs);
}

#[test]
fn after_a_kill_at_any_write_of_a_round_jobs_that_sleep_at_random_all_go_on() {
    let sandbox = sandbox();
    let mut daemon = sandbox.start();
    let step = "sleep 0.0$(($(od -An -N1 -tu1 /dev/urandom) % 4))";
    let mut jobs: Vec<_> = (0..3).map(|card| job(&sandbox, card, step)).collect();
    wait_for_more_steps(&sandbox, 3, 2);
    for writes in 1..=8 {
        drop(daemon);
        let mut doomed =
            sandbox.spawn(sandbox.barswapd().arg(format!("--kill-after-writes={writes}")));
        assert_eq!(doomed.wait().signal(), Some(Signal::SIGKILL as i32));
        daemon = sandbox.start();
        wait_for_more_steps(&sandbox, 3, 2);
    }
    finish(&sandbox, &mut jobs);
}

/// A slice lasts all of a test's patience, so only an early end of the turn lets the rival in.
#[test]
fn a_sleeping_job_gives_up_its_turn_and_asks_for_no_other() {
    let sandbox = Sandbox::k80x8().configured("allow_shared = true\nslice_ms = 60000");
    let _daemon = sandbox.start();
    let script = "echo $$ >pid; mv pid asleep; exec sleep 300";
    let mut sleeper = Background::spawn(&mut sandbox.run("--card 0 --share", script));
    sandbox.wait_for_file("asleep");
    let rival = job(&sandbox, 1, "sleep 0.02");
    eventually("the rival goes on", || {
        sandbox.path("steps-1").metadata().ok().filter(|steps| steps.len() >= 10)
    });
    let status = sandbox.status();
    assert_eq!((status.leases[0].parked, status.counters.swaps), (true, 2));

    let table = sandbox.text("status");
    let row = table.lines().rfind(|line| line.starts_with("lease 1 ")).unwrap();
    let words: Vec<_> = row.split_whitespace().collect();
    assert!(
        matches!(words[2..], ["asleep", share, "0", _, "ms"] if share.ends_with('%')),
        "{table}"
    );

    let pid = fs::read_to_string(sandbox.path("asleep")).unwrap().trim().parse().unwrap();
    kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    assert_eq!(sleeper.wait().code(), Some(137));
    finish(&sandbox, &mut [rival]);
}
