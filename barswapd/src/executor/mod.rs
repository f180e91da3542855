//! The lease engine at work: its tasks are done here, and their outcomes go back to it.

mod access;
mod holdings;
mod migration;
mod recovery;
mod status;
mod tasks;
mod users;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use barswap_core::ClientId;
use barswap_core::config::Config;
use barswap_core::lease::{Engine, Event};
use barswap_core::machine::Shrinking;
use barswap_core::protocol::{Description, Fault, FaultKind};
use barswap_core::seating::capacity::Capacity;
use barswap_core::sim::Fabric;
use barswap_core::text::counted;
use log::{error, info, warn};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub use self::recovery::give_back;
pub use self::tasks::Answer;
use self::tasks::SystemExecutor;
use crate::linux::clock::now;
use crate::options::Options;

/// How often a stop looks at the leases that are still ending.
const STOP_POLL: Duration = Duration::from_millis(2);
/// How long it gives them.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// What clients are served by. Nothing here waits.
pub struct Service {
    engine: Engine,
    executor: SystemExecutor,
    capacity: Capacity,
}

pub fn failed(error: &anyhow::Error) -> Fault {
    FaultKind::Failed.saying(format!("{error:#}"))
}

impl Service {
    /// Takes the hardware over, or picks it up from an earlier daemon.
    pub fn start(options: &Options, rig: Option<Fabric>, config: &Config) -> Result<Self> {
        let began = now();
        let (session, engine) = recovery::start(options, rig, config)?;
        let (total, trials) = ((now() - began).as_millis(), session.trial_time.as_millis());
        info!("started in {total} ms, of which trials took {trials} ms");
        let (layout, inventory) = (engine.layout(), engine.layout().inventory());
        let (dies, cards) =
            (counted(inventory.dies.len(), "die"), counted(inventory.cards.len(), "card"));
        match inventory.dies.iter().filter(|die| layout.is_shrunk(die.index)).count() {
            0 => info!(
                "laid out {dies} on {cards} through {}",
                counted(layout.unpaged().slots().len(), "slot")
            ),
            shrunk => info!("laid out {dies} on {cards}, and shrank {shrunk} of them"),
        }
        for die in &inventory.dies {
            if let Some(Shrinking::Failed { reason }) = die.shrinking(layout.machine()) {
                warn!("die {} ({}) did not shrink: {reason}", die.index, die.address);
            }
            if let Some(hindrance) = layout.hindrance(die.index) {
                warn!("die {} ({}) cannot be leased: {hindrance}", die.index, die.address);
            }
        }
        for (die, problem) in session.backend().problems(&session, layout) {
            error!("die {die} ({}) is unavailable: {problem}", inventory.die(die).address);
        }
        let (capacity, executor) = (Capacity::of(layout), SystemExecutor::new(session, &engine)?);
        Ok(Self { engine, executor, capacity })
    }

    /// Any answer comes from [`Service::next_answer`].
    pub fn handle(&mut self, event: Event) {
        self.engine.run(event, &mut self.executor);
    }

    pub fn next_answer(&mut self) -> Option<(ClientId, Result<Answer, Fault>)> {
        self.executor.answers.pop_front()
    }

    /// Tells the engine the news of helpers and jobs. Call it when the descriptor is readable.
    pub fn collect_events(&mut self) -> Result<()> {
        for (id, source) in self.executor.ready()? {
            if let Some(event) = self.executor.news(&self.engine, id, source) {
                self.handle(event);
            }
        }
        Ok(())
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.engine.deadline().into_iter().chain(self.executor.deadline()).min()
    }

    /// Does what is due, with one search at most.
    pub fn tick(&mut self) {
        let now = now();
        if self.executor.is_disturbed(&self.engine, now) {
            self.handle(Event::Disturbed);
        }
        self.executor.poll(now).into_iter().for_each(|event| self.handle(event));
        if self.engine.deadline().is_some_and(|time| time <= now) {
            self.handle(Event::Tick);
        }
    }

    pub fn describe(&self) -> Result<Description, Fault> {
        let layout = self.engine.layout();
        Description::of(layout.machine(), layout.config()).map_err(|error| failed(&error.into()))
    }

    /// Gives the hardware back, unless leases or resident dies still need it.
    pub fn stop(mut self) -> Result<()> {
        let limit = now() + STOP_LIMIT;
        self.tick();
        while self.engine.has_endings_under_way() && now() < limit {
            poll(
                &mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)],
                PollTimeout::try_from(STOP_POLL)?,
            )?;
            self.collect_events()?;
            self.tick();
        }
        let mut session = self.executor.session;
        session.ranges.leave().unwrap_or_else(|error| warn!("{error:#}"));
        session
            .journal
            .save_leases(self.engine.scheduler().next_lease(), self.engine.journalled())?;
        match self.engine.journalled().count() {
            0 if session.has_residents() => {
                info!("leaving the resident dies as they are");
                Ok(())
            }
            0 => session.restore().inspect(|()| info!("the registers are back as found")),
            held => {
                info!("leaving {} as they are for the next barswapd", counted(held, "lease"));
                Ok(())
            }
        }
    }
}

impl AsFd for Service {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.executor.epoll.0.as_fd()
    }
}
