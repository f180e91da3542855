//! A machine to plan for: its dies, what each can do, and the routes between them.
//!
//! ```
//! use barswap_core::config::Config;
//! use barswap_protocol::DieIndex;
//! use barswap_plan::rig::Rig;
//!
//! let rig = Rig::load("k80x8".as_ref(), &Config::default())?;
//! assert!(rig.route(DieIndex(0), DieIndex(1)).is_peer());
//! assert_eq!(rig.route(DieIndex(1), DieIndex(2)).to_string(), "the host (Gen2 x1) at 400 MB/s");
//! # Ok::<(), barswap_plan::rig::RigError>(())
//! ```

mod gpu;
mod measured;
mod nvlink;
mod pathfinding;
mod pcie;
mod remote;
mod route;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use barswap_core::config::Config;
use barswap_core::file::{self, FileError};
use barswap_core::layout::{Layout, PageTable};
use barswap_core::machine::Machine;
use barswap_core::machine::inventory::Inventory;
use barswap_core::machine::report::{Missing, Report};
use barswap_core::rig;
use barswap_core::rig::{Description, Figures, Measured};
use barswap_protocol::text::printable;
use barswap_protocol::{Backend, CardIndex, DieIndex};
pub use gpu::Gpu;
use nvlink::NvLinks;
use pcie::Attachment;
pub use remote::Remote;
pub use route::{Route, RouteKind};
use serde::Serialize;

/// The most dies in all hosts together.
pub(crate) const MAX_DIES: usize = 1024;

/// Why a machine cannot be planned for.
#[derive(Debug, thiserror::Error)]
pub enum RigError {
    /// The rig's description cannot be loaded.
    #[error(transparent)]
    Rig(#[from] rig::RigError),
    /// The file of measured figures cannot be loaded.
    #[error(transparent)]
    Measured(#[from] FileError),
    /// The machine of this name has no GPU that barswap knows.
    #[error(
        "{0} has no GPU that is in the board table; put a GPU's id from `lspci -nn` in a [[board]] \
         entry of the config, or plan for another machine, as with --rig k80x8"
    )]
    NoDies(String),
    /// The hosts have more dies together than the planner takes.
    #[error("{name} has {dies} dies, but the limit is {MAX_DIES}; describe fewer hosts or cards")]
    TooManyDies {
        /// The rig's name.
        name: String,
        /// How many dies it has.
        dies: usize,
    },
}

/// A die to plan for, with what its GPU can do.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DieSpec {
    /// Its number in the rig.
    pub index: DieIndex,
    /// The card that it is on.
    pub card: CardIndex,
    /// The host that it is in. llama-server runs on host 0.
    pub host: usize,
    /// Its memory and speed.
    pub gpu: Gpu,
}

/// One or more hosts of the same kind, and any dies that other hosts lend.
#[derive(Clone, Debug)]
pub struct Rig {
    name: String,
    config: Config,
    description: Description,
    dies: Vec<DieSpec>,
    /// Where each die of a host is attached.
    attachments: Vec<Attachment>,
    nvlinks: NvLinks,
    remotes: BTreeMap<CardIndex, Remote>,
    warnings: Vec<String>,
    /// The page table of each host, if its dies are paged.
    page_table: Option<PageTable>,
}

impl Rig {
    /// Loads a built-in rig, a rig file or a snapshot.
    ///
    /// # Errors
    /// Fails if there is no such rig, if the file is not valid, or if it has no dies or too many.
    pub fn load(name: &Path, config: &Config) -> Result<Self, RigError> {
        let description = rig::Rig::describe(name, &config.board_table())?;
        let mut config = config.clone();
        config.boards.extend(description.boards.iter().cloned());
        let name = printable(&name.display().to_string());
        Self::new(name, description, config, Vec::new())
    }

