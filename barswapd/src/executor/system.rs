//! Doing what the lease engine asks: the journal, the bus, drivers, jobs and flags.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use barswap_core::layout::Seat;
use barswap_core::lease::{
    ClientId, Engine, Event, Executor, Lease, Progress, Recalls, Refusal, Reply,
};
use barswap_core::routing;
use barswap_memory::KeepFlag;
use barswap_protocol::{Access, Fault, Grant, Holder, LeaseId, Stage};
use log::warn;
use nix::sys::signal::Signal;

use super::holdings::{Helper, Holdings};
use super::migration;
use super::users::Users;
use super::watcher::{Source, Watcher};
use crate::backend::Session;
use crate::linux::channel::Channel;
use crate::linux::clock::now;
use crate::linux::drivers::{Attach, Detach, nodes};
use crate::linux::job::Job;
use crate::linux::{helper, memfd, processes};

/// What a client is sent, unless it is refused.
pub enum Answer {
    /// It has a lease. A kept one comes with its flag.
    Granted(Grant, Option<OwnedFd>),
    /// Its dies are being cleared, and another answer follows.
    Clearing(Grant),
    Done,
}

pub struct SystemExecutor {
    pub session: Session,
    pub answers: VecDeque<(ClientId, Result<Answer, Fault>)>,
    pub watcher: Watcher,
    pub users: Users,
    pub holdings: BTreeMap<LeaseId, Holdings>,
}

impl SystemExecutor {
    /// Also takes up the leases that `engine` has from an earlier daemon.
    pub fn new(mut session: Session, engine: &Engine) -> Result<Self> {
        session.hardware.promise(engine);
        let mut executor = Self {
            watcher: Watcher::new(&session)?,
            users: Users::new(session.open_ledger()?),
            answers: VecDeque::new(),
            holdings: BTreeMap::new(),
            session,
        };
        for lease in engine.leases() {
            let holdings = executor.holdings_of(lease.id);
            holdings.may_have_windows = true;
            holdings.may_have_lock = true;
            if lease.job.is_some() {
                let job = executor.session.host().find_job(lease)?;
                executor.watch_job(lease, job)?;
                // It may have emptied since the engine was told of it.
                executor.watcher.send(Event::JobChanged(lease.id));
            }
            if lease.stage() == Stage::Active {
                executor
                    .users
                    .note_earlier_user(&executor.session, engine.layout(), lease)?;
                give_nodes(engine, lease).unwrap_or_else(|error| warn!("{error:#}"));
            }
        }
        executor
            .guard_nodes(engine)
            .unwrap_or_else(|error| warn!("{error:#}"));
        Ok(executor)
    }

    pub fn holdings_of(&mut self, id: LeaseId) -> &mut Holdings {
        self.holdings.entry(id).or_default()
    }

    /// Returns the event that a lease's descriptor has become ready with, if there is one yet.
    pub fn read_event(&mut self, engine: &Engine, id: LeaseId, source: Source) -> Option<Event> {
        let holdings = self.holdings.get_mut(&id)?;
        let event = match source {
            Source::Job => Event::JobChanged(id),
            Source::Holder => Event::Orphaned(id),
            Source::Helper => holdings.read_helper(id)?,
        };
        if let Event::Progressed(_) = event
            && let Some(client) = engine.lease(id).waiting_client()
        {
            let grant = engine.lease(id).grant(engine.layout());
            let progress = Answer::Clearing(Grant {
                clearing: holdings.clearing,
                ..grant
            });
            self.answers.push_back((client, Ok(progress)));
        }
        Some(event)
    }

    /// Gives lessees their device nodes again, after NVIDIA's tools may have reset the owners.
    pub fn restore_node_owners(engine: &Engine) {
        for lease in engine
            .leases()
            .filter(|lease| lease.stage() == Stage::Active)
        {
            give_nodes(engine, lease).unwrap_or_else(|error| warn!("{error:#}"));
        }
    }

