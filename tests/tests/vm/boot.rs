//! The files in udev/, under the real systemd and udevd.
//!
//! pci-stub stands in for a GPU driver. Like one, it is loaded by modalias, and matches both the
//! dies and a display adapter that is not in the board table and whose event comes first.

use barswap_tests::vm::{CONFIG, Card, Kernel, Rig, Vm, repository_file};

use crate::guest::{DEVICES, EMULATED_DIE, Guest, dies_of};

const DISPLAY: &str = "0000:00:01.0";
const GPU_DRIVER: &str = "\
options pci-stub ids=1af4:1110,1234:1111
alias pci:v00001AF4d00001110* pci-stub
alias pci:v00001234d00001111* pci-stub
";
const UNITS: [&str; 2] = ["barswapd.service", "barswap-hold.service"];

fn rig_with_units(cards: usize) -> Rig {
    let rig = (Rig::new().systemd().cards(cards, Card::K80))
        .device("bochs-display,addr=1.0,romfile=")
        .module("pci-stub")
        .file("/etc/modprobe.d/gpu.conf", GPU_DRIVER);
    UNITS.iter().fold(rig, |rig, unit| {
        rig.copy(&format!("/lib/systemd/system/{unit}"), repository_file("udev").join(unit))
    })
}

fn with_rule(rig: Rig) -> Rig {
    rig.copy("/lib/udev/rules.d/70-barswap.rules", repository_file("udev/70-barswap.rules"))
}

/// Returns once udev and systemd have nothing left to do.
fn boot(rig: &Rig) -> Vm {
    let vm = rig.boot();
    vm.sh("udevadm settle; until [ -z \"$(systemctl list-jobs --no-legend)\" ]; do sleep 1; done");
    vm
}

fn bound_to_the_gpu_driver(vm: &Vm) -> Vec<String> {
    vm.sh("cd /sys/bus/pci/drivers/pci-stub; ls -d 0000:*").lines().map(str::to_owned).collect()
}

fn daemon_log(vm: &Vm) -> String {
    vm.sh("journalctl --sync; journalctl --unit barswapd --output cat")
}

fn property(vm: &Vm, name: &str) -> String {
    vm.sh(&format!("systemctl show --value --property {name} barswapd"))
}

fn await_property(vm: &Vm, name: &str, value: &str) {
    let show = format!("systemctl show --value --property {name} barswapd");
    vm.sh(&format!("until [ \"$({show})\" = {value} ]; do usleep 200000; done"));
}

#[test]
fn the_rule_keeps_the_driver_off_every_die_and_starts_the_daemon() {
    let vm = boot(&with_rule(rig_with_units(8)));
    assert_eq!(bound_to_the_gpu_driver(&vm), [DISPLAY]);
    assert_eq!(vm.sh(&format!("grep -lx barswap {DEVICES}/*/driver_override | wc -l")), "32");

    let wants_daemon = vm.sh("cd /run/udev/data; grep -l barswapd.service +pci:* | wc -l");
    assert_eq!(wants_daemon, "32", "only a die's functions start the daemon");

    // A unit of this type is active only after sd-notify has said so.
    assert_eq!(property(&vm, "Type"), "notify");
    await_property(&vm, "ActiveState", "active");
    let log = daemon_log(&vm);
    assert_eq!(log.matches("laid out").count(), 1, "{log}");

    let grant = vm.reserve("--card 3");
    assert_eq!(dies_of(&grant), [6, 7]);
    let read = format!("barswap read {} --die 7 --offset 0 --length 4", grant.lease.0);
    vm.run_as("member", "barswap status").success();
    assert_eq!(vm.run(&read).stdout, vm.dies()[7].signature().to_le_bytes());

    // It exits with 0 after most complaints, so they have to be read.
    let verify = format!("systemd-analyze verify --man=no {} 2>&1", UNITS.join(" "));
    assert_eq!(vm.sh(&verify), "");
}

#[test]
fn a_config_that_breaks_the_hook_is_reported_in_the_journal() {
    let vm = boot(&with_rule(rig_with_units(1)).setting("typo = true"));
    await_property(&vm, "ActiveState", "failed");
    let log = daemon_log(&vm);
    assert!(log.contains("unknown field `typo`"), "{log}");
}

#[test]
fn without_the_rule_the_driver_takes_the_dies() {
    let vm = boot(&rig_with_units(2));
    let dies = vm.functions(EMULATED_DIE).into_iter().map(|function| function.to_string());
    let everything: Vec<_> = std::iter::once(DISPLAY.to_owned()).chain(dies).collect();
    assert_eq!(bound_to_the_gpu_driver(&vm), everything);
    assert_eq!(property(&vm, "ActiveState"), "inactive");
}

#[test]
fn the_units_outrun_modules_load_and_restart_only_what_can_recover() {
    // Without the rule, only the hold unit can keep the driver off.
    let vm = boot(
        &(rig_with_units(2).kernel(Kernel::V6_12))
            .file("/etc/modules-load.d/gpu.conf", "pci-stub\n")
            .enable("barswap-hold.service", "sysinit.target"),
    );
    assert_eq!(bound_to_the_gpu_driver(&vm), [DISPLAY]);

    let found = vm.snapshot();
    vm.sh("systemctl start barswapd");
    let grant = vm.reserve("--card 1");
    let assert_lease_is_kept = || {
        let leases: Vec<_> = vm.status().leases.iter().map(|lease| lease.lease).collect();
        assert_eq!(leases, [grant.lease]);
        vm.assert_routed(&grant.dies);
    };
    vm.sh("systemctl kill --signal KILL barswapd");
    await_property(&vm, "NRestarts", "1");
    await_property(&vm, "ActiveState", "active");
    assert_lease_is_kept();
    vm.sh("systemctl stop barswapd; systemctl start barswapd");
    assert_lease_is_kept();
    vm.release(&grant);
    vm.sh("systemctl stop barswapd");
    vm.assert_as_found(&found);

    vm.sh(&format!("systemctl reset-failed; echo 'typo = true' >>{CONFIG}"));
    vm.run("systemctl start barswapd").assert_exit(1, "failed");
    await_property(&vm, "ActiveState", "failed");
    assert_eq!([property(&vm, "ExecMainStatus"), property(&vm, "NRestarts")], ["1", "0"]);
    let log = daemon_log(&vm);
    assert_eq!(log.matches("unknown field `typo`").count(), 1, "{log}");
}
