//! The udev hook.
//!
//! The first event that loads a GPU driver loads it for every die, those whose events are still to
//! come included. So each event holds the drivers off all of them.

use std::io::{self, Write};

use anyhow::Result;
use barswap_core::config::Config;
use barswap_core::layout::Layout;
use barswap_protocol::PciAddress;

use crate::backend::host::{Host, Live};
use crate::journal::attempt;
use crate::linux::drivers::rescan;
use crate::linux::setting::{Attribute, Setting};

/// Prints a udev property if `event` is for a die.
pub fn hold_drivers(config: &Config, event: Option<PciAddress>) -> Result<()> {
    if event.is_some() {
        rescan::wait_for_rescan()?;
    }
    let live = Live::default();
    let boards = config.board_table();
    let all = live.system.addresses()?;
    let is_listed = |&function: &PciAddress| {
        live.system
            .id(function)
            .is_ok_and(|id| boards.get(id).is_some())
    };
    let dies = all
        .chunk_by(|a, b| a.same_device(*b))
        .filter(|die| die.iter().any(is_listed));
    let functions: Vec<_> = dies.flatten().copied().collect();
    let is_open = |&function: &PciAddress| {
        live.driver(function).is_none()
            && live
                .get(function, Attribute::DriverOverride)
                .is_ok_and(|name| name.is_empty())
    };

    // Most events of a burst find the work done, and need not read the whole machine.
    if !attempt::is_switched_off() && functions.iter().any(is_open) {
        let mut machine = live.machine()?;
        live.system.recall_bar_sizes(&mut machine, &boards);
        let layout = Layout::new(machine, config);
        let machine = layout.machine();
        // A die without its BARs is no use to a driver even if it has no slot yet: the owner may
        // be about to mend the config.
        let held = layout.inventory().dies.iter().filter(|die| {
            layout.is_managed(die.index) || !die.has_its_bars(machine) && die.is_unowned(machine)
        });
        for device in held
            .flat_map(|die| die.functions.iter().copied())
            .filter(is_open)
        {
            live.set(&Setting::held(device, Attribute::DriverOverride))?;
        }
    }
    if event.is_some_and(|device| functions.contains(&device)) {
        writeln!(io::stdout(), "BARSWAP_DIE=1")?;
    }
    Ok(())
}
