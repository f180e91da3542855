//! The numbers that users see. Each has its own type, so that none can stand in for another.

use derive_more::{Display, FromStr};
use serde::{Deserialize, Serialize};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(Display, FromStr)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

    )*};
}

numbers! {
    /// One GPU, numbered from 0 in PCI order.
    DieIndex(usize);
    /// One board, numbered from 0 in PCI order.
    CardIndex(usize);
    /// One slot, numbered from 0 in address order.
    SlotIndex(usize);
    /// A lease. No number is used twice within a boot.
    LeaseId(u64);
}
