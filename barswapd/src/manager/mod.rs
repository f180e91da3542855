//! Carries out what the scheduler decides: first the journal, then the hardware, then the answer.
//!
//! ```text
//!  grant --> Attaching --> Running ------------------> Detaching --> parked and gone
//!    |           ^          |   ^    release, or the       |
//!    |           |          v   |    job is empty          +--> quarantine, until it works
//!    |           |     Freezing |
//!    | shared    |          v   | its turn
//!    |           |      Keeping |
//!    |           |          v   |
//!    +-----------+------- Parked+
//! ```
//!
//! A lease's dies are routed in every step but Parked. Nothing here waits: a step that takes time
//! sets a deadline or watches a descriptor, and [`Manager::advance`] looks at it again.

mod access;
mod ending;
mod idle;
mod jobs;
mod keeping;
mod quota;
mod starting;
mod turns;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use barswap_core::layout::Seat;
use barswap_core::protocol::status::{Counters, Status};
use barswap_core::protocol::{Description, Fault, FaultKind, Grant};
use barswap_core::schedule::{Action, Holder, Lease, Request, Scheduler, Stage, Tenure};
use barswap_core::seating::capacity::Capacity;
use barswap_core::seating::need::{Access, Mode, Need};
use barswap_core::text::counted;
use barswap_core::{ClientId, DieIndex, LeaseId, routing};
use barswap_memory::KeepFlag;
use log::{Level, error, info, warn};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::unistd::Uid;

pub use self::quota::over_limit;
use crate::clock::now;
use crate::helper::Channel;
use crate::job::Job;
use crate::session::Session;

/// How soon a step that failed is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub enum Answer {
    /// With the flag of a kept lease.
    Granted(Grant, Option<OwnedFd>),
    Released,
}

#[derive(Default)]
enum Step {
    #[default]
    Running,
    /// A helper is binding its drivers.
    Attaching(Channel),
    /// Its job has been told to freeze.
    Freezing,
    /// Its keeper is duplicating the frozen job's descriptors.
    Keeping,
    Parked,
    /// Its turn has come, but its dies could not be routed. Its job is still frozen.
    Stuck,
    /// A helper is unbinding its drivers.
    Detaching(Channel),
}

/// What the daemon holds for a lease, beyond what the journal does.
#[derive(Default)]
struct Tenant {
    step: Step,
    /// When the step began.
    since: Duration,
    /// When to look at it again, if no descriptor calls for that sooner.
    deadline: Option<Duration>,
    /// A turn that could not be ended, or an ending that failed, is not tried again before this.
    not_before: Duration,
    /// A job that gave up its turn does not ask for the next before this.
    rests_until: Duration,
    /// Waiting for the grant.
    client: Option<ClientId>,
    /// Waiting for the release.
    releasers: Vec<ClientId>,
    job: Option<Box<dyn Job>>,
    keeper: Option<Channel>,
    /// VFIO's, in die order.
    devices: Vec<OwnedFd>,
    /// Whether a window descriptor may have been handed out.
    has_windows: bool,
    /// Whether a helper may have made its lock file.
    has_lock: bool,
    keep: Option<KeepFlag>,
    /// When a kept lease that is recalled ends, in use or not.
    recall_deadline: Option<Duration>,
}

impl Tenant {
    fn enter(&mut self, step: Step) {
        (self.step, self.since) = (step, now());
    }

    fn wake_by(&mut self, time: Duration) {
        self.deadline = Some(self.deadline.map_or(time, |deadline| deadline.min(time)));
    }
}

pub struct Manager {
    session: Session,
    scheduler: Scheduler,
    capacity: Capacity,
    tenants: BTreeMap<LeaseId, Tenant>,
    /// Watches helpers and jobs. A token is a lease's id.
    epoll: Epoll,
    answers: VecDeque<(ClientId, Result<Answer, Fault>)>,
    counters: Counters,
    /// When a shared job was last told to freeze.
    last_freeze: Duration,
    /// Seats that are no longer idle, and that the hardware may still have routed.
    displaced: Vec<Seat>,
}

