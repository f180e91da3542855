//! A holder's ways to a die's memory: the daemon's copies, window descriptors and VFIO devices.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use barswap_core::protocol::{
    Fault, FaultKind, Grant, LeasedDie, OpenedWindow, Pair, Route, Transfer,
};
use barswap_core::routing::bus::Bus;
use barswap_core::schedule::{Holder, check_dies};
use barswap_core::seating::need::Access;
use barswap_core::text::named;
use barswap_core::{DieIndex, LeaseId, Range, routing::peer};
use barswap_memory::Mapping;

use super::{Manager, failed};

impl Manager {
    /// Whether a shared lease must have its turn before its dies can be reached.
    pub fn is_parked(&self, lease: LeaseId) -> bool {
        self.scheduler.is_parked(lease)
    }

    /// The CPU addresses of a transfer, if `peer` may make it. `None` if it is empty.
    pub fn addresses(&mut self, peer: &Holder, part: &Transfer) -> Result<Option<Range>, Fault> {
        let Transfer { lease, die, offset, length } = *part;
        let window = self.raw_window(peer, LeasedDie { lease, die })?;
        let windows = Grant::of(self.scheduler.layout(), self.lease(lease)).dies;
        windows
            .iter()
            .filter(|w| w.index == die)
            .try_for_each(|w| w.check_bounds(offset, length))?;
        Ok(Range::sized(window.start() + offset, length))
    }

    pub fn map(&self, addresses: Range) -> Result<Mapping> {
        self.session.hardware.host.map(addresses)
    }

    pub fn open_window(
        &mut self,
        peer: &Holder,
        place: LeasedDie,
    ) -> Result<(OpenedWindow, OwnedFd), Fault> {
        let window = self.raw_window(peer, place)?;
        let host = self.session.hardware.host.clone();
        // The simulator would lend whichever die is there now, for good.
        if host.is_simulated() && self.lease(place.lease).mode.shared {
            let message = "the simulator maps no window of a shared lease; use Read and Write";
            return Err(FaultKind::Failed.saying(message));
        }
        self.tenant(place.lease).has_windows = true;
        let opened = host.open_window(window).map_err(|error| failed(&error))?;
        let descriptor = opened.ok_or_else(Fault::for_want_of_the_module)?;
        Ok((OpenedWindow { write_combined: !host.is_simulated() }, descriptor))
    }

    pub fn route_between(
        &mut self,
        peer: &Holder,
        Pair { from, to }: Pair,
    ) -> Result<Route, Fault> {
        check_dies(self.scheduler.layout(), &[from, to])?;
        let usable = (self.scheduler.leases()).filter(|lease| {
            self.active_lease_of(peer, lease.id).is_ok() && !self.is_parked(lease.id)
        });
        let seats: Vec<_> = usable.flat_map(|lease| &lease.seats).copied().collect();
        let seat = |die: DieIndex| seats.iter().find(|seat| seat.die == die).copied();
        peer::route(&mut self.session.hardware, self.scheduler.layout(), [from, to], seat)
            .map_err(|error| failed(&error.into()))
    }

    pub fn open_device(&mut self, peer: &Holder, place: LeasedDie) -> Result<OwnedFd, Fault> {
        let position = self.position(peer, place)?;
        let id = place.lease;
        if self.lease(id).mode.access != Access::Vfio {
            let message = format!("lease {id} has no VFIO devices; acquire with access \"vfio\"");
            return Err(FaultKind::InvalidRequest.saying(message));
        }
        let device = self.tenant(id).devices.get(position).with_context(|| {
            format!("barswapd has restarted since lease {id} began; release it and acquire again")
        });
        device.and_then(|device| Ok(device.try_clone()?)).map_err(|error| failed(&error))
    }

    /// Which of an active lease's dies this is.
    fn position(
        &self,
        peer: &Holder,
        LeasedDie { lease: id, die }: LeasedDie,
    ) -> Result<usize, Fault> {
        let lease = self.active_lease_of(peer, id)?;
        lease.dies().position(|own| own == die).ok_or_else(|| {
            let held = named("die", lease.dies());
            FaultKind::NotPermitted.saying(format!("lease {id} holds {held}, not die {die}"))
        })
    }

    /// A die's window, if it is open to raw access by `peer`.
    fn raw_window(&mut self, peer: &Holder, place: LeasedDie) -> Result<Range, Fault> {
        let (position, die) = (self.position(peer, place)?, place.die);
        let refused = |why: String| FaultKind::NotPermitted.saying(format!("die {die} {why}"));
        let (lease, layout) = (self.lease(place.lease), self.scheduler.layout());
        let (bar, window) = layout.window(&lease.seats[position]).expect("a leased die is usable");
        // A driver puts the big BAR behind the GPU's page tables, and keeps its own state there.
        let ours = layout.driver_for(die).filter(|_| lease.mode.access == Access::Driver);
        if let Some(driver) = self.session.hardware.host.driver(bar.device).as_deref().or(ours) {
            return Err(refused(format!(
                "belongs to the {driver} driver; lease it with --raw instead"
            )));
        }
        if layout.inventory().die(die).is_boot_display(layout.machine()) {
            return Err(refused("is the boot display, which barswap never touches".to_owned()));
        }
        let header = self.session.hardware.header(bar.device).map_err(|e| failed(&e.into()))?;
        if !header.decodes() || header.bar_address(bar.index) != window.start() {
            return Err(FaultKind::Failed.saying(format!(
                "die {die} does not answer at {window}: it is switched off, or was reset; see `dmesg`"
            )));
        }
        Ok(window)
    }
}
