//! Which dies a client wants, and what else bears on their seats.

use barswap_protocol::text::{counted, named};
use barswap_protocol::{Access, CardIndex, DieIndex, SlotIndex};
use derive_more::Display;

use crate::layout::Layout;

/// A way of naming some dies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
pub enum DieSelector {
    /// Every die of a card.
    #[display("card {_0}")]
    Card(CardIndex),
    /// Just these dies.
    #[display("{}", named("die", _0))]
    Dies(Vec<DieIndex>),
    /// This many dies, on as few cards as the machine allows.
    #[display("any {}", counted(*_0, "die"))]
    Count(usize),
}

/// The part of a request that decides its seats.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeatRequest {
    /// The dies that are wanted.
    pub dies: DieSelector,
    /// How they will be reached. A driver needs room for their companions too.
    pub access: Access,
    /// The slot at which they must start.
    pub slot: Option<SlotIndex>,
    /// Whether they stay routed after the lease, until their slots are needed. Such a lease is
    /// taken to be short, so it is seated to save a swap rather than to leave room for a card.
    pub lingers: bool,
}

impl SeatRequest {
    /// Asks for dies in any slots.
    pub fn new(dies: DieSelector, access: Access) -> Self {
        Self {
            dies,
            access,
            slot: None,
            lingers: false,
        }
    }
}

impl From<DieSelector> for SeatRequest {
    fn from(dies: DieSelector) -> Self {
        Self::new(dies, Access::Driver)
    }
}

impl DieSelector {
    /// Returns the dies that it names. A count names none.
    pub fn named<'a>(&'a self, layout: &'a Layout) -> &'a [DieIndex] {
        match self {
            Self::Card(card) => layout
                .inventory()
                .cards
                .get(card.0)
                .map_or(&[], |card| &card.dies),
            Self::Dies(dies) => dies,
            Self::Count(_) => &[],
        }
    }

    /// Returns how many dies it asks for.
    pub fn count(&self, layout: &Layout) -> usize {
        match self {
            Self::Count(count) => *count,
            _ => self.named(layout).len(),
        }
    }
}
