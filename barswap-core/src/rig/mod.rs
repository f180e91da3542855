//! Rig files: a short description of a machine to simulate, or to plan for.

mod faults;
mod figures;
mod firmware;
mod interconnect;
mod units;

use std::collections::BTreeSet;
use std::path::Path;

use serde::Deserialize;

use crate::file::FormatError;

pub use faults::{Fate, Faults};
pub use figures::{Figures, GpuFigures, Measured};
pub use interconnect::{Interconnect, Nic, NvLink, NvSwitch, Protocol};
use interconnect::{MAX_SOCKETS, check_socket};
pub use units::{Rate, Seconds};

use barswap_protocol::size::{GIB, MIB, Size};
use barswap_protocol::text::{counted, joined, printable};
use barswap_protocol::{DieIndex, Link, PciAddress, PciId, Range};

use crate::config::{Config, RangesAsText};
use crate::file::{self, FileError, require};
use crate::machine::boards::{self, Board, Boards, check_dies};
use crate::machine::inventory::Inventory;
use crate::machine::report::{Missing, Report};
use crate::machine::{Machine, snapshot};
use crate::shrink;

/// The most cards and other devices in one rig.
pub(crate) const MAX_RIG_DEVICES: usize = 256;
const MAX_LOW_WINDOW: u64 = 3 * GIB;

const BUILT_IN: [(&str, &str); 5] = [
    ("k80x8", include_str!("../../data/rigs/k80x8.toml")),
    ("btc-s37", include_str!("../../data/rigs/btc-s37.toml")),
    (
        "l40s-2-2-4",
        include_str!("../../data/rigs/l40s-2-2-4.toml"),
    ),
    ("dgx1", include_str!("../../data/rigs/dgx1.toml")),
    (
        "rtx3060x2-x1",
        include_str!("../../data/rigs/rtx3060x2-x1.toml"),
    ),
];

/// Why a rig cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum RigError {
    #[error(
        "{0:?} is neither a rig file nor a built-in rig; the built-in ones are {names}",
        names = joined(Rig::built_in(), ", ")
    )]
    Unknown(String),
    #[error(transparent)]
    File(#[from] FileError),
}

/// The keys of a rig file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rig {
    #[serde(rename = "version")]
    _version: Option<u32>,
    address_bits: u8,
    ram: Size,
    /// The root window below 4 GiB.
    #[serde(default = "default_low_window")]
    low_window: Size,
    #[serde(default)]
    high_window: HighWindow,
    /// This and the next three are the lists of [`Faults`].
    #[serde(default, with = "RangesAsText")]
    dead: Vec<Range>,
    #[serde(default, with = "RangesAsText")]
    hangs: Vec<Range>,
    #[serde(default, with = "RangesAsText")]
    driver_fails: Vec<Range>,
    #[serde(default, with = "RangesAsText")]
    driver_hangs: Vec<Range>,
    /// The dies whose big BAR keeps its size, whatever is written to them.
    #[serde(default)]
    stuck: Vec<DieIndex>,
    #[serde(rename = "card")]
    cards: Vec<CardSpec>,
    #[serde(default, rename = "neighbour")]
    neighbours: Vec<NeighbourSpec>,
    #[serde(default, rename = "board")]
    boards: Vec<Board>,
    #[serde(default = "one")]
    hosts: usize,
    sockets: Option<u32>,
    socket_rate: Option<Rate>,
    #[serde(default, rename = "nvlink")]
    nvlinks: Vec<NvLink>,
    nvswitch: Option<NvSwitch>,
    #[serde(default, rename = "nic")]
    nics: Vec<Nic>,
    #[serde(default)]
    measured: Measured,
    #[serde(default, rename = "gpu")]
    gpus: Vec<GpuFigures>,
}

/// How much of the space above RAM firmware declares.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "high_window is true, false or a size, such as \"16GiB\""
)]
enum HighWindow {
    /// All of it, or none.
    All(bool),
    /// This much, from the top of RAM.
    Sized(Size),
}

impl Default for HighWindow {
    fn default() -> Self {
        Self::All(true)
    }
}

