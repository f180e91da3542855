//! What trying a machine's addresses has shown.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Range;
use crate::pci::PciAddress;
use crate::text::printable;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// Lowest first.
    pub dead: Vec<DeadRange>,
    /// The dies whose big BAR answered at no address, though other dies did.
    pub silent: BTreeSet<PciAddress>,
}

/// Addresses at which no die works.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadRange {
    pub range: Range,
    pub sign: Sign,
    /// What showed it, as a clause.
    pub evidence: String,
}

/// The kind of failure that showed a range to be dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sign {
    AllOnes,
    Hang,
    /// The driver could not start a GPU there.
    NoStart,
}

impl Findings {
    pub fn is_empty(&self) -> bool {
        self.dead.is_empty() && self.silent.is_empty()
    }

    /// Adds a range, unless it is known to be dead already.
    pub fn add(&mut self, dead: DeadRange) {
        if !self.dead.iter().any(|known| known.range.covers(dead.range)) {
            self.dead.push(dead);
            self.dead.sort_by_key(|known| known.range);
        }
    }
}

impl fmt::Display for DeadRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is dead: {}", self.range, printable(&self.evidence))
    }
}
