//! Choosing dies: one if the model fits, else one card, and only then as few cards as will do.

mod fit;
mod groups;
mod room;
mod speed;
mod split;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use barswap_core::DieIndex;
use barswap_core::text::counted;

pub(crate) use fit::{Fit, Fitter};
pub(crate) use room::Room;
pub use speed::Estimates;
pub(crate) use speed::{cards, choose_split};
pub(crate) use split::last_true;

use self::groups::Pool;
use crate::request::MAX_DIES;
use crate::rig::{DieSpec, Rig};
use crate::settings::SplitMode;

/// Where one instance goes.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// In the order of their layers.
    pub dies: Vec<DieIndex>,
    pub fit: Fit,
    pub obstacle: Option<Obstacle>,
    /// Whether `barswap run` would first wait for other leases to end.
    pub waits: bool,
}

/// Why `barswap run` cannot lease the dies together.
#[derive(Clone, Debug)]
pub(crate) struct Obstacle {
    pub reason: String,
    /// Whether an engine that swaps its own dies could use them.
    pub needs_swaps: bool,
}

/// What bounds the search for one instance's dies.
pub(crate) struct Limits<'a> {
    /// The dies of earlier instances.
    pub taken: &'a BTreeSet<DieIndex>,
    pub max_dies: usize,
    /// The host RAM that layers may overflow into.
    pub overflow: Option<u64>,
}

/// The dies that a request may have, leased or not.
pub(crate) fn eligible(rig: &Rig, room: &Room, fitter: &Fitter) -> Vec<DieIndex> {
    let (cards, dies) = (&fitter.request.cards, &fitter.request.dies);
    let is_chosen = |die: &&DieSpec| {
        cards.is_empty() && dies.is_empty()
            || cards.contains(&die.card)
            || dies.contains(&die.index)
    };
    let per_host = rig.dies().len() / rig.hosts();
    let chosen = rig.dies().iter().filter(is_chosen).map(|die| die.index);
    chosen.filter(|die| room.is_usable(DieIndex(die.0 % per_host))).collect()
}

pub(crate) fn place(
    rig: &Rig,
    room: &mut Room,
    fitter: &mut Fitter,
    limits: &Limits,
) -> Option<Placement> {
    let mut anywhere = eligible(rig, room, fitter);
    anywhere.retain(|die| !limits.taken.contains(die));
    let mut here = anywhere.clone();
    here.retain(|die| rig.dies()[die.0].host == 0);
    let mut free = here.clone();
    free.retain(|&die| room.lease_on(die).is_none());
    let mut pools = vec![free, here];
    pools.dedup();
    let pools: Vec<_> = pools.into_iter().map(|dies| Pool::new(rig, dies)).collect();

    let mut search = Search { rig, room, fitter, limits };
    let rank = |placement: &Placement| {
        let Placement { dies, fit, obstacle, waits } = placement;
        (obstacle.is_some(), *waits, fit.on_host, cards(rig, dies), dies.len())
    };
    (pools.iter().filter_map(|pool| search.whole(pool)).min_by_key(rank))
        .or_else(|| if rig.hosts() > 1 { search.whole(&Pool::new(rig, anywhere)) } else { None })
        .or_else(|| pools.iter().filter_map(|pool| search.overflowing(pool)).min_by_key(rank))
}

struct Search<'a, 'model> {
    rig: &'a Rig,
    room: &'a mut Room,
    fitter: &'a mut Fitter<'model>,
    limits: &'a Limits<'a>,
}

impl Search<'_, '_> {
    /// On the fewest cards that hold the whole model.
    fn whole(&mut self, pool: &Pool) -> Option<Placement> {
        self.card_counts(pool).find_map(|count| self.best(pool, pool.groups(count), None))
    }

    /// With as little in host RAM as dies that can be routed together allow.
    fn overflowing(&mut self, pool: &Pool) -> Option<Placement> {
        if self.fitter.request.split == Some(SplitMode::Tensor) {
            return None;
        }
        let ram = self.limits.overflow?;
        let groups = self.card_counts(pool).flat_map(|count| pool.groups(count)).collect();
        self.best(pool, groups, Some(ram)).filter(|placement| placement.obstacle.is_none())
    }

    fn card_counts(&self, pool: &Pool) -> std::ops::RangeInclusive<usize> {
        1..=pool.cards().min(self.limits.max_dies).min(MAX_DIES)
    }

    fn best(
        &mut self,
        pool: &Pool,
        groups: Vec<Vec<DieIndex>>,
        overflow: Option<u64>,
    ) -> Option<Placement> {
        let (rig, limits) = (self.rig, self.limits);
        let mode = self.fitter.request.split.unwrap_or(SplitMode::Layer);
        let mut fits: Vec<_> = (groups.into_iter())
            .filter(|dies| dies.len() <= limits.max_dies.min(MAX_DIES))
            .filter_map(|dies| Some((self.fitter.fit(&dies, mode, overflow)?, dies)))
            .collect();
        let used: BTreeSet<_> = limits.taken.iter().map(|die| rig.dies()[die.0].card).collect();
        fits.sort_by_cached_key(|(fit, dies)| {
            let cards = cards(rig, dies);
            // Instances spread out, each on a link of its own. One that spans cards uses them up.
            let crowding = match cards {
                1 => usize::from(used.contains(&rig.dies()[dies[0].0].card)),
                _ => pool.left_over(dies),
            };
            let estimate = speed::estimate(rig, self.fitter, dies, fit, false);
            // The bits of a positive float sort as it does.
            let time = [estimate.typical_request_s(), estimate.load_s].map(f64::to_bits);
            (fit.on_host, cards, dies.len(), Reverse(fit.settings.ubatch), crowding, time)
        });

        let mut best: Option<Placement> = None;
        let trouble = |placement: &Placement| (placement.obstacle.is_some(), placement.waits);
        for (fit, dies) in fits {
            let placement = self.placement(dies, fit);
            if trouble(&placement) == (false, false) {
                return Some(placement);
            }
            if best.as_ref().is_none_or(|best| trouble(&placement) < trouble(best)) {
                best = Some(placement);
            }
        }
        best
    }

    fn placement(&mut self, dies: Vec<DieIndex>, fit: Fit) -> Placement {
        let hosts: BTreeSet<_> = dies.iter().map(|die| self.rig.dies()[die.0].host).collect();
        let admitted = if hosts.iter().any(|&host| host > 0) {
            let hosts = counted(hosts.len(), "host");
            let reason = format!("the dies are on {hosts}, and a lease is for this host's alone");
            Err(Obstacle { reason, needs_swaps: false })
        } else {
            self.room
                .admits(&dies, false)
                .map_err(|refusal| Obstacle { reason: refusal.to_string(), needs_swaps: true })
        };
        Placement { dies, fit, waits: matches!(admitted, Ok(false)), obstacle: admitted.err() }
    }
}