/// All that a built-in rig, a rig file or a snapshot tells.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// One host. A rig's CPU sockets appear as NUMA nodes.
    pub report: Report,
    /// Whether this is a record of a real machine, whose links may have been idle.
    pub is_captured: bool,
    /// The rig's own boards, less those that the board table has.
    pub boards: Vec<Board>,
    /// The links that the PCI tree does not show.
    pub interconnect: Interconnect,
    /// What its owner has measured.
    pub figures: Figures,
    /// The ranges that are dead.
    pub faults: Faults,
    /// The dies that will not shrink.
    pub stuck: BTreeSet<PciAddress>,
}

impl Description {
    /// Describes a real machine, of which only a report is known.
    pub fn captured(report: Report) -> Self {
        Self {
            report,
            is_captured: true,
            ..Self::default()
        }
    }

    /// Returns the machine as it will be once barswapd has shrunk what this config asks for.
    pub fn shrunk_machine(&self, config: &Config) -> Machine {
        let Report { machine, facts, .. } = &self.report;
        let mut stuck = shrink::Record::default();
        if config.shrinks() {
            for &die in &self.stuck {
                stuck.fail(die, &"the rig file says so");
            }
        }
        shrink::predict(stuck.apply(machine.clone()), config, &facts.resizable)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct CardSpec {
    pub id: PciId,
    #[serde(default = "one")]
    pub count: usize,
    /// The dies that are there, if not the board table's number.
    pub dies: Option<usize>,
    pub big_bar: Option<Size>,
    /// Entries with the same name share a switch on one root port.
    pub riser: Option<String>,
    pub link: Option<Link>,
    /// Whether its root port has a 64-bit prefetchable window.
    #[serde(default = "yes")]
    pub wide_bridge: bool,
    /// Whether the kernel found room for its prefetchable BARs.
    #[serde(default)]
    pub placed: bool,
    /// Whether firmware put its companions in a prefetchable window below 4 GiB.
    #[serde(default)]
    pub low_companions: bool,
    /// Whether its big BAR has the Resizable BAR capability.
    #[serde(default)]
    pub resizable: bool,
    /// Whether firmware left memory decoding on in the bridges above its dies.
    #[serde(default = "yes")]
    pub decodes: bool,
    pub driver: Option<String>,
    #[serde(default)]
    pub boot_display: bool,
    /// Whether its switch sends traffic between its dies upstream.
    #[serde(default)]
    pub acs_redirect: bool,
    /// The CPU socket that its root port belongs to.
    #[serde(default)]
    pub socket: u32,
}

/// A device that is no GPU, with one prefetchable BAR.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct NeighbourSpec {
    pub bar: Size,
    /// Whether the BAR lies above 4 GiB.
    #[serde(default)]
    pub high: bool,
    /// Where above RAM it lies, if not in the lowest free place.
    pub address: Option<Size>,
    pub riser: Option<String>,
}

fn one() -> usize {
    1
}

fn yes() -> bool {
    true
}

fn default_low_window() -> Size {
    Size(1280 * MIB)
}

fn check_link(link: Option<Link>) -> Result<(), FormatError> {
    require(
        link.is_none_or(Link::is_possible),
        "link needs a generation of 1 to 6 and a width",
    )
}

/// Hands the text of a built-in rig or of a file to `parse`.
fn read<T>(name: &Path, parse: impl FnOnce(&str) -> Result<T, FormatError>) -> Result<T, RigError> {
    match BUILT_IN
        .iter()
        .find(|(known, _)| name.as_os_str().eq_ignore_ascii_case(known))
    {
        Some((_, text)) => parse(text).map_err(|problem| {
            FileError::Invalid {
                path: name.to_owned(),
                problem,
            }
            .into()
        }),
        None if !name.exists() => Err(RigError::Unknown(name.display().to_string())),
        None => Ok(file::load(name, parse)?),
    }
}

impl Rig {
    /// Returns the names of the built-in rigs.
    pub fn built_in() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    /// Returns the machine that a built-in rig, a rig file or a snapshot describes.
    ///
    /// # Errors
    /// If there is no such rig, or as [`Rig::machine`].
    pub fn load(name: &Path, boards: &Boards) -> Result<Machine, RigError> {
        Ok(Self::load_for_simulation(name, boards)?.report.machine)
    }

