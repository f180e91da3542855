//! Who may do what: real users on a real socket, and the kernel's lockdown.

use barswap_tests::vm::{Card, Rig};

use crate::guest::{Guest, grant_in};

#[test]
fn a_lease_belongs_to_its_holder_and_to_root() {
    let vm = Rig::new().cards(2, Card::K80).boot();
    vm.sh("daemon start");
    assert_eq!(vm.sh("stat -c '%a %U %G' /run/barswap/barswap.sock"), "660 root barswap");
    vm.run_as("outsider", "barswap status").assert_exit(1, "group");
    vm.run_as("member", "barswapd --dry-run").assert_exit(1, "root");

    let roots = vm.reserve("--die 0");
    let lease = roots.lease.0;
    for command in [
        format!("release {lease}"),
        format!("read {lease} --die 0 --offset 0 --length 4"),
        format!("write {lease} --die 0 --offset 0 --hex 00000000"),
    ] {
        let refused = vm.run_as("member", &format!("barswap {command}"));
        refused.assert_exit(1, "root");
        assert_eq!(refused.text(), "");
    }
    vm.assert_routed(&roots.dies);

    let members = grant_in(&vm.run_as("member", "barswap reserve --card 1 --json"));
    let read = |die| {
        let script = format!("barswap read {} --die {die} --offset 0 --length 4", members.lease.0);
        vm.run_as("member", &script)
    };
    assert_eq!(read(3).stdout, vm.dies()[3].signature().to_le_bytes());
    read(0).assert_exit(1, "die 0");
    vm.release(&members);

    let members = grant_in(&vm.run_as("member", "barswap reserve --die 2 --json"));
    vm.run_as("member", &format!("barswap release {}", members.lease.0)).success();
    let left: Vec<_> = vm.status().leases.iter().map(|lease| lease.lease).collect();
    assert_eq!(left, [roots.lease]);
}

#[test]
fn under_lockdown_the_daemon_says_why_it_cannot_start() {
    let vm = Rig::new().cards(2, Card::K80).kernel_arg("lockdown=integrity").boot();
    let found = vm.snapshot();
    vm.run("daemon start").assert_exit(1, "lockdown");
    vm.assert_as_found(&found);
}
