//! A job on the simulator, which has no root and so no cgroups.
//!
//! Its processes are known by their limit on file locks. Linux has ignored that limit since 2.4,
//! and a child inherits it whatever becomes of its parent, environment or descriptors.

use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use barswap_core::LeaseId;
use barswap_core::lease::Outcome;
use barswap_core::schedule::{DeviceNode, JobTerms};
use nix::sys::signal::Signal;

use crate::linux::job::Job;
use crate::linux::{processes, syscalls};

pub struct Marked {
    mark: u64,
    /// As of the last look.
    members: Vec<i32>,
}

impl Marked {
    /// `dir` tells this simulator's leases from another's.
    pub fn open(dir: &Path, lease: LeaseId) -> Result<Self> {
        let mark = 1 << 62 | (fs::metadata(dir)?.ino() & 0xffff_ffff) << 30 | lease.0 & 0x3fff_ffff;
        Ok(Self { mark, members: Vec::new() })
    }

    fn is_member(&self, pid: i32) -> bool {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
        limits.contains(&self.mark.to_string())
            && processes::threads(pid)
                .any(|thread| processes::state(thread).is_some_and(|s| s != b'Z'))
    }
}

impl Job for Marked {
    fn add(&mut self, pid: i32, _: &JobTerms) -> Result<()> {
        syscalls::limit_locks(pid, self.mark).context("cannot mark the process")?;
        self.members = vec![pid];
        Ok(())
    }

    fn state(&mut self) -> Result<Outcome> {
        // A process that forks and exits during one look is found, as its child, by the next.
        let is_running = self.members.iter().any(|&pid| self.is_member(pid))
            || (0..2).any(|_| self.processes().is_ok_and(|found| !found.is_empty()));
        Ok(if is_running { Outcome::Running } else { Outcome::Empty })
    }

    fn processes(&mut self) -> Result<Vec<i32>> {
        self.members = processes::all().filter(|&pid| self.is_member(pid)).collect();
        Ok(self.members.clone())
    }

    fn thaw(&mut self) -> Result<()> {
        self.processes()?.into_iter().try_for_each(|pid| processes::signal(pid, Signal::SIGCONT))
    }

    /// The simulator's dies have no nodes.
    fn confine(&mut self, _: &[DeviceNode], _: &[DeviceNode]) -> Result<()> {
        Ok(())
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn remove(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
