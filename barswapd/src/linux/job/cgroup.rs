//! A job as a cgroup. It lies outside the daemon's own, so that it outlives the daemon.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use barswap_core::LeaseId;
use barswap_core::lease::Outcome;
use barswap_core::schedule::DeviceNode;

use super::{Job, device_filter};

const MOUNT: &str = "/sys/fs/cgroup";
const PARENT: &str = "barswap";

pub struct Cgroup {
    dir: PathBuf,
    events: File,
    freeze: File,
    processes: File,
    threads: File,
}

fn create(name: &str) -> Result<PathBuf> {
    ensure!(
        Path::new(MOUNT).join("cgroup.controllers").exists(),
        "`barswap run` needs cgroup v2 on {MOUNT}; boot with systemd.unified_cgroup_hierarchy=1"
    );
    let dir = Path::new(MOUNT).join(PARENT).join(name);
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

/// Moves a helper to where it outlives the daemon.
pub fn move_out_of_service(pid: u32) -> Result<()> {
    Ok(fs::write(create("keepers")?.join("cgroup.procs"), pid.to_string())?)
}

impl Cgroup {
    /// The lease's cgroup, which may be there from an earlier daemon.
    pub fn open(lease: LeaseId) -> Result<Self> {
        let dir = create(&format!("lease-{lease}"))?;
        let events = File::open(dir.join("cgroup.events"))?;
        let freeze = OpenOptions::new().read(true).write(true).open(dir.join("cgroup.freeze"))?;
        let threads = File::open(dir.join("cgroup.threads"))?;
        let processes = File::open(dir.join("cgroup.procs"))?;
        Ok(Self { dir, events, freeze, processes, threads })
    }
}

/// Reading an open file again costs less than opening it.
fn numbers(mut file: &File) -> Result<Vec<i32>> {
    let mut text = String::with_capacity(1024);
    file.rewind()?;
    // A plain file would first be asked for its size and position.
    file.take(u64::MAX).read_to_string(&mut text)?;
    Ok(text.lines().filter_map(|line| line.parse().ok()).collect())
}

impl Job for Cgroup {
    fn add(&mut self, pid: i32) -> Result<()> {
        // Leaving a job would take open GPU descriptors out of the reach of its freezer.
        let place = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        ensure!(
            !place.lines().any(|line| line.starts_with(&format!("0::/{PARENT}/"))),
            "this process is already in a job; ask for all the dies in one `barswap run`"
        );
        fs::write(self.dir.join("cgroup.procs"), pid.to_string())
            .with_context(|| format!("cannot move pid {pid} into {}", self.dir.display()))
    }

    fn state(&mut self) -> Result<Outcome> {
        let mut bytes = [0; 256];
        let length = self.events.read_at(&mut bytes, 0)?;
        let says = |line: &[u8]| bytes[..length].split(|&byte| byte == b'\n').any(|l| l == line);
        Ok(match (says(b"populated 0"), says(b"frozen 1")) {
            (true, _) => Outcome::Empty,
            (_, true) => Outcome::Frozen,
            _ => Outcome::Running,
        })
    }

    fn processes(&mut self) -> Result<Vec<i32>> {
        numbers(&self.processes)
    }

    fn threads(&mut self) -> Result<Vec<i32>> {
        numbers(&self.threads)
    }

    fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        (self.freeze.write_all_at(if frozen { b"1" } else { b"0" }, 0))
            .with_context(|| format!("cannot work the freezer of {}", self.dir.display()))
    }

    fn is_told_to_freeze(&self) -> Result<bool> {
        Ok(numbers(&self.freeze)? == [1])
    }

    fn confine(&mut self, own: &[DeviceNode], known: &[DeviceNode]) -> Result<()> {
        device_filter::attach(&File::open(&self.dir)?, own, known)
            .context("cannot keep the job off other GPUs; the kernel needs CONFIG_CGROUP_BPF")
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn remove(self: Box<Self>) -> Result<()> {
        fs::remove_dir(&self.dir).with_context(|| format!("cannot remove {}", self.dir.display()))
    }
}
