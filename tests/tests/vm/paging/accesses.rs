//! Every way to touch a die reaches that die, or faults.

use barswap_tests::vm::{Kernel, Vm};

use super::{
    DRIVER, assert_hammered_well, assert_nothing_went_astray, counters, nodes, resident_pairs,
};
use crate::guest::Guest;

const CORNERS: usize = 16;

/// One process has every die, while the driver touches them from a timer and under a spinlock.
fn threads_and_the_driver_keep_to_their_dies(vm: &Vm) {
    let dies = 0..vm.dies().len();
    let before = counters(vm);
    let report = vm.json(&format!("toucher hammer 4{}", nodes(dies.clone())));
    assert_hammered_well(vm, &report, dies);
    let after = counters(vm);
    assert!(
        after.swaps > before.swaps + 20 && after.borrows > before.borrows,
        "{after:?}"
    );
    assert_ne!(vm.sh(&format!("cat {DRIVER}/habit_checks")), "0");
}

fn odd_accesses_work_or_fault(vm: &Vm) {
    let lines = vm.sh(&format!("toucher corners{}", nodes([0, 2, 4])));
    assert_eq!(
        lines.lines().filter(|line| line.starts_with("ok ")).count(),
        CORNERS,
        "{lines}"
    );
    // A slot's own address names no die.
    vm.run("devmem 0x400000000").assert_exit(1, "mmap");
}

fn nothing_swaps_while_idle(vm: &Vm) {
    vm.sh(&format!("echo 1 >{DRIVER}/habits_rest; sleep 0.5"));
    assert_eq!(
        vm.config_writes_during(|| _ = vm.sh("sleep 1; barswap status")),
        [""; 0]
    );
}

/// The control: once the gates are changed behind the module's back, the same checks fail.
fn a_wrong_die_is_noticed(vm: &Vm) {
    // The hammer picks its dies at random, so die 2 may or may not have its own mark by now.
    let mut marks = vm.dies()[2].written_by_engines_of();
    vm.sh(&format!(
        "toucher hammer 60{} >/tmp/control 2>/tmp/ready &
         until [ -s /tmp/ready ]; do usleep 100000; done
         gates trade 2 3; sleep 1; kill -USR1 $!; wait $!; gates trade 2 3",
        nodes([0])
    ));
    assert!(vm.json("cat /tmp/control")["wrong"].as_u64() > Some(0));
    marks.insert(0, 0);
    assert_eq!(vm.dies()[2].written_by_engines_of(), marks);
}

fn all_accesses(kernel: Kernel, cpus: u32, cards: usize) {
    let vm = resident_pairs(kernel, cpus, cards).boot();
    vm.sh("daemon start");
    let status = vm.status();
    assert_eq!(
        (
            status.capacity.live_dies,
            status.paging.expect("it is on").slots.len()
        ),
        (2 * cards, 3)
    );
    threads_and_the_driver_keep_to_their_dies(&vm);
    odd_accesses_work_or_fault(&vm);
    nothing_swaps_while_idle(&vm);
    assert_eq!(
        vm.sh(&format!("toucher rogue{}", nodes([0, 2]))),
        "ok a driver that replaces vm_ops"
    );
    assert_nothing_went_astray(&vm);
    a_wrong_die_is_noticed(&vm);
}

#[test]
fn every_access_reaches_its_own_die_on_6_12() {
    all_accesses(Kernel::V6_12, 2, 3);
}

#[test]
#[ignore = "slow: tests/run --full"]
fn one_process_uses_sixteen_dies_on_6_1_with_two_cpus() {
    all_accesses(Kernel::V6_1, 2, 8);
}

#[test]
#[ignore = "slow: tests/run --full"]
fn one_process_uses_sixteen_dies_on_6_1_with_four_cpus() {
    all_accesses(Kernel::V6_1, 4, 8);
}

#[test]
#[ignore = "slow: tests/run --full"]
fn one_process_uses_sixteen_dies_on_6_12_with_two_cpus() {
    all_accesses(Kernel::V6_12, 2, 8);
}

#[test]
#[ignore = "slow: tests/run --full"]
fn one_process_uses_sixteen_dies_on_6_12_with_four_cpus() {
    all_accesses(Kernel::V6_12, 4, 8);
}
