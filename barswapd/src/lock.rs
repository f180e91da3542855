//! One daemon at a time. The kernel drops a lock when its holder dies, however it dies.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

/// Locks the file `name` in `dir`, and creates both if need be.
pub fn take(dir: &Path, name: &str) -> Result<Flock<File>> {
    let path = dir.join(name);
    let mut options = OpenOptions::new();
    options.create(true).append(true).mode(0o600);
    let file = fs::create_dir_all(dir).and_then(|()| options.open(&path)).with_context(|| {
        format!("cannot create {}; run as root, or give --state-dir and --socket", path.display())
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
