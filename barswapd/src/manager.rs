//! Carries out what the scheduler decides: first the journal, then the hardware, then the answer.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use barswap_core::bus::Bus;
use barswap_core::layout::Seat;
use barswap_core::protocol::{Fault, FaultKind, Grant, Transfer};
use barswap_core::scheduler::{Action, Holder, Lease, Request, Scheduler};
use barswap_core::status::{Counters, Status};
use barswap_core::text::{counted, named};
use barswap_core::{ClientId, LeaseId, Range, route};
use log::{error, info, warn};
use nix::unistd::Uid;

use crate::clock::now;
use crate::host::Mapping;
use crate::journal::Leases;
use crate::session::Session;

/// How often the daemon tries again to park the dies of a quarantined lease.
const RETRY: Duration = Duration::from_secs(1);

pub struct Manager {
    session: Session,
    scheduler: Scheduler,
    swaps: u64,
}

pub fn failed(error: &anyhow::Error) -> Fault {
    FaultKind::Failed.saying(format!("{error:#}"))
}

impl Manager {
    pub fn new(session: Session, scheduler: Scheduler) -> Self {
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
        let mut manager = Self { session, scheduler, swaps: 0 };
        manager.promise();
        manager
    }

    pub fn status(&self) -> Status {
        let hardware = &self.session.hardware;
        let mut counters = Counters::default();
        (counters.swaps, counters.config_writes) = (self.swaps, hardware.writes());
        Status::of(&self.scheduler, counters, hardware.host.is_simulated(), now())
    }

    /// Queues a request. The answer comes from [`Manager::next_answer`].
    pub fn acquire(&mut self, request: Request) -> Result<(), Fault> {
        Ok(self.scheduler.request(request, now())?)
    }

