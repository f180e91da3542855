//! Real machines, whose reports have idle links and gaps.

use barswap_core::config::Config;
use barswap_core::machine::inventory::Inventory;
use barswap_core::machine::report::{Missing, Report};
use barswap_core::machine::snapshot;
use barswap_plan::rig::Rig;
use barswap_protocol::DieIndex;

use crate::support::*;

fn report_of(rig: &Rig) -> Report {
    Report {
        machine: rig.machine().clone(),
        ..Report::default()
    }
}

/// Returns the rig with each die's own link dropped to Gen1, at both its ends.
fn idle(rig: &Rig) -> Rig {
    let mut report = report_of(rig);
    let machine = rig.machine();
    let dies = Inventory::of(machine, &rig.config().board_table()).dies;
    let ports = dies
        .iter()
        .filter_map(|die| machine.device(die.address)?.parent);
    let ends: Vec<_> = dies.iter().map(|die| die.address).chain(ports).collect();
    for device in report
        .machine
        .devices
        .iter_mut()
        .filter(|d| ends.contains(&d.address))
    {
        device.link.as_mut().unwrap().generation = 1;
    }
    Rig::of("this machine", &report, rig.config()).unwrap()
}

#[test]
fn an_idle_k80_has_the_routes_of_a_busy_one() {
    let busy = built_in("k80x8");
    let idle = idle(&busy);
    assert_eq!(
        [route(&idle, 0, 1), route(&idle, 0, 2)],
        [route(&busy, 0, 1), route(&busy, 0, 2)]
    );
    assert_eq!(idle.warnings(), [""; 0]);
}

#[test]
fn an_idle_link_to_the_host_keeps_its_width_and_is_warned_of() {
    let rig = idle(&built_in("rtx3060x2-x1"));
    assert_eq!(route(&rig, 0, 1).kind.to_string(), "the host (Gen3 x1)");
    assert_warns(&rig, &["dies 0 and 1", "Gen1"]);
    let rig = amended(
        &rig,
        "[measured]\nhost_to_die = '0.2GB/s'\ncross_card = '0.2GB/s'",
    );
    assert_eq!(rig.warnings(), [""; 0]);
}

#[test]
fn gen1_in_a_rig_file_is_believed() {
    let rig = server(&format!(
        "{A100}count = 2\nlink = {{ generation = 1, width = 1 }}"
    ));
    assert_eq!(route(&rig, 0, 1).ceiling, 250e6);
}

#[test]
fn links_that_are_not_reported_are_assumed_and_warned_of() {
    let mut report = report_of(&server(K80));
    report
        .machine
        .devices
        .iter_mut()
        .for_each(|device| device.link = None);
    let rig = Rig::of("this machine", &report, &Config::default()).unwrap();
    assert_warns(&rig, &["dies 0 and 1", "not known", "Gen3 x16"]);
}

#[test]
fn a_snapshot_taken_without_root_loads_and_leaves_acs_and_ram_unknown() {
    let mut report = report_of(&built_in("k80x8"));
    report.missing.extend([Missing::Acs, Missing::Ram]);
    let saved = file(&snapshot::to_json(&report).unwrap());
    let rig = Rig::load(saved.path(), &Config::default()).unwrap();
    assert_eq!(
        (rig.acs_redirects(DieIndex(0), DieIndex(1)), rig.ram()),
        (None, None)
    );
    assert!(route(&rig, 0, 1).is_peer());
}

#[test]
fn a_gpu_that_barswap_does_not_manage_is_named() {
    let mixed = server(&format!(
        "board = [{{ id = '10de:2503', big_bar = '256M' }}]\n{K80}[[card]]\nid = '10de:2503'"
    ));
    assert_eq!(mixed.dies().len(), 3);
    let rig = Rig::of("this machine", &report_of(&mixed), &Config::default()).unwrap();
    assert_eq!(rig.dies().len(), 2);
    assert_warns(&rig, &["RTX 3060 is left out", "[[board]]"]);
}
