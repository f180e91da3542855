//! Rig files: a short description of a machine to simulate.

use std::path::Path;

use serde::Deserialize;

use super::firmware;
use crate::boards::{Boards, MAX_DIES_PER_BOARD};
use crate::file::{self, FileError};
use crate::inventory::Inventory;
use crate::machine::Machine;
use crate::pci::{Link, PciId};
use crate::report::Missing;
use crate::size::{GIB, MIB, Size};
use crate::snapshot;
use crate::text::joined;

/// The most cards and other devices in one rig.
pub const MAX_RIG_DEVICES: usize = 256;

const BUILT_IN: [(&str, &str); 1] = [("k80x8", include_str!("../../data/rigs/k80x8.toml"))];

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RigError {
    #[error("{0:?} is neither a rig file nor a built-in rig; the built-in one is k80x8")]
    Unknown(String),
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rig {
    #[serde(rename = "version")]
    _version: Option<u32>,
    pub(super) address_bits: u8,
    pub(super) ram: Size,
    /// The root window below 4 GiB.
    #[serde(default = "default_low_window")]
    pub(super) low_window: Size,
    /// Whether firmware declares the space above RAM.
    #[serde(default = "yes")]
    pub(super) high_window: bool,
    #[serde(rename = "card")]
    pub(super) cards: Vec<CardSpec>,
    #[serde(default, rename = "neighbour")]
    pub(super) neighbours: Vec<NeighbourSpec>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CardSpec {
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
    pub driver: Option<String>,
    #[serde(default)]
    pub boot_display: bool,
    /// Whether its switch sends traffic between its dies upstream.
    #[serde(default)]
    pub acs_redirect: bool,
}

/// A device that is no GPU, with one prefetchable BAR.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NeighbourSpec {
    pub bar: Size,
    /// Whether the BAR lies above 4 GiB.
    #[serde(default)]
    pub high: bool,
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

impl Rig {
    /// The machine that a built-in rig, a rig file or a snapshot describes.
    ///
    /// # Errors
    /// If there is no such rig, or as [`Rig::machine`].
    pub fn load(name: &Path, boards: &Boards) -> Result<Machine, RigError> {
        match BUILT_IN.iter().find(|(known, _)| name.as_os_str().eq_ignore_ascii_case(known)) {
            Some((_, text)) => Self::machine(text, boards)
                .map_err(|problem| FileError::Invalid { path: name.to_owned(), problem }.into()),
            None if !name.exists() => Err(RigError::Unknown(name.display().to_string())),
            None => Ok(file::load(name, |text| {
                if snapshot::is_snapshot(text) {
                    replay(text, boards)
                } else {
                    Self::machine(text, boards)
                }
            })?),
        }
    }

    /// The machine that the text of a rig file describes, as it is after boot.
    ///
    /// # Errors
    /// If the text is not a rig file, or no firmware could set up such a machine.
    pub fn machine(text: &str, boards: &Boards) -> Result<Machine, String> {
        let mut rig: Self = file::parse_toml(text)?;
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(rule.to_owned()) };
        let is_bar =
            |size: Size, least| size.0.is_power_of_two() && (least..=1 << 40).contains(&size.0);
        require((33..=57).contains(&rig.address_bits), "address_bits must be 33 to 57")?;
        require(
            (64 * MIB..=(1 << rig.address_bits) - 4 * GIB).contains(&rig.ram.0),
            "ram must be at least 64MiB, and 4GiB less than the CPU can address",
        )?;
        require((MIB..=3 * GIB).contains(&rig.low_window.0), "low_window must be 1MiB to 3GiB")?;
        let count = rig.cards.iter().fold(rig.neighbours.len(), |n, c| n.saturating_add(c.count));
        require(count <= MAX_RIG_DEVICES, "a rig has at most 256 cards and neighbours")?;
        for neighbour in &rig.neighbours {
            require(is_bar(neighbour.bar, 4096), "bar must be a power of two, 4KiB to 1TiB")?;
        }
        for card in &mut rig.cards {
            let id = card.id;
            let board = boards.get(id).ok_or_else(|| {
                format!("card {id} is not in the board table; add a [[board]] for it to the config")
            })?;
            let dies = *card.dies.get_or_insert(board.dies());
            require((1..=MAX_DIES_PER_BOARD).contains(&dies), "dies must be 1 to 4")?;
            card.big_bar = card.big_bar.or(board.big_bar);
            let big_bar = card.big_bar.ok_or_else(|| {
                format!("card {id} comes with several BAR sizes; give one, as big_bar = \"32GiB\"")
            })?;
            require(is_bar(big_bar, 64 * MIB), "big_bar must be a power of two, 64MiB to 1TiB")?;
            let is_link = |link: Link| (1..=6).contains(&link.generation) && link.width > 0;
            require(
                card.link.is_none_or(is_link),
                "link needs a generation of 1 to 6 and a width",
            )?;
        }
        firmware::boot(&rig)
    }
}

/// The machine in a snapshot, if that tells all that the simulator needs.
fn replay(text: &str, boards: &Boards) -> Result<Machine, String> {
    let report = snapshot::parse(text).map_err(|error| error.to_string())?;
    let needed = report.missing.iter().filter(|&&part| part != Missing::Acs);
    let mut lacking: Vec<_> = needed.map(|part| part.explain().0.to_owned()).collect();
    let machine = &report.machine;
    let inventory = Inventory::of(machine, boards);
    let undescribed = inventory.dies.iter().find(|die| match die.big_bar(machine) {
        Some((_, bar)) => bar.size.is_none(),
        None => report.facts.unlisted_bars.contains(&die.address),
    });
    lacking.extend(undescribed.map(|die| format!("the BAR sizes of {}", die.address)));
    if !lacking.is_empty() {
        return Err(format!(
            "the snapshot cannot be simulated, since it lacks {}; take it again on that machine \
             with `sudo barswap snapshot`",
            joined(lacking, ", ")
        ));
    }
    if inventory.cards.len() > MAX_RIG_DEVICES {
        return Err(format!("a rig has at most {MAX_RIG_DEVICES} cards"));
    }
    Ok(report.machine)
}
