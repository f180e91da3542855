//! The keeper of a shared lease's GPU descriptors.
//!
//! A frozen process can still be killed. Its driver would then clean up through addresses that
//! belong to another die. While the keeper holds duplicates, the last close is the keeper's, and
//! it closes them only when the die is routed. It outlives the daemon, and serves the next one.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::major;
use serde::{Deserialize, Serialize};

use super::channel::{Channel, listen, spawn};
use super::drivers::nodes::Uses;
use super::job::cgroup;
use super::job::outsiders::{Dies, Outsiders};
use super::module::Module;
use super::{processes, syscalls};

/// A keeper that an earlier release started must understand these too.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Duplicate the open and mapped devices of these frozen processes, and answer with a [`Secured`].
    #[serde(rename = "Keep")]
    Secure {
        processes: Vec<i32>,
        /// It fails if any other process uses these.
        #[serde(default)]
        dies: Dies,
    },
    /// The dies are routed: close all that is held.
    LetGo,
    /// The same, then answer and exit.
    Quit,
}

pub type Secured = Result<(), String>;

/// Connects to the keeper on `socket`, and starts one if there is none.
pub fn reach(socket: &Path) -> Result<Channel> {
    if let Ok(keeper) = Channel::connect(socket) {
        return Ok(keeper);
    }
    if socket.exists() {
        fs::remove_file(socket)?;
    }
    let pid = spawn("keeper", listen(socket)?)?;
    // systemd kills whatever is left in a service's cgroup when the service dies.
    cgroup::move_out_of_service(pid)
        .context("cannot move the keeper out of the daemon's cgroup")?;
    Channel::connect(socket)
}

/// Has the keeper on `socket`, if there is one, close everything, and waits until it has.
/// For a helper, since a close can hang.
pub fn dismiss(socket: &Path) -> Result<()> {
    if let Ok(keeper) = Channel::connect(socket) {
        keeper.send(&Order::Quit, &[])?;
        keeper.receive::<Secured>(None)?;
    }
    if socket.exists() {
        fs::remove_file(socket)?;
    }
    Ok(())
}

pub(super) fn serve(listener: &UnixListener) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    let (module, mut held, mut outsiders) = (Module::open()?, Vec::new(), Outsiders::default());
    // No failure from here on may end the process, since that would close what it holds.
    loop {
        let Ok(daemon) = Channel::accept(listener) else { continue };
        while let Ok(Some((order, _))) = daemon.receive(None) {
            match order {
                Order::Secure { processes, dies } => {
                    let secured: Secured = secure(module.as_ref(), &processes, &mut held)
                        .and_then(|()| {
                            refuse(&outsiders.find(&dies, &processes, Uses::OpenOrMapped))
                        })
                        .map_err(|e| format!("{e:#}"));
                    if daemon.send(&secured, &[]).is_err() {
                        break;
                    }
                }
                Order::LetGo => held.clear(),
                Order::Quit => {
                    held.clear();
                    return daemon.send(&Secured::Ok(()), &[]);
                }
            }
        }
    }
}

fn refuse(outsiders: &[i32]) -> Result<()> {
    ensure!(
        outsiders.is_empty(),
        "its dies are in use outside its job, by {}",
        processes::names(outsiders)
    );
    Ok(())
}

fn secure(module: Option<&Module>, processes: &[i32], held: &mut Vec<OwnedFd>) -> Result<()> {
    let module = module.context("the kernel module has gone")?;
    for &pid in processes {
        let process = match syscalls::open_process(pid) {
            Err(Errno::ESRCH) => continue,
            process => process?,
        };
        // A mapping keeps a file open too, after its descriptor has been closed.
        held.extend(module.mapped_devices(pid)?);
        for (number, file) in processes::open_files(pid) {
            // Drivers have control nodes too, so all is kept but memory devices and terminals.
            if file.file_type().is_char_device()
                && !matches!(major(file.rdev()), 1 | 4 | 5 | 128..=143)
            {
                match syscalls::duplicate(&process, number) {
                    Err(Errno::ESRCH | Errno::EBADF) => continue,
                    duplicate => held.push(duplicate.context("cannot duplicate a descriptor")?),
                }
            }
        }
    }
    Ok(())
}
