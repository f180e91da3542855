//! barswap writes the registers, and tells the kernel through its module.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use barswap_core::layout::{Access, Layout};
use barswap_core::schedule::{Lease, Scheduler, Stage};
use log::warn;

use super::describe::tell_kernel;
use super::host::Host;
use super::settings::hold_again;
use super::{Backend, Hardware, Session, binding};
use crate::linux::drivers::{self, Attach, Detach};
use crate::linux::module::{self, Module};

pub struct Direct;

impl Backend for Direct {
    fn prepare(&self, layout: &Layout) -> Result<()> {
        if layout.swapped_dies().any(|die| layout.driver_for(die.index).is_some())
            && Module::open()?.is_none()
            && let Err(error) = drivers::load_module(module::NAME)
        {
            warn!("only raw leases will work: {error:#}");
        }
        Ok(())
    }

    fn check(&self, host: &dyn Host, layout: &Layout, lease: &Lease) -> Result<()> {
        binding::check(host, layout, lease)?;
        if lease.mode.access != Access::Raw {
            Module::open()?.context(
                "a driver sees only the addresses that the kernel knows, and telling it takes the \
                 barswap kernel module, which is not loaded. Run `sudo modprobe barswap`, set \
                 backend = \"rescan\", or ask for raw access (--raw)",
            )?;
        }
        Ok(())
    }

    fn attach(
        &self,
        hardware: &mut Hardware,
        scheduler: &Scheduler,
        lease: &Lease,
    ) -> Result<Option<Attach>> {
        let layout = scheduler.layout();
        let task = binding::attach(&*hardware.host, layout, lease, None);
        if task.iter().flat_map(|task| &task.dies).any(|die| !die.functions.is_empty()) {
            // A driver that loads takes every die that is open to it.
            hold_again(&*hardware.host, layout)?;
            let module = Module::open()?.context("the kernel module has gone")?;
            let is_bound = |other: &&Lease| {
                other.id != lease.id
                    && other.mode.access != Access::Raw
                    && other.stage != Stage::Granted
            };
            let bound = scheduler.leases().filter(is_bound).flat_map(Lease::dies);
            let busy: BTreeSet<_> =
                bound.flat_map(|die| &layout.inventory().die(die).functions).copied().collect();
            tell_kernel(&module, hardware, layout, &busy)?;
        }
        Ok(task)
    }

    fn detach(&self, host: &dyn Host, layout: &Layout, lease: &Lease) -> Option<Detach> {
        binding::detach(host, layout, lease, None)
    }

    fn restore(&self, _: &Session) -> Result<()> {
        Module::open()?.map_or(Ok(()), |module| module.forget())
    }
}