    /// Returns the rig of a real machine. What the report lacks is assumed, with a warning.
    ///
    /// # Errors
    /// Fails if it has no dies, or too many.
    pub fn of(name: &str, report: &Report, config: &Config) -> Result<Self, RigError> {
        let description = Description::captured(report.clone());
        Self::new(printable(name), description, config.clone(), Vec::new())
    }

    /// Returns the same rig, with the `[measured]` and `[[gpu]]` figures of a file on top of its
    /// own.
    ///
    /// # Errors
    /// Fails if the file cannot be read, or is not valid.
    pub fn with_measured(&self, path: &Path) -> Result<Self, RigError> {
        let mut description = self.description.clone();
        description.figures.amend(file::load(path, Figures::parse)?);
        let remotes = self.remotes.values().cloned().collect();
        Self::new(self.name.clone(), description, self.config.clone(), remotes)
    }

    /// Returns the same rig with paging turned on, or `None` if it is on already or would page no
    /// die.
    pub(crate) fn with_paging(&self) -> Option<Self> {
        if self.config.pages() || self.config.backend != Backend::Direct {
            return None;
        }
        let mut config = self.config.clone();
        config.backend = Backend::Paging;
        let remotes = self.remotes.values().cloned().collect();
        let paged = Self::new(self.name.clone(), self.description.clone(), config, remotes).ok()?;
        paged.page_table.is_some().then_some(paged)
    }

    /// Returns the layout of one host. A plan needs a driver, so one is assumed if the config names
    /// none.
    pub(crate) fn layout(&self) -> Layout {
        let mut config = self.config.clone();
        config.driver.get_or_insert_with(|| "nvidia".to_owned());
        Layout::new(self.machine().clone(), &config)
    }

    /// Returns whether enough of the memory map is known to tell where the slots lie.
    pub(crate) fn knows_slots(&self) -> bool {
        let parts = [
            Missing::AddressBits,
            Missing::Ram,
            Missing::RootWindows,
            Missing::Tree,
        ];
        parts.into_iter().all(|part| self.report().knows(part))
    }

    /// Returns whether any of its dies is paged, so that peer-to-peer is off for all.
    pub(crate) fn pages(&self) -> bool {
        self.page_table.is_some()
    }

    pub(crate) fn is_paged(&self, die: DieIndex) -> bool {
        let own = self.page_table.as_ref().zip(self.within_host(die));
        own.is_some_and(|(table, own)| table.bars.iter().any(|bar| bar.die == own))
    }

    /// Returns how many swaps it takes to visit these dies in order, over and over.
    pub(crate) fn swaps_in_a_round(&self, dies: &[DieIndex]) -> usize {
        let Some(table) = &self.page_table else {
            return 0;
        };
        let on_host = |dies: &[DieIndex]| {
            let own: Vec<_> = dies
                .iter()
                .filter_map(|&die| self.within_host(die))
                .collect();
            table.swaps_in_a_round(&own)
        };
        dies.chunk_by(|&a, &b| self.die(a).host == self.die(b).host)
            .map(on_host)
            .sum()
    }

    fn new(
        name: String,
        mut description: Description,
        config: Config,
        remotes: Vec<Remote>,
    ) -> Result<Self, RigError> {
        description.report.machine = description.shrunk_machine(&config);
        let inventory = Inventory::of(&description.report.machine, &config.board_table());
        let hosts = description.interconnect.hosts;
        let lent: usize = remotes.iter().map(|remote| remote.memory.len()).sum();
        match inventory.dies.len() * hosts + lent {
            0 => return Err(RigError::NoDies(name)),
            dies if dies > MAX_DIES => return Err(RigError::TooManyDies { name, dies }),
            _ => {}
        }
        let mut warnings = gaps(&description.report, &config);
        let gpus = gpus(&inventory, &description, &mut warnings);
        let attachments = pcie::attachments(&description, &inventory, &gpus, &mut warnings);
        let nvlinks = NvLinks::of(&description.interconnect, gpus.len());
        let mut dies = Vec::new();
        for host in 0..hosts {
            for (die, gpu) in inventory.dies.iter().zip(&gpus) {
                let card = CardIndex(host * inventory.cards.len() + die.card.0);
                dies.push(DieSpec {
                    index: DieIndex(dies.len()),
                    card,
                    host,
                    gpu: gpu.clone(),
                });
            }
        }
        let mut rig = Self {
            name,
            config,
            description,
            dies,
            attachments,
            nvlinks,
            remotes: BTreeMap::new(),
            warnings,
            page_table: None,
        };
        if rig.config.pages() && rig.knows_slots() {
            rig.page_table = rig.layout().page_table().cloned();
        }
        rig.add_remotes(remotes);
        rig.warnings.extend(rig.measurement_warnings());
        Ok(rig)
    }

