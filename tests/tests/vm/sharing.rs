//! `barswap run --share`, with the test driver bound to every die at two shared addresses.

use barswap_tests::vm::{Card, Engine, Kernel, Rig, Steps, Vm};

use crate::guest::Guest;

fn boot(kernel: Kernel, cards: usize) -> Vm {
    let rig = Rig::new().kernel(kernel).cpus(2).cards(cards, Card::PAIR).test_driver();
    let vm = rig.setting("allow_shared = true").boot();
    vm.sh("daemon start");
    vm
}

fn start<'a>(vm: &'a Vm, commands: &[&str]) -> Vec<Engine<'a>> {
    let cards = commands.iter().enumerate();
    let engines: Vec<_> =
        cards.map(|(card, command)| vm.engine(card, "--share", command)).collect();
    Engine::go(&engines);
    engines.iter().for_each(Engine::wait_until_mapped);
    engines
}

fn wait_for_swaps(vm: &Vm, count: u64) {
    let goal = vm.status().counters.swaps + count;
    vm.wait_until(&format!(
        "[ $(barswap status --json | sed -n 's/.*\"swaps\": \\(.*\\),/\\1/p') -ge {goal} ]"
    ));
}

fn assert_all_is_well(vm: &Vm) {
    vm.wait_for_no_leases();
    vm.assert_each_die_was_used_only_as_itself();
    vm.assert_kernel_is_sound();
    assert_eq!(
        vm.sh("cd /sys/fs/cgroup/barswap; ls | grep lease || true; cat keepers/cgroup.procs"),
        ""
    );
}

#[test]
fn eight_engines_use_their_own_cards_at_once_through_three_slots() {
    let vm = boot(Kernel::V6_1, 8);
    let commands =
        ["spin", "sleep", "random", "random"].map(|wait| format!("engine --wait {wait}"));
    let commands = commands.each_ref().map(String::as_str).repeat(2);
    let engines = start(&vm, &commands);
    let status = vm.status();
    assert_eq!((status.leases.len(), status.capacity.shared_cards), (8, 8));
    assert!(status.leases.iter().filter(|lease| lease.parked).count() >= 7);
    assert_eq!(vm.sh("ls /proc/driver/testgpu/gpus | wc -l"), "16");
    wait_for_swaps(&vm, 300);
    vm.sh("kill -USR1 $(pidof engine)");
    for engine in &engines {
        let counts = engine.counts();
        assert_eq!(counts["wrong_reads"], 0);
        assert!(counts["steps"].as_u64().unwrap() > 1, "{counts}");
    }
    assert_all_is_well(&vm);
    for (index, die) in vm.dies().iter().enumerate() {
        assert_eq!((die.written_by_engines_of(), die.cleaned_up_as()), (vec![index], Some(index)));
    }
    a_raw_lease_takes_only_its_own_windows_with_it(&vm, 9);
}

fn a_raw_lease_takes_only_its_own_windows_with_it(vm: &Vm, first_lease: usize) {
    let steps = [0, 1].map(|card| {
        let word = vm.dies()[2 * card].signature();
        let steps = Steps::new().opens("OpenWindow", first_lease + card, 2 * card).ok("map 0 4096");
        let steps = steps.reads(word).pause(&format!("card{card}")).reads(word);
        vm.sh(&format!(
            "barswap run --card {card} --share --raw -- {} >/tmp/out{card} 2>&1 &",
            steps.command()
        ));
        vm.wait_until(&format!("test -e /tmp/card{card}.reached"));
        steps
    });
    let leases = vm.status().leases;
    assert_eq!(leases[0].dies[0].base, leases[1].dies[0].base);
    for (card, steps) in steps.iter().enumerate() {
        vm.sh(&format!("touch /tmp/card{card}"));
        vm.wait_until(&format!(
            "! barswap status --json | grep '\"lease\": {},'",
            first_lease + card
        ));
        steps.check_output(&vm.sh(&format!("cat /tmp/out{card}")));
    }
}

#[test]
#[ignore = "slow: tests/run --full"]
fn engines_that_sleep_at_random_keep_to_their_dies_through_a_soak_and_a_kill_at_every_write() {
    let vm = boot(Kernel::V6_12, 8);
    let engines = start(&vm, &["engine --wait random --step 120"; 8]);
    // Two writes a turn, so these are all of a round's.
    for writes in 1..=16 {
        vm.run("daemon signal KILL").assert_exit(137, "");
        vm.run(&format!("daemon start --kill-after-writes {writes} && daemon wait"))
            .assert_exit(137, "");
        vm.sh("daemon start");
    }
    (0..100).for_each(|_| wait_for_swaps(&vm, 100));
    let turns: Vec<_> = vm.status().leases.iter().map(|lease| lease.turns.unwrap()).collect();
    assert!(turns.len() == 8 && turns.iter().all(|it| it.count > 500), "{turns:?}");
    vm.sh("kill -USR1 $(pidof engine)");
    engines.iter().for_each(|engine| assert_eq!(engine.counts()["wrong_reads"], 0));
    assert_all_is_well(&vm);
}