    fn guard_nodes(&mut self, engine: &Engine) -> Result<()> {
        self.users
            .guard_nodes(&self.session, engine, &self.holdings)
    }

    fn job(&mut self, id: LeaseId) -> Result<&mut Box<dyn Job>> {
        self.holdings_of(id).job.as_mut().context("it has no job")
    }

    fn start_helper(
        &mut self,
        id: LeaseId,
        task: helper::Task,
        role: fn(Channel) -> Helper,
    ) -> Result<Progress> {
        let lock = self.session.lease_file(id, "lock");
        let holdings = self.holdings_of(id);
        holdings.may_have_lock = true;
        // The last close of a VFIO device resets it, which takes too long to do here.
        let channel = helper::start(lock, task, std::mem::take(&mut holdings.vfio_devices))?;
        self.watcher.watch(id, Source::Helper, &channel.0)?;
        self.holdings_of(id).helper = Some(role(channel));
        Ok(Progress::UnderWay)
    }

    fn watch_job(&mut self, lease: &Lease, job: Box<dyn Job>) -> Result<()> {
        let id = lease.id;
        if lease.job.as_ref().is_some_and(|job| job.options.tied) {
            match processes::open_if_alive_since(lease.holder.pid, lease.began) {
                Some(holder) => {
                    self.watcher.watch(id, Source::Holder, &holder)?;
                    self.holdings_of(id).holder = Some(holder);
                }
                None => self.watcher.send(Event::Orphaned(id)),
            }
        }
        match job.events() {
            Some(events) => self.watcher.watch(id, Source::Job, events)?,
            None => self.watcher.poll_job(id),
        }
        self.holdings_of(id).job = Some(job);
        Ok(())
    }

    /// Lets each job open its own GPUs' nodes, and no others.
    fn confine_jobs(&mut self, engine: &Engine) -> Result<()> {
        let all: Vec<_> = engine
            .leases()
            .flat_map(|lease| lease.nodes.clone())
            .collect();
        for (&id, holdings) in &mut self.holdings {
            if let Some(job) = &mut holdings.job {
                let own = engine.leases().filter(|lease| lease.is_or_spills(id));
                job.confine(
                    &own.flat_map(|lease| lease.nodes.clone())
                        .collect::<Vec<_>>(),
                    &all,
                )?;
            }
        }
        Ok(())
    }

    /// Whoever may have used a die while it was not routed has read wrong words, and must not go
    /// on.
    fn notice_cut_off(&mut self, engine: &Engine) {
        for lease in engine.leases().filter(|lease| lease.is_routed()) {
            let is_in_use = lease.job.is_some() || self.holdings_of(lease.id).has_lent_window;
            let is_lost =
                |seat| !routing::is_routed(&mut self.session.hardware, engine.layout(), seat);
            // A VFIO client may turn decoding off itself.
            if is_in_use && lease.access != Access::Vfio && lease.seats.iter().any(is_lost) {
                self.watcher.send(Event::CutOff(lease.id));
            }
        }
    }

    /// Returns the kept leases whose flags pass a test.
    fn flagged(&self, passes: impl Fn(LeaseId, &KeepFlag) -> bool) -> BTreeSet<LeaseId> {
        let flags = self
            .holdings
            .iter()
            .filter_map(|(&id, held)| Some((id, held.flag.as_ref()?)));
        flags
            .filter(|&(id, flag)| passes(id, flag))
            .map(|(id, _)| id)
            .collect()
    }
}

impl Executor for SystemExecutor {
    fn now(&self) -> Duration {
        now()
    }

    fn reply(&mut self, engine: &Engine, client: ClientId, reply: Result<Reply, Refusal>) {
        let answer = match reply {
            Ok(Reply::Granted(id)) => {
                let grant = engine.lease(id).grant(engine.layout());
                Ok(Answer::Granted(
                    grant,
                    self.holdings_of(id).flag_file.take(),
                ))
            }
            Ok(Reply::Done) => Ok(Answer::Done),
            Err(refusal) => Err(refusal.into()),
        };
        self.answers.push_back((client, answer));
    }

