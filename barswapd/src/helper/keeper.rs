//! The keeper of a shared lease's GPU descriptors.
//!
//! A frozen process can still be killed. Its driver would then clean up through addresses that
//! belong to another die. While the keeper holds duplicates, the last close is the keeper's, and
//! it closes them only when the die is routed. It outlives the daemon, and serves the next one.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::major;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit};
use rustix::process::{getrlimit, pidfd_getfd, pidfd_open, setrlimit};
use serde::{Deserialize, Serialize};

use super::channel::{Channel, listen};
use crate::job::cgroup;
use crate::module::Module;
use crate::processes;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Duplicate the open and mapped devices of these frozen processes, and answer with a [`Kept`].
    Keep { processes: Vec<i32> },
    /// The dies are routed: close all that is held.
    LetGo,
    /// The same, then answer and exit.
    Quit,
}

pub type Kept = Result<(), String>;

/// Connects to the keeper on `socket`, and starts one if there is none.
pub fn reach(socket: &Path) -> Result<Channel> {
    if let Ok(keeper) = Channel::connect(socket) {
        return Ok(keeper);
    }
    if socket.exists() {
        fs::remove_file(socket)?;
    }
    let pid = super::spawn("keeper", listen(socket)?)?;
    // systemd kills whatever is left in a service's cgroup when the service dies.
    cgroup::shelter(pid).context("cannot move the keeper out of the daemon's cgroup")?;
    Channel::connect(socket)
}

/// Has the keeper on `socket`, if there is one, close everything, and waits until it has.
pub fn dismiss(socket: &Path) -> Result<()> {
    if let Ok(keeper) = Channel::connect(socket) {
        keeper.send(&Order::Quit, &[])?;
        keeper.receive::<Kept>()?.0.map_err(anyhow::Error::msg)?;
    }
    if socket.exists() {
        fs::remove_file(socket)?;
    }
    Ok(())
}

pub(super) fn serve(listener: &OwnedFd) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    let mut held = Vec::new();
    // No failure from here on may end the process, since that would close what it holds.
    loop {
        let Ok(daemon) = Channel::accept(listener) else { continue };
        while let Ok((order, _)) = daemon.receive() {
            match order {
                Order::Keep { processes } => {
                    let kept: Kept = keep(&processes, &mut held).map_err(|e| format!("{e:#}"));
                    if daemon.send(&kept, &[]).is_err() {
                        break;
                    }
                }
                Order::LetGo => held.clear(),
                Order::Quit => {
                    held.clear();
                    return daemon.send(&Kept::Ok(()), &[]);
                }
            }
        }
    }
}

fn keep(processes: &[i32], held: &mut Vec<OwnedFd>) -> Result<()> {
    let module = Module::open()?.context("the kernel module has gone")?;
    for pid in processes.iter().filter_map(|&pid| Pid::from_raw(pid)) {
        let process = match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH) => continue,
            process => process?,
        };
        // A mapping keeps a file open too, after its descriptor has been closed.
        held.extend(module.mapped_devices(pid.as_raw_pid())?);
        for (number, file) in processes::open_files(pid.as_raw_pid()) {
            // Drivers have control nodes too, so all is kept but memory devices and terminals.
            if file.file_type().is_char_device()
                && !matches!(major(file.rdev()), 1 | 4 | 5 | 128..=143)
            {
                match pidfd_getfd(&process, number, PidfdGetfdFlags::empty()) {
                    Err(Errno::SRCH | Errno::BADF) => continue,
                    duplicate => held.push(duplicate.context("cannot duplicate a descriptor")?),
                }
            }
        }
    }
    Ok(())
}
