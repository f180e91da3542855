//! The processes of `barswap run`: a tree that can be watched and confined as one.

pub mod cgroup;
mod device_filter;

use std::os::fd::BorrowedFd;

use anyhow::Result;
use barswap_core::lease::Outcome;
use barswap_core::schedule::{DeviceNode, JobTerms};
pub use cgroup::Cgroup;

use crate::linux::bpf::Who;

pub trait Job {
    fn add(&mut self, pid: i32, terms: &JobTerms) -> Result<()>;

    /// `Empty` or `Running`.
    fn state(&mut self) -> Result<Outcome>;

    fn processes(&mut self) -> Result<Vec<i32>>;

    fn thaw(&mut self) -> Result<()>;

    /// Of all GPUs' nodes, lets it open only `own`. `known` are all that there are now.
    fn confine(&mut self, own: &[DeviceNode], known: &[DeviceNode]) -> Result<()>;

    /// How the kernel can tell its processes, whichever user they run as.
    fn members(&self) -> Option<Who> {
        None
    }

    /// What signals EPOLLPRI when the state changes. Without one, it must be polled.
    fn events(&self) -> Option<BorrowedFd<'_>>;

    /// Clears away an empty job.
    fn remove(self: Box<Self>) -> Result<()>;
}
