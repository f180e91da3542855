//! Doing the engine's tasks: the journal, the bus, drivers, jobs and flags.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::layout::Access;
use barswap_core::lease::{self, Denial, Engine, Event, Executor, Failure, Kind, Outcome, Task};
use barswap_core::protocol::{Fault, Grant};
use barswap_core::schedule::{Holder, Lease, Stage, Tenure};
use barswap_core::{ClientId, LeaseId, routing};
use barswap_memory::KeepFlag;
use log::{Level, debug, log_enabled, warn};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::holdings::{Helper, Holdings, Source, failure};
use crate::backend::Session;
use crate::journal::ledger_file::LedgerFile;
use crate::linux::bpf::Rule;
use crate::linux::channel::Channel;
use crate::linux::clock::now;
use crate::linux::drivers::{Attach, Detach, nodes};
use crate::linux::notices::Notices;
use crate::linux::{helper, memfd, processes, syscalls};

/// How often a job that sends no events is looked at.
const JOB_POLL: Duration = Duration::from_millis(100);
/// How soon after a function has come or gone the kernel is taken to have placed what it found.
const RESCAN_SETTLING: Duration = Duration::from_millis(200);
/// Epoll's token for [`crate::linux::notices`].
const NOTICES: u64 = u64::MAX;
const SOURCES: u64 = Source::ALL.len() as u64;

pub enum Answer {
    /// With the flag of a kept lease.
    Granted(Grant, Option<OwnedFd>),
    /// Another answer follows.
    Clearing(Grant),
    Done,
}

pub struct SystemExecutor {
    pub session: Session,
    pub answers: VecDeque<(ClientId, Result<Answer, Fault>)>,
    /// Watches helpers and jobs.
    pub epoll: Epoll,
    /// When to look at the jobs that it cannot watch.
    poll_at: Option<Duration>,
    /// When to repair once more.
    settled_at: Option<Duration>,
    has_notices: bool,
    /// For the next [`Self::poll`].
    news: Vec<Event>,
    pub(super) holdings: BTreeMap<LeaseId, Holdings>,
    pub(super) ledger: LedgerFile,
    /// The guard's rules, if they are known.
    pub(super) guarded: Option<Vec<Rule>>,
}

impl Executor for SystemExecutor {
    fn now(&self) -> Duration {
        now()
    }

    fn perform(&mut self, engine: &Engine, task: Task) -> Result<Outcome, Failure> {
        self.session.hardware.promise(|| engine.promised());
        let logged = log_enabled!(Level::Debug).then(|| (task.clone(), now()));
        let outcome = self.try_task(engine, task).map_err(|error| failure(&error));
        if let Some((task, began)) = logged {
            debug!("{} us for {task:?}: {outcome:?}", (now() - began).as_micros());
        }
        outcome
    }

    fn answer(&mut self, engine: &Engine, client: ClientId, answer: Result<lease::Answer, Denial>) {
        let answer = answer.map_err(Fault::from).map(|answer| match answer {
            lease::Answer::Done => Answer::Done,
            lease::Answer::Granted(id) => Answer::Granted(
                Grant::of(engine.layout(), engine.lease(id)),
                self.of(id).flag_file.take(),
            ),
        });
        self.answers.push_back((client, answer));
    }
}

