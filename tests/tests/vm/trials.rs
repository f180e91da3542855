//! Trials and drivers that fail, on the twin.

use barswap_core::config::ATTEMPT_FILE;
use barswap_core::trial::RANGES_FILE;
use barswap_protocol::Sign;
use barswap_tests::vm::{CONFIG, GIB, Rig, Twin, Vm};

use crate::guest::{DEVICES, Guest};

const PARAMETERS: &str = "/sys/module/nvidia/parameters";

/// `options` are the stand-in driver's.
fn boot(twin: Twin, config: &str, options: &str) -> Vm {
    let rig = Rig::twin(twin)
        .nvidia_modules()
        .module("barswap")
        .setting("driver = 'nvidia'");
    let vm = rig
        .setting(config)
        .file("/etc/udev/rules.d/70-barswap.rules", "")
        .boot();
    vm.sh(&format!(
        "modprobe barswap; barswapd --hold-drivers; modprobe nvidia stays_loaded=1 {options}"
    ));
    vm
}

fn signs(vm: &Vm) -> Vec<(u64, Sign)> {
    vm.status()
        .dead
        .iter()
        .map(|dead| (dead.range.end() / GIB, dead.sign))
        .collect()
}

fn assert_die_works(vm: &Vm, die: usize) {
    let report = vm.json(&format!(
        "barswap run --die {die} -- lease-engine {die} --steps 1 --wait none"
    ));
    assert_eq!(report["wrong_reads"], 0);
    vm.wait_for_no_leases();
}

#[test]
fn a_slot_that_reads_all_ones_and_one_that_the_driver_fails_in_are_both_kept_off() {
    let vm = boot(
        Twin::new(2).dead(16 * GIB),
        "",
        &format!("start_fails_at={}", 32 * GIB),
    );
    vm.sh("daemon start --check-writes");
    assert_eq!(signs(&vm), [(32, Sign::AllOnes), (48, Sign::NoStart)]);
    assert_eq!(
        vm.sh("ls /proc/driver/nvidia/gpus; find /dev -name 'nvidia?'"),
        ""
    );
    assert_die_works(&vm, 3);
    vm.sh("daemon signal TERM");

    // doctor needs no daemon for this, and a later start starts no GPU.
    let diagnosis = vm.run("barswap doctor").text();
    assert!(
        diagnosis.contains("0x400000000-0x7ffffffff is dead: die 0 reads as all ones"),
        "{diagnosis}"
    );
    let binds = || vm.sh("dmesg | grep -c 'is minor'");
    let before = binds();
    vm.sh("daemon start");
    assert_eq!((signs(&vm).len(), binds()), (2, before));

    vm.sh(&format!(
        "barswap setup --yes --no-shrink; test -e {RANGES_FILE}"
    ));
    let setup = vm.json("barswap setup --yes --no-shrink --forget-ranges --json");
    let changes = setup["changes"].to_string();
    assert!(
        changes.contains("forget") && changes.contains("is dead"),
        "{changes}"
    );
    vm.sh(&format!("daemon signal TERM; test ! -e {RANGES_FILE}"));
    vm.assert_twin_is_unharmed();
    vm.assert_kernel_is_sound();
}

#[test]
fn a_kill_while_the_driver_hangs_in_a_slot_leaves_a_mark_that_names_it() {
    let vm = boot(Twin::new(1), "", &format!("start_hangs_at={}", 32 * GIB));
    vm.sh(&format!(
        "barswapd >/tmp/log 2>&1 &
        until dmesg | grep -c 'is minor' | grep -qx 2; do usleep 50000; done
        kill -KILL $!; echo 0 >{PARAMETERS}/start_hangs_at
        sed -i '1s/ .*/ an-earlier-boot/' {ATTEMPT_FILE}; daemon start --check-writes"
    ));
    assert_eq!(signs(&vm), [(48, Sign::Hang)]);
    assert_die_works(&vm, 0);
    vm.assert_each_die_was_used_only_as_itself();
    vm.assert_kernel_is_sound();
}

