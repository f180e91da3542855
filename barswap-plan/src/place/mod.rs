//! Chooses dies: one if the model fits, else one card, and only then as few cards as will do.

mod fit;
mod groups;
mod seating;
mod speed;
mod split;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use barswap_protocol::DieIndex;
use itertools::Itertools;

pub(crate) use fit::{Fit, Fitter};
pub(crate) use seating::Seating;
pub use speed::Estimates;
pub(crate) use speed::{by_card, cards, choose_split};
pub(crate) use split::last_true;

use self::groups::Pool;
use crate::rig::{DieSpec, Rig};
use crate::settings::SplitMode;

/// Where one instance goes.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// Its dies, in the order of their layers.
    pub dies: Vec<DieIndex>,
    pub fit: Fit,
    /// Why it cannot run.
    pub obstacle: Option<String>,
    /// Whether `barswap run` would first wait for other leases to end.
    pub waits: bool,
}

impl Placement {
    /// Returns those of its dies that are on the first host, where llama-server holds them in one
    /// lease.
    pub fn own_dies(&self, rig: &Rig) -> Vec<DieIndex> {
        let dies = self.dies.iter().copied();
        dies.filter(|&die| rig.die(die).host == 0).collect()
    }

    /// Returns what counts against it, the worst first, as a key to sort by.
    fn drawbacks(&self) -> (bool, bool, usize) {
        (self.obstacle.is_some(), self.waits, self.fit.on_host)
    }
}

/// The placements of all of one model's instances.
pub(crate) struct Placed<'a> {
    /// The model's position among those that were asked for.
    pub position: usize,
    pub fitter: Fitter<'a>,
    pub placements: Vec<Placement>,
    pub remedies: Vec<String>,
    pub notes: Vec<String>,
}

/// Returns whether any of these dies is on another host, and so is reached through an RPC server.
pub(crate) fn uses_rpc(rig: &Rig, dies: &[DieIndex]) -> bool {
    dies.iter().any(|&die| rig.die(die).host > 0)
}

/// Returns the dies of each of a host's RPC servers, as that host numbers them.
fn leases_on(rig: &Rig, dies: &[DieIndex], host: usize) -> Vec<Vec<DieIndex>> {
    let own = by_card(rig, dies).filter(|card| rig.die(card[0]).host == host);
    own.filter_map(|card| card.iter().map(|&die| rig.within_host(die)).collect())
        .collect()
}

/// The slots of the first host with its present leases, and those of any host with no leases.
pub(crate) struct Seatings {
    pub present: Seating,
    pub idle: Seating,
}

/// What bounds the search for one instance's dies.
pub(crate) struct Limits {
    /// The dies of earlier instances.
    pub taken: BTreeSet<DieIndex>,
    /// The most dies that it may have, which is no more than [`crate::request::MAX_DIES`].
    pub max_dies: usize,
    /// The host RAM that layers may overflow into, and that experts may take.
    pub overflow: Option<u64>,
}

/// Returns the dies that a request may have, leased or not, apart from those that are `taken`.
pub(crate) fn available(
    seating: &Seating,
    fitter: &Fitter,
    taken: &BTreeSet<DieIndex>,
) -> Vec<DieIndex> {
    let may_have = |die: &&DieSpec| {
        let is_usable =
            |own| fitter.request.allows(die) && die.gpu.memory > 0 && seating.is_usable(own);
        !taken.contains(&die.index) && fitter.rig.within_host(die.index).is_none_or(is_usable)
    };
    fitter
        .rig
        .dies()
        .iter()
        .filter(may_have)
        .map(|die| die.index)
        .collect()
}

pub(crate) fn place(
    seatings: &mut Seatings,
    fitter: &mut Fitter,
    limits: &Limits,
) -> Option<Placement> {
    let rig = fitter.rig;
    let anywhere = available(&seatings.present, fitter, &limits.taken);
    let lent = anywhere
        .iter()
        .copied()
        .filter(|&die| rig.remote(die).is_some());
    let lent = lent.take(limits.max_dies.min(fitter.units())).collect();
    let here = anywhere
        .iter()
        .copied()
        .filter(|&die| rig.die(die).host == 0);
    let free = here
        .clone()
        .filter(|&die| seatings.present.lease_on(die).is_none());
    let pools = [free.collect_vec(), here.collect_vec()].into_iter().dedup();
    let pools: Vec<_> = pools.map(|dies| Pool::new(rig, dies)).collect();

    let mut search = Search {
        rig,
        seatings,
        fitter,
        limits,
        lent,
    };
    let rank = |placement: &Placement| {
        let dies = &placement.dies;
        (placement.drawbacks(), cards(rig, dies), dies.len())
    };
    let on_this_host = pools.iter().filter_map(|pool| search.whole(pool));
    if let Some(best) = on_this_host.min_by_key(rank) {
        return Some(best);
    }
    if rig.hosts() > 1
        && let Some(best) = search.whole(&Pool::new(rig, anywhere))
    {
        return Some(best);
    }
    let overflowing = pools.iter().filter_map(|pool| search.overflowing(pool));
    overflowing.min_by_key(rank)
}

struct Search<'a, 'model> {
    rig: &'a Rig,
    seatings: &'a mut Seatings,
    fitter: &'a mut Fitter<'model>,
    limits: &'a Limits,
    /// The remotes' dies. The user named them, so every group has them.
    lent: Vec<DieIndex>,
}

