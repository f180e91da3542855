//! What a thread is waiting for, by the system call that /proc/TID/syscall shows it in.

use std::time::Duration;

use libc::*;

/// A call of x86-64's, with its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub number: c_long,
    pub args: [u64; 6],
}

/// The descriptors that would end it. An address is one in the thread's memory.
#[derive(Debug, PartialEq, Eq)]
pub enum Files {
    None,
    Read(i32),
    Write(i32),
    Poll {
        at: u64,
        count: u64,
    },
    /// The sets for reading, writing and exceptions.
    Select {
        sets: [u64; 3],
        count: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    Never,
    /// From the start of the call.
    After(Duration),
    /// The same, in a timespec.
    AfterStored(u64),
    /// In a timespec, by this clock.
    AtStored(clockid_t, u64),
    /// What is left, which the kernel stores there at a freeze, and counts on from at the thaw.
    Countdown {
        at: u64,
        nanoseconds_a_unit: u32,
    },
}

impl Call {
    /// `None` if the thread is not in a call.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let (number, mut args) = (words.next()?.parse().ok()?, [0; 6]);
        for arg in &mut args {
            *arg = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        }
        Some(Self { number, args })
    }

    /// A sleep that was once interrupted goes on under another number, with the same arguments.
    pub fn is_resumed(self) -> bool {
        self.number == SYS_restart_syscall
    }

    /// The call that a resumed one was, from the kernel function that it sleeps in.
    pub fn before_resuming(self, function: &str) -> Self {
        let number = match self.args[0] {
            _ if function.contains("poll") => SYS_poll,
            _ if function.contains("futex") => SYS_futex,
            0..4096 => SYS_clock_nanosleep,
            _ => SYS_nanosleep,
        };
        Self { number, ..self }
    }

    /// `None` if something else could end it, other than a signal or the job's own `threads`.
    #[allow(non_upper_case_globals, reason = "libc's names")]
    pub fn wait(self, threads: &[i32]) -> Option<(Files, Timeout)> {
        let [a, b, c, d, e, _] = self.args;
        let milliseconds = |arg| {
            u64::try_from(int(arg))
                .map(Duration::from_millis)
                .map_or(Timeout::Never, Timeout::After)
        };
        let stored = |at, timeout| if at == 0 { Timeout::Never } else { timeout };
        let after = |at| stored(at, Timeout::AfterStored(at));
        let countdown =
            |at, nanoseconds_a_unit| stored(at, Timeout::Countdown { at, nanoseconds_a_unit });
        let poll = Files::Poll { at: a, count: b & 0xffff_ffff };
        let select = Files::Select { sets: [b, c, d], count: a & 0xffff_ffff };
        Some(match self.number {
            SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_accept | SYS_accept4 => {
                (Files::Read(int(a)), Timeout::Never)
            }
            SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg => {
                (Files::Write(int(a)), Timeout::Never)
            }
            SYS_poll => (poll, milliseconds(c)),
            SYS_ppoll => (poll, countdown(c, 1)),
            SYS_select => (select, countdown(e, 1000)),
            SYS_pselect6 => (select, countdown(e, 1)),
            SYS_epoll_wait | SYS_epoll_pwait => (Files::Read(int(a)), milliseconds(d)),
            SYS_epoll_pwait2 => (Files::Read(int(a)), after(d)),
            SYS_nanosleep => (Files::None, after(a)),
            SYS_clock_nanosleep if int(b) & TIMER_ABSTIME == 0 => (Files::None, after(c)),
            SYS_clock_nanosleep => (Files::None, Timeout::AtStored(int(a), c)),
            SYS_rt_sigtimedwait => (Files::None, after(c)),
            SYS_pause | SYS_rt_sigsuspend | SYS_wait4 | SYS_waitid => (Files::None, Timeout::Never),
            // Another job could wake a futex that is not private, but for that of a thread's exit.
            SYS_futex if int(b) & FUTEX_PRIVATE_FLAG != 0 || threads.contains(&int(c)) => {
                let clock = if int(b) & FUTEX_CLOCK_REALTIME == 0 {
                    CLOCK_MONOTONIC
                } else {
                    CLOCK_REALTIME
                };
                match int(b) & FUTEX_CMD_MASK {
                    FUTEX_WAIT => (Files::None, after(d)),
                    FUTEX_WAIT_BITSET => (Files::None, stored(d, Timeout::AtStored(clock, d))),
                    _ => return None,
                }
            }
            _ => return None,
        })
    }
}

/// The kernel ignores the upper half of such an argument.
fn int(arg: u64) -> i32 {
    u32::try_from(arg & 0xffff_ffff).unwrap_or(0).cast_signed()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(call: &str) -> Option<(Files, Timeout)> {
        Call::parse(&format!("{call} 0x0 0x0 0x7ffc0000 0x7f000000\n"))?.wait(&[812])
    }

    #[test]
    fn a_thread_that_runs_or_is_in_no_known_call_has_no_wait() {
        assert_eq!([Call::parse("running\n"), Call::parse("-1 0x7ffc 0x7f00\n")], [None, None]);
        assert_eq!(wait("16 0x3 0xc020462a 0x7ffc 0x0"), None);
    }

    #[test]
    fn a_negative_time_out_is_none_however_wide_its_register() {
        for minus_one in ["0xffffffff", "0xffffffffffffffff"] {
            assert_eq!(
                wait(&format!("232 0x4 0x1000 0x40 {minus_one}")),
                Some((Files::Read(4), Timeout::Never))
            );
        }
    }

    #[test]
    fn a_shared_futex_is_known_only_as_a_join() {
        assert_eq!(wait("202 0x1000 0x109 0x32c 0x0"), Some((Files::None, Timeout::Never)));
        assert_eq!(wait("202 0x1000 0x109 0x0 0x0"), None);
        assert_eq!(
            wait("202 0x1000 0x189 0x0 0x2000"),
            Some((Files::None, Timeout::AtStored(CLOCK_REALTIME, 0x2000)))
        );
    }
}
