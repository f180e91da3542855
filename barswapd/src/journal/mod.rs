//! What a restart needs: the registers as they were found, and the leases.
//!
//! Each file is replaced whole by a rename, so a kill leaves the old one or the new one. Nothing is
//! synced to the disk: only a reboot could lose it, and a reboot makes the records void anyway.

pub mod attempt;
mod lasting;
pub mod ledger;
pub mod ledger_file;
pub mod ranges;

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use barswap_core::config::Config;
use barswap_core::layout::{Layout, PageTable, Rules};
use barswap_core::lease::{Lease, StoredLease};
use barswap_core::machine::Machine;
use barswap_core::machine::findings::Findings;
use barswap_core::pci::Registers;
use barswap_core::shrink;
use barswap_protocol::{LeaseId, PciAddress};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::linux::setting::Setting;

const VERSION: u32 = 1;
/// A daemon that has given this many lease numbers sets more aside, so that most cost no write.
const BUSY_FROM: u64 = 32;
/// A crash skips those that were not used.
const NUMBERS_AHEAD: u64 = 4096;
const FOUND: &str = "found.json";
const LEASES: &str = "leases.json";

/// The machine before barswap's first write. It is on disk for as long as anything differs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Found {
    pub simulated: bool,
    /// With `machine`, this gives the layout that the leases refer to.
    pub config: Config,
    pub machine: Machine,
    /// Every function that may have been written.
    pub registers: Registers,
    pub settings: Vec<Setting>,
    #[serde(default)]
    pub rules: Rules,
    /// Whether the resident dies have been routed, and so may be in use.
    #[serde(default)]
    pub is_complete: bool,
    #[serde(default)]
    pub shrinking: shrink::Record,
    /// The root ports that the kernel was made to find again. `machine` and `registers` are then as
    /// it left them.
    #[serde(default)]
    pub rescanned: Vec<PciAddress>,
    /// Whether that is under way, so that nothing is known of those ports.
    #[serde(default)]
    pub is_rescanning: bool,
    /// The ranges and dies that the layout keeps off.
    #[serde(default)]
    pub findings: Findings,
    /// Whether a trial may have left a driver on any managed die.
    #[serde(default)]
    pub is_trying_driver: bool,
    /// The dies that their driver has started nowhere, and what it said.
    #[serde(default)]
    pub never_started: BTreeMap<PciAddress, String>,
    /// The table, for as long as the paging module may have it.
    pub page_table: Option<PageTable>,
    /// Why the dies are not paged, though the config asks for that.
    pub paging_obstacle: Option<String>,
}

impl Found {
    pub fn layout(&self) -> Layout {
        Layout::by_rules(self.shrunk_machine(), &self.config, self.rules)
    }

    /// Returns the machine with what shrinking and the trials have made of it.
    pub fn shrunk_machine(&self) -> Machine {
        let mut machine = self.shrinking.apply(self.machine.clone());
        machine.findings.clone_from(&self.findings);
        machine.paging_obstacle.clone_from(&self.paging_obstacle);
        machine
    }

    /// Returns the layout in which BARs are shrunk and put back.
    pub fn register_layout(&self) -> Layout {
        Layout::of_registers(&self.shrunk_machine(), &self.config)
    }

    /// Whether any real device is held. Where every die has its BARs, the daemon holds none.
    pub fn holds_hardware(&self) -> bool {
        !(self.simulated || self.registers.is_empty() && self.settings.is_empty())
    }
}

/// This outlives a clean stop, so that no lease number is used twice.
#[derive(Debug, Serialize, Deserialize)]
pub struct Leases {
    pub next_lease: LeaseId,
    leases: Vec<StoredLease>,
}

impl Leases {
    /// Returns the leases that a restart must take up.
    pub fn recover(self) -> Vec<Lease> {
        self.leases
            .into_iter()
            .filter_map(StoredLease::recover)
            .collect()
    }
}

#[derive(Serialize, Deserialize)]
struct Record<T> {
    version: u32,
    boot_id: String,
    record: T,
}

pub struct Journal {
    dir: PathBuf,
    boot_id: String,
    /// What is known to be in leases.json.
    written: Option<Leases>,
}

impl Journal {
    pub fn new(dir: &Path, boot_id: String) -> Self {
        Self {
            dir: dir.to_owned(),
            boot_id,
            written: None,
        }
    }

    pub fn found(&self) -> Result<Option<Found>> {
        self.load(FOUND)
    }

    pub fn save_found(&self, found: &Found) -> Result<()> {
        self.save(FOUND, found)
    }

    pub fn forget_found(&self) -> Result<()> {
        let path = self.dir.join(FOUND);
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    pub fn leases(&self) -> Result<Leases> {
        Ok(self.load(LEASES)?.unwrap_or(Leases {
            next_lease: LeaseId(1),
            leases: Vec::new(),
        }))
    }

    /// Saves them, unless a restart would find them anyway, and would not use a number again.
    pub fn note_leases(&mut self, next: LeaseId, leases: Vec<StoredLease>) -> Result<()> {
        if self
            .written
            .as_ref()
            .is_some_and(|written| written.next_lease >= next && written.leases == leases)
        {
            return Ok(());
        }
        let next_lease = LeaseId(next.0 + if next.0 < BUSY_FROM { 0 } else { NUMBERS_AHEAD });
        self.save_leases(next_lease, leases)
    }

    /// Saves them with no numbers set aside, so that after a clean stop there is no gap.
    pub fn save_leases(&mut self, next_lease: LeaseId, leases: Vec<StoredLease>) -> Result<()> {
        let leases = Leases { next_lease, leases };
        self.written = None;
        self.save(LEASES, &leases)?;
        self.written = Some(leases);
        Ok(())
    }

    fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.dir.join(name);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let damaged = || {
            format!(
                "{} is damaged; delete it and reboot, so that the hardware starts afresh too",
                path.display()
            )
        };
        let stored: Record<serde_json::Value> =
            serde_json::from_slice(&bytes).with_context(damaged)?;
        if stored.boot_id != self.boot_id {
            return Ok(None);
        }
        if stored.version != VERSION {
            bail!(
                "{} is from a newer barswapd (journal version {}); run that one, or reboot",
                path.display(),
                stored.version
            );
        }
        serde_json::from_value(stored.record).with_context(damaged)
    }

    fn save(&self, name: &str, record: impl Serialize) -> Result<()> {
        let record = Record {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            record,
        };
        let bytes = serde_json::to_vec(&record)?;
        let path = self.dir.join(name);
        let draft = self.dir.join(format!("{name}.new"));
        (OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&draft))
        .and_then(|mut file| file.write_all(&bytes))
        .and_then(|()| fs::rename(&draft, &path))
        .with_context(|| format!("cannot write the journal {}", path.display()))
    }
}