/// Ubuntu's udev rule lets each die sleep, at a moment of its own. The kernel then saves the die's
/// BARs, and writes them back when it wakes.
#[test]
fn a_die_that_falls_asleep_while_it_is_placed_condemns_no_range() {
    let vm = boot(Twin::new(1), "shrink = true\nresident = true", "");
    let last_die = vm.sh(&format!("grep -l 0x102d {DEVICES}/*/device | tail -n 1"));
    let control = last_die.replace("0/device", "0/power/control");
    // The second start remembers the first one's trials, and binds without any.
    for _ in 0..2 {
        vm.sh(&format!(
            "daemon start --write-latency 40ms & starting=$!
            timeout 60 sh -c 'until ls -l /proc/$(cat /run/daemon/pid)/fd | grep inotify; do :; done'
            echo auto >{control}; wait $starting"
        ));
        assert_eq!(signs(&vm), []);
        assert_unavailable(&vm, &[], "");
        assert_die_works(&vm, 1);
        vm.sh("daemon signal TERM; barswapd --give-back");
    }
    vm.assert_twin_is_unharmed();
    vm.assert_kernel_is_sound();
}

/// Fails the first few loads of NVIDIA's driver, as the kernel does while udev is loading it too.
const FAILING_MODPROBE: &str = r#"#!/bin/sh
if [ "$1" = nvidia ] && [ -s /tmp/failures ]; then
  head -n 1 /tmp/failures >&2
  sed -i 1d /tmp/failures
  exit 1
fi
exec /bin/busybox modprobe "$@"
"#;

