//! Taking the hardware over, picking it up after a crash, and giving it back.

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::bus::{measure_bars, read_headers};
use barswap_core::config::Config;
use barswap_core::inventory::Inventory;
use barswap_core::layout::Layout;
use barswap_core::live::System;
use barswap_core::pci::{PciAddress, Registers};
use barswap_core::route;
use barswap_core::scheduler::{Scheduler, Tenure};
use barswap_core::sim::Rig;
use barswap_core::text::counted;
use log::{info, warn};

use crate::hardware::Hardware;
use crate::host::{Attribute, Host, Live, NO_DRIVER, Setting, Simulated};
use crate::journal::{Found, Journal, Leases};
use crate::options::Options;

/// The hardware while barswap has it, and the record of how to give it back.
pub struct Session {
    pub hardware: Hardware,
    pub journal: Journal,
    found: Found,
}

impl Session {
    /// Brings the hardware in line with the scheduler that it returns.
    pub fn start(options: &Options, config: &Config) -> Result<(Self, Scheduler)> {
        let journal = Journal::new(&options.state_dir, System::default().boot_id()?);
        let earlier = journal.found()?;
        let mut hardware = Hardware::new(open_host(options, config, &earlier)?, options.trials);
        let Leases { next_lease, mut leases } = journal.leases()?;
        leases.retain(|lease| lease.tenure == Tenure::Reserved);

        let mut session = match earlier {
            Some(found) => {
                hardware.start_from(&found)?;
                let mut session = Self { hardware, journal, found };
                if !leases.is_empty() {
                    let scheduler = session.resume(Leases { next_lease, leases }, config)?;
                    return Ok((session, scheduler));
                }
                info!("the last barswapd did not stop cleanly; putting its registers back first");
                session.restore()?;
                Self::new(session.hardware, session.journal, config)?
            }
            None => Self::new(hardware, journal, config)?,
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

    /// Puts everything back as it was found.
    pub fn restore(&mut self) -> Result<()> {
        let Found { machine, registers, .. } = &self.found;
        (self.hardware.carry_out(|bus| route::plan_restore(bus, machine, registers)))
            .context("cannot put the registers back as they were found; a reboot will")?;
        self.undo_settings(|_| true)?;
        self.journal.forget_found()
    }

    fn new(hardware: Hardware, journal: Journal, config: &Config) -> Result<Self> {
        let found = Found {
            simulated: hardware.host.is_simulated(),
            config: config.clone(),
            machine: hardware.host.machine()?,
            registers: Registers::new(),
            settings: Vec::new(),
        };
        Ok(Self { hardware, journal, found })
    }

    fn take_over(&mut self, next_lease: barswap_core::LeaseId) -> Result<Scheduler> {
        self.measure_unplaced_bars()?;
        let layout = Layout::new(self.found.machine.clone(), &self.found.config);
        layout.check_usable()?;
        self.hold(&layout.managed())?;
        let scheduler = Scheduler::new(layout, next_lease);
        self.hardware
            .carry_out(|bus| route::plan_all(bus, scheduler.layout(), scheduler.seating()))?;
        Ok(scheduler)
    }

    fn resume(&mut self, journalled: Leases, config: &Config) -> Result<Scheduler> {
        info!("picking up {} from the journal", counted(journalled.leases.len(), "lease"));
        if *config != self.found.config {
            warn!("the config has changed; it takes effect at a restart with no leases held");
        }
        let layout = Layout::new(self.found.machine.clone(), &self.found.config);
        let mut scheduler = Scheduler::new(layout, journalled.next_lease);
        for lease in journalled.leases {
            let name = lease.to_string();
            ensure!(scheduler.reinstate(lease), "the journal's {name} does not fit; reboot");
        }
        (self
            .hardware
            .carry_out(|bus| route::plan_all(bus, scheduler.layout(), scheduler.seating())))
        .context("cannot route the journal's leases")?;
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
        if !devices.is_empty() {
            host.check_writable()?;
        }
        self.undo_settings(|device| !devices.contains(&device))?;

        let machine = &self.found.machine;
        let is_die =
            |&device: &PciAddress| machine.device(device).is_some_and(|d| d.bridge.is_none());
        let dies: Vec<_> = devices.iter().copied().filter(is_die).collect();
        let awake = devices.iter().map(|&device| (device, Attribute::PowerControl, "on"));
        let unbound = dies.iter().map(|&device| (device, Attribute::DriverOverride, NO_DRIVER));
        let mut changes = Vec::new();
        for (device, attribute, wanted) in awake.chain(unbound) {
            if !self.found.settings.iter().any(|s| (s.device, s.attribute) == (device, attribute)) {
                let value = host.get(device, attribute)?;
                self.found.settings.push(Setting { device, attribute, value });
                changes.push(Setting { device, attribute, value: wanted.to_owned() });
            }
        }
        self.found.registers = read_headers(&mut self.hardware, devices.iter().copied())?;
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

fn open_host(options: &Options, config: &Config, earlier: &Option<Found>) -> Result<Rc<dyn Host>> {
    let rig = options.sim.as_ref().map(|rig| Rig::load(rig, &config.board_table())).transpose()?;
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
