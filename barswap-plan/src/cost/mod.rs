//! How long a model takes to load, to read a prompt and to answer. `docs/development/estimates.md`
//! has the model, its constants and its errors.

mod layer;
mod recommend;
mod tensor;
mod workload;

use std::collections::BTreeSet;

use barswap_core::rig::{Rate, Seconds};
use barswap_protocol::text::joined;
pub use recommend::recommend;
use serde::Serialize;
pub use tensor::all_reduce;
pub use workload::{Stage, Workload};

use crate::rig::{Gpu, Rig};
use crate::settings::SplitMode;

/// The tokens in a typical prompt, for which prefill is estimated and splits are compared.
pub const TYPICAL_PROMPT: u32 = 2048;
/// The tokens in a typical reply.
const TYPICAL_REPLY: u32 = 256;

/// The middle of the 2 to 3 ms that a card's swap takes in QEMU.
const EMULATED_SWAP: Seconds = Seconds(2.5e-3);
const DISK_RATE: Rate = Rate(2e9);
/// The least seconds for a pass, which keep the rates of an empty workload finite.
const SHORTEST_PASS: f64 = 1e-6;

/// How fast a model is expected to be under one split.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Estimate {
    /// The seconds that it takes to load.
    pub load_s: f64,
    /// The tokens that one sequence generates in a second.
    pub decode_tokens_per_s: f64,
    /// The tokens of a prompt that it reads in a second.
    pub prefill_tokens_per_s: f64,
    /// How often one token moves on to another die or the host, under a layer split.
    pub hops: usize,
    /// The seconds that those hops take.
    pub hop_s: f64,
    /// How many cards are swapped in for one token.
    pub swaps: usize,
    /// The seconds that one token's swaps take.
    pub swap_s: f64,
    /// The part of `swap_s` that delays the token. It is all of it, since a page fault cannot be
    /// hidden under compute.
    pub exposed_swap_s: f64,
    /// The bytes that the busiest die sends in a second of decode.
    pub link_bytes_per_s: f64,
    /// Why this split should not be used, whatever its figures.
    pub obstacle: Option<String>,
    /// Whether no measurement bears out the speeds, for one of its GPUs or for such a model.
    pub is_guess: bool,
    /// What the figures rest on that was not measured.
    pub notes: Vec<String>,
}

/// What a split costs, in seconds and bytes.
struct Costs {
    token: f64,
    prompt: f64,
    hops: usize,
    hop: f64,
    swap: f64,
    token_traffic: f64,
}

/// Estimates a split's speed for a prompt of [`TYPICAL_PROMPT`] tokens.
///
/// # Panics
/// Panics if a stage's die is not one of the rig's.
pub fn estimate(rig: &Rig, workload: &Workload, split: SplitMode) -> Estimate {
    estimate_for_prompt(rig, workload, split, TYPICAL_PROMPT)
}

/// Estimates a split's speed for a prompt of `prompt` tokens.
///
/// # Panics
/// Panics if a stage's die is not one of the rig's.
pub fn estimate_for_prompt(
    rig: &Rig,
    workload: &Workload,
    split: SplitMode,
    prompt: u32,
) -> Estimate {
    let prompt = prompt.max(1);
    let (costs, stages) = match split {
        SplitMode::Layer => (layer::costs(rig, workload, prompt), workload.stages.clone()),
        SplitMode::Tensor => (tensor::costs(rig, workload, prompt), workload.spread()),
    };
    let obstacle = match split {
        SplitMode::Layer => None,
        SplitMode::Tensor => tensor::obstacle(rig, workload),
    };
    let decode_tokens_per_s = 1.0 / costs.token.max(SHORTEST_PASS);
    let guesses = guesses(rig, workload);
    Estimate {
        load_s: stages.iter().map(|stage| load_time(rig, stage)).sum(),
        decode_tokens_per_s,
        prefill_tokens_per_s: f64::from(prompt) / costs.prompt.max(SHORTEST_PASS),
        hops: costs.hops,
        hop_s: costs.hop,
        swaps: workload.swaps_per_pass,
        swap_s: costs.swap,
        exposed_swap_s: costs.swap,
        link_bytes_per_s: costs.token_traffic * decode_tokens_per_s,
        obstacle,
        is_guess: !guesses.is_empty(),
        notes: [guesses, assumptions(rig, workload)].concat(),
    }
}

/// Returns the seconds that a stage takes to load. These add up, since llama.cpp loads one tensor
/// after another.
fn load_time(rig: &Rig, stage: &Stage) -> f64 {
    let disk = rig.measured().disk.unwrap_or(DISK_RATE).0;
    let rate = stage
        .die
        .map_or(disk, |die| rig.client_route(die).bandwidth.min(disk));
    stage.work.weights as f64 / rate
}

/// Returns the seconds of swapping that it takes to visit every die once.
fn swap_time(rig: &Rig, workload: &Workload) -> f64 {
    workload.swaps_per_pass as f64 * rig.measured().swap.unwrap_or(EMULATED_SWAP).0
}

/// Returns the names of the workload's GPUs that `is_wanted` picks, or `None` if it picks none.
fn gpu_names(rig: &Rig, workload: &Workload, is_wanted: fn(&Gpu) -> bool) -> Option<String> {
    let gpus = workload.dies().into_iter().map(|die| &rig.die(die).gpu);
    let names: BTreeSet<_> = gpus
        .filter(|gpu| is_wanted(gpu))
        .map(|gpu| &gpu.name)
        .collect();
    (!names.is_empty()).then(|| joined(names, " and "))
}

/// Returns a note for each reason why the speeds are a guess.
fn guesses(rig: &Rig, workload: &Workload) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(names) = gpu_names(rig, workload, |gpu| gpu.is_guess) {
        notes.push(format!("the speed of {names} is a guess"));
    }
    if !workload.is_like_fitted() {
        notes.push("the speed is a guess for any but a dense model of 4 to 8 bits".to_owned());
    }
    notes
}

/// Returns a note for each other figure that was not measured.
fn assumptions(rig: &Rig, workload: &Workload) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(names) = gpu_names(rig, workload, |gpu| !gpu.is_calibrated && !gpu.is_guess) {
        notes.push(format!(
            "the speed of {names} is scaled from another GPU's measurements"
        ));
    }
    if workload.runs_on_host() && rig.measured().host_decode.is_none() {
        let rate = workload::HOST_DECODE;
        notes.push(format!("the CPU is assumed to read weights at {rate}"));
    }
    let lent = workload
        .dies()
        .into_iter()
        .find(|&die| rig.remote(die).is_some());
    if let (Some(die), None) = (lent, rig.measured().network) {
        notes.push(format!(
            "other hosts are assumed to be behind {}",
            rig.client_route(die)
        ));
    }
    if workload.swaps_per_pass > 0 && rig.measured().swap.is_none() {
        notes.push(format!(
            "a swap's {EMULATED_SWAP} is from an emulator, not from hardware"
        ));
    }
    notes
}