    /// Returns what messages call the rig.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the PCI tree and memory map of one host.
    pub fn machine(&self) -> &Machine {
        &self.description.report.machine
    }

    /// Returns all that is known of one host.
    pub fn report(&self) -> &Report {
        &self.description.report
    }

    /// Returns the config that it was given, with the rig's own boards.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Returns how many copies of [`Rig::machine`] there are. Remotes do not count.
    pub fn hosts(&self) -> usize {
        self.description.interconnect.hosts
    }

    pub(crate) fn has_nvswitch(&self) -> bool {
        self.description.interconnect.nvswitch.is_some()
    }

    /// Returns the bytes of one host's RAM, if they are known.
    pub fn ram(&self) -> Option<u64> {
        if !self.report().knows(Missing::Ram) {
            return None;
        }
        let sizes = self.machine().ram.iter().map(|range| range.size());
        sizes.reduce(u64::saturating_add)
    }

    /// Returns what was assumed or corrected, each with its remedy.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Returns the dies, numbered as [`Inventory`] numbers them, with later hosts following on.
    pub fn dies(&self) -> &[DieSpec] {
        &self.dies
    }

    /// Returns one die.
    ///
    /// # Panics
    /// Panics if the die is not one of the rig's.
    pub fn die(&self, index: DieIndex) -> &DieSpec {
        &self.dies[index.0]
    }

    pub(crate) fn measured(&self) -> &Measured {
        &self.description.figures.measured
    }
}

/// Returns the GPU of each die. Each kind of GPU gives its warnings once.
fn gpus(inventory: &Inventory, description: &Description, warnings: &mut Vec<String>) -> Vec<Gpu> {
    let machine = &description.report.machine;
    let owners = &description.figures.gpus;
    let mut kinds = BTreeMap::new();
    let mut gpus = Vec::new();
    for die in &inventory.dies {
        let card = inventory.card_of(die.index);
        let id = card.board.id;
        let present_bar = die.big_bar(machine).and_then(|(_, bar)| bar.size);
        let big_bar = die.shrunk_from(machine).or(present_bar);
        let larger = big_bar.and_then(|bytes| gpu::larger_memory(id, bytes));
        let describe = || Gpu::of(id, &printable(&card.name), larger, owners, warnings);
        let kind = kinds.entry((id, larger.is_some()));
        gpus.push(kind.or_insert_with(describe).clone());
    }
    gpus
}

/// Returns warnings of what a plan for this machine cannot see.
fn gaps(report: &Report, config: &Config) -> Vec<String> {
    let boards = config.board_table();
    let ids = report.machine.devices.iter().map(|device| device.id);
    let unmanaged: BTreeSet<_> = ids
        .filter(|&id| gpu::is_in_table(id) && boards.get(id).is_none())
        .collect();
    let left_out = unmanaged.into_iter().map(|id| {
        let name = barswap_core::pci::product_name(id);
        format!("{name} is left out; to use it, add a [[board]] with id = \"{id}\" to the config")
    });
    let treeless = (!report.knows(Missing::Tree)).then(|| {
        "the bridges above the GPUs are not known, so each die counts as a card; take a snapshot \
         with `sudo barswap snapshot`"
            .to_owned()
    });
    left_out.chain(treeless).collect()
}
