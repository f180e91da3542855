//! The sets of dies that are worth trying.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use barswap_protocol::DieIndex;
use itertools::Itertools;

use crate::rig::Rig;

/// The most cards from which a group is started. This bounds the search on a large rig, whose cards
/// are much alike.
const MAX_STARTS: usize = 16;
/// The bytes that one token sends from die to die, roughly.
const HOP_BYTES: u64 = 16 << 10;

/// Dies to choose from, card by card.
pub struct Pool<'a> {
    rig: &'a Rig,
    cards: Vec<Vec<DieIndex>>,
}

impl<'a> Pool<'a> {
    pub fn new(rig: &'a Rig, dies: impl IntoIterator<Item = DieIndex>) -> Self {
        let mut cards: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for die in dies {
            cards.entry(rig.die(die).card).or_default().push(die);
        }
        Self {
            rig,
            cards: cards.into_values().collect(),
        }
    }

    pub fn cards(&self) -> usize {
        self.cards.len()
    }

    /// Returns how many of the pool's dies `group` leaves unused on its cards.
    pub fn left_over(&self, group: &[DieIndex]) -> usize {
        let touched = self
            .cards
            .iter()
            .filter(|card| card.iter().any(|die| group.contains(die)));
        touched.flatten().filter(|die| !group.contains(die)).count()
    }

    /// Returns groups on exactly `count` cards, each in the order of its layers. A card's dies stay
    /// together, so `count - 1` boundaries are crossed, and only the last card is used in part.
    pub fn groups(&self, count: usize) -> Vec<Vec<DieIndex>> {
        let mut starts: Vec<_> = self.cards.iter().collect();
        if count == 1 {
            return starts.iter().flat_map(|card| endings(&[], card)).collect();
        }
        starts.sort_by_key(|card| Reverse(self.memory(card)));
        let from = |start: &Vec<DieIndex>| {
            let mut chain = start.clone();
            for _ in 2..count {
                chain.extend(*self.successors(&chain).first()?);
            }
            // A smaller last card may do, and leave the larger one whole.
            let lasts = self.successors(&chain).into_iter();
            let lasts = lasts.unique_by(|card| (card.len(), self.memory(card)));
            Some(lasts.flat_map(|card| endings(&chain, card)).collect_vec())
        };
        starts.truncate(MAX_STARTS);
        starts.into_iter().filter_map(from).flatten().collect()
    }

    /// Returns the cards that could follow `chain`: the largest first, and of those the nearest.
    fn successors(&self, chain: &[DieIndex]) -> Vec<&[DieIndex]> {
        let last = *chain.last().expect("a chain starts with a card");
        let backend = |die: DieIndex| &self.rig.die(die).gpu.device_prefix;
        let mut cards: Vec<_> = self.cards.iter().map(Vec::as_slice).collect();
        cards.retain(|card| !chain.contains(&card[0]) && backend(card[0]) == backend(last));
        cards.sort_by_cached_key(|card| {
            let hop = self.rig.route(last, card[0]).time(HOP_BYTES);
            // The bits of a positive float sort as it does.
            (Reverse(self.memory(card)), hop.to_bits())
        });
        cards
    }

    fn memory(&self, dies: &[DieIndex]) -> u64 {
        dies.iter().map(|&die| self.rig.die(die).gpu.memory).sum()
    }
}

/// Returns `chain` followed by one of the card's dies, then by two, and so on.
fn endings(chain: &[DieIndex], card: &[DieIndex]) -> Vec<Vec<DieIndex>> {
    (1..=card.len())
        .map(|count| [chain, &card[..count]].concat())
        .collect()
}
