//! barswap writes the registers, and tells the kernel through its module.

mod describe;
mod residents;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use barswap_core::layout::Layout;
use barswap_core::lease::{Engine, Lease};
use barswap_core::machine::live::System;
use barswap_core::routing::misplaced_bar;
use barswap_core::trial::Trial;
use barswap_protocol::text::named;
use barswap_protocol::{Access, DieIndex};
use log::warn;

use self::describe::tell_kernel;
use super::hardware::Look;
use super::host::Host;
use super::{Backend, Hardware, Session, Started, binding};
use crate::linux::drivers::{Attach, Binding, Detach, NVIDIA_DRIVER, peers};
use crate::linux::module::Module;

pub struct Direct;

impl Backend for Direct {
    fn learn_bar_sizes(&self, session: &mut Session) -> Result<()> {
        System::default().reveal_bars(&mut session.found.machine);
        session.measure_unplaced_bars()
    }

    fn can_tell_kernel(&self) -> Result<bool> {
        Ok(Module::open()?.is_some() || Module::load().is_ok())
    }

    fn prepare(&self, layout: &Layout) -> Result<()> {
        let dies = layout.managed_dies().map(|die| die.index);
        let needy: Vec<_> = dies.filter(|&die| layout.needs_module(die)).collect();
        if !needy.is_empty()
            && let Err(error) = Module::load()
        {
            warn!(
                "only raw leases will work on {}: {error:#}",
                named("die", needy)
            );
        }
        Ok(())
    }

    fn describe_all(&self, session: &mut Session, layout: &Layout) -> Result<()> {
        let bound = binding::bound_residents(session.host(), layout);
        let busy = bound.into_iter().flat_map(|die| die.functions).collect();
        tell_kernel(&open_module()?, &mut session.hardware, layout, &busy)
    }

    fn check(&self, session: &Session, layout: &Layout, lease: &Lease) -> Result<()> {
        binding::check(session.host(), layout, lease)?;
        if let Some(die) = lease.dies().find(|&die| layout.is_resident(die))
            && session.hardware.settings.is_helper_at_work()
        {
            bail!("die {die} is unavailable: {}", residents::HUNG);
        }
        if lease.access != Access::Raw && lease.dies().any(|die| layout.is_moved(die)) {
            open_module()?;
        }
        if lease.access == Access::Driver {
            check_dma(layout, lease.dies())
        } else {
            Ok(())
        }
    }

    fn attach(
        &self,
        hardware: &mut Hardware,
        engine: &Engine,
        lease: &Lease,
    ) -> Result<Option<Attach>> {
        let task = binding::attach(&*hardware.host, engine.layout(), lease, None);
        if let Some(task) = &task {
            prepare_bind(hardware, engine, &task.dies)?;
            hardware.settings.begin_bind(engine, lease.id);
        }
        Ok(task)
    }

    fn confirm(&self, hardware: &mut Hardware, engine: &Engine, lease: &Lease) -> Result<()> {
        if lease.access == Access::Raw {
            return Ok(());
        }
        hardware.settings.end_bind(lease.id);
        if hardware.settings.is_due() {
            hardware.settings.hold_again(&*hardware.host, engine)?;
        }
        check_bars(hardware, engine, lease.dies())
    }

    fn startable(
        &self,
        session: &Session,
        layout: &Layout,
        mut dies: Vec<DieIndex>,
    ) -> Vec<DieIndex> {
        dies.retain(|&die| layout.driver_for(die).is_some());
        let has_module = !dies.is_empty() && session.host().has_module();
        dies.retain(|&die| residents::obstacle(has_module, layout, die).is_none());
        dies
    }

    fn start_gpus(
        &self,
        session: &mut Session,
        layout: &Layout,
        trials: &[Trial],
    ) -> Result<Started> {
        residents::try_driver(session, layout, trials)
    }

    fn undo_trials(&self, session: &Session) -> Result<()> {
        residents::undo_trials(session)
    }

    fn bind_residents(&self, session: &mut Session, engine: &Engine) -> Result<()> {
        residents::bind(session, engine)
    }

    fn unbind_residents(&self, session: &Session) -> Result<()> {
        residents::unbind(session)
    }

    fn problems(&self, session: &Session, layout: &Layout) -> BTreeMap<DieIndex, String> {
        residents::problems(session, layout)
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
         kernel module, which is not loaded. Run `sudo modprobe barswap`, set backend = \
         \"rescan\", or ask for raw access (--raw)",
    )
}

/// Fails if a die's DMA could go astray. The kernel keeps DMA addresses out of declared windows
/// only.
fn check_dma(layout: &Layout, dies: impl Iterator<Item = DieIndex>) -> Result<()> {
    let dies: Vec<_> = dies
        .filter(|&die| layout.driver_for(die).is_some())
        .collect();
    if layout.forbids_peers()
        && dies
            .iter()
            .any(|&die| layout.driver_for(die) == Some(NVIDIA_DRIVER))
    {
        peers::check_are_off()?;
    }
    for die in dies {
        ensure!(
            !System::default().translates_dma(layout.inventory().die(die).address)
                || !layout.uses_undeclared_space(),
            "the IOMMU could give die {die} DMA addresses inside a slot that firmware does not \
             declare, and its DMA would then land in a GPU. Boot with iommu=pt, which `sudo \
             barswap setup` arranges"
        );
    }
    Ok(())
}

fn check_bars(
    hardware: &mut Hardware,
    engine: &Engine,
    dies: impl Iterator<Item = DieIndex>,
) -> Result<()> {
    let layout = engine.layout();
    for die in dies.filter(|&die| layout.is_managed(die)) {
        hardware.check_sizes(engine, [die].into_iter(), Look::AtStraps)?;
        if let Some((bar, address)) = misplaced_bar(hardware, layout, engine.seating(), die)? {
            bail!(
                "{bar} is at {address:#x}, which is not where barswap put it; see `dmesg`, and try \
                 again"
            );
        }
    }
    Ok(())
}

/// Checks the dies that are about to be bound, and tells the kernel where they are unless it knows.
/// Returns whether it was told.
fn prepare_bind(hardware: &mut Hardware, engine: &Engine, dies: &[Binding]) -> Result<bool> {
    let unbound: Vec<_> = dies
        .iter()
        .filter(|die| !die.functions.is_empty())
        .map(|die| die.index)
        .collect();
    if unbound.is_empty() {
        return Ok(false);
    }
    // A driver that loads takes every die that is open to it.
    hardware.settings.hold_again(&*hardware.host, engine)?;
    check_bars(hardware, engine, unbound.iter().copied())?;
    let must_tell = unbound.iter().any(|&die| engine.layout().is_moved(die));
    if must_tell {
        describe(hardware, engine, &unbound)?;
    }
    Ok(must_tell)
}

/// Tells the kernel of `unbound`, and of every other die that has no driver.
fn describe(hardware: &mut Hardware, engine: &Engine, unbound: &[DieIndex]) -> Result<()> {
    let layout = engine.layout();
    let leased = engine
        .leases()
        .filter(|lease| lease.access != Access::Raw)
        .flat_map(Lease::dies);
    let residents = binding::bound_residents(&*hardware.host, layout)
        .into_iter()
        .map(|seat| seat.index);
    let bound = leased.chain(residents).filter(|die| !unbound.contains(die));
    let mut busy: BTreeSet<_> = bound
        .flat_map(|die| &layout.inventory().die(die).functions)
        .copied()
        .collect();
    // The registers of a die that is switched off say nothing of where it belongs.
    busy.extend(hardware.grown.keys());
    tell_kernel(&open_module()?, hardware, layout, &busy)
}
