//! The versions of the way in which addresses are chosen.

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::machine::Machine;

/// How addresses are chosen. A journal names them, since other rules would move the BARs of dies
/// that are in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rules {
    /// Firmware's prefetchable windows stay taken, and a missing register BAR goes unnoticed.
    #[default]
    First,
    /// The lowest seats come first, whether or not firmware declares them. `allow_shared` gives
    /// whole cards their low companions first, and does not select paging.
    Second,
    /// Declared seats come first, and dies that do not fit at once may be paged.
    Third,
}

impl Rules {
    /// The rules for a new layout.
    pub const LATEST: Self = Self::Third;
}

/// Whether dies that do not all fit at once are paged.
pub(super) fn would_page(machine: &Machine, config: &Config, rules: Rules) -> bool {
    config.pages() && rules >= Rules::Third && machine.paging_obstacle.is_none()
}
