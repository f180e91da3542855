//! Choosing dies: one if the model fits, else one card, and only then as few cards as will do.

mod fit;
mod groups;
mod room;
mod speed;
mod split;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use barswap_core::DieIndex;

pub(crate) use fit::{Fit, Fitter};
pub(crate) use room::Room;
pub use speed::Estimates;
pub(crate) use speed::{by_card, cards, choose_split};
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
    /// `None` if one llama-server holds all the dies itself.
    pub rpc: Option<Rpc>,
    /// Why it cannot run.
    pub obstacle: Option<String>,
    /// Whether `barswap run` would first wait for other leases to end.
    pub waits: bool,
}

/// Each card has an RPC server, and llama-server has no die.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rpc {
    /// Those whose slots cannot hold all their cards.
    pub hosts_in_turns: BTreeSet<usize>,
}

impl Placement {
    /// The dies of each lease that it takes on the first host.
    pub fn leases(&self, rig: &Rig) -> Vec<Vec<DieIndex>> {
        match self.rpc {
            None => vec![self.dies.clone()],
            Some(_) => leases_on(rig, &self.dies, 0),
        }
    }

    /// Whether it needs shared mode on the first host, even with the rig to itself.
    pub fn needs_turns(&self) -> bool {
        self.rpc.as_ref().is_some_and(|rpc| rpc.hosts_in_turns.contains(&0))
    }
}

/// The dies of each of a host's RPC servers, as that host numbers them.
fn leases_on(rig: &Rig, dies: &[DieIndex], host: usize) -> Vec<Vec<DieIndex>> {
    let own = by_card(rig, dies).filter(|card| rig.die(card[0]).host == host);
    own.filter_map(|card| card.iter().map(|&die| rig.within_host(die)).collect()).collect()
}

/// The first host as it is now, and any host with no leases.
pub(crate) struct Rooms {
    pub present: Room,
    pub idle: Room,
}

/// What bounds the search for one instance's dies.
pub(crate) struct Limits<'a> {
    /// The dies of earlier instances.
    pub taken: &'a BTreeSet<DieIndex>,
    pub max_dies: usize,
    /// The host RAM that layers may overflow into.
    pub overflow: Option<u64>,
    pub may_share: bool,
}

/// The dies that a request may have, leased or not.
pub(crate) fn eligible(rig: &Rig, room: &Room, fitter: &Fitter) -> Vec<DieIndex> {
    let may_have = |die: &&DieSpec| {
        let is_usable =
            |own| fitter.request.allows(die) && die.gpu.memory > 0 && room.is_usable(own);
        rig.within_host(die.index).is_none_or(is_usable)
    };
    rig.dies().iter().filter(may_have).map(|die| die.index).collect()
}

pub(crate) fn place(
    rig: &Rig,
    rooms: &mut Rooms,
    fitter: &mut Fitter,
    limits: &Limits,
) -> Option<Placement> {
    let mut anywhere = eligible(rig, &rooms.present, fitter);
    anywhere.retain(|die| !limits.taken.contains(die));
    let mut lent = anywhere.clone();
    lent.retain(|&die| rig.remote(die).is_some());
    lent.truncate(limits.max_dies.min(MAX_DIES).min(fitter.units()));
    let mut here = anywhere.clone();
    here.retain(|die| rig.dies()[die.0].host == 0);
    let mut free = here.clone();
    free.retain(|&die| rooms.present.lease_on(die).is_none());
    let mut pools = vec![free, here];
    pools.dedup();
    let pools: Vec<_> = pools.into_iter().map(|dies| Pool::new(rig, dies)).collect();

    let mut search = Search { rig, rooms, fitter, limits, lent };
    let rank = |placement: &Placement| {
        let Placement { dies, fit, obstacle, waits, .. } = placement;
        (obstacle.is_some(), *waits, fit.on_host, cards(rig, dies), dies.len())
    };
    (pools.iter().filter_map(|pool| search.whole(pool)).min_by_key(rank))
        .or_else(|| if rig.hosts() > 1 { search.whole(&Pool::new(rig, anywhere)) } else { None })
        .or_else(|| pools.iter().filter_map(|pool| search.overflowing(pool)).min_by_key(rank))
}

struct Search<'a, 'model> {
    rig: &'a Rig,
    rooms: &'a mut Rooms,
    fitter: &'a mut Fitter<'model>,
    limits: &'a Limits<'a>,
    /// The remotes' dies. The user named them, so every group has them.
    lent: Vec<DieIndex>,
}