impl SystemExecutor {
    /// For the leases that `engine` has taken up from an earlier daemon.
    pub fn new(mut session: Session, engine: &Engine) -> Result<Self> {
        session.hardware.promise(|| engine.promised());
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for descriptor in session.hardware.notices.iter().flat_map(Notices::descriptors) {
            epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, NOTICES))?;
        }
        let (answers, holdings, poll_at, settled_at, has_notices, news) = Default::default();
        let mut executor = Self {
            ledger: session.open_ledger()?,
            guarded: None,
            session,
            answers,
            epoll,
            poll_at,
            settled_at,
            has_notices,
            news,
            holdings,
        };
        for lease in engine.scheduler().leases() {
            let holdings = executor.of(lease.id);
            (holdings.has_windows, holdings.has_lock) = (true, true);
            if lease.tenure == Tenure::Job {
                executor.open_job(lease)?;
                // It may have emptied since the engine was told of it.
                executor.poll_at = Some(Duration::ZERO);
            }
            if lease.stage == Stage::Active {
                executor.note_earlier_user(engine.layout(), lease)?;
                give_nodes(engine, lease).unwrap_or_else(|error| warn!("{error:#}"));
            }
        }
        executor.guard_nodes(engine).unwrap_or_else(|error| warn!("{error:#}"));
        Ok(executor)
    }

    pub fn of(&mut self, id: LeaseId) -> &mut Holdings {
        self.holdings.entry(id).or_default()
    }

    pub fn ready(&mut self) -> Result<Vec<(LeaseId, Source)>> {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO)?;
        let decode =
            |token: u64| (LeaseId(token / SOURCES), Source::ALL[(token % SOURCES) as usize]);
        let tokens = events[..count].iter().map(EpollEvent::data);
        self.has_notices |= tokens.clone().any(|token| token == NOTICES);
        Ok(tokens.filter(|&token| token != NOTICES).map(decode).collect())
    }

    pub fn news(&mut self, engine: &Engine, id: LeaseId, source: Source) -> Option<Event> {
        let holdings = self.holdings.get_mut(&id)?;
        match source {
            Source::Helper => {
                let event = holdings.helper_news(id)?;
                if let (Event::Progressed(_), Some(client)) = (&event, engine.awaiting(id)) {
                    let mut grant = Grant::of(engine.layout(), engine.lease(id));
                    grant.clearing = holdings.clearing;
                    self.answers.push_back((client, Ok(Answer::Clearing(grant))));
                }
                Some(event)
            }
            Source::Job => Some(Event::JobChanged(id)),
            Source::Tie => Some(Event::Orphaned(id)),
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        let now = (self.has_notices() || !self.news.is_empty()).then_some(Duration::ZERO);
        [now, self.poll_at, self.settled_at].into_iter().flatten().min()
    }

    fn has_notices(&self) -> bool {
        self.has_notices || self.session.hardware.notices.as_ref().is_some_and(Notices::has_news)
    }

    /// Gives lessees their nodes back, and says whether the registers need a repair.
    pub fn is_disturbed(&mut self, engine: &Engine, now: Duration) -> bool {
        let has_settled = self.settled_at.take_if(|time| *time <= now).is_some();
        if !has_settled && !self.has_notices() {
            return false;
        }
        self.has_notices = false;
        let Some(notices) = &mut self.session.hardware.notices else { return false };
        let news = notices.take();
        if has_settled {
            notices.watch_attributes();
        }
        if news.is_unfinished {
            self.settled_at = Some(now + RESCAN_SETTLING);
        }
        for lease in
            engine.scheduler().leases().filter(|it| news.of_nodes && it.stage == Stage::Active)
        {
            give_nodes(engine, lease).unwrap_or_else(|error| warn!("{error:#}"));
        }
        news.of_bus || has_settled
    }

    /// The news that no descriptor brings.
    pub fn poll(&mut self, now: Duration) -> Vec<Event> {
        let mut events = std::mem::take(&mut self.news);
        if self.poll_at.take_if(|time| *time <= now).is_some() {
            for (&id, job) in
                self.holdings.iter().filter_map(|(id, it)| Some((id, it.job.as_ref()?)))
            {
                events.push(Event::JobChanged(id));
                if job.events().is_none() {
                    self.poll_at = Some(now + JOB_POLL);
                }
            }
        }
        events
    }

    fn try_task(&mut self, engine: &Engine, task: Task) -> Result<Outcome> {
        let (scheduler, layout, backend) =
            (engine.scheduler(), engine.layout(), self.session.backend());
        match task {
            Task::Check(id) => backend.check(&self.session, layout, engine.lease(id))?,
            Task::Save => {
                self.session.journal.note_leases(scheduler.next_lease(), engine.journalled())?
            }
            Task::Route(seats) => backend.route(&mut self.session.hardware, scheduler, &seats)?,
            Task::Repair => {
                self.notice_cut_off(engine);
                backend.route_all(&mut self.session, scheduler)?;
            }
            Task::ConfirmParked(seats) => {
                ensure!(routing::are_parked(&mut self.session.hardware, layout, &seats));
            }
            Task::Attach(id) => return self.attach(engine, engine.lease(id)),
            Task::HandOver(id) => self.hand_over(engine, engine.lease(id))?,
            Task::OpenJob(id, Holder { uid, pid, .. }) => {
                // A connection can outlive the process that made it, whose pid may then be another's.
                let owner = fs::metadata(format!("/proc/{pid}"))?.uid();
                ensure!(uid == 0 || owner == uid, "the process that made this connection has gone");
                self.open_job(engine.lease(id))?;
                self.confine_jobs(engine)?;
                self.guard_nodes(engine)?;
            }
            Task::AddProcess(id, pid) => self.of(id).job()?.add(pid, &engine.lease(id).job)?,
            Task::CheckJob(id) => return self.of(id).job()?.state(),
            Task::ListJob(id) => return self.of(id).list(),
            Task::Kill(id) => return self.of(id).kill(),
            Task::ReadFlags => return Ok(self.flagged(|_, flag| flag.is_idle())),
            Task::Recall(recalls) => {
                return Ok(self.flagged(|id, flag| {
                    if recalls.firm.contains(&id) {
                        return flag.recall();
                    }
                    flag.cancel_recall();
                    recalls.if_idle.contains(&id) && flag.take_if_idle()
                }));
            }
            Task::Revoke(id) => self.revoke(engine, engine.lease(id))?,
            Task::Detach(id) => {
                // A helper that is still clearing must have gone before the dies are parked. Even a
                // detach of nothing waits for that.
                let is_attaching = matches!(self.of(id).helper, Some(Helper::Attaching(_)));
                let task = backend.detach(self.session.host(), layout, engine.lease(id));
                if let Some(task) = task.or_else(|| is_attaching.then(Detach::default)) {
                    self.guard_nodes(engine).unwrap_or_else(|error| warn!("{error:#}"));
                    return self.start_helper(id, helper::Task::Detach(task), Helper::Detaching);
                }
            }
            Task::Forget(id) => {
                let had_driver = self.holdings.get(&id).is_some_and(|it| it.has_lock);
                let forgotten = self.forget(id);
                if had_driver { self.guard_nodes(engine).and(forgotten)? } else { forgotten? }
            }
            other => bail!("this daemon cannot do {other:?}"),
        }
        Ok(Outcome::Done)
    }

    fn watch(&self, id: LeaseId, source: Source, descriptor: impl AsFd) -> Result<()> {
        let flags = match source {
            // The file of a cgroup that has been removed stays ready.
            Source::Job => EpollFlags::EPOLLPRI | EpollFlags::EPOLLET,
            Source::Tie => EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT,
            Source::Helper => EpollFlags::EPOLLIN,
        };
        Ok(self.epoll.add(descriptor, EpollEvent::new(flags, id.0 * SOURCES + source as u64))?)
    }

    fn start_helper(
        &mut self,
        id: LeaseId,
        task: helper::Task,
        role: fn(Channel) -> Helper,
    ) -> Result<Outcome> {
        let lock = self.session.lease_file(id, "lock");
        let holdings = self.of(id);
        holdings.has_lock = true;
        // The last close of a VFIO device resets it, which takes too long to do here.
        let channel = helper::start(lock, task, std::mem::take(&mut holdings.devices))?;
        self.watch(id, Source::Helper, &channel)?;
        self.of(id).helper = Some(role(channel));
        Ok(Outcome::Underway)
    }

    fn attach(&mut self, engine: &Engine, lease: &Lease) -> Result<Outcome> {
        let clearing = self.clearing_for(engine.layout(), lease);
        let is_due = !clearing.dies.is_empty();
        let backend = self.session.backend();
        let task = backend.attach(&mut self.session.hardware, engine.scheduler(), lease)?;
        let Some(task) = task.or_else(|| is_due.then(Attach::default)) else {
            return Ok(Outcome::Done);
        };
        self.guard_nodes(engine)?;
        self.of(lease.id).has_windows |= is_due;
        let task = helper::Task::Attach(Attach { clearing, ..task });
        self.start_helper(lease.id, task, Helper::Attaching)
    }

    /// Whoever may have used a die while it was not routed has read wrong words, and must not go on.
    fn notice_cut_off(&mut self, engine: &Engine) {
        for lease in engine.routed().filter(|it| it.stage == Stage::Active) {
            let is_in_use = lease.tenure == Tenure::Job || self.of(lease.id).has_lent_window;
            let is_lost =
                |seat| !routing::is_routed(&mut self.session.hardware, engine.layout(), seat);
            // A VFIO client may turn decoding off itself.
            if is_in_use && lease.access != Access::Vfio && lease.seats.iter().any(is_lost) {
                self.news.push(Event::CutOff(lease.id));
            }
        }
    }

    fn hand_over(&mut self, engine: &Engine, lease: &Lease) -> Result<()> {
        self.session.backend().confirm(&mut self.session.hardware, engine.scheduler(), lease)?;
        super::migration::thaw(&self.session, lease)?;
        if lease.access == Access::Driver {
            self.session.unbound.retain(|&die, _| lease.dies().all(|bound| bound != die));
        }
        self.note_user(engine.layout(), lease)?;
        if self.of(lease.id).has_lock {
            self.guard_nodes(engine)?;
        }
        if !lease.nodes.is_empty() {
            // Other jobs are shut out of the new nodes before those can be opened.
            self.confine_jobs(engine)?;
            give_nodes(engine, lease)?;
        }
        if Kind::of(lease) == Kind::Kept {
            let file = memfd::sealed("barswap-keep", KeepFlag::BYTES)?;
            self.of(lease.id).flag.insert(KeepFlag::new(&file)?).pick_up();
            self.of(lease.id).flag_file = Some(file.into());
        }
        Ok(())
    }

    fn open_job(&mut self, lease: &Lease) -> Result<()> {
        let id = lease.id;
        let job = self.session.host().job(lease)?;
        if lease.job.tied {
            // Opened first, so that it is the process that is then found to be the holder.
            let holder = syscalls::open_process(lease.holder.pid).ok();
            match holder.filter(|_| processes::has_lived_since(lease.holder.pid, lease.began)) {
                Some(holder) => {
                    self.watch(id, Source::Tie, &holder)?;
                    self.of(id).tie = Some(holder);
                }
                None => self.news.push(Event::Orphaned(id)),
            }
        }
        match job.events() {
            Some(events) => self.watch(id, Source::Job, events)?,
            None => _ = self.poll_at.get_or_insert(now() + JOB_POLL),
        }
        self.of(id).job = Some(job);
        Ok(())
    }

    fn confine_jobs(&mut self, engine: &Engine) -> Result<()> {
        let nodes_of = |is_chosen: &dyn Fn(&Lease) -> bool| -> Vec<_> {
            let leases = engine.scheduler().leases().filter(|lease| is_chosen(lease));
            leases.flat_map(|lease| &lease.nodes).cloned().collect()
        };
        let known = nodes_of(&|_| true);
        for (&id, holdings) in &mut self.holdings {
            if let Some(job) = &mut holdings.job {
                job.confine(&nodes_of(&|lease| lease.is_or_spills(id)), &known)?;
            }
        }
        Ok(())
    }

    /// The kept leases whose flags pass a test.
    fn flagged(&self, passes: impl Fn(LeaseId, &KeepFlag) -> bool) -> Outcome {
        let flags = self.holdings.iter().filter_map(|(&id, it)| Some((id, it.flag.as_ref()?)));
        Outcome::Leases(flags.filter(|&(id, flag)| passes(id, flag)).map(|(id, _)| id).collect())
    }

    fn revoke(&mut self, engine: &Engine, lease: &Lease) -> Result<()> {
        let holdings = self.of(lease.id);
        holdings.flag.take().inspect(|flag| _ = flag.recall());
        if !holdings.has_windows {
            return Ok(());
        }
        let seats = lease.seats.iter();
        let bars: Vec<_> =
            seats.clone().filter_map(|it| Some(engine.layout().window(it)?.0)).collect();
        self.session.host().revoke(&bars, &seats.map(|seat| seat.slots).collect::<Vec<_>>())
    }

    fn forget(&mut self, id: LeaseId) -> Result<()> {
        let Some(holdings) = self.holdings.remove(&id) else { return Ok(()) };
        let removed = holdings.job.map_or(Ok(()), |job| job.remove());
        match holdings.has_lock.then(|| fs::remove_file(self.session.lease_file(id, "lock"))) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
                Err(error).context("cannot remove its lock")
            }
            _ => removed,
        }
    }
}

fn give_nodes(engine: &Engine, lease: &Lease) -> Result<()> {
    let mut ours = lease.nodes.iter().filter(|node| engine.layout().is_bound_by_lease(node.die));
    ours.try_for_each(|node| nodes::hand_over(node, lease.holder.uid))
}
