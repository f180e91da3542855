//! The config that setup would write, for a plan that is made before it has run.

use barswap_core::machine::report::Report;

use super::choice::{Rig, choose};
use super::secure_boot::Lockdown;
use super::shrinking::Shrink;

/// Returns the config's text after a plain `setup`, or `None` if that would not help the machine.
pub fn preview(report: &Report, config_text: &str, is_this_machine: bool) -> Option<String> {
    let mut report = report.clone();
    report.machine = report.machine.untouched();
    let lockdown = if is_this_machine {
        Lockdown::of_this_machine()
    } else {
        Lockdown::Off
    };
    let rig = Rig { report, lockdown };
    let choice = choose(&rig, config_text, None, Shrink::KnownBoards).ok()??;
    Some(choice.config_text)
}