impl Search<'_, '_> {
    /// On the fewest cards that hold the whole model.
    fn whole(&mut self, pool: &Pool) -> Option<Placement> {
        self.card_counts(pool).find_map(|count| self.best(pool, self.groups(pool, count), None))
    }

    /// With as little in host RAM as dies that can run together allow.
    fn overflowing(&mut self, pool: &Pool) -> Option<Placement> {
        if self.fitter.request.split == Some(SplitMode::Tensor) {
            return None;
        }
        let ram = self.limits.overflow?;
        let groups = self.card_counts(pool).flat_map(|count| self.groups(pool, count)).collect();
        self.best(pool, groups, Some(ram)).filter(|placement| placement.obstacle.is_none())
    }

    fn card_counts(&self, pool: &Pool) -> std::ops::RangeInclusive<usize> {
        usize::from(self.lent.is_empty())..=pool.cards().min(self.limits.max_dies).min(MAX_DIES)
    }

    /// With `count` of the pool's cards. This host's come last, since the logits that the last die
    /// sends are far larger than what passes between layers.
    fn groups(&self, pool: &Pool, count: usize) -> Vec<Vec<DieIndex>> {
        let own = if count == 0 { vec![Vec::new()] } else { pool.groups(count) };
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
            let elsewhere = dies.iter().filter(|&&die| rig.die(die).host > 0).count();
            let estimate = speed::estimate(rig, self.fitter, dies, fit, None);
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
        let trouble =
            |it: &Placement| (it.obstacle.is_some(), it.waits, it.fit.on_host, it.rpc.is_some());
        for (fit, dies) in fits {
            // The fits that are left have at least this much in host RAM.
            if best.as_ref().is_some_and(|best| trouble(best) <= (false, false, fit.on_host, false))
            {
                break;
            }
            let placement = self.placement(dies, fit);
            if best.as_ref().is_none_or(|best| trouble(&placement) < trouble(best)) {
                best = Some(placement);
            }
        }
        best
    }

    fn placement(&mut self, dies: Vec<DieIndex>, fit: Fit) -> Placement {
        let mut placement = Placement { dies, fit, rpc: None, obstacle: None, waits: false };
        let why_not_directly = if placement.dies.iter().any(|&die| self.rig.die(die).host > 0) {
            "some of the dies are on another host".to_owned()
        } else {
            match self.rooms.present.admits(&placement.dies, false) {
                Ok(is_free) => return Placement { waits: !is_free, ..placement },
                Err(refusal) => refusal.to_string(),
            }
        };
        match self.through_rpc(&placement) {
            Ok(rpc) => {
                placement.rpc = Some(rpc);
                let leases = placement.leases(self.rig);
                placement.waits =
                    self.rooms.present.at_once([&leases[..]], placement.needs_turns()) == 0;
            }
            Err(_) if self.needs_a_second_slot(&placement.dies) => {
                let count = placement.dies.len();
                let why =
                    format!("it takes {count} dies, and this machine's one slot holds only one");
                placement.obstacle = Some(why);
            }
            Err(why) => placement.obstacle = Some(format!("{why_not_directly}, and {why}")),
        }
        placement
    }

    /// A card's dies take their turn together, so with one slot not even turns help them.
    fn needs_a_second_slot(&self, dies: &[DieIndex]) -> bool {
        self.rooms.idle.layout().slots().len() == 1
            && by_card(self.rig, dies).any(|card| card.len() > 1)
    }

    fn through_rpc(&mut self, Placement { dies, fit, .. }: &Placement) -> Result<Rpc, String> {
        // Its servers would also listen for each other, on every address.
        if fit.split == SplitMode::Tensor {
            return Err("a tensor split cannot go through RPC".to_owned());
        }
        let mut rpc = Rpc::default();
        for host in dies.iter().map(|&die| self.rig.die(die).host).collect::<BTreeSet<_>>() {
            let needs_turns = self.rooms.idle.needs_turns(&leases_on(self.rig, dies, host));
            if needs_turns.map_err(|why| format!("the cards cannot take turns: {why}"))? {
                if !self.limits.may_share {
                    return Err("shared mode, in which the cards would take turns, is off".into());
                }
                rpc.hosts_in_turns.insert(host);
            }
        }
        Ok(rpc)
    }
}
