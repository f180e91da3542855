//! The lease engine at work on this machine.

mod access;
mod holdings;
mod migration;
mod recovery;
mod status;
mod system;
mod users;
mod watcher;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use barswap_core::config::Config;
use barswap_core::lease::{ClientId, Engine, Event, Lease};
use barswap_core::machine::report::Report;
use barswap_core::machine::{Shrinking, snapshot};
use barswap_core::seating::capacity_of;
use barswap_core::sim::Fabric;
use barswap_protocol::text::counted;
use barswap_protocol::{Capacity, Description, Fault, FaultKind};
use log::{error, info, warn};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub use self::recovery::give_back;
pub use self::system::Answer;
use self::system::SystemExecutor;
use crate::linux::clock::now;
use crate::options::Options;

/// How often a stop looks at the leases that are still ending.
const STOP_POLL: Duration = Duration::from_millis(2);
/// How long a stop waits for them.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// What serves clients. None of its methods waits.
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
        let total = (now() - began).as_millis();
        let trials = session.trial_time.as_millis();
        info!("started in {total} ms, of which trials took {trials} ms");
        let layout = engine.layout();
        let inventory = engine.layout().inventory();
        let dies = counted(inventory.dies.len(), "die");
        let cards = counted(inventory.cards.len(), "card");
        match inventory
            .dies
            .iter()
            .filter(|die| layout.is_shrunk(die.index))
            .count()
        {
            0 => info!(
                "laid out {dies} on {cards} through {}",
                counted(layout.unpaged().slots().len(), "slot")
            ),
            shrunk => info!("laid out {dies} on {cards}, and shrank {shrunk} of them"),
        }
        for die in &inventory.dies {
            if let Some(Shrinking::Failed { reason }) = die.shrinking(layout.machine()) {
                warn!(
                    "die {} ({}) did not shrink: {reason}",
                    die.index, die.address
                );
            }
            if let Some(hindrance) = layout.hindrance(die.index) {
                warn!(
                    "die {} ({}) cannot be leased: {hindrance}",
                    die.index, die.address
                );
            }
        }
        for (die, problem) in session.backend().problems(&session, layout) {
            error!(
                "die {die} ({}) is unavailable: {problem}",
                inventory.die(die).address
            );
        }
        let capacity = capacity_of(layout);
        let executor = SystemExecutor::new(session, &engine)?;
        Ok(Self {
            engine,
            executor,
            capacity,
        })
    }

    /// Gives the engine an event. Any answer comes from [`Service::next_answer`].
    pub fn handle(&mut self, event: Event) {
        self.engine.handle(event, &mut self.executor);
    }

    pub fn next_answer(&mut self) -> Option<(ClientId, Result<Answer, Fault>)> {
        self.executor.answers.pop_front()
    }

    /// Tells the engine what helpers and jobs have done. Call it when the descriptor is readable.
    pub fn collect_events(&mut self) -> Result<()> {
        for (id, source) in self.executor.watcher.ready()? {
            if let Some(event) = self.executor.read_event(&self.engine, id, source) {
                self.handle(event);
            }
        }
        Ok(())
    }

    pub fn deadline(&self) -> Option<Duration> {
        let notices = self.executor.session.hardware.notices.as_ref();
        self.engine
            .deadline()
            .into_iter()
            .chain(self.executor.watcher.deadline(notices))
            .min()
    }

    /// Does what is due, with one search at most.
    pub fn tick(&mut self) {
        let now = now();
        if let Some(notices) = &mut self.executor.session.hardware.notices {
            let changes = self.executor.watcher.take_changes(notices, now);
            if changes.node_owners {
                SystemExecutor::restore_node_owners(&self.engine);
            }
            if changes.registers {
                self.handle(Event::Disturbed);
            }
        }
        for event in self.executor.watcher.take_events(now) {
            self.handle(event);
        }
        if self.engine.deadline().is_some_and(|time| time <= now) {
            self.handle(Event::Tick);
        }
    }

    pub fn describe(&self) -> Result<Description> {
        let layout = self.engine.layout();
        let report = Report {
            machine: layout.machine().clone(),
            ..Report::default()
        };
        Ok(Description {
            snapshot: snapshot::to_json(&report)?,
            config: serde_json::to_value(layout.config())?,
        })
    }

    /// Gives the hardware back, unless leases or resident dies still need it.
    pub fn stop(mut self) -> Result<()> {
        let limit = now() + STOP_LIMIT;
        self.tick();
        while self.engine.leases().any(Lease::is_leaving) && now() < limit {
            poll(
                &mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)],
                PollTimeout::try_from(STOP_POLL)?,
            )?;
            self.collect_events()?;
            self.tick();
        }
        let mut session = self.executor.session;
        session
            .ranges
            .leave()
            .unwrap_or_else(|error| warn!("{error:#}"));
        let leases = self.engine.stored_leases();
        let count = leases.len();
        session
            .journal
            .save_leases(self.engine.next_lease(), leases)?;
        match count {
            0 if session.has_residents() => {
                info!("leaving the resident dies as they are");
                Ok(())
            }
            0 => {
                session.restore()?;
                info!("the registers are back as found");
                Ok(())
            }
            held => {
                info!(
                    "leaving {} as they are for the next barswapd",
                    counted(held, "lease")
                );
                Ok(())
            }
        }
    }
}

impl AsFd for Service {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.executor.watcher.epoll.0.as_fd()
    }
}
