//! Where every die sits now, and the choice of where the next ones go.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use crate::layout::{Layout, Seat};
use crate::search::{Stop, Want, any_seating, each_seating, each_seating_without};
use crate::{DieIndex, Range};

/// How many ways to seat a request are compared.
const MAX_CHOICES: usize = 1024;

/// The registers are a function of this and the layout.
///
/// A parked die's home is where it was last routed, so that routing it there again moves no BAR.
#[derive(Clone, Debug)]
pub struct Seating {
    homes: BTreeMap<DieIndex, Seat>,
    routed: Vec<Seat>,
    /// Dies that could not be routed when last tried.
    suspects: BTreeSet<DieIndex>,
    /// For each kind of card, the ranges in which a whole one can be routed, lowest first.
    card_shapes: BTreeSet<Vec<Range>>,
}

impl Seating {
    /// Every die parked, with homes spread over the slots card by card.
    pub fn new(layout: &Layout) -> Self {
        let mut homes = BTreeMap::new();
        let mut card_shapes = BTreeSet::new();
        let mut round = Vec::new();
        for card in &layout.inventory().cards {
            let dies: Vec<_> =
                card.dies.iter().copied().filter(|&die| layout.is_swapped(die)).collect();
            // These stand if the card cannot be routed whole.
            homes.extend(dies.iter().map(|&die| (die, layout.seats(die)[0])));
            let whole = Want::Dies(dies);
            let seats = any_seating(layout, &whole, &round).or_else(|| {
                round.clear();
                any_seating(layout, &whole, &[])
            });
            for seat in seats.into_iter().flatten() {
                homes.insert(seat.die, seat);
                round.push(seat);
            }
            let mut shape = BTreeSet::new();
            let _ = each_seating(layout, &whole, &[], |seats| {
                shape.extend(Range::hull(seats.iter().map(Seat::span)));
                ControlFlow::Continue(())
            });
            card_shapes.insert(shape.into_iter().collect());
        }
        Self { homes, routed: Vec::new(), suspects: BTreeSet::new(), card_shapes }
    }

    pub fn routed(&self) -> &[Seat] {
        &self.routed
    }

    pub fn routed_seat(&self, die: DieIndex) -> Option<&Seat> {
        self.routed.iter().find(|seat| seat.die == die)
    }

    /// Where a swapped die's BAR is, whether it is routed or parked.
    pub fn home(&self, die: DieIndex) -> Option<&Seat> {
        self.homes.get(&die)
    }

    /// Routes `seats`, or returns false and changes nothing if the layout does not allow it.
    #[must_use]
    pub fn route(&mut self, layout: &Layout, seats: &[Seat]) -> bool {
        let mut routed = self.routed.clone();
        for seat in seats {
            if !layout.seats(seat.die).contains(seat) || !layout.fits(&routed, seat) {
                return false;
            }
            routed.push(*seat);
        }
        self.routed = routed;
        let moved = seats.iter().filter(|seat| layout.is_swapped(seat.die));
        self.homes.extend(moved.map(|seat| (seat.die, *seat)));
        true
    }

    pub fn park(&mut self, seats: &[Seat]) {
        self.routed.retain(|seat| !seats.contains(seat));
    }

    pub(crate) fn set_suspect(&mut self, die: DieIndex, suspect: bool) {
        self.suspects.retain(|&other| other != die);
        self.suspects.extend(suspect.then_some(die));
    }

    /// The best seats for `want` among those that `acceptable` allows, in die order.
    pub fn choose(
        &self,
        layout: &Layout,
        want: &Want,
        acceptable: impl FnMut(&[Seat]) -> bool,
    ) -> Option<Vec<Seat>> {
        self.choose_without(layout, want, &[], acceptable)
    }

    /// As [`Seating::choose`], but with none of the `kept` dies, and suspects as a last resort.
    ///
    /// Ranking the choices would not do: with many slots, all that are compared share a card.
    pub(crate) fn choose_without(
        &self,
        layout: &Layout,
        want: &Want,
        kept: &[DieIndex],
        mut acceptable: impl FnMut(&[Seat]) -> bool,
    ) -> Option<Vec<Seat>> {
        let shunned: Vec<_> = kept.iter().chain(&self.suspects).copied().collect();
        match self.best(layout, want, &shunned, &mut acceptable) {
            None if !self.suspects.is_empty() => self.best(layout, want, kept, acceptable),
            seats => seats,
        }
    }

    fn best(
        &self,
        layout: &Layout,
        want: &Want,
        shunned: &[DieIndex],
        mut acceptable: impl FnMut(&[Seat]) -> bool,
    ) -> Option<Vec<Seat>> {
        let mut choices = Vec::new();
        let _ = each_seating_without(layout, want, &self.routed, shunned, |seats| {
            choices.push(seats.to_vec());
            match choices.len() {
                MAX_CHOICES => ControlFlow::Break(Stop::Visitor),
                _ => ControlFlow::Continue(()),
            }
        });
        choices.sort_by_cached_key(|seats| {
            let room = Reverse(self.room_after(layout, seats));
            (room, self.cards_split(layout, seats), self.disturbance(layout, seats))
        });
        let mut best = choices.into_iter().find(|seats| acceptable(seats))?;
        best.sort_by_key(|seat| seat.die);
        Some(best)
    }

    /// How many whole cards, and how many slots, would still be free.
    fn room_after(&self, layout: &Layout, seats: &[Seat]) -> (usize, usize) {
        let mut windows: BTreeMap<usize, Range> = BTreeMap::new();
        for seat in self.routed.iter().chain(seats) {
            if let Some(&root_port) = layout.path(seat.die).first() {
                let window = windows.entry(root_port).or_insert(seat.span());
                *window = window.join(seat.span());
            }
        }
        let is_free = |range: &&Range| !windows.values().any(|window| window.overlaps(**range));
        let mut cards = 0;
        for shape in &self.card_shapes {
            let mut next = 0;
            for place in shape.iter().filter(is_free) {
                if place.start() >= next {
                    next = place.end();
                    cards += 1;
                }
            }
        }
        (cards, layout.slots().iter().filter(is_free).count())
    }

    /// How many idle cards would be left partly leased.
    fn cards_split(&self, layout: &Layout, seats: &[Seat]) -> usize {
        let splits = |seat: &&Seat| {
            let dies = &layout.inventory().card_of(seat.die).dies;
            dies.iter().all(|&die| self.routed_seat(die).is_none())
                && dies.iter().any(|&die| !seats.iter().any(|seat| seat.die == die))
        };
        seats.iter().filter(splits).count()
    }

    /// How many dies would leave their homes, or lose them to a sibling.
    fn disturbance(&self, layout: &Layout, seats: &[Seat]) -> usize {
        let disturbed = |seat: &Seat| {
            let dies = layout.inventory().card_of(seat.die).dies.iter();
            let homes = dies.filter_map(|&die| self.home(die));
            homes.filter(|home| (home.die == seat.die) != (home.slots == seat.slots)).count()
        };
        seats.iter().map(disturbed).sum()
    }
}
