//! Taking the hardware over, picking it up after a crash, and giving it back.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::config::{Backend, Config};
use barswap_core::layout::Layout;
use barswap_core::machine::Machine;
use barswap_core::machine::inventory::Inventory;
use barswap_core::machine::live::System;
use barswap_core::pci::{PciAddress, Registers};
use barswap_core::routing::bus::{measure_bars, read_headers};
use barswap_core::schedule::Scheduler;
use barswap_core::text::counted;
use barswap_core::{LeaseId, routing};
use log::{info, warn};

use crate::drivers::rescan::{self, Card};
use crate::drivers::{self, Detach};
use crate::hardware::Hardware;
use crate::helper::{self, Report, Task};
use crate::host::{Attribute, Host, Live, NO_DRIVER, Setting, Simulated};
use crate::journal::{Found, Journal, Leases};
use crate::options::Options;
use crate::{module, recovery};

/// The hardware while barswap has it, and the record of how to give it back.
pub struct Session {
    pub hardware: Hardware,
    pub journal: Journal,
    found: Found,
    state_dir: PathBuf,
}

impl Session {
    /// Brings the hardware in line with the scheduler that it returns.
    pub fn start(
        options: &Options,
        rig: Option<Machine>,
        config: &Config,
    ) -> Result<(Self, Scheduler)> {
        let journal = Journal::new(&options.state_dir, System::default().boot_id()?);
        let earlier = journal.found()?;
        let mut hardware = Hardware::new(open_host(options, rig, &earlier)?, options.trials);
        let Leases { next_lease, mut leases } = journal.leases()?;
        let state_dir = options.state_dir.clone();
        leases.retain(recovery::outlives_the_daemon);

        let mut session = match earlier {
            Some(found) => {
                hardware.start_from(&found)?;
                let mut session = Self { hardware, journal, found, state_dir };
                recovery::revoke_lost_windows(&session, &leases)?;
                // Cards that were removed stay so: bringing them back would offer them to drivers.
                let is_unchanged =
                    config.backend == Backend::Rescan && *config == session.found.config;
                if !leases.is_empty() || is_unchanged {
                    let scheduler = session.resume(Leases { next_lease, leases }, config)?;
                    return Ok((session, scheduler));
                }
                info!("the last barswapd did not stop cleanly; putting its registers back first");
                session.restore()?;
                Self::new(session.hardware, session.journal, config, session.state_dir)?
            }
            None => Self::new(hardware, journal, config, state_dir)?,
        };
        session.journal.save_leases(&Leases { next_lease, leases: Vec::new() })?;
        session.journal.save_found(&session.found)?;
        match session.take_over(next_lease) {
            Ok(scheduler) => Ok((session, scheduler)),
            Err(error) => match session.restore() {
                Ok(()) => Err(error),
                Err(also) => bail!("{error:#}. Then: {also:#}"),
            },
        }
    }

    /// The config that the layout was made with.
    pub fn config(&self) -> &Config {
        &self.found.config
    }

    pub fn lease_file(&self, lease: LeaseId, kind: &str) -> PathBuf {
        self.state_dir.join(format!("lease-{lease}.{kind}"))
    }

    /// Puts everything back as it was found.
    pub fn restore(&mut self) -> Result<()> {
        let Found { machine, registers, .. } = &self.found;
        (self.hardware.carry_out(|bus| routing::plan_restore(bus, machine, registers)))
            .context("cannot put the registers back as they were found; a reboot will")?;
        if let Some(module) = self.hardware.host.module()? {
            module.forget()?;
        }
        if self.config().backend == Backend::Rescan && !self.found.settings.is_empty() {
            let bring_back = Card::all(&self.layout(), &[]);
            self.detach(Detach { bring_back, ..Detach::default() })?;
        }
        self.undo_settings(|_| true)?;
        self.journal.forget_found()
    }

    fn new(
        hardware: Hardware,
        journal: Journal,
        config: &Config,
        state_dir: PathBuf,
    ) -> Result<Self> {
        let found = Found {
            simulated: hardware.host.is_simulated(),
            config: config.clone(),
            machine: hardware.host.machine()?,
            registers: Registers::new(),
            settings: Vec::new(),
        };
        Ok(Self { hardware, journal, found, state_dir })
    }

    fn take_over(&mut self, next_lease: LeaseId) -> Result<Scheduler> {
        let host = self.hardware.host.clone();
        if self.config().backend == Backend::Rescan {
            ensure!(
                !host.is_simulated(),
                "the rescan backend is the kernel's work, and the simulator has no kernel"
            );
            let boards = self.config().board_table();
            System::default().recall_bar_sizes(&mut self.found.machine, &boards);
        } else {
            self.measure_unplaced_bars()?;
        }
        let layout = self.layout();
        layout.check_usable()?;
        let has_swaps = layout.swapped_dies().next().is_some();
        if has_swaps && layout.is_by_kernel() {
            rescan::check_neighbours(&layout)?;
        } else if layout.swapped_dies().any(|die| layout.driver_for(die.index).is_some())
            && !host.is_simulated()
            && host.module()?.is_none()
            && let Err(error) = drivers::load_module(module::NAME)
        {
            warn!("only raw leases will work: {error:#}");
        }
        self.hold(&layout.managed())?;
        let scheduler = Scheduler::new(layout, next_lease);
        self.follow(&scheduler)?;
        Ok(scheduler)
    }

