//! Shrinking every target of a machine, and putting them all back.
//!
//! `layout` is always [`Layout::of_registers`]. Each step leaves the registers as that has them,
//! and the caller restores them afterwards.

use super::{Control, Record, ShrinkError, Target, read_targets};
use crate::config::Config;
use crate::layout::{Layout, parking_address};
use crate::machine::Machine;
use crate::pci::{Header, Registers};
use crate::routing::bus::{BusError, Controls, read_headers};
use crate::routing::{plan_restore, plan_start};
use crate::seating::Seating;

/// Routes the targets' registers and reads their controls, which must be journalled next.
///
/// # Errors
/// If a config write fails.
pub fn read_controls(
    bus: &mut dyn Controls,
    layout: &Layout,
    targets: &[Target],
) -> Result<Record, ShrinkError> {
    plan_start(bus, layout, &Seating::new(layout))?.apply(bus)?;
    let mut record = Record::default();
    for target in targets {
        let device = target.bar.device;
        let mut dies = layout
            .inventory()
            .dies
            .iter()
            .filter(|die| die.functions.contains(&device));
        if let Some(hindrance) = dies.find_map(|die| layout.hindrance(die.index)) {
            record.fail(device, hindrance);
            continue;
        }
        match Control::read(bus, target) {
            Ok(control) => record.controls.push(control),
            Err(error @ ShrinkError::Bus(BusError::Io { .. })) => return Err(error),
            Err(obstacle) => record.fail(device, &obstacle),
        }
    }
    Ok(record)
}

/// Writes each control. One whose BAR does not shrink is put back, and becomes a failure.
///
/// # Errors
/// If a write fails, or a control cannot be put back.
pub fn write_controls(bus: &mut dyn Controls, record: &mut Record) -> Result<(), ShrinkError> {
    for control in record.controls.clone() {
        match control.shrink(bus) {
            Ok(()) => {}
            Err(error @ ShrinkError::Bus(_)) => return Err(error),
            Err(obstacle) => {
                put_back(bus, &control)?;
                record.fail(control.bar.device, &obstacle);
            }
        }
    }
    Ok(())
}

/// Takes both steps with no journal between them, as suits a simulated machine, and restores the
/// registers.
///
/// # Errors
/// As [`write_controls`].
pub fn rehearse(
    bus: &mut dyn Controls,
    machine: &Machine,
    config: &Config,
) -> Result<Record, ShrinkError> {
    let targets = read_targets(bus, machine, config)?;
    if targets.is_empty() {
        return Ok(Record::default());
    }
    let layout = Layout::of_registers(machine, config);
    let original = read_headers(bus, layout.managed())?;
    let mut record = read_controls(bus, &layout, &targets)?;
    write_controls(bus, &mut record)?;
    plan_restore(bus, machine, &original)?.apply(bus)?;
    Ok(record)
}

/// Gives every control its first value, from whatever state the registers are in.
///
/// # Errors
/// If a write fails, or a BAR does not have its first size afterwards.
pub fn put_controls_back(
    bus: &mut dyn Controls,
    layout: &Layout,
    record: &Record,
    original: &Registers,
) -> Result<(), ShrinkError> {
    // Dies that `layout` does not manage may have been moved into the space that it needs.
    let parked = record.with_bars_parked(layout.machine(), original);
    plan_restore(bus, layout.machine(), &parked)?.apply(bus)?;
    plan_start(bus, layout, &Seating::new(layout))?.apply(bus)?;
    for control in &record.controls {
        if bus.header(control.bar.device)? != Header::ABSENT {
            put_back(bus, control)?;
        }
    }
    Ok(())
}

fn put_back(bus: &mut dyn Controls, control: &Control) -> Result<(), ShrinkError> {
    control
        .put_back(bus)
        .map_err(|error| ShrinkError::NotPutBack(control.bar, Box::new(error)))
}

impl Record {
    /// Returns `registers` with each shrunk BAR at an address that suits both of its sizes.
    pub fn with_bars_parked(&self, machine: &Machine, registers: &Registers) -> Registers {
        let mut parked = registers.clone();
        for Control { bar, .. } in &self.controls {
            if let Some(header) = parked.get_mut(&bar.device) {
                header.set_bar_address(bar.index, parking_address(machine, 0));
            }
        }
        parked
    }
}