    fn save(&mut self, engine: &Engine) -> Result<()> {
        self.session
            .journal
            .note_leases(engine.next_lease(), engine.stored_leases())
    }

    fn route(&mut self, engine: &Engine, seats: &[Seat]) -> Result<()> {
        self.session.hardware.promise(engine);
        self.session
            .backend()
            .route(&mut self.session.hardware, engine, seats)
    }

    fn repair(&mut self, engine: &Engine) -> Result<()> {
        self.session.hardware.promise(engine);
        self.notice_cut_off(engine);
        self.session.backend().route_all(&mut self.session, engine)
    }

    fn are_parked(&mut self, engine: &Engine, seats: &[Seat]) -> bool {
        routing::are_parked(&mut self.session.hardware, engine.layout(), seats)
    }

    fn check(&mut self, engine: &Engine, lease: &Lease) -> Result<()> {
        self.session
            .backend()
            .check(&self.session, engine.layout(), lease)
    }

    fn attach(&mut self, engine: &Engine, lease: &Lease) -> Result<Progress> {
        self.session.hardware.promise(engine);
        let clearing = self
            .users
            .clearing_for(&self.session, engine.layout(), lease);
        let must_clear = !clearing.dies.is_empty();
        let task = self
            .session
            .backend()
            .attach(&mut self.session.hardware, engine, lease)?;
        if task.is_none() && !must_clear {
            return Ok(Progress::Done);
        }
        self.guard_nodes(engine)?;
        self.holdings_of(lease.id).may_have_windows |= must_clear;
        let task = helper::Task::Attach(Attach {
            clearing,
            ..task.unwrap_or_default()
        });
        self.start_helper(lease.id, task, Helper::Attaching)
    }

    fn hand_over(&mut self, engine: &Engine, lease: &Lease) -> Result<()> {
        self.session.hardware.promise(engine);
        self.session
            .backend()
            .confirm(&mut self.session.hardware, engine, lease)?;
        migration::thaw(&self.session, lease)?;
        if lease.access == Access::Driver {
            self.session
                .unbound
                .retain(|&die, _| lease.dies().all(|bound| bound != die));
        }
        self.users
            .note_user(&self.session, engine.layout(), lease)?;
        if self.holdings_of(lease.id).may_have_lock {
            self.guard_nodes(engine)?;
        }
        if !lease.nodes.is_empty() {
            // Other jobs are shut out of the new nodes before those can be opened.
            self.confine_jobs(engine)?;
            give_nodes(engine, lease)?;
        }
        if lease.kind.is_kept() {
            let file = memfd::sealed("barswap-keep", KeepFlag::BYTES)?;
            let holdings = self.holdings_of(lease.id);
            holdings.flag.insert(KeepFlag::new(&file)?).pick_up();
            holdings.flag_file = Some(file.into());
        }
        Ok(())
    }

    fn revoke(&mut self, engine: &Engine, lease: &Lease) -> Result<()> {
        self.session.hardware.promise(engine);
        let holdings = self.holdings_of(lease.id);
        if let Some(flag) = holdings.flag.take() {
            flag.recall();
        }
        if !holdings.may_have_windows {
            return Ok(());
        }
        let windows = lease
            .seats
            .iter()
            .filter_map(|seat| engine.layout().window(seat));
        self.session
            .host()
            .revoke(&windows.map(|(bar, _)| bar).collect::<Vec<_>>())
    }

