//! Time slices for shared leases: freeze, confirm, keep, park; then route, thaw.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use barswap_core::LeaseId;
use barswap_core::schedule::Stage;
use log::{error, warn};
use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::{Manager, RETRY, Step};
use crate::clock::now;
use crate::helper::keeper::{self, Kept, Order};

/// How long a shared lease may hold up the others before a process joins it.
const JOIN_LIMIT: Duration = Duration::from_secs(10);
/// How long a job may take to freeze, and its keeper to answer.
const FREEZE_LIMIT: Duration = Duration::from_secs(1);
/// The kernel reports a freeze at most every 10 ms, which is too late.
const FREEZE_POLL: Duration = Duration::from_micros(300);
/// How often a job whose slots are wanted is checked for having nothing to do.
const IDLE_POLL: Duration = Duration::from_millis(2);

impl Manager {
    /// The scheduler has routed a parked lease. Makes the hardware follow, and lets its job run.
    pub(super) fn begin_turn(&mut self, id: LeaseId) {
        if self.lease(id).stage == Stage::Granted {
            return self.start(id);
        }
        let began = now();
        if let Err(error) = self.route(id) {
            // Its job stays frozen, and the others go on. It tries again at its next turn.
            error!("lease {id} misses its turn: {error:#}");
            self.tenant(id).enter(Step::Stuck);
            return self.tenant(id).wake_by(began + RETRY);
        }
        // A slice counts from the freeze that made room for it, so that a round takes the same time
        // however slow the swaps are. A third of it at least is the job's.
        let since =
            self.last_freeze.max(now().saturating_sub(self.session.config().slice() * 2 / 3));
        if let Err(error) = self.thaw(id) {
            return self.set_back(id, &error);
        }
        let tenant = self.tenant(id);
        tenant.since = since;
        tenant.wake_by(now() + IDLE_POLL);
    }

    /// Has every routed shared lease see whether a parked one wants its slots.
    pub(super) fn look_for_rivals(&mut self) {
        for (&id, tenant) in &mut self.tenants {
            if matches!(tenant.step, Step::Running) && self.scheduler.has_rival(id) {
                tenant.wake_by(
                    now().max(tenant.since + self.session.config().slice()).min(now() + IDLE_POLL),
                );
            }
        }
    }

    /// Begins to end a running lease's turn, if it is wanted and the time has come.
    pub(super) fn watch_turn(&mut self, id: LeaseId) -> Result<()> {
        if !self.lease(id).mode.shared {
            return Ok(());
        }
        let (now, slice) = (now(), self.session.config().slice());
        let has_rival = self.scheduler.has_rival(id);
        let round =
            slice * u32::try_from(self.scheduler.leases().filter(|l| l.mode.shared).count())?;
        let tenant = self.tenants.entry(id).or_default();
        let Some(job) = &mut tenant.job else {
            // Nothing could be frozen, so it cannot be parked.
            if now < tenant.since + JOIN_LIMIT {
                tenant.wake_by(tenant.since + JOIN_LIMIT);
            } else {
                warn!("no process has joined shared lease {id}");
                self.end(id);
            }
            return Ok(());
        };
        if !has_rival {
            self.scheduler.update(id, |lease| lease.quarantine = None);
            return Ok(());
        }
        let (is_busy, slice_end) = (job.is_busy()?, tenant.since + slice);
        if now < tenant.not_before || is_busy && now < slice_end {
            tenant.wake_by(slice_end.min(now + IDLE_POLL).max(tenant.not_before));
            return Ok(());
        }
        // Nothing tells when a frozen job would wake. Asking it again at once would spend the time
        // that it gave up on swaps, so it sits out the rest of the round.
        tenant.rests_until = if is_busy { now } else { tenant.since + round };
        self.last_freeze = now;
        job.set_frozen(true)?;
        tenant.enter(Step::Freezing);
        self.go_on_parking(id)
    }

