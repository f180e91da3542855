//! What can happen to a machine, at random.

use std::time::Duration;

use barswap_core::schedule::Patience;
use barswap_core::seating::need::{Access, Mode};
use proptest::prelude::*;
use proptest::sample::Index;

pub const CLIENTS: u64 = 8;

#[derive(Clone, Debug)]
pub enum Ask {
    Card(Index),
    Dies(Vec<Index>),
    Count(usize),
}

#[derive(Clone, Debug)]
pub enum Event {
    Request {
        client: u64,
        ask: Ask,
        mode: Mode,
        patience: Patience,
        reserved: bool,
        limit: Option<u64>,
        lingers: bool,
        kept: bool,
    },
    Hint(u64, Vec<Index>),
    /// A client asks for an overflow tier of a lease.
    Spill(u64, Index),
    /// A kept lease is put down, or picked up again.
    Toggle(Index),
    /// A card is pulled out, whoever holds it.
    Remove(Index),
    /// One comes back, with its registers reset.
    Return(Index),
    Release(Index),
    EndTurn(Index),
    /// Turns end, in this order of preference, until every shared lease has had one.
    Round(Index),
    Disconnect(u64),
    Seconds(u64),
    /// A clean stop, and a start.
    Restart,
}

/// An event, and after how many writes it, and each start that follows, is killed.
pub type Step = (Event, Vec<usize>);

pub fn any_event(odds_of_sharing: f64) -> impl Strategy<Value = Event> {
    let ask = prop_oneof![
        3 => any::<Index>().prop_map(Ask::Card),
        4 => prop::collection::vec(any::<Index>(), 1..=1).prop_map(Ask::Dies),
        1 => prop::collection::vec(any::<Index>(), 2..=3).prop_map(Ask::Dies),
        2 => (1..=4usize).prop_map(Ask::Count),
    ];
    let patience = prop_oneof![
        Just(Patience::Forever),
        (0..6u64).prop_map(|seconds| Patience::For(Duration::from_secs(seconds))),
    ];
    let access =
        prop_oneof![2 => Just(Access::Raw), 4 => Just(Access::Driver), 1 => Just(Access::Vfio)];
    let mode = (access, prop::bool::weighted(odds_of_sharing))
        .prop_map(|(access, shared)| Mode { access, shared });
    let limit = prop::option::weighted(0.2, 0..6u64);
    let hint = (0..CLIENTS, prop::collection::vec(any::<Index>(), 0..4));
    let request = (0..CLIENTS, ask, mode, patience, any::<[bool; 3]>(), limit).prop_map(
        |(client, ask, mode, patience, [reserved, lingers, kept], limit)| Event::Request {
            lingers,
            kept: kept && !reserved && !mode.shared,
            client,
            ask,
            mode,
            patience,
            reserved,
            limit,
        },
    );
    prop_oneof![
        26 => request,
        3 => hint.prop_map(|(client, dies)| Event::Hint(client, dies)),
        5 => any::<Index>().prop_map(Event::EndTurn),
        5 => any::<Index>().prop_map(Event::Round),
        4 => (0..CLIENTS, any::<Index>()).prop_map(|(client, lease)| Event::Spill(client, lease)),
        4 => any::<Index>().prop_map(Event::Toggle),
        1 => any::<Index>().prop_map(Event::Remove),
        3 => any::<Index>().prop_map(Event::Return),
        8 => any::<Index>().prop_map(Event::Release),
        3 => (0..CLIENTS).prop_map(Event::Disconnect),
        3 => (1..4u64).prop_map(Event::Seconds),
        1 => Just(Event::Restart),
    ]
}

pub fn any_cuts(odds: f64) -> impl Strategy<Value = Vec<usize>> {
    let cuts = prop::collection::vec(prop_oneof![0..4usize, 0..12usize, 0..80usize], 1..=3);
    prop::option::weighted(odds, cuts).prop_map(Option::unwrap_or_default)
}
