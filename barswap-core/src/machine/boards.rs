//! The table of boards that barswap manages.

use std::collections::BTreeSet;

use barswap_protocol::PciId;
use barswap_protocol::size::Size;
use serde::{Deserialize, Serialize};

use crate::file::{FormatError, require};

/// The most dies that one board may have.
const MAX_DIES_PER_BOARD: usize = 4;

/// A product that barswap knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Board {
    /// The id of each die. A switch's id proves nothing: motherboards use the same chips.
    pub id: PciId,
    dies: Option<usize>,
    /// A name to use in place of the one in the PCI ID Repository.
    pub name: Option<String>,
    /// The size to assume where it cannot be read.
    pub big_bar: Option<Size>,
    /// The kernel driver to bind for a lease, if not the config's.
    pub driver: Option<String>,
    /// Whether to shrink it, whatever the config's `shrink` says. With `true`, the strap of any
    /// NVIDIA board is tried.
    pub shrink: Option<bool>,
}

impl Board {
    /// Returns a board of one die, with nothing known but its id.
    pub fn new(id: PciId) -> Self {
        Self {
            id,
            dies: None,
            name: None,
            big_bar: None,
            driver: None,
            shrink: None,
        }
    }

    /// Returns how many dies it has.
    pub fn dies(&self) -> usize {
        self.dies.unwrap_or(1)
    }
}

/// Checks the `[[board]]` entries of one file.
pub(crate) fn check(boards: &[Board]) -> Result<(), FormatError> {
    let mut seen = BTreeSet::new();
    for Board {
        id, dies, big_bar, ..
    } in boards
    {
        let is_power = big_bar.is_none_or(|size| size.0.is_power_of_two());
        require(seen.insert(id), "it is listed twice; keep one")
            .and(check_dies(dies.unwrap_or(1)))
            .and(require(
                is_power,
                "big_bar must be a power of two, such as 16GiB",
            ))
            .map_err(|problem| format!("board {id}: {problem}"))?;
    }
    Ok(())
}

pub(crate) fn check_dies(dies: usize) -> Result<(), FormatError> {
    require(
        (1..=MAX_DIES_PER_BOARD).contains(&dies),
        "dies must be 1 to 4",
    )
}

/// The built-in boards, and a config's on top.
#[derive(Clone, Debug, Deserialize)]
pub struct Boards {
    board: Vec<Board>,
}

impl Boards {
    /// Adds a config's boards to the built-in ones. An entry for a built-in board changes only the
    /// keys that it gives.
    pub fn with(extra: &[Board]) -> Self {
        let mut table: Self = toml::from_str(include_str!("../../data/boards.toml"))
            .expect("the built-in board table is valid");
        for mut board in extra.iter().cloned() {
            if let Some(built_in) = table.get(board.id) {
                board.dies = board.dies.or(built_in.dies);
                board.big_bar = board.big_bar.or(built_in.big_bar);
            }
            table.board.push(board);
        }
        table
    }

    /// Returns the board whose dies have this id.
    pub fn get(&self, id: PciId) -> Option<&Board> {
        self.board.iter().rfind(|board| board.id == id)
    }
}
