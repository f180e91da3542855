//! Turns on demand, under the real freezer.
//!
//! A wake-up that is missed shows as a look: the turn that a job is given in the end, just in case.

use barswap_core::lease::Activity;
use barswap_core::protocol::status::Turns;
use barswap_tests::vm::{Card, Kernel, Rig, TIMED_WAYS, Vm};

use crate::guest::Guest;

const CARDS: usize = 8;

fn boot(kernel: Kernel) -> Vm {
    let rig = Rig::new().kernel(kernel).cpus(2).cards(CARDS, Card::PAIR).test_driver();
    let vm = rig.setting("allow_shared = true").boot();
    vm.sh("daemon start");
    vm
}

/// Oldest first.
fn turns(vm: &Vm) -> Vec<Turns> {
    vm.status().leases.iter().filter_map(|lease| lease.turns).collect()
}

fn wait_until_asleep(vm: &Vm, jobs: usize) {
    vm.wait_until(&format!("[ $(barswap status | grep -c asleep) = {jobs} ]"));
}

/// Each is a source, a way to wait for it, and a time-out. Returns the looks that each job needed.
fn wake(vm: &Vm, cases: &[(&str, &str, i32)]) -> Vec<u64> {
    vm.start_busy_rival();
    let start = |(card, &(source, way, timeout))| vm.waiter(card, source, way, timeout);
    let waiters: Vec<_> = (1..).zip(cases).map(start).collect();
    wait_until_asleep(vm, cases.len());
    for (waiter, (_, _, timeout)) in waiters.iter().zip(cases) {
        if *timeout < 0 {
            waiter.ring();
        }
        waiter.lateness();
    }
    let looks = turns(vm)[1..].iter().map(|turns| turns.looks).collect();
    vm.stop_waiters();
    looks
}

fn every_way_of_waiting_wakes_a_parked_job(vm: &Vm) {
    let mut cases =
        vec![("listener", "accept", -1), ("listener", "epoll", -1), ("pipe", "ppoll", -1)];
    for source in ["socket", "pipe", "terminal"] {
        cases.extend(["read", "poll", "select", "epoll"].map(|way| (source, way, -1)));
    }
    cases.extend([("signal", "pause", -1), ("signal", "signalfd", -1), ("pipe", "alarm", 1000)]);
    cases.extend(TIMED_WAYS.map(|way| ("pipe", way, 700)));
    for batch in cases.chunks(CARDS - 1) {
        assert_eq!(wake(vm, batch), vec![0; batch.len()], "{batch:?}");
    }
    // The control: a lock cannot be watched.
    assert!(wake(vm, &[("lock", "flock", -1)])[0] > 0);
}

fn a_file_that_stays_ready_earns_no_turns(vm: &Vm) {
    vm.start_busy_rival();
    let waiter = vm.waiter(1, "pipe", "ignoring", -1);
    wait_until_asleep(vm, 1);
    let before = turns(vm)[1].count;
    vm.sh("sleep 1");
    assert_eq!(turns(vm)[1].count, before);
    waiter.ring();
    waiter.lateness();
    vm.stop_waiters();
}

fn servers_sleep_and_miss_no_call(vm: &Vm) {
    vm.start_servers(0..CARDS, "");
    wait_until_asleep(vm, CARDS);
    let swaps = vm.status().counters.swaps;
    vm.call_servers("in-turn", 1, 40, 0..=2, 0..CARDS);
    let made = vm.status().counters.swaps - swaps;
    assert!(made >= 40 && turns(vm).iter().all(|it| it.count > 0 && it.waited_us > 0), "{made}");

    // The next daemon finds them parked, and learns what they wait for.
    vm.run("daemon signal KILL").assert_exit(137, "");
    vm.sh("daemon start");
    vm.call_servers("overlap", 2, 300, 0..=0, 0..3);
    wait_until_asleep(vm, CARDS);
    assert!(turns(vm).iter().all(|it| it.state == Activity::Asleep), "{:?}", turns(vm));
    assert_eq!(turns(vm)[..3].iter().map(|it| it.looks).sum::<u64>(), 0);

    // Each has closed the connections of both callers, so none is left half open.
    vm.wait_until("! netstat -tn | grep -E 'ESTABLISHED|CLOSE_WAIT|FIN_WAIT'");
    vm.stop_servers();
    vm.assert_each_die_was_used_only_as_itself();
    vm.assert_kernel_is_sound();
}

fn jobs_get_turns_on_demand(kernel: Kernel) {
    let vm = boot(kernel);
    every_way_of_waiting_wakes_a_parked_job(&vm);
    a_file_that_stays_ready_earns_no_turns(&vm);
    servers_sleep_and_miss_no_call(&vm);
}

#[test]
fn jobs_get_turns_on_demand_on_6_12() {
    jobs_get_turns_on_demand(Kernel::V6_12);
}

#[test]
#[ignore = "slow: tests/run --full"]
fn jobs_get_turns_on_demand_on_6_1() {
    jobs_get_turns_on_demand(Kernel::V6_1);
}
