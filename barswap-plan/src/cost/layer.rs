//! The cost of a layer split, in which a token visits the stages one after another.

use std::ops::Add;

use barswap_core::rig::Seconds;
use barswap_protocol::DieIndex;

use super::{Costs, Stage, Workload, swap_time};
use crate::rig::Rig;

/// The least that a hop through the host takes, since both ends wait on the driver.
const RELAYED_HOP: Seconds = Seconds(0.8e-3);

/// The seconds that one batch spends on each part of its way through the stages.
struct Pass {
    compute: Vec<f64>,
    hops: Vec<f64>,
    swap: f64,
}

pub(super) fn costs(rig: &Rig, workload: &Workload, prompt: u32) -> Costs {
    let token = Pass::of(rig, workload, 1);
    let mut prompt_time = 0.0;
    for (position, (tokens, count)) in workload.batches(prompt).enumerate() {
        let pass = Pass::of(rig, workload, tokens);
        let interval = pass.interval(workload);
        prompt_time += f64::from(count) * interval;
        if position == 0 {
            // The first batch has none ahead of it to hide behind.
            prompt_time += pass.time() - interval;
        }
    }
    let traffic = if token.hops.is_empty() {
        0
    } else {
        workload.activation_bytes(1)
    };
    Costs {
        token: token.time(),
        prompt: prompt_time,
        swap: token.swap,
        hops: token.hops.len(),
        hop: total(&token.hops),
        token_traffic: traffic as f64,
    }
}

impl Pass {
    fn of(rig: &Rig, workload: &Workload, tokens: u32) -> Self {
        let stages: Vec<_> = workload.working().collect();
        Self {
            compute: stages
                .iter()
                .map(|stage| workload.compute_time(rig, stage, tokens))
                .collect(),
            hops: hops(rig, workload, &stages, workload.activation_bytes(tokens)),
            swap: swap_time(rig, workload),
        }
    }

    /// Returns the seconds from end to end. A hop cannot overlap the compute that feeds it, and a
    /// swap begins only at a fault.
    fn time(&self) -> f64 {
        total(&self.compute) + total(&self.hops) + self.swap
    }

    /// Returns the seconds from one batch of a prompt to the next.
    fn interval(&self, workload: &Workload) -> f64 {
        if workload.runs_on_host() || workload.uses_rpc || workload.swaps_per_pass > 0 {
            // llama.cpp overlaps batches only when every layer is on a GPU of its own process.
            // Whether dies that share a slot work side by side is unknown.
            self.time()
        } else {
            self.compute
                .iter()
                .chain(&self.hops)
                .copied()
                .fold(0.0, f64::max)
        }
    }
}

fn total(times: &[f64]) -> f64 {
    times.iter().sum()
}

/// Returns the seconds of each hop that `bytes` of activations take through the stages.
fn hops(rig: &Rig, workload: &Workload, stages: &[&Stage], bytes: u64) -> Vec<f64> {
    let relayed = |time: f64| time.max(rig.measured().hop.unwrap_or(RELAYED_HOP).0);
    let leg = |die: Option<DieIndex>, bytes| die.map(|die| rig.client_route(die).time(bytes));
    let is_direct = |a, b| {
        let one = rig.die(a);
        let other = rig.die(b);
        !workload.uses_rpc || one.card == other.card || (one.host, other.host) == (0, 0)
    };
    let hop = |pair: &[&Stage]| match (pair[0].die, pair[1].die) {
        (Some(a), Some(b)) if a == b => None,
        (Some(a), Some(b)) if is_direct(a, b) => {
            let route = rig.route(a, b);
            Some(if route.is_peer() {
                route.time(bytes)
            } else {
                relayed(route.time(bytes))
            })
        }
        (a, b) => [a, b]
            .into_iter()
            .filter_map(|die| leg(die, bytes))
            .reduce(f64::add)
            .map(relayed),
    };
    let mut hops: Vec<_> = stages.windows(2).filter_map(hop).collect();
    if workload.uses_rpc {
        // A token starts and ends in llama-server.
        let ends = [
            (stages.first(), bytes),
            (stages.last(), workload.logit_bytes()),
        ];
        hops.extend(
            ends.into_iter()
                .filter_map(|(end, bytes)| leg(end?.die, bytes))
                .map(relayed),
        );
    }
    hops
}
