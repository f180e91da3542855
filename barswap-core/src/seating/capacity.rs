//! How much of a rig can be in use at once, and what limits that.

use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::seating::need::{Access, Mode, Need, Want};
use crate::seating::search::{any_seating, max_routed};
use crate::text::{counted, named};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capacity {
    /// The most dies that can be routed at once, with their companions if they have a driver.
    pub live_dies: usize,
    pub live_limit: String,
    /// The cards that `run --share` admits whole.
    pub shared_cards: usize,
    pub shared_limit: String,
}

impl Capacity {
    pub fn of(layout: &Layout) -> Self {
        let inventory = layout.inventory();
        let live_dies = max_routed(layout, Mode::default());
        let slots = counted(layout.slots().len(), "slot");
        let mut live_limit = if live_dies == inventory.dies.len() {
            "that is all of them".to_owned()
        } else if layout.is_by_kernel() {
            "the rescan backend maps one card at a time".to_owned()
        } else if live_dies < max_routed(layout, Mode::RAW) {
            format!(
                "there are {slots}, but too few companion BARs fit below 4 GiB, and the others \
                 need addresses beside their slots"
            )
        } else if live_dies < layout.slots().len() {
            format!("there are {slots}, but no more of these dies fit in them together")
        } else {
            format!("the address space has room for {slots}")
        };

        let is_whole =
            |card, mode| any_seating(layout, &Need::new(Want::Card(card), mode), &[]).is_some();
        let split: Vec<_> = (inventory.cards.iter().map(|card| card.index))
            .filter(|&card| is_whole(card, Mode::RAW) && !is_whole(card, Mode::default()))
            .collect();
        if !split.is_empty() {
            let cards = named("card", split);
            live_limit += &format!(
                "; with a driver, {cards} cannot be live whole, for want of room below 4 GiB"
            );
        }

        let shared = Mode { access: Access::Driver, shared: true };
        let refused: Vec<_> = (inventory.cards.iter())
            .filter_map(|card| {
                let need = Need::new(Want::Card(card.index), shared);
                let reason = layout.sharing_obstacle(&card.dies).or_else(|| {
                    any_seating(layout, &need, &[]).is_none().then_some("it cannot be routed whole")
                });
                Some((card.index, reason?))
            })
            .collect();
        let mut reasons: Vec<_> = refused.iter().map(|&(_, reason)| reason).collect();
        reasons.sort_unstable();
        reasons.dedup();
        let explain = |reason: &&str| {
            let cards = refused.iter().filter(|(_, own)| own == reason).map(|(card, _)| card);
            match cards.clone().count() == inventory.cards.len() {
                true => (*reason).to_owned(),
                false => format!("not {}: {reason}", named("card", cards)),
            }
        };
        let shared_limit = match reasons.as_slice() {
            [] => "that is all of them".to_owned(),
            reasons => reasons.iter().map(explain).collect::<Vec<_>>().join("; "),
        };
        let shared_cards = inventory.cards.len() - refused.len();
        Self { live_dies, live_limit, shared_cards, shared_limit }
    }
}
