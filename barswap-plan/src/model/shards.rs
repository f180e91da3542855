//! How `-sm tensor` cuts a unit between dies. What it does not cut, every die holds whole.

use smart_default::SmartDefault;

use super::shape::{Block, RecurrenceKind};
use crate::gguf::Tensor;

const MIXER: [&str; 11] = [
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_qkv",
    "attn_gate",
    "attn_output",
    "ssm_alpha",
    "ssm_beta",
    "ssm_ba",
    "ssm_conv1d",
    "ssm_out",
];
const FEED_FORWARD: [&str; 3] = ["ffn_up", "ffn_gate", "ffn_down"];
const EXPERTS: [&str; 4] = [
    "ffn_up_exps",
    "ffn_gate_exps",
    "ffn_gate_up_exps",
    "ffn_down_exps",
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Shards {
    /// The mixer's matrices. The cache is cut in the same places.
    pub mixer: Cut,
    pub dense: Cut,
    pub experts: Cut,
}

/// Tensors that are cut along one axis of `length`, only at multiples of `step`.
#[derive(Clone, Copy, Debug, SmartDefault)]
pub struct Cut {
    pub bytes: u64,
    #[default = 1]
    pub length: u64,
    #[default = 1]
    pub step: u64,
}

impl Shards {
    pub fn add(&mut self, role: &str, tensor: &Tensor, block: Option<&Block>) {
        let Some(stem) = role.strip_suffix(".weight") else {
            return;
        };
        let cut = match stem {
            _ if MIXER.contains(&stem) => &mut self.mixer,
            _ if FEED_FORWARD.contains(&stem) || stem == "output" => &mut self.dense,
            _ if EXPERTS.contains(&stem) => &mut self.experts,
            _ => return,
        };
        cut.bytes += tensor.bytes;
        // The last matrix of a group is cut across its rows, so its blocks decide where.
        let row = tensor.dimensions[0];
        let quantum = tensor.encoding.block_elements;
        let block = block.copied().unwrap_or_default();
        let (length, step) = match (stem, block.attention, block.recurrence) {
            ("output", ..) => (tensor.dimensions[1], 1),
            ("ffn_down" | "ffn_down_exps", ..) => (row, quantum),
            ("attn_output", Some(attention), _) => (
                row,
                lcm(
                    attention.heads / attention.cache_heads * attention.key,
                    quantum,
                ),
            ),
            ("ssm_out", _, Some(state)) if state.kind == RecurrenceKind::Delta => {
                (state.groups * state.state, lcm(state.state, quantum))
            }
            ("ssm_out", _, Some(state)) => (row, lcm(state.state, quantum)),
            _ => return,
        };
        cut.length = length.max(1);
        cut.step = step;
    }

    pub fn cuts(&self) -> [Cut; 3] {
        [self.mixer, self.dense, self.experts]
    }
}

impl Cut {
    /// Returns how much of `bytes`, cut like these tensors, is in piece `piece` of `pieces`.
    pub fn piece_of(&self, bytes: u64, piece: usize, pieces: usize) -> u64 {
        let length = u128::from(self.length);
        let step = u128::from(self.step);
        let edge = |piece: usize| match length * piece as u128 / pieces as u128 {
            end if end == length => end,
            inside => inside - inside % step,
        };
        let share = u128::from(bytes) * (edge(piece + 1) - edge(piece)) / length;
        u64::try_from(share).expect("a piece is no larger than the whole")
    }
}

fn lcm(a: u64, b: u64) -> u64 {
    (1..=b)
        .map(|times| times * a)
        .find(|multiple| multiple % b == 0)
        .unwrap_or(a * b)
}
