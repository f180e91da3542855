//! barswap writes the registers, and tells the kernel through its module.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::DieIndex;
use barswap_core::layout::{Access, Layout};
use barswap_core::machine::live::System;
use barswap_core::routing::misplaced_bar;
use barswap_core::schedule::{Lease, Scheduler, Stage};
use log::warn;

use super::describe::tell_kernel;
use super::host::Host;
use super::{Backend, Hardware, Session, binding};
use crate::linux::drivers::{self, Attach, Binding, Detach};
use crate::linux::helper::Task;
use crate::linux::module::{self, Module};

/// How long a driver may take over the resident dies. The unit allows 150 s.
const BIND_LIMIT: Duration = Duration::from_secs(120);

pub struct Direct;

impl Backend for Direct {
    fn learn_bar_sizes(&self, session: &mut Session) -> Result<()> {
        System::default().reveal_bars(&mut session.found.machine);
        session.measure_unplaced_bars()
    }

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
        match lease.mode.access {
            Access::Raw => Ok(()),
            Access::Vfio => open_module().map(drop),
            Access::Driver => open_module().and_then(|_| check_dma(layout, lease.dies())),
        }
    }

    fn attach(
        &self,
        hardware: &mut Hardware,
        scheduler: &Scheduler,
        lease: &Lease,
    ) -> Result<Option<Attach>> {
        let task = binding::attach(&*hardware.host, scheduler.layout(), lease, None);
        if let Some(task) = &task {
            prepare_bind(hardware, scheduler, &task.dies)?;
            hardware.settings.begin_bind(scheduler, lease.id);
        }
        Ok(task)
    }

    fn confirm(&self, hardware: &mut Hardware, scheduler: &Scheduler, lease: &Lease) -> Result<()> {
        if lease.mode.access == Access::Raw {
            return Ok(());
        }
        hardware.settings.end_bind(lease.id);
        if hardware.settings.is_due() {
            hardware.settings.hold_again(&*hardware.host, scheduler)?;
        }
        check_bars(hardware, scheduler, lease.dies())
    }

    fn bind_residents(&self, session: &mut Session, scheduler: &Scheduler) -> Result<()> {
        let layout = scheduler.layout();
        let dies = binding::of_residents(session.host(), layout);
        if dies.is_empty() {
            return Ok(());
        }
        check_dma(layout, dies.iter().map(|die| die.index))?;
        prepare_bind(&mut session.hardware, scheduler, &dies)?;
        let task = Task::Attach(Attach { rescan: None, dies });
        session.wait_for(task, BIND_LIMIT, "the driver has not finished")
    }

    fn unbind_residents(&self, session: &Session) -> Result<()> {
        let dies = binding::bound_residents(session.host(), &session.layout());
        let task = Task::Detach(Detach { dies, only_if_idle: true, ..Detach::default() });
        session.wait_for(task, BIND_LIMIT, "the driver has not let go")
    }

    fn detach(&self, host: &dyn Host, layout: &Layout, lease: &Lease) -> Option<Detach> {
        binding::detach(host, layout, lease, None)
    }

    fn restore(&self, _: &Session) -> Result<()> {
        Module::open()?.map_or(Ok(()), |module| module.forget())
    }
}

fn open_module() -> Result<Module> {
    Module::open()?.context(
        "a driver sees only the addresses that the kernel knows, and telling it takes the barswap \
         kernel module, which is not loaded. Run `sudo modprobe barswap`, set backend = \"rescan\", \
         or ask for raw access (--raw)",
    )
}

/// The kernel keeps DMA addresses out of declared windows only.
fn check_dma(layout: &Layout, dies: impl Iterator<Item = DieIndex>) -> Result<()> {
    for die in dies.filter(|&die| layout.driver_for(die).is_some()) {
        ensure!(
            !System::default().translates_dma(layout.inventory().die(die).address)
                || !layout.uses_undeclared_space(),
            "the IOMMU could give die {die} DMA addresses inside a slot that firmware does not \
             declare, and its DMA would then land in a GPU. Boot with iommu=pt, which `sudo barswap \
             setup` arranges"
        );
    }
    Ok(())
}

fn check_bars(
    hardware: &mut Hardware,
    scheduler: &Scheduler,
    dies: impl Iterator<Item = DieIndex>,
) -> Result<()> {
    let layout = scheduler.layout();
    for die in dies.filter(|&die| layout.is_swapped(die)) {
        if let Some((bar, address)) = misplaced_bar(hardware, layout, scheduler.seating(), die)? {
            bail!(
                "{bar} is at {address:#x}, which is not where barswap put it; see `dmesg`, and try again"
            );
        }
    }
    Ok(())
}

/// Tells the kernel where the routed dies are that are about to be bound.
fn prepare_bind(hardware: &mut Hardware, scheduler: &Scheduler, dies: &[Binding]) -> Result<()> {
    let layout = scheduler.layout();
    let unbound: Vec<_> =
        dies.iter().filter(|it| !it.functions.is_empty()).map(|it| it.index).collect();
    if unbound.is_empty() {
        return Ok(());
    }
    // A driver that loads takes every die that is open to it.
    hardware.settings.hold_again(&*hardware.host, scheduler)?;
    check_bars(hardware, scheduler, unbound.iter().copied())?;
    let has_begun = |it: &&Lease| it.mode.access != Access::Raw && it.stage != Stage::Granted;
    let leased = scheduler.leases().filter(has_begun).flat_map(Lease::dies);
    let residents =
        binding::bound_residents(&*hardware.host, layout).into_iter().map(|it| it.index);
    let bound = leased.chain(residents).filter(|die| !unbound.contains(die));
    let busy: BTreeSet<_> =
        bound.flat_map(|die| &layout.inventory().die(die).functions).copied().collect();
    tell_kernel(&open_module()?, hardware, layout, &busy)
}