    fn detach(&mut self, engine: &Engine, lease: &Lease) -> Result<Progress> {
        let task = self
            .session
            .backend()
            .detach(self.session.host(), engine.layout(), lease);
        // A helper that is still clearing must have gone before the dies are parked. Even a detach
        // of nothing waits for that.
        let is_attaching = matches!(
            self.holdings_of(lease.id).helper,
            Some(Helper::Attaching(_))
        );
        let Some(task) = task.or_else(|| is_attaching.then(Detach::default)) else {
            return Ok(Progress::Done);
        };
        self.guard_nodes(engine)
            .unwrap_or_else(|error| warn!("{error:#}"));
        self.start_helper(lease.id, helper::Task::Detach(task), Helper::Detaching)
    }

    fn forget(&mut self, engine: &Engine, id: LeaseId) -> Result<()> {
        let Some(holdings) = self.holdings.remove(&id) else {
            return Ok(());
        };
        self.watcher.forget(id);
        let job_removed = holdings.job.map_or(Ok(()), |job| job.remove());
        if !holdings.may_have_lock {
            return job_removed;
        }
        let guarded = self.guard_nodes(engine);
        match fs::remove_file(self.session.lease_file(id, "lock")) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).context("cannot remove its lock")
            }
            _ => guarded.and(job_removed),
        }
    }

    fn create_job(&mut self, engine: &Engine, lease: &Lease) -> Result<()> {
        let mut job = self.session.host().create_job(lease)?;
        // A job that takes no filter is not kept, since every later grant would fail on it.
        if let Err(error) = job.confine(&[], &[]) {
            job.remove()?;
            return Err(error);
        }
        self.watch_job(lease, job)?;
        self.confine_jobs(engine)?;
        self.guard_nodes(engine)
    }

    fn add_to_job(&mut self, lease: &Lease, process: &Holder) -> Result<()> {
        // A connection can outlive the process that made it, whose pid may then be another's.
        let owner = fs::metadata(format!("/proc/{}", process.pid))?.uid();
        let is_the_caller = process.uid == 0 || owner == process.uid;
        ensure!(
            is_the_caller,
            "the process that made this connection has gone"
        );
        let in_leaf = lease.job.as_ref().is_some_and(|job| job.options.leaf);
        self.job(lease.id)?.add(process.pid, in_leaf)
    }

    fn remove_job(&mut self, engine: &Engine, id: LeaseId) -> Result<()> {
        self.watcher.forget(id);
        let removed = self
            .holdings_of(id)
            .job
            .take()
            .map_or(Ok(()), |job| job.remove());
        self.guard_nodes(engine).and(removed)
    }

    fn is_job_running(&mut self, id: LeaseId) -> Result<bool> {
        self.job(id)?.is_running()
    }

    fn job_processes(&mut self, id: LeaseId) -> Result<Option<String>> {
        let pids = self.job(id)?.processes()?;
        Ok((!pids.is_empty()).then(|| processes::names(&pids)))
    }

    fn kill_job(&mut self, id: LeaseId) -> Result<Option<String>> {
        let job = self.job(id)?;
        let pids = job.processes()?;
        for &pid in &pids {
            processes::signal(pid, Signal::SIGKILL)?;
        }
        if !job.is_running()? {
            return Ok(None);
        }
        // A process leaves the list before its driver is done with it.
        if pids.is_empty() {
            return Ok(Some("a process that is exiting".to_owned()));
        }
        Ok(Some(processes::names(&pids)))
    }

    fn put_down_leases(&mut self) -> BTreeSet<LeaseId> {
        self.flagged(|_, flag| flag.is_idle())
    }

    fn recall(&mut self, recalls: &Recalls) -> BTreeSet<LeaseId> {
        self.flagged(|id, flag| {
            if recalls.always.contains(&id) {
                return flag.recall();
            }
            flag.cancel_recall();
            recalls.if_put_down.contains(&id) && flag.take_if_idle()
        })
    }
}

fn give_nodes(engine: &Engine, lease: &Lease) -> Result<()> {
    let mut ours = lease
        .nodes
        .iter()
        .filter(|node| engine.layout().is_bound_by_lease(node.die));
    ours.try_for_each(|node| nodes::hand_over(node, lease.holder.uid))
}
