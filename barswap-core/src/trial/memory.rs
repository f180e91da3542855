//! What one boot's trials leave for the next.

use std::collections::BTreeSet;
use std::path::Path;

use barswap_protocol::{DeadRange, PciAddress, Range, Sign};
use serde::{Deserialize, Serialize};

use crate::file::{self, FileError, FormatError};
use crate::machine::findings::Findings;

/// Where the memory is kept.
pub const RANGES_FILE: &str = "/var/lib/barswap/ranges.json";

const VERSION: u32 = 1;
/// The real rig has one range that hangs it. With this many, the addresses are not the cause.
const MAX_HANGS: usize = 3;

/// What earlier trials have shown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// The ranges that are dead.
    pub dead: Vec<DeadRange>,
    /// The places in which a driver has started a GPU. That takes seconds, so it is not repeated.
    pub started: Vec<Range>,
    /// The dies that a driver started nowhere. They are not moved again to find that out.
    pub never_started: BTreeSet<PciAddress>,
    /// The boot in which barswapd is relying on `started`. It is `None` after a clean stop.
    pub running_in: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    #[serde(flatten)]
    memory: T,
}

impl Memory {
    /// Reads the file. The memory is empty if there is none.
    ///
    /// # Errors
    /// If the file is damaged, or of another version.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        file::load_or_default(path, Self::parse)
    }

    fn parse(text: &str) -> Result<Self, FormatError> {
        let explain = |error| {
            FormatError::from(format!(
                "it is damaged ({error}); delete it to try every range anew"
            ))
        };
        let stored: Stored<serde_json::Value> = serde_json::from_str(text).map_err(explain)?;
        if stored.version != VERSION {
            return Err(format!(
                "it is from a newer barswap (version {}); run that one",
                stored.version
            )
            .into());
        }
        serde_json::from_value(stored.memory).map_err(explain)
    }

    /// Returns the text of the file.
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&Stored {
            version: VERSION,
            memory: self,
        })
    }

    /// Adds a range, unless it is known to be dead already.
    pub fn add(&mut self, dead: DeadRange) {
        let mut findings = Findings {
            dead: std::mem::take(&mut self.dead),
            ..Findings::default()
        };
        findings.add(dead);
        self.dead = findings.dead;
    }

    /// A boot that ended without a clean stop may have hung when a program first opened a GPU. So
    /// the next starts each GPU itself, where a hang names its range.
    pub fn enter(&mut self, boot: &str) {
        if self
            .running_in
            .as_deref()
            .is_some_and(|earlier| earlier != boot)
        {
            self.started.clear();
        }
    }

    /// Whether the machine has hung in so many ranges that the addresses are not the cause.
    pub fn has_hung_too_often(&self) -> bool {
        self.dead
            .iter()
            .filter(|dead| dead.sign == Sign::Hang)
            .count()
            >= MAX_HANGS
    }
}
