//! The table of cards. Dies that are alike share a row, so that a big rig leaves room for its
//! leases.

use barswap_protocol::text::{joined, printable};
use barswap_protocol::{DieStatus, Status};

use super::slots::has_swaps;
use super::spans::{grouped, spans};
use crate::output::table;

pub fn cards(status: &Status) -> String {
    let dies = status.cards.iter().flat_map(|card| {
        card.dies.iter().map(move |die| {
            let link = card
                .link
                .map_or("unknown".to_owned(), |link| link.to_string());
            let looks = [printable(&card.name), link, state(status, die)];
            (looks, (card.index, die.index))
        })
    });
    let rows = grouped(dies).into_iter().map(|(looks, members)| {
        let cards = spans(members.iter().map(|(card, _)| card.0));
        let dies = spans(members.iter().map(|(_, die)| die.0));
        [cards, dies].into_iter().chain(looks).collect()
    });
    table(&["CARD", "DIES", "BOARD", "LINK", "STATE"], rows)
}

fn state(status: &Status, die: &DieStatus) -> String {
    if die.unavailable.is_some() {
        return "unavailable".to_owned();
    }
    let lacks_module = die.needs_module && !status.module && !status.simulated;
    let health = if lacks_module { "raw only" } else { "ready" };
    let place = match die.slot {
        _ if die.paged_in.is_some() => Some("paged"),
        _ if die.fixed || !has_swaps(status) => None,
        Some(_) => Some("in a slot"),
        None => Some("parked"),
    };
    let words = [
        Some(health),
        die.shrunk_from.map(|_| "shrunk"),
        die.resident.then_some("resident"),
        place,
    ];
    joined(words.into_iter().flatten(), ", ")
}
