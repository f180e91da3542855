//! What a client asks for: which dies, and how it will reach them.

use std::fmt;

use serde::{Deserialize, Serialize};

pub use crate::layout::Access;
use crate::layout::Layout;
use crate::text::{counted, named};
use crate::{CardIndex, DieIndex, SlotIndex};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Want {
    /// Every die of a card.
    Card(CardIndex),
    Dies(Vec<DieIndex>),
    /// This many dies, on as few cards as the rig allows.
    Count(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Need {
    pub want: Want,
    pub access: Access,
    /// The slot at which the dies must start.
    pub slot: Option<SlotIndex>,
}

impl Need {
    pub fn new(want: Want, access: Access) -> Self {
        Self { want, access, slot: None }
    }
}

impl From<Want> for Need {
    fn from(want: Want) -> Self {
        Self::new(want, Access::Driver)
    }
}

impl Want {
    /// The dies that it names. Empty for a count.
    pub fn named_dies<'a>(&'a self, layout: &'a Layout) -> &'a [DieIndex] {
        match self {
            Self::Card(card) => layout.inventory().cards.get(card.0).map_or(&[], |card| &card.dies),
            Self::Dies(dies) => dies,
            Self::Count(_) => &[],
        }
    }

    pub fn count(&self, layout: &Layout) -> usize {
        if let Self::Count(count) = self { *count } else { self.named_dies(layout).len() }
    }
}

impl fmt::Display for Want {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Card(card) => write!(f, "card {card}"),
            Self::Dies(dies) => f.write_str(&named("die", dies)),
            Self::Count(count) => write!(f, "any {}", counted(*count, "die")),
        }
    }
}
