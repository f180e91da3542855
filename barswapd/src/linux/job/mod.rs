//! The processes of `barswap run`: a tree that can be watched and confined as one.

pub mod cgroup;
mod device_filter;

use std::os::fd::BorrowedFd;

use anyhow::Result;
use barswap_core::lease::DeviceNode;
pub use cgroup::Cgroup;

use crate::linux::bpf::Who;

pub trait Job {
    /// Adds a process. With `in_leaf` it goes into a child of the job's cgroup.
    fn add(&mut self, pid: i32, in_leaf: bool) -> Result<()>;

    fn is_running(&mut self) -> Result<bool>;

    fn processes(&mut self) -> Result<Vec<i32>>;

    fn thaw(&mut self) -> Result<()>;

    /// Of all GPUs' nodes, lets it open only `own`. `known` are all that there are now.
    fn confine(&mut self, own: &[DeviceNode], known: &[DeviceNode]) -> Result<()>;

    /// Returns the test by which a guard knows its processes, whichever user they run as.
    fn members(&self) -> Option<Who> {
        None
    }

    /// Returns a descriptor that signals EPOLLPRI when the job may have emptied. A job that has
    /// none must be polled.
    fn events(&self) -> Option<BorrowedFd<'_>>;

    /// Clears away an empty job.
    fn remove(self: Box<Self>) -> Result<()>;
}
