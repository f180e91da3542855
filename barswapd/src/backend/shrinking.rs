//! Shrinking the BARs that the config asks for as the hardware is taken over, and undoing that.

use anyhow::{Context, Result, bail};
use barswap_core::{routing, shrink};
use log::info;

use super::Session;
use super::hardware::Drift;
use super::rescan::RESCAN_LIMIT;
use crate::journal::Found;
use crate::linux::drivers::rescan::Reassign;
use crate::linux::helper::Task;

impl Session {
    /// Afterwards the registers are as they were found, or as a rescan has left them.
    pub(super) fn shrink(&mut self) -> Result<()> {
        let machine = self.found.shrunk_machine();
        let targets = shrink::read_targets(&mut self.hardware, &machine, &self.found.config)?;
        if targets.is_empty() {
            return Ok(());
        }
        let layout = self.found.register_layout();
        self.hold(&layout.managed())?;
        self.found.shrinking = shrink::read_controls(&mut self.hardware, &layout, &targets)?;
        self.journal.save_found(&self.found)?;
        shrink::write_controls(&mut self.hardware, &mut self.found.shrinking).context(
            "cannot shrink the BARs; `shrink = false` in a [[board]] entry leaves that board out",
        )?;
        self.journal.save_found(&self.found)?;
        self.restore_registers()?;

        if !self.found.shrinking.controls.is_empty() && !self.backend().can_tell_kernel()? {
            self.found.rescanned = shrink::ports_to_rescan(&self.found.shrunk_machine());
            if !self.found.rescanned.is_empty() {
                info!("there is no barswap module, so the kernel places the shrunk dies");
                self.rescan()?;
            }
        }
        Ok(())
    }

    /// A driver would be left with a BAR of another size than it knows.
    pub(super) fn check_shrunk_dies_are_unbound(&self) -> Result<()> {
        // A rescan that was cut short may have let a driver in, and the next one unbinds it.
        if self.found.is_rescanning {
            return Ok(());
        }
        for control in &self.found.shrinking.controls {
            let die = control.bar.device;
            if let Some(driver) = self.host().driver(die) {
                bail!(
                    "the {driver} driver has been bound to {die}, whose BAR is shrunk; unbind it"
                );
            }
        }
        Ok(())
    }

    /// Gives every shrunk BAR its first size, and leaves the registers for the caller to restore.
    pub(super) fn undo_shrinking(&mut self) -> Result<()> {
        if self.found.is_rescanning {
            self.rescan()?;
        }
        if self.found.shrinking.controls.is_empty() {
            return Ok(());
        }
        self.hardware.release_promises(|_| true);
        let layout = self.found.register_layout();
        let Found {
            shrinking,
            machine,
            registers,
            rescanned,
            ..
        } = &mut self.found;
        shrink::put_controls_back(&mut self.hardware, &layout, shrinking, registers)?;
        if !rescanned.is_empty() {
            // The addresses that the kernel gave the small BARs do not suit the large ones.
            *registers = shrinking.with_bars_parked(machine, registers);
        }
        *shrinking = shrink::Record::default();
        self.journal.save_found(&self.found)
    }

    /// Has the kernel place afresh all that is behind the ports in [`Found::rescanned`], and takes
    /// what it leaves as found. Every other register must be as it was found.
    pub(super) fn rescan(&mut self) -> Result<()> {
        self.found.is_rescanning = true;
        self.journal.save_found(&self.found)?;
        let Found {
            machine,
            registers,
            rescanned: ports,
            ..
        } = &self.found;
        let closed = shrink::closed_for_rescan(machine, registers, ports);
        self.hardware
            .carry_out(|bus| routing::plan_restore(bus, machine, &closed))?;

        let behind = ports.iter().flat_map(|&port| machine.below(port));
        let dies = behind.filter(|device| device.bridge.is_none());
        let functions = dies.map(|die| (die.address, die.id)).collect();
        // The kernel is about to rewrite the bridges, which is no cause for a warning.
        self.hardware.drift = Drift::default();
        let task = Task::Reassign(Reassign {
            ports: ports.clone(),
            functions,
        });
        self.wait_for(
            task,
            RESCAN_LIMIT,
            "the kernel has not removed or found the cards",
        )?;

        let mut machine = self.host().machine()?;
        machine.recall_bars_of(&self.found.machine);
        self.found.machine = machine;
        self.hold(&self.found.registers.keys().copied().collect())?;
        self.found.is_rescanning = false;
        self.journal.save_found(&self.found)
    }
}
