//! Processes that do for the daemon what can take long.
//!
//! An unbind can hang beyond the reach of any signal. A thread in that state would keep the whole
//! daemon from exiting, so each such task gets a process: this program again, with `--helper`.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use barswap_core::lease::Attachment;
use barswap_protocol::{Clearing, DieIndex};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};

use super::channel::{Channel, spawn};
use super::clearing::Progress;
use super::drivers::rescan::Reassign;
use super::drivers::start::{Failure, Start};
use super::drivers::{self, Attach, Detach};
use super::lock;

#[derive(Serialize, Deserialize)]
pub enum Task {
    Attach(Attach),
    Detach(Detach),
    Reassign(Reassign),
    Start(Start),
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The task is waiting, for this reason. Another report follows.
    Blocked(String),
    /// A die is being cleared. Another report follows.
    Clearing(Clearing),
    /// The task is done. The attachment is empty unless it was an attach.
    Done(Attachment),
    /// A start is done, but for these dies.
    Started(Vec<(DieIndex, Failure)>),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
struct Order {
    /// Tasks with the same lock run one after another, even if different daemons started them.
    lock: PathBuf,
    daemon: u32,
    task: Task,
}

/// Starts a task, and hands it `descriptors` to close. Its reports come through the channel.
pub fn start(lock: PathBuf, task: Task, descriptors: Vec<OwnedFd>) -> Result<Channel> {
    let (ours, theirs) = Channel::pair()?;
    ours.send(
        &Order {
            lock,
            daemon: std::process::id(),
            task,
        },
        &descriptors,
    )?;
    drop(descriptors);
    spawn(theirs.0)?;
    Ok(ours)
}

/// Does the task that the daemon has sent. This is the helper's `main`.
pub fn run() -> Result<()> {
    let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?);
    let (report, descriptors) = do_task(&channel)
        .unwrap_or_else(|error| (Report::Failed(format!("{error:#}")), Vec::new()));
    channel.send(&report, &descriptors)
}

fn do_task(channel: &Channel) -> Result<(Report, Vec<OwnedFd>)> {
    // A bind that outlived its daemon could follow the next daemon's unbind.
    set_pdeathsig(Signal::SIGKILL)?;
    // The daemon blocks the signals that it reads, and modprobe must not inherit that.
    SigSet::all().thread_unblock()?;
    let (Order { lock, daemon, task }, descriptors) =
        channel.receive(None)?.context("no order came")?;
    drop(descriptors);
    if std::os::unix::process::parent_id() != daemon {
        bail!("the daemon has gone");
    }
    let _lock = lock::wait_for(&lock)?;
    let done = || Report::Done(Attachment::default());
    let report = match task {
        Task::Attach(attach) => {
            let mut report = |clearing| channel.send(&Report::Clearing(clearing), &[]);
            let (attached, devices) = attach.run(&mut Progress::new(&mut report))?;
            return Ok((Report::Done(attached), devices));
        }
        Task::Reassign(reassign) => reassign.run().map(|()| done())?,
        Task::Start(start) => Report::Started(start.run()?),
        Task::Detach(detach) => {
            drivers::detach(&detach, |reason| {
                channel.send(&Report::Blocked(reason), &[])
            })?;
            done()
        }
    };
    Ok((report, Vec::new()))
}
