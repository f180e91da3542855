//! Running `tests/guest/waiter.c`.

use super::Vm;

/// The ways of waiting that take a time-out.
pub const TIMED_WAYS: [&str; 10] = [
    "poll",
    "ppoll",
    "select",
    "pselect",
    "epoll",
    "nanosleep",
    "until",
    "timerfd",
    "futex",
    "condition",
];

/// A shared job that has begun to wait.
#[must_use]
pub struct Waiter<'a> {
    vm: &'a Vm,
    log: String,
    pid: String,
}

impl Vm {
    pub fn waiter(&self, card: usize, source: &str, way: &str, milliseconds: i32) -> Waiter<'_> {
        let log = format!("/tmp/{source}-{way}-{milliseconds}");
        let pid = self.sh(&format!(
            "grep -q devpts /proc/mounts || {{ mkdir -p /dev/pts; mount -t devpts none /dev/pts; }}
             : >{log}; waiter {card} {source} {way} {milliseconds} >{log} 2>&1 &
             until [ -s {log} ]; do usleep 20000; done; echo $!"
        ));
        Waiter { vm: self, log, pid }
    }

    /// A shared job on card 0 that always has work.
    pub fn start_busy_rival(&self) {
        self.sh(
            "barswap run --card 0 --share --raw -- sh -c ': >/tmp/busy; exec yes' >/dev/null 2>&1 &
                 until rm /tmp/busy 2>/dev/null; do usleep 20000; done",
        );
    }

    /// Ends those and the waiters.
    pub fn stop_waiters(&self) {
        self.sh("kill -9 $(pidof waiter yes)");
        self.wait_until("barswap status --json | grep -F '\"leases\": []'");
    }
}

impl Waiter<'_> {
    pub fn ring(&self) {
        self.vm.sh(&format!("kill -USR1 {}", self.pid));
    }

    /// Waits until it has woken, and returns how many milliseconds after its time-out that was.
    #[track_caller]
    pub fn lateness(&self) -> f64 {
        self.vm.wait_until(&format!("grep -v waiting {}", self.log));
        let said = self.vm.sh(&format!("tail -n 1 {}", self.log));
        said.strip_prefix("woke ")
            .and_then(|late| late.parse().ok())
            .unwrap_or_else(|| panic!("{}: {said}", self.log))
    }
}
