//! The work in a model, and how long a die or the CPU takes over its part.

use std::ops::RangeInclusive;

use barswap_core::rig::Rate;
use barswap_protocol::DieIndex;
use itertools::Itertools;

use crate::model::Work;
use crate::rig::Rig;

pub(super) const HOST_DECODE: Rate = Rate(20e9);
const HOST_FLOPS: f64 = 0.2e12;
/// From this many tokens on, llama.cpp copies the CPU's weights to a GPU and multiplies there.
const OFFLOADED_BATCH: u32 = 32;
/// The bytes of one activation, which crosses links as an f32.
const ACTIVATION_BYTES: u64 = 4;
/// The bits a weight, scales included, of the quantisations that the GPU table is fitted to.
const FITTED_BITS: RangeInclusive<f64> = 4.0..=9.0;

/// The work that a model does for each token, and where it does it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    /// The parts of the model, in the order in which a token visits them.
    pub stages: Vec<Stage>,
    /// The length of the vector that one block hands to the next.
    pub hidden: u64,
    /// The most tokens in one batch.
    pub ubatch: u32,
    /// Whether different tokens read different weights.
    pub is_moe: bool,
    /// The swaps that it takes to visit every die once, or 0 if the dies can all be routed
    /// together.
    pub swaps_per_pass: usize,
    /// Whether each card of another host has an RPC server, which hears only from llama-server.
    pub uses_rpc: bool,
    /// The logits that an RPC server sends back for a token.
    pub vocabulary: u64,
}

/// The part of a model that is in one place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stage {
    /// The die that holds it, or `None` for the host's CPU.
    pub die: Option<DieIndex>,
    /// The number of its blocks.
    pub blocks: usize,
    /// Its weights, and what one token costs in them.
    pub work: Work,
}

impl Workload {
    /// Returns each die once, in the order of their first stages.
    pub(super) fn dies(&self) -> Vec<DieIndex> {
        self.stages
            .iter()
            .filter_map(|stage| stage.die)
            .unique()
            .collect()
    }

    /// Returns the stages, except for a host stage that only holds the token embeddings.
    pub(super) fn working(&self) -> impl Iterator<Item = &Stage> {
        self.stages
            .iter()
            .filter(|stage| stage.die.is_some() || stage.has_work())
    }

    pub(super) fn runs_on_host(&self) -> bool {
        self.working().any(|stage| stage.die.is_none())
    }

    /// Returns whether the model is of the kind that the GPU table is fitted to.
    pub(super) fn is_like_fitted(&self) -> bool {
        let total = |amount: fn(Work) -> u64| -> f64 {
            self.working().map(|stage| amount(stage.work) as f64).sum()
        };
        let bits = 8.0 * total(|work| work.read_bytes) / total(|work| work.parameters);
        !self.is_moe && FITTED_BITS.contains(&bits)
    }

    pub(super) fn activation_bytes(&self, tokens: u32) -> u64 {
        self.hidden
            .saturating_mul(ACTIVATION_BYTES * u64::from(tokens))
    }

    pub(super) fn logit_bytes(&self) -> u64 {
        self.vocabulary.saturating_mul(ACTIVATION_BYTES)
    }

    /// Returns the tokens in each batch of a prompt, with how many such batches there are.
    pub(super) fn batches(&self, prompt: u32) -> impl Iterator<Item = (u32, u32)> {
        let full = self.ubatch.clamp(1, prompt);
        [(full, prompt / full), (prompt % full, 1)]
            .into_iter()
            .filter(|&(tokens, _)| tokens > 0)
    }

    /// Returns the stages of a tensor split: each die has an even part of every block.
    pub(super) fn spread(&self) -> Vec<Stage> {
        let dies = self.dies();
        let on_dies = || self.stages.iter().filter(|stage| stage.die.is_some());
        let share = |amount: fn(Work) -> u64| {
            let total = on_dies()
                .map(|stage| amount(stage.work))
                .fold(0, u64::saturating_add);
            total / dies.len().max(1) as u64
        };
        let blocks = on_dies()
            .map(|stage| stage.blocks)
            .fold(0, usize::saturating_add);
        let work = Work {
            weights: share(|work| work.weights),
            read_bytes: share(|work| work.read_bytes),
            parameters: share(|work| work.parameters),
            cache_bytes: share(|work| work.cache_bytes),
        };
        let parts = dies.iter().map(|&die| Stage {
            die: Some(die),
            blocks,
            work,
        });
        self.stages
            .iter()
            .filter(|stage| stage.die.is_none())
            .copied()
            .chain(parts)
            .collect()
    }

    /// Returns the seconds that a stage takes over a batch: to read its weights, or to multiply by
    /// them.
    pub(super) fn compute_time(&self, rig: &Rig, stage: &Stage, tokens: u32) -> f64 {
        let mut read = stage.work.read_bytes;
        if self.is_moe {
            // Each token of the batch may choose other experts.
            read = read.max(read.saturating_mul(tokens.into()).min(stage.work.weights));
        }
        let read = read.saturating_add(stage.work.cache_bytes);
        // A single token's arithmetic is already in the decode bandwidth.
        let flops = if tokens > 1 {
            2.0 * stage.work.parameters as f64 * f64::from(tokens)
        } else {
            0.0
        };
        let on_die = |die| {
            let gpu = &rig.die(die).gpu;
            (read as f64 / gpu.decode_bandwidth).max(flops / gpu.prefill_flops)
                + stage.blocks as f64 * gpu.block_overhead
        };
        match (stage.die, self.stages.iter().find_map(|stage| stage.die)) {
            (Some(die), _) => on_die(die),
            (None, Some(first))
                if tokens >= OFFLOADED_BATCH && stage.has_work() && !self.uses_rpc =>
            {
                rig.host_route(first).time(read) + on_die(first)
            }
            (None, _) => {
                let rate = rig.measured().host_decode.unwrap_or(HOST_DECODE);
                (read as f64 / rate.0).max(flops / HOST_FLOPS)
            }
        }
    }
}

impl Stage {
    pub(super) fn has_work(&self) -> bool {
        self.blocks > 0 || self.work.parameters > 0
    }
}