    /// Parks a lease once its job is frozen and its descriptors are kept.
    pub(super) fn go_on_parking(&mut self, id: LeaseId) -> Result<()> {
        let has_driver = !self.lease(id).nodes.is_empty();
        let socket = self.session.lease_file(id, "keeper");
        let tenant = self.tenants.entry(id).or_default();
        let job = tenant.job.as_mut().context("it has no job")?;
        let is_late = now() >= tenant.since + FREEZE_LIMIT;

        if let (Step::Keeping, Some(keeper)) = (&tenant.step, &tenant.keeper) {
            match keeper.poll::<Kept>() {
                Ok(None) if !is_late => {
                    tenant.wake_by(tenant.since + FREEZE_LIMIT);
                    return Ok(());
                }
                Ok(Some((Ok(()), _))) => {}
                other => {
                    tenant.keeper = None;
                    let why = other?.and_then(|(kept, _)| kept.err());
                    bail!(
                        "its descriptors cannot be kept: {}",
                        why.as_deref().unwrap_or("no answer")
                    );
                }
            }
        }
        // This look comes after the keeper's too. A process that was killed before the keeper
        // reached it counts as running until it has closed everything.
        if !job.state()?.is_frozen {
            if is_late {
                bail!("its job will not freeze: a process is stuck in a system call");
            }
            tenant.step = Step::Freezing;
            tenant.wake_by(now() + FREEZE_POLL);
            return Ok(());
        }
        if matches!(tenant.step, Step::Freezing) && has_driver {
            let keeper = match tenant.keeper.take() {
                Some(keeper) => keeper,
                None => {
                    let keeper = keeper::reach(&socket)?;
                    // Edge-triggered, since a keeper that dies between turns is not read till the next.
                    let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, id.0);
                    self.epoll.add(&keeper, event)?;
                    keeper
                }
            };
            keeper.send(&Order::Keep { processes: job.processes()? }, &[])?;
            (tenant.keeper, tenant.step) = (Some(keeper), Step::Keeping);
            tenant.wake_by(tenant.since + FREEZE_LIMIT);
            return Ok(());
        }

        self.end_turn(id)
    }

    /// Waiting first keeps a die that cannot be routed from being tried without end.
    pub(super) fn give_up_turn(&mut self, id: LeaseId) -> Result<()> {
        let tenant = self.tenant(id);
        if now() < tenant.since + RETRY {
            tenant.wake_by(tenant.since + RETRY);
            return Ok(());
        }
        self.end_turn(id)
    }

    fn end_turn(&mut self, id: LeaseId) -> Result<()> {
        self.scheduler.end_turn(id);
        if let Err(error) = self.park(&self.lease(id).seats.clone()) {
            assert!(self.scheduler.begin_turn(id), "nothing has taken its seats since");
            return Err(error);
        }
        self.scheduler.update(id, |lease| lease.quarantine = None);
        self.tenant(id).enter(Step::Parked);
        self.end_rest(id);
        Ok(())
    }

    /// A rest was reckoned for a round that had one more job, which may have been the only rival.
    pub(super) fn end_all_rests(&mut self) {
        for tenant in self.tenants.values_mut().filter(|t| t.rests_until > now()) {
            tenant.rests_until = Duration::ZERO;
            tenant.wake_by(Duration::ZERO);
        }
    }

    /// Has a parked lease ask for its turn, unless it is still resting.
    pub(super) fn end_rest(&mut self, id: LeaseId) {
        let is_over = self.lease(id).stage == Stage::Ending;
        let tenant = self.tenant(id);
        let is_resting = now() < tenant.rests_until && !is_over;
        if is_resting {
            tenant.wake_by(tenant.rests_until);
        }
        self.scheduler.set_resting(id, is_resting);
        self.look_for_rivals();
    }

    /// Lets a job run. Its dies are routed, or the last writes for them failed, and are made again.
    pub(super) fn thaw(&mut self, id: LeaseId) -> Result<()> {
        if !matches!(self.tenant(id).step, Step::Parked) {
            self.apply(&self.lease(id).seats.clone())?;
        }
        let tenant = self.tenant(id);
        // A keeper that has died holds nothing, and is replaced when one is next needed.
        tenant.keeper.take_if(|keeper| keeper.send(&Order::LetGo, &[]).is_err());
        tenant.job.iter_mut().try_for_each(|job| job.set_frozen(false))?;
        tenant.enter(Step::Running);
        Ok(())
    }
}