impl Search<'_, '_> {
    /// Places the model on the fewest cards that hold all of it.
    fn whole(&mut self, pool: &Pool) -> Option<Placement> {
        self.card_counts(pool)
            .find_map(|count| self.best(pool, self.groups(pool, count), None))
    }

    /// Places the model on dies that can run together, with as little as possible in host RAM.
    fn overflowing(&mut self, pool: &Pool) -> Option<Placement> {
        if self.fitter.request.split == Some(SplitMode::Tensor) {
            return None;
        }
        let ram = self.limits.overflow?;
        let groups = self
            .card_counts(pool)
            .flat_map(|count| self.groups(pool, count))
            .collect();
        self.best(pool, groups, Some(ram))
            .filter(|placement| placement.obstacle.is_none())
    }

    fn card_counts(&self, pool: &Pool) -> std::ops::RangeInclusive<usize> {
        usize::from(self.lent.is_empty())..=pool.cards().min(self.limits.max_dies)
    }

    /// Returns the groups with `count` of the pool's cards. This host's dies come last, since the
    /// logits that the last die sends are far larger than what passes between layers.
    fn groups(&self, pool: &Pool, count: usize) -> Vec<Vec<DieIndex>> {
        let own = if count == 0 {
            vec![Vec::new()]
        } else {
            pool.groups(count)
        };
        let ordered = |own: Vec<DieIndex>| {
            let mut dies = [self.lent.clone(), own].concat();
            dies.sort_by_key(|&die| self.rig.die(die).host.checked_sub(1).unwrap_or(usize::MAX));
            dies
        };
        own.into_iter().map(ordered).collect()
    }

    fn best(
        &mut self,
        pool: &Pool,
        groups: Vec<Vec<DieIndex>>,
        overflow: Option<u64>,
    ) -> Option<Placement> {
        let rig = self.rig;
        let limits = self.limits;
        let mode = self.fitter.request.split.unwrap_or(SplitMode::Layer);
        let mut fits: Vec<_> = (groups.into_iter())
            .filter(|dies| dies.len() <= limits.max_dies)
            .filter_map(|dies| Some((self.fitter.fit(&dies, mode, overflow)?, dies)))
            .collect();
        if let Some(ram) = limits.overflow
            && self.fitter.settings.n_cpu_moe > 0
        {
            fits.retain(|(fit, _)| self.fitter.host(fit).total() <= ram);
        }
        let used: BTreeSet<_> = limits.taken.iter().map(|&die| rig.die(die).card).collect();
        fits.sort_by_cached_key(|(fit, dies)| {
            let cards = cards(rig, dies);
            // Instances spread out, each on a link of its own. One that spans cards uses them up.
            let crowding = match cards {
                1 => usize::from(used.contains(&rig.die(dies[0]).card)),
                _ => pool.left_over(dies),
            };
            let elsewhere = dies.iter().filter(|&&die| rig.die(die).host > 0).count();
            let estimate = speed::estimate(self.fitter, dies, fit);
            // The bits of a positive float sort as it does.
            let time = [estimate.typical_request_s(), estimate.load_s].map(f64::to_bits);
            (
                fit.on_host,
                cards,
                dies.len(),
                elsewhere,
                Reverse(fit.settings.ubatch),
                crowding,
                time,
            )
        });

        let mut best: Option<Placement> = None;
        for (fit, dies) in fits {
            let to_beat = best.as_ref().map(Placement::drawbacks);
            // The fits that are left have at least this much in host RAM.
            if to_beat.is_some_and(|best| best <= (false, false, fit.on_host)) {
                break;
            }
            let placement = self.placement(dies, fit);
            if to_beat.is_none_or(|best| placement.drawbacks() < best) {
                best = Some(placement);
            }
        }
        best
    }

    fn placement(&mut self, dies: Vec<DieIndex>, fit: Fit) -> Placement {
        let mut placement = Placement {
            dies,
            fit,
            obstacle: None,
            waits: false,
        };
        let own = placement.own_dies(self.rig);
        match self.seatings.present.admits(&own) {
            Ok(is_free) => {
                placement.waits = !is_free;
                placement.obstacle = self.obstacle_elsewhere(&placement);
            }
            Err(_) if self.seatings.idle.layout().slots().len() == 1 && own.len() > 1 => {
                let why = format!(
                    "it takes {} dies, and this machine's one slot holds only one",
                    own.len()
                );
                placement.obstacle = Some(why);
            }
            Err(refusal) => placement.obstacle = Some(refusal.to_string()),
        }
        placement
    }

    /// Returns why the other hosts cannot lend their part.
    fn obstacle_elsewhere(&mut self, placement: &Placement) -> Option<String> {
        let Placement { dies, fit, .. } = placement;
        // Under a tensor split, RPC servers would also listen for each other, on every address.
        if uses_rpc(self.rig, dies) && fit.split == SplitMode::Tensor {
            return Some(
                "some of the dies are on another host, and barswap runs no tensor split through RPC"
                    .into(),
            );
        }
        (1..self.rig.hosts()).find_map(|host| {
            let cards = leases_on(self.rig, dies, host);
            let most = self.seatings.idle.at_once(&cards);
            let wanted = cards.len();
            (most < wanted)
                .then(|| format!("host {host} has slots for only {most} of its {wanted} cards"))
        })
    }
}
