//! Handing the gates to the paging module, and taking them back.

use anyhow::{Context, Result};
use barswap_core::layout::{Layout, PageTable};
use barswap_core::routing::bus::Bus;
use barswap_core::routing::{self, paging};
use barswap_core::seating::Seating;
use barswap_protocol::{DieIndex, Status};
use log::{info, warn};

use super::Session;
use super::host::ConfigSpace;

impl Session {
    /// Gives the paged dies their homes, with every rival gate closed, and has paging begin.
    /// Returns false if this kernel cannot page, so that the machine must be laid out again.
    pub fn begin_paging(&mut self, layout: &Layout) -> Result<bool> {
        let Some(table) = layout.page_table() else {
            return Ok(true);
        };
        self.hardware
            .carry_out(|bus| routing::plan_start(bus, layout, &Seating::new(layout)))?;
        paging::check_table(&mut self.hardware, layout, &self.found.registers)
            .context("the page table is not safe")?;
        self.found.page_table = Some(table.clone());
        self.journal.save_found(&self.found)?;
        if let Err(error) = self.host().start_paging(table) {
            self.give_up_paging(&error);
            return Ok(false);
        }
        self.hardware.start_from(&self.found)?;
        if let Err(error) = self.backend().describe_all(self, layout) {
            self.give_up_paging(
                &error.context("the barswap module takes no far address; reboot after an upgrade"),
            );
            return Ok(false);
        }
        info!("paging {} dies", layout.paged_dies().count());
        Ok(true)
    }

    /// The dies are leased instead, as on any machine with too few slots.
    pub(super) fn give_up_paging(&mut self, error: &anyhow::Error) {
        warn!("no die is paged: {error:#}");
        self.found.paging_obstacle = Some(format!("{error:#}"));
    }

    /// Checks after a restart that the module, which has gone on meanwhile, has this table.
    pub fn resume_paging(&self) -> Result<()> {
        let resumed = self
            .found
            .page_table
            .iter()
            .try_for_each(|table| self.host().start_paging(table));
        resumed.context("paging is not as the last barswapd left it; reboot")
    }

    pub(super) fn end_paging(&mut self) -> Result<()> {
        if self.found.page_table.is_none() {
            return Ok(());
        }
        self.host().stop_paging()?;
        self.found.page_table = None;
        self.journal.save_found(&self.found)?;
        Ok(self.hardware.start_from(&self.found)?)
    }

    /// Adds what only the hardware's owner can tell.
    pub fn complete_status(&self, status: &mut Status) {
        status.simulated = self.found.simulated;
        status.module = self.host().has_module();
        status.counters.config_writes = self.hardware.writes;
        status.counters.repairs = self.hardware.repairs;
        let Some((table, paging)) = self.found.page_table.as_ref().zip(status.paging.as_mut())
        else {
            return;
        };
        paging.counters = self.host().paging_counters().unwrap_or_default();
        status.counters.swaps += paging.counters.swaps;
        for lease in &mut status.leases {
            lease.parked = lease
                .dies
                .iter()
                .any(|die| !self.is_paged_in(table, die.index));
        }
    }

    fn is_paged_in(&self, table: &PageTable, die: DieIndex) -> bool {
        let mut space = ConfigSpace::new(self.hardware.host.clone());
        let mut path = table.path(die).into_iter();
        path.all(|bridge| {
            space
                .prefetch_window(bridge.address)
                .is_ok_and(|window| window == bridge.open())
        })
    }
}
