//! The paths and names that items had when they were released. Programs still use them.

use crate::LeaseId;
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