    /// Returns all that a built-in rig, a rig file or a snapshot tells. A snapshot may lack parts.
    ///
    /// # Errors
    /// If there is no such rig, or as [`Rig::machine`].
    pub fn describe(name: &Path, boards: &Boards) -> Result<Description, RigError> {
        read(name, |text| Self::parse_either(text, boards))
    }

    /// Returns the machine that the text of a rig file describes, as it is after boot.
    ///
    /// # Errors
    /// If the text is not a rig file, or no firmware could set up such a machine.
    pub fn machine(text: &str, boards: &Boards) -> Result<Machine, FormatError> {
        Ok(Self::parse(text, boards)?.report.machine)
    }

    pub(crate) fn load_for_simulation(
        name: &Path,
        boards: &Boards,
    ) -> Result<Description, RigError> {
        read(name, |text| {
            let description = Self::parse_either(text, boards)?;
            if description.is_captured {
                check_replay(&description.report, boards)?;
            }
            Ok(description)
        })
    }

    fn parse_either(text: &str, boards: &Boards) -> Result<Description, FormatError> {
        if snapshot::is_snapshot(text) {
            snapshot::parse(text)
                .map(Description::captured)
                .map_err(|error| error.to_string().into())
        } else {
            Self::parse(text, boards)
        }
    }

    /// Returns all that the text of a rig file describes.
    ///
    /// # Errors
    /// As [`Rig::machine`].
    pub fn parse(text: &str, boards: &Boards) -> Result<Description, FormatError> {
        let mut rig: Self = file::parse_toml(text)?;
        rig.check_boards()?;
        rig.complete_cards(boards)?;
        let sockets = rig.sockets.unwrap_or(1);
        require(
            (1..=MAX_SOCKETS).contains(&sockets),
            "sockets must be 1 to 8",
        )?;
        for card in &rig.cards {
            check_socket(card.socket, sockets)?;
            let mut on_its_riser = rig.cards.iter().filter(|other| other.riser == card.riser);
            require(
                card.riser.is_none() || on_its_riser.all(|other| other.socket == card.socket),
                "cards that share a riser must have the same socket",
            )?;
        }
        let report = firmware::boot(&rig).map_err(|error| error.to_string())?;

        let dies = rig
            .cards
            .iter()
            .map(|card| card.count * card.dies.unwrap_or(1))
            .sum();
        let Self {
            hosts,
            socket_rate,
            nvlinks,
            nvswitch,
            nics,
            measured,
            gpus,
            ..
        } = rig;
        let interconnect = Interconnect {
            hosts,
            socket_rate,
            nvlinks,
            nvswitch,
            nics,
        };
        interconnect.check(dies, sockets)?;
        let figures = Figures {
            _version: None,
            measured,
            gpus,
        };
        figures.check()?;
        rig.boards.retain(|board| boards.get(board.id).is_none());
        let Self {
            dead,
            hangs,
            driver_fails,
            driver_hangs,
            ..
        } = rig;
        let longest = dead
            .len()
            .max(hangs.len())
            .max(driver_fails.len())
            .max(driver_hangs.len());
        require(longest <= MAX_RIG_DEVICES, "a list has at most 256 ranges")?;
        let faults = Faults {
            dead,
            hangs,
            driver_fails,
            driver_hangs,
        };
        let stuck = stuck_dies(&report.machine, &rig.stuck)?;
        let boards = rig.boards;
        Ok(Description {
            report,
            is_captured: false,
            boards,
            interconnect,
            figures,
            faults,
            stuck,
        })
    }

    fn check_boards(&mut self) -> Result<(), FormatError> {
        require(
            self.boards.len() <= MAX_RIG_DEVICES,
            "a rig has at most 256 boards",
        )?;
        for board in &mut self.boards {
            board.name = board.name.as_deref().map(printable);
            require(board.driver.is_none(), "`driver` belongs in the config")
                .and(require(
                    board.shrink.is_none(),
                    "`shrink` belongs in the config",
                ))
                .map_err(|problem| format!("board {}: {problem}", board.id))?;
        }
        boards::check(&self.boards)
    }

