//! Waiting for helpers, jobs and the kernel, on one descriptor.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use barswap_core::lease::Event;
use barswap_protocol::LeaseId;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::backend::Session;
use crate::linux::clock::now;
use crate::linux::notices::{Changes, Notices};

/// How often a job that sends no events is looked at.
const JOB_POLL: Duration = Duration::from_millis(100);
/// How soon after a function has come or gone the kernel is taken to have placed what it found.
const RESCAN_SETTLING: Duration = Duration::from_millis(200);
/// Epoll's token for [`Notices`].
const NOTICES: u64 = u64::MAX;
const SOURCES: [Source; 3] = [Source::Helper, Source::Job, Source::Holder];

/// One of a lease's descriptors.
#[derive(Clone, Copy)]
pub enum Source {
    Helper,
    Job,
    /// The process that a job is tied to.
    Holder,
}

pub struct Watcher {
    pub epoll: Epoll,
    /// The jobs that no descriptor tells of, and when to look at them next.
    polled_jobs: BTreeSet<LeaseId>,
    poll_at: Option<Duration>,
    /// When to repair once more, since the kernel may have been in the middle of a rescan.
    settled_at: Option<Duration>,
    are_notices_ready: bool,
    /// The events that the engine is to hear at the next tick.
    pending: Vec<Event>,
}

impl Watcher {
    pub fn new(session: &Session) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for descriptor in session
            .hardware
            .notices
            .iter()
            .flat_map(Notices::descriptors)
        {
            epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, NOTICES))?;
        }
        Ok(Self {
            epoll,
            polled_jobs: BTreeSet::new(),
            poll_at: None,
            settled_at: None,
            are_notices_ready: false,
            pending: Vec::new(),
        })
    }

    pub fn watch(&self, id: LeaseId, source: Source, descriptor: impl AsFd) -> Result<()> {
        let flags = match source {
            Source::Helper => EpollFlags::EPOLLIN,
            // The file of a cgroup that has been removed stays ready.
            Source::Job => EpollFlags::EPOLLPRI | EpollFlags::EPOLLET,
            Source::Holder => EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT,
        };
        let token = id.0 * SOURCES.len() as u64 + source as u64;
        Ok(self.epoll.add(descriptor, EpollEvent::new(flags, token))?)
    }

    pub fn poll_job(&mut self, id: LeaseId) {
        self.polled_jobs.insert(id);
        self.poll_at.get_or_insert(now() + JOB_POLL);
    }

    pub fn forget(&mut self, id: LeaseId) {
        self.polled_jobs.remove(&id);
    }

    /// Has the engine told of an event, once it has finished with the present one.
    pub fn send(&mut self, event: Event) {
        self.pending.push(event);
    }

    /// Returns the descriptors of leases that are ready.
    pub fn ready(&mut self) -> Result<Vec<(LeaseId, Source)>> {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO)?;
        let mut ready = Vec::new();
        for token in events[..count].iter().map(EpollEvent::data) {
            if token == NOTICES {
                self.are_notices_ready = true;
            } else {
                let sources = SOURCES.len() as u64;
                ready.push((
                    LeaseId(token / sources),
                    SOURCES[usize::try_from(token % sources)?],
                ));
            }
        }
        Ok(ready)
    }

    pub fn deadline(&self, notices: Option<&Notices>) -> Option<Duration> {
        let has_notices = self.are_notices_ready || notices.is_some_and(Notices::has_changes);
        if has_notices || !self.pending.is_empty() {
            return Some(Duration::ZERO);
        }
        self.poll_at.into_iter().chain(self.settled_at).min()
    }

    /// Returns what others may have changed since the last call.
    pub fn take_changes(&mut self, notices: &mut Notices, now: Duration) -> Changes {
        let has_settled = self.settled_at.take_if(|time| *time <= now).is_some();
        if !(std::mem::take(&mut self.are_notices_ready) || has_settled || notices.has_changes()) {
            return Changes::default();
        }
        let mut changes = notices.take();
        if has_settled {
            notices.watch_attributes();
            changes.registers = true;
        }
        if changes.is_unfinished {
            self.settled_at = Some(now + RESCAN_SETTLING);
        }
        changes
    }

    /// Returns the events that are due, and that no descriptor brings.
    pub fn take_events(&mut self, now: Duration) -> Vec<Event> {
        if self.poll_at.is_some_and(|time| time <= now) {
            self.pending
                .extend(self.polled_jobs.iter().copied().map(Event::JobChanged));
            self.poll_at = (!self.polled_jobs.is_empty()).then_some(now + JOB_POLL);
        }
        std::mem::take(&mut self.pending)
    }
}