    pub fn layout(&self) -> Layout {
        Layout::new(self.found.machine.clone(), self.config())
    }

    /// Routes what the scheduler has routed, and nothing else.
    fn follow(&mut self, scheduler: &Scheduler) -> Result<()> {
        let (layout, seating) = (scheduler.layout(), scheduler.seating());
        if layout.is_by_kernel() {
            let leased: Vec<_> = seating.routed().iter().map(|seat| seat.die).collect();
            self.detach(Detach { remove: Card::all(layout, &leased), ..Detach::default() })
        } else {
            Ok(self.hardware.carry_out(|bus| routing::plan_all(bus, layout, seating))?)
        }
    }

    /// Waits for a helper, which is harmless while no client is being served.
    fn detach(&self, task: Detach) -> Result<()> {
        let helper =
            helper::start(self.state_dir.join("rescan.lock"), Task::Detach(task), Vec::new())?;
        match helper.receive()?.0 {
            Report::Failed(problem) | Report::Blocked(problem) => bail!(problem),
            Report::Detached | Report::Attached(_) => Ok(()),
        }
    }

    fn resume(&mut self, journalled: Leases, config: &Config) -> Result<Scheduler> {
        info!("picking up {} from the journal", counted(journalled.leases.len(), "lease"));
        if *config != self.found.config {
            warn!("the config has changed; it takes effect at a restart with no leases held");
        }
        let scheduler = recovery::reinstate(self, self.layout(), journalled)?;
        self.follow(&scheduler).context("cannot route the journal's leases")?;
        Ok(scheduler)
    }

    /// Asks the hardware for the sizes that the kernel has forgotten.
    fn measure_unplaced_bars(&mut self) -> Result<()> {
        let machine = &self.found.machine;
        let inventory = Inventory::of(machine, &self.found.config.board_table());
        let functions: BTreeSet<_> = (inventory.dies.iter())
            .filter(|die| die.driver(machine).is_none() && !die.is_boot_display(machine))
            .filter(|die| die.bars(machine).any(|(_, bar)| bar.size.is_none()))
            .flat_map(|die| die.functions.iter().copied())
            .collect();
        let bridges = functions.iter().flat_map(|&f| machine.ancestors(f)).map(|b| b.address);
        self.hold(&bridges.chain(functions.iter().copied()).collect())?;
        for device in self.found.machine.devices.iter_mut() {
            if functions.contains(&device.address) {
                measure_bars(&mut self.hardware, device)?;
            }
        }
        Ok(())
    }

    /// Journals `devices`, then keeps them awake and free of drivers. Lets go of any others.
    fn hold(&mut self, devices: &BTreeSet<PciAddress>) -> Result<()> {
        let host = self.hardware.host.clone();
        let writes = self.config().backend == Backend::Direct;
        if writes && !devices.is_empty() {
            host.check_writable()?;
        }
        self.undo_settings(|device| !devices.contains(&device))?;

        let machine = &self.found.machine;
        let is_die =
            |&device: &PciAddress| machine.device(device).is_some_and(|d| d.bridge.is_none());
        let dies: Vec<_> = devices.iter().copied().filter(is_die).collect();
        let written = devices.iter().filter(|_| writes);
        let awake = written.clone().map(|&device| (device, Attribute::PowerControl, "on"));
        let unbound = dies.iter().map(|&device| (device, Attribute::DriverOverride, NO_DRIVER));
        let mut changes = Vec::new();
        for (device, attribute, wanted) in awake.chain(unbound) {
            if !self.found.settings.iter().any(|s| (s.device, s.attribute) == (device, attribute)) {
                let value = host.get(device, attribute)?;
                self.found.settings.push(Setting { device, attribute, value });
                changes.push(Setting { device, attribute, value: wanted.to_owned() });
            }
        }
        self.found.registers = read_headers(&mut self.hardware, written.copied())?;
        self.journal.save_found(&self.found)?;
        changes.iter().try_for_each(|change| host.set(change))?;

        if let Some((die, driver)) = dies.iter().find_map(|&die| Some((die, host.driver(die)?))) {
            bail!("the {driver} driver took {die} while barswapd was starting; start it again");
        }
        Ok(self.hardware.start_from(&self.found)?)
    }

    fn undo_settings(&mut self, chosen: impl Fn(PciAddress) -> bool) -> Result<()> {
        let host = &self.hardware.host;
        for setting in self.found.settings.extract_if(.., |setting| chosen(setting.device)) {
            // A function that cannot be read has been removed, and its settings with it.
            if host.get(setting.device, setting.attribute).is_ok() {
                host.set(&setting)?;
            }
        }
        Ok(())
    }
}

fn open_host(
    options: &Options,
    rig: Option<Machine>,
    earlier: &Option<Found>,
) -> Result<Rc<dyn Host>> {
    if let Some(found) = earlier {
        ensure!(
            found.simulated == rig.is_some() && rig.as_ref().is_none_or(|m| *m == found.machine),
            "{} holds the journal of another machine or rig; give another --state-dir",
            options.state_dir.display()
        );
    }
    Ok(match rig {
        Some(machine) => Rc::new(Simulated::open(machine, &options.state_dir, earlier.is_some())?),
        None => Rc::new(Live::default()),
    })
}
