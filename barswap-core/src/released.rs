//! The paths and names that items had when they were released. Programs still use them.

use std::time::Duration;

use crate::LeaseId;
use crate::config::Config;
use crate::layout::Seat;
pub use crate::machine::{boards, inventory, live, report, snapshot};
pub use crate::protocol::status;
pub use crate::routing::{self as route, bus, check, peer, plan};
pub use crate::schedule as scheduler;
use crate::schedule::{Holder, Scheduler};
pub use crate::seating::{capacity, need};

impl Scheduler {
    /// As [`Scheduler::quarantine`].
    #[doc(hidden)]
    pub fn impound(&mut self, seats: Vec<Seat>, holder: Holder) -> Option<LeaseId> {
        self.quarantine(seats, holder)
    }
}

impl Config {
    /// As [`Config::fixed_slice`], with the default that there was.
    #[doc(hidden)]
    pub fn slice(&self) -> Duration {
        self.fixed_slice().unwrap_or(Duration::from_millis(28))
    }
}
