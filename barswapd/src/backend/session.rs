//! Taking the hardware over, and giving it back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::config::Config;
use barswap_core::layout::{Layout, Rules};
use barswap_core::routing;

use barswap_core::machine::Machine;
use barswap_core::machine::findings::Findings;
use barswap_core::machine::inventory::Inventory;
use barswap_core::machine::live::System;
use barswap_core::routing::bus::{measure_bars, read_headers};
use barswap_core::sim::Fabric;
use barswap_protocol::{DieIndex, LeaseId, PciAddress};
use sd_notify::NotifyState;

use super::host::{Host, Live, Simulated, SimulatedDisk};
use super::settings::{self, Settings};
use super::{Backend, Hardware};
use crate::journal::ledger_file::LedgerFile;
use crate::journal::ranges::Ranges;
use crate::journal::{Found, Journal};
use crate::linux::helper::{self, Report, Task};
use crate::linux::notices::Notices;
use crate::linux::setting::{Attribute, Setting};
use crate::linux::{guard, lock};
use crate::options::Options;

/// A failure that another start may well get past.
#[derive(Debug, thiserror::Error)]
#[error("{0}; start barswapd again")]
pub struct StartAgain(pub String);

const CLEARING_LOCK: &str = "clearing.lock";
const HELPER_LOCK: &str = "helper.lock";
/// What systemd is asked to allow for the rest of the start, after each wait for a helper.
const START_MARGIN: Duration = Duration::from_secs(30);

/// The hardware while barswap has it, and the record of how to give it back.
pub struct Session {
    pub hardware: Hardware,
    pub journal: Journal,
    pub found: Found,
    pub ranges: Ranges,
    /// The resident dies that this start could not bind, and why.
    pub unbound: BTreeMap<DieIndex, String>,
    /// The resident dies that have their driver but could not be made ready, and why.
    pub(super) unready: BTreeMap<DieIndex, String>,
    pub trial_time: Duration,
    /// Whether a trial has told the kernel of this layout's addresses.
    pub(super) is_told: bool,
    /// Whether a trial may have loaded a driver.
    pub(super) has_tried_driver: bool,
    state_dir: PathBuf,
}

impl Session {
    /// Opens the journal, and writes nothing to the hardware. Also returns whether an earlier
    /// daemon has left that changed.
    pub fn open(options: &Options, rig: Option<Fabric>, config: &Config) -> Result<(Self, bool)> {
        let state_dir = options.state_dir.clone();
        let disk = rig
            .as_ref()
            .map(|rig| SimulatedDisk::open(&state_dir, rig))
            .transpose()?;
        let boot = System::default().boot_id()?;
        let boot = disk
            .as_ref()
            .map_or_else(|| boot.clone(), |disk| disk.boot_id(&boot));
        let ranges = Ranges::new(disk.as_ref().map(|disk| disk.folder.clone()), boot.clone());
        let journal = Journal::new(&state_dir, boot);
        let earlier = journal.found()?;
        let simulated = rig.is_some();
        let is_this_machine = |found: &Found| {
            found.simulated == simulated
                && rig
                    .as_ref()
                    .is_none_or(|rig| *rig.machine() == found.machine)
        };
        ensure!(
            earlier.as_ref().is_none_or(is_this_machine),
            "{} holds the journal of another machine or rig; give another --state-dir",
            state_dir.display()
        );
        let was_left = earlier.is_some();
        ensure!(
            was_left || journal.leases()?.recover().is_empty(),
            "{} has leases in leases.json, but found.json has gone, so their addresses and the \
             original registers are unknown. Put it back, or delete leases.json and reboot",
            state_dir.display()
        );
        let host: Rc<dyn Host> = match rig.zip(disk) {
            Some((fabric, disk)) => Rc::new(Simulated::open(fabric, disk, &state_dir, was_left)?),
            None => Rc::new(Live::default()),
        };
        wait_for_clearing(&state_dir)?;
        let mut hardware = Hardware::new(
            host,
            Settings::new(state_dir.join(HELPER_LOCK)),
            options.faults,
        );
        let found = match earlier {
            Some(found) => {
                prepare_writes(&*hardware.host, &found.machine, found.registers.keys())?;
                hardware.start_from(&found).map(|()| found)?
            }
            None => untouched(&*hardware.host, simulated, config)?,
        };

        let session = Self {
            hardware,
            journal,
            found,
            ranges,
            unbound: BTreeMap::new(),
            unready: BTreeMap::new(),
            trial_time: Duration::ZERO,
            is_told: false,
            has_tried_driver: false,
            state_dir,
        };
        Ok((session, was_left))
    }

