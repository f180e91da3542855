//! Dies that are routed for no lease: prefetching them, and parking those that must give way.

use barswap_core::protocol::Fault;
use barswap_core::schedule::Holder;
use barswap_core::text::named;
use barswap_core::{ClientId, DieIndex};
use log::{error, warn};
use nix::unistd::{Pid, Uid};

use super::Manager;

impl Manager {
    pub fn hint(&mut self, client: ClientId, dies: Vec<DieIndex>) -> Result<(), Fault> {
        Ok(self.scheduler.hint(client, dies)?)
    }

    /// Makes one swap for a hint. False if there is none to make.
    pub(super) fn prefetch(&mut self) -> bool {
        let Some(seats) = self.scheduler.next_prefetch() else { return false };
        match self.apply(&seats) {
            Ok(()) => self.counters.swaps += 1,
            Err(error) => {
                warn!("cannot prefetch {}: {error:#}", named("die", seats.iter().map(|s| s.die)));
                self.scheduler.abandon_prefetch(&seats);
            }
        }
        true
    }

    /// Parks the displaced dies that no plan has taken care of, as when it failed.
    pub(super) fn park_displaced(&mut self) {
        self.displaced.append(&mut self.scheduler.take_displaced());
        for seat in std::mem::take(&mut self.displaced) {
            if self.scheduler.seating().routed_seat(seat.die).is_some() {
                continue;
            }
            let Err(error) = self.park(&[seat]) else { continue };
            error!("die {} is idle, but: {error:#}", seat.die);
            let uid = Uid::effective().as_raw();
            let (user, command) = (uid.to_string(), "barswapd".to_owned());
            let holder = Holder { uid, pid: Pid::this().as_raw(), user, command };
            // If another lease is in quarantine on its slot, that keeps others away already.
            if let Some(lease) = self.scheduler.impound(vec![seat], holder) {
                self.set_back(lease, &error);
            }
        }
    }
}
