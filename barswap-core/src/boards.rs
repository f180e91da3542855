//! The table of boards that barswap manages.

use serde::{Deserialize, Serialize};

use crate::pci::PciId;
use crate::size::Size;

/// The most dies that one board may have.
pub const MAX_DIES_PER_BOARD: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Board {
    /// The id of each die. A switch's id proves nothing: motherboards use the same chips.
    pub id: PciId,
    #[serde(default = "one")]
    pub dies: usize,
    /// Replaces the name in the PCI ID Repository.
    pub name: Option<String>,
    /// The size to assume where it cannot be read.
    pub big_bar: Option<Size>,
}

pub(crate) fn one() -> usize {
    1
}

/// The built-in boards, and a config's on top.
#[derive(Clone, Debug, Deserialize)]
pub struct Boards {
    board: Vec<Board>,
}

impl Boards {
    pub fn with(extra: &[Board]) -> Self {
        let mut table: Self = toml::from_str(include_str!("../data/boards.toml"))
            .expect("the built-in board table is valid");
        table.board.extend_from_slice(extra);
        table
    }

    pub fn get(&self, id: PciId) -> Option<&Board> {
        self.board.iter().rfind(|board| board.id == id)
    }
}