    /// Checks what firmware needs, and gives each card its board's defaults.
    fn complete_cards(&mut self, boards: &Boards) -> Result<(), FormatError> {
        let is_bar =
            |size: Size, least| size.0.is_power_of_two() && (least..=1 << 40).contains(&size.0);
        require(
            (33..=57).contains(&self.address_bits),
            "address_bits must be 33 to 57",
        )?;
        require(
            (64 * MIB..=(1 << self.address_bits) - 4 * GIB).contains(&self.ram.0),
            "ram must be at least 64MiB, and 4GiB less than the CPU can address",
        )?;
        require(
            (MIB..=MAX_LOW_WINDOW).contains(&self.low_window.0),
            "low_window must be 1MiB to 3GiB",
        )?;
        let count = self
            .cards
            .iter()
            .fold(self.neighbours.len(), |n, c| n.saturating_add(c.count));
        require(
            count <= MAX_RIG_DEVICES,
            "a rig has at most 256 cards and neighbours",
        )?;
        for neighbour in &self.neighbours {
            require(
                is_bar(neighbour.bar, 4096),
                "bar must be a power of two, 4KiB to 1TiB",
            )?;
            require(
                neighbour.address.is_none_or(|address| {
                    address.0.is_multiple_of(neighbour.bar.0) && address.0 < 1 << self.address_bits
                }),
                "a neighbour's address must be a multiple of its bar, and within the CPU's reach",
            )?;
        }
        for card in &mut self.cards {
            let id = card.id;
            let own = self.boards.iter().find(|board| board.id == id);
            let board = boards.get(id).or(own).ok_or_else(|| {
                format!(
                    "card {id} is not in the board table; add a [[board]] for it to this file, \
                     with its `id` and `big_bar`"
                )
            })?;
            check_dies(*card.dies.get_or_insert(board.dies()))?;
            card.big_bar = card
                .big_bar
                .or(board.big_bar)
                .or(own.and_then(|own| own.big_bar));
            let big_bar = card.big_bar.ok_or_else(|| {
                format!("card {id} comes with several BAR sizes; give one, as big_bar = \"32GiB\"")
            })?;
            require(
                is_bar(big_bar, 64 * MIB),
                "big_bar must be a power of two, 64MiB to 1TiB",
            )?;
            check_link(card.link)?;
        }
        Ok(())
    }
}

/// Returns the addresses of the dies that have these numbers.
fn stuck_dies(
    machine: &Machine,
    numbers: &[DieIndex],
) -> Result<BTreeSet<PciAddress>, FormatError> {
    let dies: Vec<_> = machine
        .devices
        .iter()
        .filter(|device| device.class == firmware::GPU_CLASS)
        .collect();
    let address = |number: &DieIndex| {
        let die = dies.get(number.0).map(|die| die.address);
        die.ok_or_else(|| {
            format!(
                "`stuck` names die {number}, but the rig has {}",
                counted(dies.len(), "die")
            )
        })
    };
    Ok(numbers.iter().map(address).collect::<Result<_, _>>()?)
}

/// Whether a snapshot tells all that the simulator needs.
fn check_replay(report: &Report, boards: &Boards) -> Result<(), FormatError> {
    let needed = report.missing.iter().filter(|&&part| part != Missing::Acs);
    let mut lacking: Vec<_> = needed.map(|part| part.explain().0.to_owned()).collect();
    let machine = &report.machine;
    let inventory = Inventory::of(machine, boards);
    let undescribed = inventory
        .dies
        .iter()
        .find(|die| match die.big_bar(machine) {
            Some((_, bar)) => bar.size.is_none(),
            None => report.facts.unlisted_bars.contains(&die.address),
        });
    lacking.extend(undescribed.map(|die| format!("the BAR sizes of {}", die.address)));
    if !lacking.is_empty() {
        return Err(format!(
            "the snapshot cannot be simulated, since it lacks {}; take it again on that machine \
             with `sudo barswap snapshot`",
            joined(lacking, ", ")
        )
        .into());
    }
    if inventory.cards.len() > MAX_RIG_DEVICES {
        return Err(format!("a rig has at most {MAX_RIG_DEVICES} cards").into());
    }
    Ok(())
}
