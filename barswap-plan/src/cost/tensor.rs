//! The cost of a tensor split, in which the dies work side by side and add up their results twice a
//! block.

use barswap_protocol::DieIndex;
use itertools::Itertools;

use super::{Costs, Stage, Workload, swap_time};
use crate::rig::{Rig, Route};

/// A block has one all-reduce after attention, and one after the feed-forward network.
const ALL_REDUCES_PER_BLOCK: f64 = 2.0;
/// The seconds that a step of an all-reduce through the host waits on the driver. This figure is
/// fitted to measurements.
const RELAYED_STEP: f64 = 37e-6;
/// The same wait between peers, where a step needs only a kernel's launch. This figure is assumed.
const PEER_STEP: f64 = 5e-6;

/// Returns the seconds that the links take over a ring all-reduce of `bytes` on each die.
///
/// # Panics
/// Panics if a die is not one of the rig's.
pub fn all_reduce(rig: &Rig, dies: &[DieIndex], bytes: u64) -> f64 {
    Ring::of(rig, dies).time(bytes, |_| 0.0)
}

/// The routes from each die to the next.
struct Ring(Vec<Route>);

impl Ring {
    fn of(rig: &Rig, dies: &[DieIndex]) -> Self {
        let pairs = dies.iter().copied().circular_tuple_windows();
        let edges: Vec<_> = pairs.map(|(a, b)| (a, rig.route(a, b))).collect();
        // All dies send at once, so those behind one root port divide it between them.
        let contended = |&(die, mut route): &(DieIndex, Route)| {
            if !route.is_peer() {
                let relayed = edges.iter().filter(|(_, route)| !route.is_peer());
                let senders = relayed.filter(|&&(other, _)| rig.share_an_uplink(die, other));
                let senders = senders.count();
                if senders > 1 {
                    let share = rig.host_route(die).bandwidth / senders as f64;
                    route.bandwidth = route.bandwidth.min(share);
                }
            }
            route
        };
        Self(edges.iter().map(contended).collect())
    }

    /// Returns the number of steps, in each of which every die sends its share of the data to the
    /// next.
    fn steps(&self) -> f64 {
        2.0 * self.0.len().saturating_sub(1) as f64
    }

    fn share(&self, bytes: u64) -> u64 {
        bytes.div_ceil(self.0.len().max(1) as u64)
    }

    fn time(&self, bytes: u64, wait: fn(&Route) -> f64) -> f64 {
        let edges = self
            .0
            .iter()
            .map(|route| route.time(self.share(bytes)) + wait(route));
        self.steps() * edges.fold(0.0, f64::max)
    }
}

fn step_wait(route: &Route) -> f64 {
    if route.is_peer() {
        PEER_STEP
    } else {
        RELAYED_STEP
    }
}

pub(super) fn costs(rig: &Rig, workload: &Workload, prompt: u32) -> Costs {
    let ring = Ring::of(rig, &workload.dies());
    let (parts, on_host): (Vec<Stage>, Vec<Stage>) = workload
        .spread()
        .into_iter()
        .partition(|stage| stage.die.is_some());
    let all_reduces = parts
        .first()
        .map_or(0.0, |part| part.blocks as f64 * ALL_REDUCES_PER_BLOCK);
    // Every all-reduce needs every die, and nothing can compute while it waits for one.
    let swap = all_reduces * swap_time(rig, workload);
    let pass = |tokens| {
        let compute = |stage| workload.compute_time(rig, stage, tokens);
        let on_dies = parts.iter().map(compute).fold(0.0, f64::max);
        let on_host = on_host.iter().filter(|stage| stage.has_work());
        let on_host: f64 = on_host.map(compute).sum();
        let all_reduce = ring.time(workload.activation_bytes(tokens), step_wait);
        on_dies + on_host + all_reduces * all_reduce + swap
    };
    let batches = workload.batches(prompt);
    Costs {
        token: pass(1),
        prompt: batches
            .map(|(tokens, count)| f64::from(count) * pass(tokens))
            .sum(),
        swap,
        hops: 0,
        hop: 0.0,
        token_traffic: all_reduces * ring.steps() * ring.share(workload.activation_bytes(1)) as f64,
    }
}

/// Returns why a tensor split should not be used, as a clause that follows "a tensor split".
pub(super) fn obstacle(rig: &Rig, workload: &Workload) -> Option<String> {
    let dies = workload.dies();
    let mut gpus = dies.iter().map(|&die| &rig.die(die).gpu);
    if dies.len() < 2 {
        Some("needs at least two dies".to_owned())
    } else if workload.runs_on_host() {
        Some("needs every layer on a GPU".to_owned())
    } else if workload.swaps_per_pass > 0 {
        Some("would swap its dies at every layer".to_owned())
    } else {
        let slow = gpus.find(|gpu| !gpu.flash_attention)?;
        Some(format!(
            "needs flash attention, which is slow on {}",
            slow.name
        ))
    }
}