/// Root, or the user who runs a simulator.
pub fn is_privileged(peer: &Holder) -> bool {
    peer.uid == 0 || peer.uid == Uid::effective().as_raw()
}

pub fn failed(error: &anyhow::Error) -> Fault {
    FaultKind::Failed.saying(format!("{error:#}"))
}

impl Manager {
    /// Takes up the scheduler's leases, whose dies are routed or parked as it says.
    pub fn new(session: Session, scheduler: Scheduler) -> Result<Self> {
        let layout = scheduler.layout();
        let inventory = layout.inventory();
        info!(
            "laid out {} on {} through {}",
            counted(inventory.dies.len(), "die"),
            counted(inventory.cards.len(), "card"),
            counted(layout.slots().len(), "slot"),
        );
        for die in &inventory.dies {
            if let Some(hindrance) = layout.hindrance(die.index) {
                warn!("die {} ({}) cannot be leased: {hindrance}", die.index, die.address);
            }
        }
        let mut manager = Self {
            capacity: Capacity::of(layout),
            session,
            scheduler,
            tenants: BTreeMap::new(),
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            answers: VecDeque::new(),
            counters: Counters::default(),
            last_freeze: Duration::ZERO,
            displaced: Vec::new(),
        };
        for id in manager.scheduler.leases().map(|lease| lease.id).collect::<Vec<_>>() {
            manager.take_up(id)?;
        }
        manager.promise();
        Ok(manager)
    }

    pub fn status(&self) -> Status {
        let hardware = &self.session.hardware;
        let mut counters = self.counters;
        (counters.config_writes, counters.repairs) = (hardware.writes(), hardware.repairs());
        let mut status = Status::of(&self.scheduler, self.capacity.clone(), counters, now());
        status.simulated = hardware.host.is_simulated();
        status.module = matches!(hardware.host.module(), Ok(Some(_)));
        status
    }

    pub fn describe(&self) -> Result<Description, Fault> {
        Description::of(self.scheduler.layout().machine(), self.session.config())
            .map_err(|error| failed(&error.into()))
    }

    /// Counts the times that dies were routed, which tells when a parked lease may be back.
    pub fn swaps(&self) -> u64 {
        self.counters.swaps
    }

    /// Queues a request. The answer comes from [`Manager::next_answer`].
    pub fn acquire(&mut self, mut request: Request) -> Result<(), Fault> {
        self.check_quota(&request)?;
        request.is_using_kept = self.is_using_a_kept_lease(request.client);
        Ok(self.scheduler.request(request, now())?)
    }

    /// What to ask for, to give one of `peer`'s leases an overflow tier.
    pub fn spill_need(
        &self,
        peer: &Holder,
        id: LeaseId,
        dies: Option<Vec<DieIndex>>,
    ) -> Result<Need, Fault> {
        let lease = self.active_lease_of(peer, id)?;
        if let Some(first) = lease.spill_of {
            let message =
                format!("lease {id} is an overflow tier itself; spill from lease {first}");
            return Err(FaultKind::InvalidRequest.saying(message));
        }
        Ok(self.scheduler.spill_need(lease, dies)?)
    }

    pub fn disconnect(&mut self, client: ClientId) {
        for lease in self.scheduler.disconnect(client) {
            self.end(lease);
        }
    }

