//! Estimates the speed of a fit, and chooses between the two splits.

use std::ops::Range;

use barswap_protocol::DieIndex;
use serde::Serialize;

use super::fit::{Fit, Fitter};
use super::{Placement, uses_rpc};
use crate::cost::{self, Estimate, Stage, Workload};
use crate::rig::Rig;
use crate::settings::SplitMode;

/// The speed of one instance that has the rig to itself, with its context half full.
#[derive(Clone, Debug, Serialize)]
pub struct Estimates {
    /// The estimate for a layer split, if that was considered.
    pub layer: Option<Estimate>,
    /// The estimate for a tensor split, if that was considered.
    pub tensor: Option<Estimate>,
}

pub fn estimate(fitter: &Fitter, dies: &[DieIndex], fit: &Fit) -> Estimate {
    let Fitter { rig, model, .. } = *fitter;
    let footprint = fitter.footprint(&fit.settings);
    let mut runs = fit.runs.clone();
    if fit.split == SplitMode::Tensor {
        // The first die is given all the units, since the cost model spreads the sum over the dies.
        runs[1..].fill(0..0);
    }
    let stage = |die, run: Range<usize>| {
        let blocks = run.end.min(model.blocks()).saturating_sub(run.start);
        let mut work = footprint.work(run);
        // The estimate is for a context that is half full.
        work.cache_bytes /= 2;
        Stage { die, blocks, work }
    };
    let mut stages = Vec::new();
    if fit.on_host > 0 {
        stages.push(stage(None, 0..fit.on_host));
    }
    if fit.settings.n_cpu_moe > 0 {
        // The experts count as one stage. A stage for each block would charge every short visit to
        // the CPU as a whole hop between dies.
        stages.push(Stage {
            die: None,
            blocks: 0,
            work: footprint.host_experts,
        });
    }
    for (&die, run) in dies.iter().zip(runs) {
        stages.push(stage(Some(die), run));
    }
    if fit.leaves_output(fitter.units()) {
        stages.push(stage(None, model.blocks()..fitter.units()));
    }
    let workload = Workload {
        stages,
        hidden: model.hidden(),
        ubatch: fit.settings.ubatch,
        is_moe: model.is_moe(),
        swaps_per_pass: rig.swaps_in_a_round(dies),
        uses_rpc: uses_rpc(rig, dies),
        vocabulary: model.shape.vocabulary,
    };
    cost::estimate(rig, &workload, fit.split)
}

/// Estimates both splits on a placement's dies, and gives it the better one, with the reason.
pub fn choose_split(fitter: &mut Fitter, placement: &mut Placement) -> (Estimates, String) {
    let Placement {
        dies,
        fit,
        obstacle,
        ..
    } = placement;
    let is_whole =
        dies.len() > 1 && fit.on_host == 0 && !uses_rpc(fitter.rig, dies) && obstacle.is_none();
    let mut fit_for = |mode| {
        if mode == fit.split {
            Some(fit.clone())
        } else if is_whole {
            fitter.fit(dies, mode, None)
        } else {
            None
        }
    };
    let by_layer = fit_for(SplitMode::Layer);
    let by_tensor = fit_for(SplitMode::Tensor);
    let estimate = |fit: &Fit| estimate(fitter, dies, fit);
    let estimates = Estimates {
        layer: by_layer.as_ref().map(estimate),
        tensor: by_tensor.as_ref().map(estimate),
    };
    let reason = if dies.len() == 1 {
        "One die needs no split.".to_owned()
    } else if fitter.request.split.is_some() {
        "That is what was asked for.".to_owned()
    } else if !is_whole {
        "A tensor split needs the whole model on dies that are routed together.".to_owned()
    } else if let Some(layer) = &estimates.layer
        && let Some((tensor, by_tensor)) = estimates.tensor.as_ref().zip(by_tensor)
    {
        let (mode, reason) = cost::recommend(layer, tensor);
        match (mode, fitter.tensor_doubt) {
            (SplitMode::Layer, _) => reason,
            (SplitMode::Tensor, Some(need)) => format!(
                "The other is estimated to be faster, but {need}. If you have one, give --split \
                 tensor."
            ),
            (SplitMode::Tensor, None) => {
                *fit = by_tensor;
                reason
            }
        }
    } else if let Some(obstacle) = fitter.tensor_obstacle(dies.len()) {
        format!("There is no choice: {obstacle}.")
    } else {
        "A tensor split does not fit on these dies.".to_owned()
    };
    (estimates, reason)
}

pub fn cards(rig: &Rig, dies: &[DieIndex]) -> usize {
    by_card(rig, dies).count()
}

/// Cuts a placement's dies at each boundary between cards.
pub fn by_card<'a>(rig: &Rig, dies: &'a [DieIndex]) -> impl Iterator<Item = &'a [DieIndex]> {
    dies.chunk_by(|&a, &b| rig.die(a).card == rig.die(b).card)
}
