//! The signals that tell `serve` to stop.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use procfs::process::Process;

/// How often a wait checks whether it is over.
pub const TICK: Duration = Duration::from_millis(50);

static IS_STOPPING: AtomicBool = AtomicBool::new(false);
static INTERRUPTS: AtomicU32 = AtomicU32::new(0);

/// Starts the thread that takes the signals. This must come before any other thread, so that they
/// all block them.
pub fn listen() -> Result<()> {
    let mut signals = SigSet::from_iter([SIGINT, SIGTERM]);
    if !ignores_hang_ups()? {
        signals.add(SIGHUP);
    }
    signals.thread_block()?;
    thread::Builder::new().spawn(move || {
        while let Ok(signal) = signals.wait() {
            INTERRUPTS.fetch_add(u32::from(signal == SIGINT), SeqCst);
            stop();
        }
    })?;
    Ok(())
}

/// Returns whether SIGHUP is ignored, as under nohup. If it were then blocked, it would be
/// delivered all the same.
fn ignores_hang_ups() -> Result<bool> {
    let ignored = Process::myself()?.status()?.sigign;
    Ok(ignored & (1 << (SIGHUP as u32 - 1)) != 0)
}

pub fn stop() {
    IS_STOPPING.store(true, SeqCst);
}

pub fn is_stopping() -> bool {
    IS_STOPPING.load(SeqCst)
}

/// Returns whether the user has pressed Ctrl-C a second time.
pub fn is_in_a_hurry() -> bool {
    INTERRUPTS.load(SeqCst) > 1
}

/// Polls until `probe` finds something.
///
/// # Errors
/// Fails if `probe` does, or if `serve` is told to stop meanwhile.
pub fn wait_for<T>(mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        anyhow::ensure!(!is_stopping(), "stopped");
        if let Some(found) = probe()? {
            return Ok(found);
        }
        thread::sleep(TICK);
    }
}
