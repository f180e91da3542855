//! How far the clearing of a die is.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::DieIndex;
use crate::size::Size;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clearing {
    pub die: DieIndex,
    pub done: u64,
    pub total: u64,
}

impl Clearing {
    pub fn percent(self) -> u64 {
        self.done.saturating_mul(100) / self.total.max(1)
    }
}

impl fmt::Display for Clearing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (die, percent, total) = (self.die, self.percent(), Size(self.total));
        write!(f, "clearing another user's data from die {die}: {percent}% of {total}")
    }
}
