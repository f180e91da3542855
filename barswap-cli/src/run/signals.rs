//! Seeing that the command gets each signal once.
//!
//! A signal to this process alone must be passed on. One to its process group, or to its cgroup,
//! may have reached the command already, and a second makes llama-server exit uncleanly. Nothing in
//! a signal says which it was. So two idle witnesses stand by, with every such signal blocked: one
//! in the group, and one only in the cgroup. A signal that they were sent too is pending there.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp};
use procfs::process::Process;

/// The signals that are passed on to the command.
const FORWARDED: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// How long a sender may take to reach the rest of a group, and of a cgroup, which it lists first.
const GROUP_DELAY: Duration = Duration::from_millis(2);
const CGROUP_DELAY: Duration = Duration::from_millis(100);

pub struct Signals {
    queue: SignalFd,
    /// Whether the command lies beneath this process's cgroup.
    is_tied: bool,
}

/// An idle process that shows whether a signal was sent to more than this process.
struct Witness(Child);

/// Returns the forwarded signals, and the one which says that the command has ended.
fn handled() -> SigSet {
    SigSet::from_iter(FORWARDED) | SIGCHLD
}

pub fn unblock() -> Result<()> {
    Ok(handled().thread_unblock()?)
}

impl Signals {
    pub fn catch(is_tied: bool) -> Result<Self> {
        let handled = handled();
        handled.thread_block()?;
        Ok(Self {
            queue: SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?,
            is_tied,
        })
    }

    /// Runs a command to its end.
    pub fn supervise(&self, command: &mut Command) -> Result<ExitStatus> {
        let mut child = command.spawn().context("cannot start the command")?;
        let pid = Pid::from_raw(child.id().try_into()?);
        // A cgroup lists its processes oldest first, so the witness outside the group is reached
        // first.
        let start_witnesses = || [false, true].map(Witness::start);
        let mut witnesses = start_witnesses();
        let mut are_spent = false;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            let Some(info) = self.queue.read_signal()? else {
                continue;
            };
            let signal = Signal::try_from(i32::try_from(info.ssi_signo)?)?;
            if signal == SIGCHLD {
                continue;
            }
            std::thread::sleep(if self.is_tied {
                CGROUP_DELAY
            } else {
                GROUP_DELAY
            });
            let [to_cgroup, to_group] = witnesses.each_ref().map(|witness| {
                witness
                    .as_ref()
                    .is_some_and(|witness| is_pending(witness.0.id(), signal))
            });
            let has_arrived = if to_cgroup {
                self.is_tied
            } else {
                to_group && getpgid(Some(pid)) == Ok(getpgrp())
            };
            // A pending signal cannot be cleared from outside, so the witnesses are replaced. That
            // waits until no other signal is left to judge by them.
            are_spent |= to_group || to_cgroup;
            if are_spent
                && !FORWARDED
                    .iter()
                    .any(|&other| is_pending(std::process::id(), other))
            {
                witnesses = start_witnesses();
                are_spent = false;
            }
            if !has_arrived {
                kill(pid, signal)?;
            }
        }
    }
}

impl Witness {
    /// Starts a witness, which inherits the blocked signals and ends when its input does. If none
    /// can be started, every signal is passed on.
    fn start(is_in_group: bool) -> Option<Self> {
        let mut command = Command::new("/bin/cat");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        if !is_in_group {
            command.process_group(0);
        }
        command.spawn().ok().map(Self)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // These calls fail only if the witness has ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn is_pending(pid: u32, signal: Signal) -> bool {
    let status = Process::new(pid.cast_signed()).and_then(|process| process.status());
    status.is_ok_and(|status| status.shdpnd >> (signal as i32 - 1) & 1 == 1)
}