    /// Does whatever is due, up to the next answer that a client is waiting for.
    pub fn next_answer(&mut self) -> Option<(ClientId, Result<Grant, Fault>)> {
        loop {
            match self.scheduler.next_action(now())? {
                Action::Grant(client, lease) => return Some((client, self.grant(lease))),
                Action::Refuse(client, refusal) => return Some((client, Err(refusal.into()))),
                Action::Expire(lease) => self.end_unasked(lease),
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.scheduler.next_deadline()
    }

    pub fn release(&mut self, peer: &Holder, lease: LeaseId) -> Result<(), Fault> {
        self.lease_of(peer, lease)?;
        self.end(lease).inspect_err(|error| error!("{error:#}")).map_err(|error| failed(&error))
    }

    pub fn disconnect(&mut self, client: ClientId) {
        for lease in self.scheduler.disconnect(client) {
            self.end_unasked(lease);
        }
    }

    /// Ends a lease when no client is there to hear how it went.
    pub fn end_unasked(&mut self, lease: LeaseId) {
        if let Err(error) = self.end(lease) {
            error!("{error:#}");
        }
    }

    /// The CPU addresses of a transfer, if `peer` may make it now. `None` if it is empty.
    pub fn addresses(&mut self, peer: &Holder, part: &Transfer) -> Result<Option<Range>, Fault> {
        let Transfer { lease: id, die, offset, length } = *part;
        let lease = self.lease_of(peer, id)?;
        let layout = self.scheduler.layout();
        if lease.quarantine.is_some() {
            return Err(FaultKind::NoSuchLease.saying(format!("lease {id} is over")));
        }
        let seat = lease.seats.iter().find(|seat| seat.die == die);
        let (bar, window) = seat.and_then(|seat| layout.window(seat)).ok_or_else(|| {
            let held = named("die", lease.dies());
            FaultKind::NotPermitted.saying(format!("lease {id} holds {held}, not die {die}"))
        })?;
        let windows = Grant::of(layout, lease).dies;
        windows
            .iter()
            .filter(|w| w.index == die)
            .try_for_each(|w| w.check_bounds(offset, length))?;
        let refused = |why: String| FaultKind::NotPermitted.saying(format!("die {die} {why}"));
        let hardware = &mut self.session.hardware;
        if let Some(driver) = hardware.host.driver(bar.device) {
            return Err(refused(format!(
                "belongs to the {driver} driver; unbind it for raw access"
            )));
        }
        if layout.inventory().die(die).is_boot_display(layout.machine()) {
            return Err(refused("is the boot display, which barswap never touches".to_owned()));
        }
        let header = hardware.header(bar.device).map_err(|error| failed(&error.into()))?;
        if !header.decodes() || header.bar_address(bar.index) != window.start() {
            return Err(FaultKind::Failed.saying(format!(
                "die {die} does not answer at {window}: it is switched off, or was reset; see `dmesg`"
            )));
        }
        Ok(Range::sized(window.start() + offset, length))
    }

    pub fn map(&self, addresses: Range) -> Result<Mapping> {
        self.session.hardware.host.map(addresses)
    }

    /// Gives the hardware back, unless leases still need it.
    pub fn stop(mut self) -> Result<()> {
        match self.scheduler.leases().count() {
            0 => self.session.restore().inspect(|()| info!("the registers are back as found")),
            held => {
                info!("leaving {} routed for the next barswapd", counted(held, "lease"));
                Ok(())
            }
        }
    }

    /// A lease that `peer` may act on: any of its own user's, or any at all for the daemon's user.
    fn lease_of(&self, peer: &Holder, id: LeaseId) -> Result<&Lease, Fault> {
        let lease = self.scheduler.lease(id).ok_or_else(|| {
            let what =
                if id < self.scheduler.next_lease() { "has ended" } else { "does not exist" };
            FaultKind::NoSuchLease.saying(format!("lease {id} {what}; `barswap status` lists them"))
        })?;
        if ![0, Uid::effective().as_raw(), lease.holder.uid].contains(&peer.uid) {
            let owner = &lease.holder.user;
            let message =
                format!("lease {id} belongs to {owner}; only that user or root may use it");
            return Err(FaultKind::NotPermitted.saying(message));
        }
        Ok(lease)
    }

    fn grant(&mut self, id: LeaseId) -> Result<Grant, Fault> {
        let lease = self.scheduler.lease(id).expect("the scheduler has just made it").clone();
        let routed = self.route(&lease);
        self.scheduler.report_health(id, routed.is_ok());
        if let Err(error) =
            routed.with_context(|| format!("cannot route {}", named("die", lease.dies())))
        {
            error!("{error:#}");
            self.end_unasked(id);
            return Err(failed(&error));
        }
        info!("granted {lease}");
        Ok(Grant::of(self.scheduler.layout(), &lease))
    }

    fn route(&mut self, lease: &Lease) -> Result<()> {
        let layout = self.scheduler.layout();
        let swapped: Vec<_> = lease.dies().filter(|&die| layout.is_swapped(die)).collect();
        for &function in swapped.iter().flat_map(|&die| &layout.inventory().die(die).functions) {
            if let Some(driver) = self.session.hardware.host.driver(function) {
                bail!("the {driver} driver has been bound to {function}; unbind it");
            }
        }
        self.save()?;
        self.apply(&lease.seats)?;
        self.swaps += u64::from(!swapped.is_empty());
        self.promise();
        Ok(())
    }

    /// Ends a lease and parks its dies. If they stay reachable, it keeps their slots in quarantine.
    fn end(&mut self, id: LeaseId) -> Result<()> {
        let Some(mut lease) = self.scheduler.end(id) else { return Ok(()) };
        self.promise();
        let saved = self.save();
        if let Err(error) = self.apply(&lease.seats) {
            let layout = self.scheduler.layout();
            if !route::are_parked(&mut self.session.hardware, layout, &lease.seats) {
                let reason = format!("its dies cannot be parked: {error:#}");
                let is_news = lease.quarantine.replace(reason.clone()) != Some(reason.clone());
                lease.expires = Some(now() + RETRY);
                assert!(self.scheduler.reinstate(lease), "nothing has taken its seats since");
                if is_news {
                    bail!("the slots of lease {id} are in quarantine, since {reason}");
                }
                return Ok(());
            }
            warn!("the dies of lease {id} are parked, but: {error:#}");
        }
        info!("ended {lease}");
        saved.with_context(|| format!("lease {id} has ended, but a restart may bring it back"))
    }

    fn apply(&mut self, seats: &[Seat]) -> Result<()> {
        let (layout, seating) = (self.scheduler.layout(), self.scheduler.seating());
        Ok(self
            .session
            .hardware
            .carry_out(|bus| route::plan_change(bus, layout, seating, seats))?)
    }

    fn save(&self) -> Result<()> {
        let leases = self.scheduler.leases().filter(|lease| lease.quarantine.is_none());
        let (next_lease, leases) = (self.scheduler.next_lease(), leases.cloned().collect());
        self.session.journal.save_leases(&Leases { next_lease, leases })
    }

    fn promise(&mut self) {
        let layout = self.scheduler.layout();
        let leases = self.scheduler.leases().filter(|lease| lease.quarantine.is_none());
        let seats =
            leases.flat_map(|lease| &lease.seats).filter(|seat| layout.is_swapped(seat.die));
        self.session.hardware.promise(seats.filter_map(|seat| layout.window(seat)));
    }
}
