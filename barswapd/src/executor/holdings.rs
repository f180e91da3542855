//! What the daemon has open for a lease. The lease's state is the engine's alone.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use barswap_core::LeaseId;
use barswap_core::lease::{Event, Failure, Outcome};
use barswap_core::protocol::Clearing;
use barswap_memory::KeepFlag;
use nix::sys::signal::Signal;

use crate::linux::channel::Channel;
use crate::linux::helper::Report;
use crate::linux::job::Job;
use crate::linux::processes;

#[derive(Default)]
pub struct Holdings {
    pub helper: Option<Helper>,
    pub job: Option<Box<dyn Job>>,
    /// The holder of a tied job, as a pidfd.
    pub tie: Option<OwnedFd>,
    /// VFIO's, in die order.
    pub devices: Vec<OwnedFd>,
    /// Whether a window descriptor may have been handed out.
    pub has_windows: bool,
    /// Whether its holder is known to have been given one.
    pub has_lent_window: bool,
    /// How far the clearing of its dies is, while that lasts.
    pub clearing: Option<Clearing>,
    /// Whether a helper may have made its lock file.
    pub has_lock: bool,
    pub flag: Option<KeepFlag>,
    /// The client's end of that, until the grant takes it.
    pub flag_file: Option<OwnedFd>,
}

pub enum Helper {
    Attaching(Channel),
    Detaching(Channel),
}

/// Which of a lease's descriptors has news.
#[derive(Clone, Copy)]
pub enum Source {
    Helper,
    Job,
    Tie,
}

impl Source {
    pub const ALL: [Self; 3] = [Self::Helper, Self::Job, Self::Tie];
}

pub fn failure(error: &anyhow::Error) -> Failure {
    Failure(format!("{error:#}"))
}

impl Holdings {
    pub fn job(&mut self) -> Result<&mut dyn Job> {
        Ok(&mut **self.job.as_mut().context("it has no job")?)
    }

    /// `Processes` or `Empty`.
    pub fn list(&mut self) -> Result<Outcome> {
        let pids = self.job()?.processes()?;
        Ok(if pids.is_empty() {
            Outcome::Empty
        } else {
            Outcome::Processes(processes::names(&pids))
        })
    }

    /// A process leaves the list before its driver is done with it, but the job is not empty until then.
    pub fn kill(&mut self) -> Result<Outcome> {
        let pids = self.job()?.processes()?;
        pids.iter().try_for_each(|&pid| processes::signal(pid, Signal::SIGKILL))?;
        Ok(match self.job()?.state()? {
            Outcome::Empty => Outcome::Empty,
            _ if pids.is_empty() => Outcome::Processes("a process that is exiting".to_owned()),
            _ => Outcome::Processes(processes::names(&pids)),
        })
    }

    pub fn helper_news(&mut self, id: LeaseId) -> Option<Event> {
        let (Helper::Attaching(channel) | Helper::Detaching(channel)) = self.helper.as_ref()?;
        let outcome = match channel.receive(Some(Duration::ZERO)).transpose()? {
            Ok((Report::Blocked(reason), _)) => return Some(Event::Blocked(id, reason)),
            Ok((Report::Clearing(clearing), _)) => {
                self.clearing = Some(clearing);
                return Some(Event::Progressed(id));
            }
            Ok((Report::Done(attachment), devices)) => {
                self.devices = devices;
                Ok(attachment)
            }
            Ok((Report::Started(_), _)) => Err(Failure("the helper did another task".to_owned())),
            Ok((Report::Failed(message), _)) => Err(Failure(message)),
            Err(error) => Err(failure(&error)),
        };
        self.clearing = None;
        Some(match self.helper.take()? {
            Helper::Attaching(_) => Event::Attached(id, outcome),
            Helper::Detaching(_) => Event::Detached(id, outcome.map(drop)),
        })
    }
}
