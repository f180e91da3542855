//! Servers that sleep until they are called, on eight emulated cards.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::process::Command;

use barswap_client::Client;
use barswap_core::protocol::DEFAULT_SOCKET;
use barswap_tests::host::stdout_of;
use barswap_tests::vm::{Card, Rig, TIMED_WAYS, Vm};

use crate::gates::Gates;
use crate::table::{Row, Setting, Target};
use crate::{median, seconds, seed};

pub const AS_GUEST: &str = "--as-turning-guest";
const CARDS: usize = 8;
const CALLS: u32 = 80;

fn boot() -> Vm {
    let this_program = std::env::current_exe().expect("/proc is mounted");
    let rig =
        Rig::new().cpus(2).cards(CARDS, Card::PAIR).test_driver().setting("allow_shared = true");
    let vm = rig.copy("/usr/bin/ratios", this_program).boot();
    vm.sh("daemon start");
    vm
}

fn row(what: &str, time: f64, (name, baseline): (&str, f64), most: f64) -> Row {
    Row {
        what: format!("{what}, {:.2} ms", time * 1e3),
        baseline: format!("{name}, {:.2} ms", baseline * 1e3),
        ratio: time / baseline,
        target: Target::AtMost(most),
        setting: Setting::Emulated,
    }
}

pub fn servers() -> Vec<Row> {
    let vm = boot();
    let call = |cards| vm.call_servers("in-turn", seed(), CALLS, 40..=60, cards);
    vm.start_servers(0..1, "");
    let alone = call(0..1);
    vm.start_servers(1..CARDS, "");
    let (beside_idle, in_turn) = (call(0..1), call(0..CARDS));
    let swaps = || vm.json("barswap status --json")["counters"]["swaps"].as_f64().unwrap_or(0.0);
    // A minute, so that the rare looks are counted.
    let before = swaps();
    vm.sh("sleep 60");
    let idle = (swaps() - before) / 6.0;
    vm.assert_each_die_was_used_only_as_itself();
    vec![
        row("a call to one of eight servers in turn", in_turn, ("with no swaps", alone), 1.25),
        row("a call to a busy server beside seven idle ones", beside_idle, ("alone", alone), 1.1),
        Row {
            what: "swaps in 10 s among eight idle servers".into(),
            baseline: "a count".into(),
            ratio: idle,
            target: Target::AtMost(10.0),
            setting: Setting::Emulated,
        },
    ]
}

pub fn change() -> Vec<Row> {
    let vm = boot();
    let mut rows = Vec::new();
    let mut bare_change = 0.0;
    for (options, kind) in [("--raw", "raw jobs"), ("", "jobs with a driver")] {
        vm.start_servers(0..2, options);
        let figures = serde_json::from_value(vm.json(&format!("ratios {AS_GUEST}")));
        let [ours, bare]: [f64; 2] = figures.expect("the guest prints figures");
        rows.push(row(
            &format!("a change of turn between {kind}"),
            ours,
            ("a bare program", bare),
            1.5,
        ));
        bare_change = bare;
        vm.stop_servers();
    }
    // Each has waited a while, unwatched, when a rival takes its slots.
    let lateness = TIMED_WAYS.map(|way| {
        let waiter = vm.waiter(1, "pipe", way, 1500);
        vm.sh("usleep 500000");
        vm.start_busy_rival();
        vm.sh("usleep 1200000");
        let late = waiter.lateness() / 1e3;
        vm.stop_waiters();
        (late, way)
    });
    let (latest, way) =
        lateness.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are ways");
    let what = format!("the latest of ten kinds of time-out ({way}), beside a busy job");
    rows.push(row(&what, latest, ("a bare change", bare_change), 10.0));
    rows
}

/// Times calls to a parked server, less the time of a call to one that has its slots.
pub fn as_guest() {
    let mut servers = [0, 1]
        .map(|card| TcpStream::connect(("127.0.0.1", Vm::server_port(card))).expect("it listens"));
    let mut call = |card: usize, change: &dyn Fn()| {
        // So that the last server has gone back to sleep.
        std::thread::sleep(std::time::Duration::from_millis(5));
        seconds(|| {
            servers[card].write_all(&[0]).expect("the server reads");
            change();
            servers[card].read_exact(&mut [0]).expect("the server answers");
        })
    };
    call(0, &|| {});
    call(1, &|| {});
    let status = Client::connect(DEFAULT_SOCKET.as_ref()).and_then(|mut client| client.status());
    let status = status.expect("the daemon answers");
    let gates = Gates::with_the_second_open(&status);
    let open = |card: usize, name: &str| {
        let path =
            format!("/sys/fs/cgroup/barswap/lease-{}/cgroup.{name}", status.leases[card].lease);
        File::options().read(true).write(name == "freeze").open(path).expect("the job is there")
    };
    let (freezers, events) =
        ([0, 1].map(|card| open(card, "freeze")), [0, 1].map(|card| open(card, "events")));
    let bare = |to: usize| {
        freezers[1 - to].write_all_at(b"1", 0).expect("this is root");
        let mut text = [0; 64];
        while !events[1 - to]
            .read_at(&mut text, 0)
            .is_ok_and(|length| text[..length].ends_with(b"frozen 1\n"))
        {
            std::thread::yield_now();
        }
        gates.swap_to(to);
        freezers[to].write_all_at(b"0", 0).expect("this is root");
    };
    let signal_daemon = |name| {
        stdout_of(Command::new("sh").args(["-c", &format!("kill -{name} $(cat /run/daemon/pid)")]))
    };
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..10 {
        times[0].extend((0..20).map(|number| call(number % 2, &|| {})));
        times[2].extend((0..20).map(|_| call(1, &|| {})));
        signal_daemon("STOP");
        times[1].extend((0..20).map(|number| call(number % 2, &|| bare(number % 2))));
        signal_daemon("CONT");
    }
    let [ours, bare, plain] = times.map(median);
    println!("{}", serde_json::json!([ours - plain, bare - plain]));
}
