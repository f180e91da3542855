//! One daemon at a time, and one helper for a lease.
//! The kernel drops a lock when its holder dies, however it dies.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

fn open(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}

/// Locks a file, waiting for whoever has it.
pub fn wait_for(path: &Path) -> Result<Flock<File>> {
    lock(path, FlockArg::LockExclusive)
}

/// Locks a file as [`wait_for`] does, but beside others who share it.
pub fn share(path: &Path) -> Result<Flock<File>> {
    lock(path, FlockArg::LockShared)
}

pub fn is_held(path: &Path) -> bool {
    let tried = File::open(path).map(|file| Flock::lock(file, FlockArg::LockSharedNonblock));
    matches!(tried, Ok(Err((_, Errno::EWOULDBLOCK))))
}

fn lock(path: &Path, how: FlockArg) -> Result<Flock<File>> {
    let locked = open(path).and_then(|file| Flock::lock(file, how).map_err(|(_, e)| e.into()));
    locked.with_context(|| format!("cannot lock {}", path.display()))
}

/// Locks the file `name` in `dir`, and creates both if need be.
pub fn take(dir: &Path, name: &str) -> Result<Flock<File>> {
    let path = dir.join(name);
    let file = fs::create_dir_all(dir)
        .and_then(|()| open(&path))
        .with_context(|| {
            format!(
                "cannot create {}; run as root, or give --state-dir and --socket",
                path.display()
            )
        })?;
    match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
        Ok(lock) => Ok(lock),
        Err((_, Errno::EWOULDBLOCK)) => {
            bail!(
                "another barswapd is already running, and holds {}; stop it first",
                path.display()
            )
        }
        Err((_, error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}
