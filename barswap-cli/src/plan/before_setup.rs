//! Stands in for `setup` on a machine where it has not been run.

use std::fs;
use std::path::Path;

use barswap_core::config::{Config, DEFAULT_CONFIG};
use barswap_core::layout::Layout;
use barswap_plan::rig::Rig;
use barswap_protocol::text::joined;

use super::args::Target;
use crate::setup;

/// Returns the config that `setup` would write, with a note that says so. Another machine is
/// planned for as its config stands, unless no die could be used then.
pub fn assume(rig: &Rig, target: &Target) -> Option<(Config, String)> {
    let is_this_machine = target.rig.is_none();
    let layout = || Layout::new(rig.machine().clone(), rig.config());
    if rig.config().driver.is_some() || !is_this_machine && layout().check_usable().is_ok() {
        return None;
    }
    let path = target.config.as_deref();
    // The config has been loaded already, so a failure here means that there is none.
    let before = fs::read_to_string(path.unwrap_or(Path::new(DEFAULT_CONFIG))).unwrap_or_default();
    let after = setup::preview(rig.report(), &before, is_this_machine)?;
    let is_new = |line: &&str| line.contains('=') && !before.lines().any(|old| old == *line);
    let added: Vec<_> = after.lines().filter(is_new).collect();
    if added.is_empty() {
        return None;
    }
    let note = format!(
        "This assumes the config that `sudo barswap setup` would write: {}.",
        joined(added, ", ")
    );
    Some((Config::parse(&after).ok()?, note))
}