    /// Begins to notice what others do to the devices that barswap holds.
    pub fn listen(&mut self) -> Result<()> {
        if self.host().has_device_nodes() {
            self.hardware.notices = Some(Notices::of(
                self.found.registers.keys().copied().collect(),
                !self.found.shrinking.controls.is_empty(),
            )?);
        }
        Ok(())
    }

    /// Reads the machine again, after [`Session::restore`].
    pub fn begin_afresh(&mut self, config: &Config) -> Result<()> {
        self.found = untouched(self.host(), self.found.simulated, config)?;
        self.is_told = false;
        Ok(())
    }

    pub fn backend(&self) -> &'static dyn Backend {
        super::of(&self.found)
    }

    pub fn host(&self) -> &dyn Host {
        &*self.hardware.host
    }

    pub fn layout(&self) -> Layout {
        self.found.layout()
    }

    pub fn has_residents(&self) -> bool {
        self.found.is_complete
            && self.found.config.has_residents()
            && self.layout().resident_dies().next().is_some()
    }

    /// Goes on with another config, if the resident dies would notice no change.
    pub fn adopt(&mut self, config: &Config) -> Result<bool> {
        let changed = Found {
            config: config.clone(),
            ..self.found.clone()
        };
        if (config.backend, config.pages())
            != (self.found.config.backend, self.found.config.pages())
            || !config.shrinks_like(&self.found.config)
            || !self.layout().has_the_residents_of(&changed.layout())
        {
            return Ok(false);
        }
        self.journal.save_found(&changed)?;
        self.found = changed;
        Ok(true)
    }

    /// Has a helper do a task, and waits for it. That is harmless while no client is being served.
    pub(super) fn wait_for(&self, task: Task, limit: Duration, what: &str) -> Result<Report> {
        let more_time = (limit + START_MARGIN).as_micros().try_into()?;
        sd_notify::notify(&[NotifyState::ExtendTimeoutUsec(more_time)])?;
        let helper = helper::start(self.state_dir.join(HELPER_LOCK), task, Vec::new())?;
        match helper.receive(Some(limit))? {
            Some((Report::Failed(problem) | Report::Blocked(problem), _)) => bail!(problem),
            Some((report, _)) => Ok(report),
            None => bail!(StartAgain(format!(
                "{what} after {} s; `dmesg` may say why",
                limit.as_secs()
            ))),
        }
    }

    pub fn clearing_lock(&self) -> PathBuf {
        self.state_dir.join(CLEARING_LOCK)
    }

    pub fn open_ledger(&self) -> Result<LedgerFile> {
        LedgerFile::open(&self.state_dir, self.found.simulated)
    }

    pub fn lease_file(&self, lease: LeaseId, kind: &str) -> PathBuf {
        self.state_dir.join(format!("lease-{lease}.{kind}"))
    }

    /// Lays the machine out, and holds the devices that it will swap. It parks none yet.
    pub fn take_over(&mut self, findings: Findings) -> Result<Layout> {
        self.found.findings = findings;
        self.journal.save_found(&self.found)?;
        self.backend().learn_bar_sizes(self)?;
        self.shrink()?;
        let mut layout = self.layout();
        if layout.page_table().is_some()
            && let Err(error) = self.host().prepare_paging()
        {
            self.give_up_paging(&error);
            layout = self.layout();
        }
        self.backend().prepare(&layout)?;
        layout.check_usable()?;
        let mut devices = layout.managed();
        if !self.found.shrinking.controls.is_empty() {
            // Putting the controls back writes to these.
            devices.extend(self.found.register_layout().managed());
        }
        self.hold(&devices)?;
        Ok(layout)
    }

    /// Notes that the first routing is done. From here on a restart leaves the resident dies as
    /// they are.
    pub fn complete(&mut self) -> Result<()> {
        if std::mem::take(&mut self.found.is_trying_driver) && guard::is_possible() {
            guard::set(&[])?;
        }
        self.found.is_complete = true;
        self.journal.save_found(&self.found)
    }

    /// Puts everything back as it was found.
    pub fn restore(&mut self) -> Result<()> {
        if self.found.is_trying_driver {
            self.backend().undo_trials(self)?;
            self.found.is_trying_driver = false;
        }
        self.check_shrunk_dies_are_unbound()?;
        wait_for_clearing(&self.state_dir)?;
        if self.has_residents() {
            // Whatever cuts this short, the next start must finish it.
            self.found.is_complete = false;
            self.journal.save_found(&self.found)?;
        }
        self.end_paging()?;
        (self
            .undo_shrinking()
            .and_then(|()| self.restore_registers()))
        .context("cannot put the registers back as they were found; a reboot will")?;
        self.backend().restore(self)?;
        if !self.found.rescanned.is_empty() {
            self.rescan()?;
        }
        self.undo_settings(|_| true)?;
        self.journal.forget_found()
    }

    pub(super) fn restore_registers(&mut self) -> Result<()> {
        let Found {
            machine, registers, ..
        } = &self.found;
        Ok(self
            .hardware
            .carry_out(|bus| routing::plan_restore(bus, machine, registers))?)
    }

    /// Asks the hardware for the sizes that the kernel has forgotten.
    pub(super) fn measure_unplaced_bars(&mut self) -> Result<()> {
        let machine = &self.found.machine;
        let inventory = Inventory::of(machine, &self.found.config.board_table());
        let functions: BTreeSet<_> = (inventory.dies.iter())
            .filter(|die| die.is_unowned(machine))
            .filter(|die| die.bars(machine).any(|(_, bar)| bar.size.is_none()))
            .flat_map(|die| die.functions.iter().copied())
            .collect();
        let bridges = functions
            .iter()
            .flat_map(|&f| machine.ancestors(f))
            .map(|b| b.address);
        self.hold(&bridges.chain(functions.iter().copied()).collect())?;
        for device in self.found.machine.devices.iter_mut() {
            if functions.contains(&device.address) {
                measure_bars(&mut self.hardware, device)?;
            }
        }
        Ok(())
    }

    /// Journals `devices`, then keeps them awake and free of drivers. Lets go of any others.
    /// The registers must be as they were found.
    pub(super) fn hold(&mut self, devices: &BTreeSet<PciAddress>) -> Result<()> {
        let host = self.hardware.host.clone();
        let written = if self.backend().writes_registers() {
            devices
        } else {
            &BTreeSet::new()
        };
        prepare_writes(&*host, &self.found.machine, written.iter())?;
        self.undo_settings(|device| !devices.contains(&device))?;

        let machine = &self.found.machine;
        let is_die =
            |&device: &PciAddress| machine.device(device).is_some_and(|d| d.bridge.is_none());
        let dies: Vec<_> = devices.iter().copied().filter(is_die).collect();
        let awake = written
            .iter()
            .map(|&device| (device, Attribute::PowerControl));
        let unbound = dies
            .iter()
            .map(|&device| (device, Attribute::DriverOverride));
        let unreset = settings::against_resets(&self.found.shrunk_machine());
        let mut changes = Vec::new();
        for (device, attribute) in awake.chain(unbound).chain(unreset) {
            let value = match host.get(device, attribute) {
                Err(_) if attribute.is_optional() => continue,
                value => value?,
            };
            if value != attribute.held_value() {
                changes.push(Setting::held(device, attribute));
            }
            if !self
                .found
                .settings
                .iter()
                .any(|s| (s.device, s.attribute) == (device, attribute))
            {
                self.found.settings.push(Setting {
                    device,
                    attribute,
                    value,
                });
            }
        }
        self.found.registers = read_headers(&mut self.hardware, written.iter().copied())?;
        self.journal.save_found(&self.found)?;
        changes.iter().try_for_each(|change| host.set(change))?;

        if let Some((die, driver)) = dies.iter().find_map(|&die| Some((die, host.driver(die)?))) {
            bail!(StartAgain(format!(
                "the {driver} driver took {die} while barswapd was starting"
            )));
        }
        Ok(self.hardware.start_from(&self.found)?)
    }

    fn undo_settings(&mut self, chosen: impl Fn(PciAddress) -> bool) -> Result<()> {
        let host = &self.hardware.host;
        for setting in self
            .found
            .settings
            .extract_if(.., |setting| chosen(setting.device))
        {
            // A function that cannot be read has been removed, and its settings with it.
            if host.get(setting.device, setting.attribute).is_ok() {
                host.set(&setting)?;
            }
        }
        Ok(())
    }
}

fn prepare_writes<'a>(
    host: &dyn Host,
    machine: &Machine,
    functions: impl Iterator<Item = &'a PciAddress>,
) -> Result<()> {
    let mut functions: Vec<_> = functions.copied().collect();
    functions.sort_by_key(|&function| {
        machine
            .device(function)
            .is_some_and(|device| device.bridge.is_some())
    });
    if functions.is_empty() {
        Ok(())
    } else {
        host.prepare_writes(&functions)
    }
}

/// A helper that is still zeroing a slot would zero whichever die came there next.
fn wait_for_clearing(state_dir: &Path) -> Result<()> {
    let path = state_dir.join(CLEARING_LOCK);
    if path.exists() {
        lock::wait_for(&path).map(drop)
    } else {
        Ok(())
    }
}

fn untouched(host: &dyn Host, simulated: bool, config: &Config) -> Result<Found> {
    Ok(Found {
        simulated,
        config: config.clone(),
        machine: host.machine()?,
        rules: Rules::LATEST,
        ..Found::default()
    })
}