#[test]
fn shared_engines_stay_on_their_dies_through_kills_and_stalls() {
    let vm = boot(Kernel::V6_12, 3);
    let busy = "engine --wait none";
    let kill = |engine: &Engine| {
        vm.sh(&format!("kill -9 {}", engine.pid()));
        assert_eq!(engine.status(), 137);
    };

    // An engine with no rival is never frozen.
    let alone = start(&vm, &["engine --for 1 --wait none"]);
    let swaps = vm.status().counters.swaps;
    assert_eq!(alone[0].counts()["wrong_reads"], 0);
    assert_eq!(vm.status().counters.swaps, swaps);

    // With the daemon dead, two of three are parked for certain. One kept only its mappings.
    for commands in [[busy; 3], ["engine --wait none --close"; 3]] {
        let engines = start(&vm, &commands);
        wait_for_swaps(&vm, 9);
        vm.run("daemon signal KILL").assert_exit(137, "");
        let pids: Vec<_> = engines.iter().map(Engine::pid).collect();
        let cleanups =
            || vm.sh("cat /sys/module/testgpu/parameters/cleanups").parse::<u32>().unwrap();
        let before = cleanups();
        vm.sh(&format!("kill -9 {}", pids.join(" ")));
        engines.iter().for_each(|engine| assert_eq!(engine.status(), 137));
        assert!(cleanups() - before <= 2, "a parked engine's clean-up was not put off");
        vm.sh("daemon start");
        assert_all_is_well(&vm);
    }

    // The daemon dies at a close, at an open, and in mid-slice; rotation resumes each time.
    let engines = start(&vm, &[busy; 3]);
    for writes in [6, 7] {
        vm.run("daemon signal KILL").assert_exit(137, "");
        vm.run(&format!("daemon start --kill-after-writes {writes} && daemon wait"))
            .assert_exit(137, "");
        vm.sh("daemon start --check-writes");
        wait_for_swaps(&vm, 6);
    }
    // A keeper that does not answer fails the start, with the status that the unit restarts on.
    vm.run("daemon signal KILL").assert_exit(137, "");
    let keepers = "$(cat /sys/fs/cgroup/barswap/keepers/cgroup.procs)";
    vm.run(&format!("kill -STOP {keepers}; daemon start")).assert_exit(75, "does not answer");
    vm.sh(&format!("kill -CONT {keepers}; daemon start --check-writes"));
    wait_for_swaps(&vm, 3);
    engines.iter().for_each(kill);
    assert_all_is_well(&vm);

    // One that sleeps in its driver cannot be frozen, so it keeps its slots and is named.
    let engines =
        [vm.engine(0, "--share", "engine --stall 4000 --steps 2"), vm.engine(1, "--share", busy)];
    Engine::go(&engines);
    vm.wait_until("barswap status | grep 'will not freeze'");
    engines[1].wait_until_mapped();
    vm.sh(&format!("kill -USR1 {}", engines[1].pid()));
    engines.iter().for_each(|engine| assert_eq!(engine.counts()["wrong_reads"], 0));
    assert_all_is_well(&vm);

    a_job_is_its_whole_tree(&vm);
    an_outsider_is_named_and_keeps_its_die(&vm);

    // The control: with the freezer undone by hand, an engine reads the wrong die.
    let engines = start(&vm, &[busy; 2]);
    vm.sh("kill -STOP $(cat /run/daemon/pid)
        for it in /sys/fs/cgroup/barswap/lease-*; do echo 0 >$it/cgroup.freeze; done
        sleep 2; kill -USR1 $(pidof engine); kill -CONT $(cat /run/daemon/pid)");
    assert!(engines.iter().any(|engine| engine.counts()["wrong_reads"] != 0));
}

/// Writes a program that runs `engine` in another cgroup. `$own` is the job's.
fn engine_in(vm: &Vm, name: &str, cgroup: &str, ending: &str) {
    vm.sh(&format!(
        "cat >/bin/{name} <<'END'; chmod +x /bin/{name}
#!/bin/sh
own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
mkdir -p {cgroup}
(echo 0 >{cgroup}/cgroup.procs; exec engine \"$@\") &
{ending}
END"
    ));
}

/// The jobs' own cgroups are empty, and one job is hung and frozen when it is forced to end.
fn a_job_is_its_whole_tree(vm: &Vm) {
    engine_in(vm, "nested", "$own/a/b", "echo 0 >$own/a/b/cgroup.procs; wait");
    let engines = start(vm, &["nested --wait none"; 3]);
    wait_for_swaps(vm, 12);
    let leases = vm.status().leases;
    assert!(leases.len() == 3 && leases.iter().all(|it| it.processes.len() == 2), "{leases:?}");
    let force = format!("barswap release --force {}", leases[0].lease);
    vm.run_as("member", &force).assert_exit(1, "root");
    vm.sh(&format!("kill -STOP {}; {force}", leases[0].processes[1].pid));
    assert_eq!((engines[0].status(), vm.status().leases.len()), (137, 2));
    vm.sh("kill -USR1 $(pidof engine)");
    engines[1..].iter().for_each(|engine| assert_eq!(engine.counts()["wrong_reads"], 0));
    assert_all_is_well(vm);
}

fn an_outsider_is_named_and_keeps_its_die(vm: &Vm) {
    engine_in(vm, "escaped", "/sys/fs/cgroup", "wait");
    let escaped = start(vm, &["escaped --wait none"]);
    vm.sh("barswap run --card 1 --share -- lease-engine 2 --steps 1 >/tmp/rival 2>/dev/null &");
    vm.wait_until("barswap status | grep \"outside its job, in engine (pid $(pidof engine))\"");
    vm.sh("test ! -s /tmp/rival; kill -USR1 $(pidof engine)");
    assert_eq!(escaped[0].counts()["wrong_reads"], 0);
    assert_all_is_well(vm);
    assert_eq!(vm.json("cat /tmp/rival")["wrong_reads"], 0);
}
