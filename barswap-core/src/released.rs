//! The paths that modules had when they were released. Programs still use them.

pub use crate::machine::{boards, inventory, live, report, snapshot};
pub use crate::protocol::status;
pub use crate::routing::{self as route, bus, check, peer, plan};
pub use crate::schedule as scheduler;
pub use crate::seating::{capacity, need};
