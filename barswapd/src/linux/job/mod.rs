//! The processes of `barswap run`: a tree that can be watched, confined and frozen as one.

pub mod cgroup;
mod device_filter;
pub mod outsiders;

use std::os::fd::BorrowedFd;

use anyhow::Result;
use barswap_core::lease::Outcome;
use barswap_core::schedule::{DeviceNode, JobTerms};
pub use cgroup::Cgroup;

use crate::linux::bpf::Who;
use crate::linux::processes;

pub trait Job {
    fn add(&mut self, pid: i32, terms: &JobTerms) -> Result<()>;

    /// Empty, frozen or running. It is frozen if it was told to, and no process can run.
    fn state(&mut self) -> Result<Outcome>;

    fn processes(&mut self) -> Result<Vec<i32>>;

    fn threads(&mut self) -> Result<Vec<i32>>;

    /// A freeze is complete only when [`Job::state`] says so.
    fn set_frozen(&mut self, frozen: bool) -> Result<()>;

    fn is_told_to_freeze(&self) -> Result<bool>;

    /// Of all GPUs' nodes, lets it open only `own`. `known` are all that there are now.
    fn confine(&mut self, own: &[DeviceNode], known: &[DeviceNode]) -> Result<()>;

    /// How the kernel can tell its processes, whichever user they run as.
    fn members(&self) -> Option<Who> {
        None
    }

    /// What signals EPOLLPRI when the state changes. Without one, it must be polled.
    fn events(&self) -> Option<BorrowedFd<'_>>;

    /// Whether others can put a process into it.
    fn can_be_entered(&self) -> bool {
        self.events().is_some()
    }

    /// Clears away an empty job.
    fn remove(self: Box<Self>) -> Result<()>;

    /// Whether any thread is running, waiting for a CPU, or in the middle of a system call that
    /// it cannot leave.
    fn is_busy(&mut self) -> Result<bool> {
        let is_busy = |thread| matches!(processes::state(thread), Some(b'R' | b'D'));
        Ok(self.threads()?.into_iter().any(is_busy))
    }
}