    /// Notes which leases' helpers and jobs have news. Call it when the descriptor is readable.
    pub fn collect_events(&mut self) -> Result<()> {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO)?;
        for event in &events[..count] {
            if let Some(tenant) = self.tenants.get_mut(&LeaseId(event.data())) {
                tenant.wake_by(Duration::ZERO);
            }
        }
        Ok(())
    }

    /// Does whatever is due, up to the next answer that a client is waiting for.
    pub fn next_answer(&mut self) -> Option<(ClientId, Result<Answer, Fault>)> {
        // What falls due meanwhile waits for the next call, or turns would shut the clients out.
        let called = now();
        while self.answers.is_empty() {
            let is_due = |tenant: &Tenant| tenant.deadline.is_some_and(|time| time <= called);
            self.park_displaced();
            if self.scheduler.has_news() && self.review_recalls() {
                continue;
            }
            match self.scheduler.next_action(now()) {
                Some(Action::Grant(client, lease)) => self.grant(client, lease),
                Some(Action::Turn(lease)) => self.begin_turn(lease),
                Some(Action::Refuse(client, why)) => {
                    self.answers.push_back((client, Err(why.into())));
                    // What was recalled for it is needed no longer.
                    self.review_recalls();
                }
                Some(Action::Expire(lease)) => self.end(lease),
                None => match self.tenants.iter().find_map(|(&id, it)| is_due(it).then_some(id)) {
                    Some(lease) => self.advance(lease),
                    None if self.prefetch() => {}
                    None => break,
                },
            }
        }
        self.answers.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let deadlines = self.tenants.values().filter_map(|tenant| tenant.deadline);
        deadlines.chain(self.scheduler.next_deadline()).min()
    }

    /// Gives the hardware back, unless leases still need it.
    pub fn stop(mut self) -> Result<()> {
        self.finish_endings()?;
        self.session.journal.give_back_numbers(self.scheduler.next_lease())?;
        match self.scheduler.leases().filter(|lease| is_journalled(lease)).count() {
            0 => self.session.restore().inspect(|()| info!("the registers are back as found")),
            held => {
                info!("leaving {} as they are for the next barswapd", counted(held, "lease"));
                Ok(())
            }
        }
    }

    /// Takes a lease as far as it can go without waiting.
    fn advance(&mut self, id: LeaseId) {
        let Some(tenant) = self.tenants.get_mut(&id) else { return };
        tenant.deadline = None;
        let lease = self.lease(id);
        // This ends it if its time is up, and then it has been advanced already.
        if lease.kept
            && lease.stage == Stage::Active
            && self.review_recalls()
            && !self.tenants.contains_key(&id)
        {
            return;
        }
        if self.has_lost_its_base(id) {
            self.scheduler.update(id, |lease| lease.stage = Stage::Ending);
        }
        let advanced = self.watch_job(id).and_then(|()| match self.tenants[&id].step {
            Step::Attaching(_) => self.hear_attach(id),
            Step::Detaching(_) => self.hear_detach(id),
            Step::Freezing | Step::Keeping => self.go_on_parking(id),
            Step::Parked => {
                self.end_rest(id);
                Ok(())
            }
            Step::Stuck => self.give_up_turn(id),
            Step::Running if self.lease(id).stage == Stage::Ending => self.go_on_ending(id),
            Step::Running => self.watch_turn(id),
        });
        if let Err(error) = advanced {
            self.set_back(id, &error);
        }
    }

    /// Deals with a step that failed. The lease keeps its slots, and tries again later.
    fn set_back(&mut self, id: LeaseId, error: &anyhow::Error) {
        let Some(lease) = self.scheduler.lease(id) else { return error!("{error:#}") };
        if matches!(lease.stage, Stage::Granted | Stage::Starting) {
            return self.fail_start(id, error);
        }
        self.quarantine(id, format!("{error:#}"), FaultKind::Failed);
        if matches!(self.tenant(id).step, Step::Freezing | Step::Keeping)
            && let Err(also) = self.thaw(id)
        {
            error!("lease {id}: {also:#}");
        }
        let tenant = self.tenant(id);
        if let Step::Detaching(_) = tenant.step {
            tenant.enter(Step::Running);
        }
        tenant.not_before = now() + RETRY;
        tenant.deadline = Some(tenant.not_before);
    }

    fn lease(&self, id: LeaseId) -> &Lease {
        self.scheduler.lease(id).expect("every tenant has a lease")
    }

    fn tenant(&mut self, id: LeaseId) -> &mut Tenant {
        self.tenants.entry(id).or_default()
    }

    /// A lease that `peer` may act on: any of its own user's, or any at all for the daemon's user.
    fn lease_of(&self, peer: &Holder, id: LeaseId) -> Result<&Lease, Fault> {
        let lease = self.scheduler.lease(id).ok_or_else(|| {
            let what =
                if id < self.scheduler.next_lease() { "has ended" } else { "does not exist" };
            FaultKind::NoSuchLease.saying(format!("lease {id} {what}; `barswap status` lists them"))
        })?;
        if peer.uid != lease.holder.uid && !is_privileged(peer) {
            let owner = &lease.holder.user;
            let message =
                format!("lease {id} belongs to {owner}; only that user or root may use it");
            return Err(FaultKind::NotPermitted.saying(message));
        }
        Ok(lease)
    }

    /// As [`Manager::lease_of`], for one that is in use.
    fn active_lease_of(&self, peer: &Holder, id: LeaseId) -> Result<&Lease, Fault> {
        let lease = self.lease_of(peer, id)?;
        let what = match lease.stage {
            Stage::Active => return Ok(lease),
            Stage::Ending => "is over",
            Stage::Granted | Stage::Starting => "has not begun",
        };
        Err(FaultKind::NoSuchLease.saying(format!("lease {id} {what}")))
    }

    fn watch(&self, source: impl AsFd, flags: EpollFlags, id: LeaseId) -> Result<()> {
        Ok(self.epoll.add(source, EpollEvent::new(flags, id.0))?)
    }

    /// Routes or parks `seats`, as the scheduler has them, and parks the idle dies that they
    /// displace. A rescan is a helper's work.
    fn apply(&mut self, seats: &[Seat]) -> Result<()> {
        self.displaced.append(&mut self.scheduler.take_displaced());
        let seats = &[seats, &self.displaced].concat();
        let (layout, seating) = (self.scheduler.layout(), self.scheduler.seating());
        if !layout.is_by_kernel() {
            self.session.hardware.change(layout, seating, seats)?;
        }
        self.displaced.clear();
        Ok(())
    }

    fn route(&mut self, id: LeaseId) -> Result<()> {
        let seats = self.lease(id).seats.clone();
        self.displaced.append(&mut self.scheduler.take_displaced());
        let is_swap = |seat: &Seat| {
            self.scheduler.layout().is_swapped(seat.die) && !self.displaced.contains(seat)
        };
        let swaps = u64::from(seats.iter().any(is_swap));
        self.apply(&seats)?;
        self.counters.swaps += swaps;
        self.promise();
        Ok(())
    }

    /// Parks seats that the scheduler no longer has routed. Fails only if they stay reachable.
    fn park(&mut self, seats: &[Seat]) -> Result<()> {
        self.promise();
        if !seats.is_empty()
            && let Err(error) = self.apply(seats)
        {
            if !routing::are_parked(&mut self.session.hardware, self.scheduler.layout(), seats) {
                return Err(error.context("its dies cannot be parked"));
            }
            warn!("the dies are parked, but: {error:#}");
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        let leases = self.scheduler.leases().filter(|lease| is_journalled(lease));
        self.session.journal.note_leases(self.scheduler.next_lease(), leases)
    }

    /// Tells the checker what must stay routed.
    fn promise(&mut self) {
        let scheduler = &self.scheduler;
        let layout = scheduler.layout();
        let is_routed = |lease: &&Lease| {
            matches!(lease.stage, Stage::Starting | Stage::Active) && !scheduler.is_parked(lease.id)
        };
        let seats = scheduler.leases().filter(is_routed).flat_map(|lease| &lease.seats);
        let windows = seats
            .filter(|seat| layout.is_swapped(seat.die))
            .flat_map(|seat| layout.window(seat).into_iter().chain(layout.companion_windows(seat)));
        self.session.hardware.promise(windows);
    }
}

impl AsFd for Manager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

/// Whether a restart needs to know of a lease. It revokes the windows of any die that it does not
/// know to be held, and parks it.
fn is_journalled(lease: &Lease) -> bool {
    let ends_with_the_daemon =
        lease.stage == Stage::Ending || matches!(lease.tenure, Tenure::Connection(_));
    !ends_with_the_daemon || lease.mode.access != Access::Raw
}

/// An engine may take thousands of raw leases a second, which would flood the log.
fn log_level(lease: &Lease) -> Level {
    let is_brief = lease.mode == Mode::RAW && matches!(lease.tenure, Tenure::Connection(_));
    if is_brief { Level::Debug } else { Level::Info }
}
