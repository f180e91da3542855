//! Questions about other processes. One that has just exited has nothing, and is not an error.

use std::fs::{self, Metadata};
use std::path::Path;
use std::time::Duration;

use barswap_core::text::{joined, printable};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn numbered(dir: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn all() -> impl Iterator<Item = i32> {
    numbered("/proc")
}

pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbered(&format!("/proc/{pid}/task"))
}

pub fn command(pid: i32) -> String {
    printable(fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim_end())
}

/// "llama-server (pid 812), sh (pid 811)".
pub fn names(pids: &[i32]) -> String {
    joined(pids.iter().take(8).map(|&pid| format!("{} (pid {pid})", command(pid))), ", ")
}

pub fn signal(pid: i32, signal: Signal) -> anyhow::Result<()> {
    match kill(Pid::from_raw(pid), signal) {
        Err(Errno::ESRCH) => Ok(()),
        sent => Ok(sent?),
    }
}

/// Its path in cgroup v2.
pub fn cgroup(pid: i32) -> Option<String> {
    let places = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    places.lines().find_map(|line| line.strip_prefix("0::")).map(str::to_owned)
}

/// Whether the process that had this number at a time since boot is still alive.
pub fn has_lived_since(pid: i32, time: Option<Duration>) -> bool {
    // In hundredths of a second.
    const START_TIME: usize = 22;
    let began = stat_field(pid, START_TIME).and_then(|ticks| ticks.parse().ok());
    let is_the_same = |ticks: u64| {
        time.is_none_or(|time| Duration::from_millis(ticks.saturating_mul(10)) <= time)
    };
    began.is_some_and(is_the_same) && threads(pid).any(|it| state(it).is_some_and(|it| it != b'Z'))
}

/// The kernel's letter for a thread's state, such as R for runnable.
pub fn state(thread: i32) -> Option<u8> {
    stat_field(thread, 3)?.bytes().next()
}

/// A field after the name, by its number in proc(5).
pub fn stat_field(thread: i32, number: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
    // The name is in parentheses, and may hold any byte.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    String::from_utf8_lossy(fields).split(' ').nth(number - 2).map(str::to_owned)
}

/// The descriptors that are open on something in /dev, with what they are open on.
pub fn open_files(pid: i32) -> impl Iterator<Item = (i32, Metadata)> {
    // A node that a container has made reads as its path there.
    numbered(&format!("/proc/{pid}/fd")).filter_map(move |number| {
        // Asking about any other file could wait on a network file system.
        let link = format!("/proc/{pid}/fd/{number}");
        fs::read_link(&link).ok().filter(|target| target.starts_with("/dev"))?;
        Some((number, fs::metadata(link).ok()?))
    })
}

pub fn has_mapped(pid: i32, node: &Path) -> bool {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let name = format!(" {}", node.display());
    let mut lines = maps.split(|&byte| byte == b'\n');
    lines.any(|line| line.strip_suffix(b" (deleted)").unwrap_or(line).ends_with(name.as_bytes()))
}
