//! Paging, under a driver and programs that know nothing of it.

mod accesses;
mod gates;
mod neighbours;
mod soak;
mod stock_drivers;

use barswap_protocol::PagingCounters;
use barswap_tests::vm::{Card, Kernel, Rig, Vm};
use serde_json::Value;

use crate::guest::Guest;

const DRIVER: &str = "/sys/module/testgpu/parameters";

/// Pairs through three slots, so that every two cards are rivals. Die N is /dev/testgpuN.
fn resident_pairs(kernel: Kernel, cpus: u32, cards: usize) -> Rig {
    let rig = Rig::new()
        .kernel(kernel)
        .cpus(cpus)
        .cards(cards, Card::PAIR);
    rig.test_driver()
        .paging()
        .setting("resident = true")
        .driver_habits(100)
}

fn nodes(dies: impl IntoIterator<Item = usize>) -> String {
    dies.into_iter()
        .map(|die| format!(" /dev/testgpu{die}"))
        .collect()
}

#[track_caller]
fn counters(vm: &Vm) -> PagingCounters {
    vm.status().paging.expect("dies are paged").counters
}

/// What `toucher read` should print for these dies.
fn signatures(vm: &Vm, dies: &[usize]) -> String {
    let lines: Vec<_> = dies
        .iter()
        .map(|&die| format!("{:#x}", vm.dies()[die].signature()))
        .collect();
    lines.join("\n")
}

#[track_caller]
fn assert_each_answers(vm: &Vm, dies: &[usize]) {
    assert_eq!(
        vm.sh(&format!("toucher read{}", nodes(dies.iter().copied()))),
        signatures(vm, dies)
    );
}

/// For what `toucher hammer` has printed.
#[track_caller]
fn assert_hammered_well(vm: &Vm, report: &Value, dies: impl Iterator<Item = usize>) {
    let wanted: Vec<_> = dies.map(|die| vm.dies()[die].signature()).collect();
    assert_eq!(
        (&report["wrong"], &report["signatures"]),
        (&0.into(), &wanted.into()),
        "{report}"
    );
    assert_eq!(report["starved"], 0, "{report}");
}

#[track_caller]
fn assert_nothing_went_astray(vm: &Vm) {
    assert_eq!(vm.sh(&format!("cat {DRIVER}/habit_errors")), "0");
    vm.assert_each_die_was_used_only_as_itself();
    vm.assert_kernel_is_sound();
}
