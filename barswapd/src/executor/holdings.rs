//! What the daemon has open for a lease. The lease's state is the engine's alone.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use barswap_core::LeaseId;
use barswap_core::lease::{Event, Failure, Outcome};
use barswap_core::protocol::Clearing;
use barswap_memory::KeepFlag;
use nix::sys::signal::Signal;

use crate::linux::channel::Channel;
use crate::linux::clock::now;
use crate::linux::helper::Report;
use crate::linux::job::Job;
use crate::linux::job::outsiders::{Dies, Outsiders};
use crate::linux::keeper::{Order, Secured};
use crate::linux::processes;
use crate::linux::sleep::Sleeper;

const MOMENT: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Holdings {
    pub helper: Option<Helper>,
    pub job: Option<Box<dyn Job>>,
    pub sleeper: Option<Sleeper>,
    /// The holder of a tied job, as a pidfd.
    pub tie: Option<OwnedFd>,
    pub outsiders: Outsiders,
    pub work: Work,
    pub keeper: Option<Channel>,
    pub awaits_keeper: bool,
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

/// While a clone of it lives, the daemon is working on a lease's dies, and its job is not asleep.
pub type Work = Rc<()>;

pub enum Helper {
    Attaching(Channel),
    Detaching(Channel),
}

/// Which of a lease's descriptors has news.
#[derive(Clone, Copy)]
pub enum Source {
    Helper,
    Job,
    Keeper,
    Alarm,
    Tie,
}

impl Source {
    pub const ALL: [Self; 5] = [Self::Helper, Self::Job, Self::Keeper, Self::Alarm, Self::Tie];
}

pub fn failure(error: &anyhow::Error) -> Failure {
    Failure(format!("{error:#}"))
}

/// A freeze or a keeper is usually done sooner than the daemon could fall asleep and wake again.
fn give_a_moment(mut is_pending: impl FnMut() -> bool) {
    let limit = now() + MOMENT;
    while is_pending() && now() < limit {
        std::thread::yield_now();
    }
}

impl Holdings {
    pub fn job(&mut self) -> Result<&mut dyn Job> {
        Ok(&mut **self.job.as_mut().context("it has no job")?)
    }

    pub fn shared_job(&mut self) -> Result<(&mut dyn Job, &mut Sleeper)> {
        let (job, sleeper) =
            self.job.as_mut().zip(self.sleeper.as_mut()).context("it has no shared job")?;
        Ok((&mut **job, sleeper))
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

    pub fn check_work(&mut self) -> Result<Outcome> {
        let is_left_alone = Rc::strong_count(&self.work) == 1;
        let (job, sleeper) = self.shared_job()?;
        Ok(if is_left_alone && sleeper.look(job)? { Outcome::Asleep } else { Outcome::Running })
    }

    pub fn freeze(&mut self) -> Result<()> {
        let (job, sleeper) = self.shared_job()?;
        sleeper.freeze(job)?;
        give_a_moment(|| job.state().is_ok_and(|state| state == Outcome::Running));
        Ok(())
    }

    /// Has `keeper` duplicate the frozen job's descriptors.
    pub fn secure(&mut self, keeper: Channel, dies: Dies) -> Result<()> {
        keeper.send(&Order::Secure { processes: self.job()?.processes()?, dies }, &[])?;
        give_a_moment(|| keeper.is_silent());
        (self.keeper, self.awaits_keeper) = (Some(keeper), true);
        Ok(())
    }

    pub fn thaw(&mut self) -> Result<()> {
        // A late answer must not pass for that of the next turn.
        let is_late = std::mem::take(&mut self.awaits_keeper);
        // One that nobody joined has nothing to thaw.
        let thawed = self.shared_job().map_or(Ok(()), |(job, sleeper)| sleeper.thaw(job));
        self.keeper.take_if(|keeper| keeper.send(&Order::LetGo, &[]).is_err() || is_late);
        thawed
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

    pub fn keeper_news(&mut self, id: LeaseId) -> Option<Event> {
        let answer = self.keeper.as_ref()?.receive::<Secured>(Some(Duration::ZERO)).transpose()?;
        let secured = answer.and_then(|(secured, _)| secured.map_err(|problem| anyhow!(problem)));
        // One that has died holds nothing, and is replaced when one is next needed.
        self.keeper.take_if(|_| secured.is_err());
        std::mem::take(&mut self.awaits_keeper)
            .then(|| Event::Secured(id, secured.map_err(|error| failure(&error))))
    }
}