#[test]
fn a_driver_that_fails_to_load_for_a_moment_condemns_no_range() {
    let rig = Rig::twin(Twin::new(1))
        .nvidia_modules()
        .module("barswap")
        .setting("driver = 'nvidia'\nshrink = true\nresident = true");
    let vm = rig
        .file("/etc/udev/rules.d/70-barswap.rules", "")
        .file("/etc/failing-modprobe", FAILING_MODPROBE)
        .boot();
    vm.sh("modprobe barswap; barswapd --hold-drivers
           chmod +x /etc/failing-modprobe; ln -sf /etc/failing-modprobe /usr/sbin/modprobe");
    // After the last of these no trial counts, so no place is remembered as good.
    for (complaint, times, is_tried) in [
        ("No such device", 1, true),
        ("Device or resource busy", 4, true),
        ("Cannot allocate memory", 2, false),
    ] {
        vm.sh(&format!(
            "for _ in $(seq {times}); do echo {complaint}; done >/tmp/failures
             daemon start; test ! -s /tmp/failures"
        ));
        assert_eq!(signs(&vm), [], "{complaint}");
        assert_unavailable(&vm, &[], "");
        let started = vm.run(&format!("grep -q '\"started\": \\[$' {RANGES_FILE}"));
        assert_eq!(started.status == 0, is_tried, "{complaint}");
        vm.sh(&format!(
            "daemon signal TERM; barswapd --give-back; rm -f {RANGES_FILE}
             rmmod nvidia_uvm nvidia; barswapd --hold-drivers"
        ));
    }
    vm.assert_twin_is_unharmed();
    vm.assert_kernel_is_sound();
}

/// The dies of these numbers, and no others, are unavailable wherever an owner may look.
#[track_caller]
fn assert_unavailable(vm: &Vm, dies: &[usize], words: &str) {
    let status = vm.status();
    let all = status.cards.iter().flat_map(|card| &card.dies);
    let unavailable = all
        .filter(|die| die.unavailable.is_some())
        .map(|die| die.index.0);
    assert_eq!(unavailable.collect::<Vec<_>>(), dies, "{status:?}");
    assert!(
        vm.sh("barswap metrics")
            .contains(&format!("barswap_dies_unavailable {}\n", dies.len()))
    );
    vm.run("barswap status >&2").assert_exit(0, words);
    vm.run("barswap doctor >&2")
        .assert_exit(i32::from(!dies.is_empty()), words);
}

fn a_holder_of_the_control_node_is_named(vm: &Vm, minor: usize, blocked: &str) {
    let hold =
        format!("sh -c 'exec 3>/dev/nvidiactl; echo {minor} >&3; touch /tmp/held; exec sleep 999'");
    let pid = vm.sh(&format!(
        "rm -f /tmp/held; {hold} >/dev/null 2>&1 & until [ -e /tmp/held ]; do usleep 50000; done; echo $!"
    ));
    vm.wait_until(&format!(
        "{{ {blocked}; }} 2>&1 | tee /tmp/said; grep 'nvidiactl.*sleep (pid {pid})' /tmp/said"
    ));
    vm.sh(&format!("kill {pid}"));
}

#[test]
fn a_resident_die_with_no_driver_never_looks_healthy_and_a_hung_bind_hangs_nothing_else() {
    let vm = boot(Twin::new(2), "shrink = true\nresident = [0, 1, 2]", "");
    vm.sh("daemon start --check-writes");
    assert_unavailable(&vm, &[], "");

    let grant = vm.json("barswap reserve --die 3 --json");
    let release = format!("barswap release {} || true; barswap status", grant["lease"]);
    a_holder_of_the_control_node_is_named(&vm, 3, &release);
    vm.wait_for_no_leases();
    vm.sh("daemon signal TERM");
    a_holder_of_the_control_node_is_named(&vm, 0, "barswapd --give-back || true");

    vm.sh(&format!(
        "barswapd --give-back; echo 2 >{PARAMETERS}/refused; daemon start"
    ));
    assert_unavailable(&vm, &[1], "would not take");
    assert_die_works(&vm, 2);

    // The daemon that began the bind would wait two minutes for it. The next finds it hung.
    vm.sh(&format!(
        "daemon signal TERM; cd {PARAMETERS}; echo 0 >refused; echo 1 >hang_next_probe
        barswapd >/tmp/log 2>&1 & until grep -q Y probe_hangs; do usleep 50000; done
        kill -KILL $!; daemon start"
    ));
    assert_unavailable(&vm, &[0, 1, 2], "the driver has hung");
    vm.run("barswap reserve --die 1")
        .assert_exit(1, "the driver has hung");
    assert_die_works(&vm, 3);
    vm.sh(&format!(
        "echo 0 >{PARAMETERS}/probe_hangs; usleep 200000; daemon signal TERM; daemon start"
    ));
    assert_unavailable(&vm, &[], "");
    vm.assert_twin_is_unharmed();
    vm.assert_kernel_is_sound();
}

#[test]
#[ignore = "slow: tests/run --full"]
fn resident_dies_move_until_their_driver_starts_them_and_a_hung_trial_ends_in_two_minutes() {
    let vm = boot(
        Twin::new(2),
        "shrink = true\nresident = true",
        &format!("start_fails_at={}", 4 * GIB),
    );
    vm.sh("daemon start --check-writes");
    assert_eq!(signs(&vm), [(16, Sign::NoStart), (32, Sign::NoStart)]);
    assert_unavailable(&vm, &[], "");
    assert_die_works(&vm, 3);

    vm.sh(&format!(
        "daemon signal TERM; barswapd --give-back; rm {RANGES_FILE}; echo 1 >{PARAMETERS}/hang_next_probe
        echo 0 >{PARAMETERS}/start_fails_at; sed -i 's/resident = true/resident = [0, 1]/' {CONFIG}"
    ));
    vm.sh_slowly("daemon start");
    assert_unavailable(&vm, &[0, 1], "the driver has hung");
    assert!(vm.sh(&format!("cat {RANGES_FILE}")).contains("\"hang\""));
    vm.assert_twin_is_unharmed();
}
