//! Sorts a model's tensors into the units that llama.cpp places: the blocks, then the output.

use derive_more::{AddAssign, Sub, SubAssign};

use super::Defect;
use super::contents::Contents;
use super::shape::Shape;
use super::shards::Shards;
use crate::gguf::Tensor;

/// Tables that are only looked up in, which llama.cpp keeps in host RAM.
const ON_HOST: [&str; 4] = [
    "token_embd",
    "per_layer_token_embd",
    "position_embd",
    "token_types",
];
/// Tensors without a block number that go with the first block.
const WITH_FIRST_BLOCK: [&str; 3] = ["per_layer_", "rope_", "token_embd_norm"];

#[derive(Clone, Debug)]
pub struct Weights {
    /// The bytes of all the tensors in the files.
    pub stored: u64,
    pub on_host: u64,
    pub units: Vec<Unit>,
    /// The part of each block that is its routed experts.
    pub experts: Vec<Work>,
}

#[derive(Clone, Debug, Default)]
pub struct Unit {
    pub work: Work,
    pub largest_tensor: u64,
    pub shards: Shards,
}

/// Some weights, and what one token costs in them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, AddAssign, Sub, SubAssign)]
pub struct Work {
    /// The bytes of weights that are loaded.
    pub weights: u64,
    /// The bytes of weights that a token reads. Of the experts, only those in use count.
    pub read_bytes: u64,
    /// The parameters in the weights that it reads.
    pub parameters: u64,
    /// The bytes of cache that it reads once its sequence has filled its share of the context.
    pub cache_bytes: u64,
}

impl Weights {
    pub fn sort(contents: &Contents, blocks: usize, shape: &Shape) -> Result<Self, Defect> {
        let mut units = vec![Unit::default(); blocks + 1];
        let mut experts = vec![Work::default(); blocks];
        let mut stored = 0;
        let mut on_host = 0;
        for tensor in &contents.header.tensors {
            stored += tensor.bytes;
            let stem = tensor.name.split('.').next().unwrap_or_default();
            if let Some((index, role)) = in_block(&tensor.name) {
                let unit = units[..blocks].get_mut(index).ok_or_else(|| {
                    Defect::Damaged(format!("{} is past the last block", tensor.name))
                })?;
                let block = shape.blocks.get(index);
                let used = match block.map(|block| block.experts) {
                    Some(Some(experts)) if role.contains("_exps.") => (experts.used, experts.count),
                    Some(_) => (1, 1),
                    None if shape.architecture.skips_draft_blocks => continue,
                    // A block for multi-token prediction is loaded, but never runs.
                    None => (0, 1),
                };
                unit.add(tensor, used);
                // `--cpu-moe` moves the routed experts with their biases, but not their norm.
                if role.contains("exps.") && !role.starts_with("ffn_norm") {
                    experts[index].add(tensor, used);
                }
                unit.shards.add(role, tensor, block.or(shape.blocks.last()));
            } else if ON_HOST.contains(&stem) {
                on_host += tensor.bytes;
            } else if WITH_FIRST_BLOCK.iter().any(|start| stem.starts_with(start)) {
                units[0].add(tensor, (1, 1));
            } else {
                units[blocks].add(tensor, (1, 1));
                units[blocks].shards.add(&tensor.name, tensor, None);
            }
        }
        if units[..shape.blocks.len()]
            .iter()
            .all(|unit| unit.work.weights == 0)
        {
            return Err(Defect::Lacks("the tensors of its blocks".into()));
        }
        // With tied embeddings the output layer gets a copy of the host's table.
        if contents.tensor("output.weight").is_none()
            && let Some(table) = contents.tensor("token_embd.weight")
        {
            units[blocks].add(table, (1, 1));
        }
        Ok(Self {
            stored,
            on_host,
            units,
            experts,
        })
    }

    /// Moves the experts of the first `blocks` to the host, and returns their sum.
    pub fn move_experts(&mut self, blocks: usize) -> Work {
        let mut moved = Work::default();
        for (unit, &experts) in self.units.iter_mut().zip(&self.experts).take(blocks) {
            unit.work -= experts;
            moved += experts;
        }
        self.on_host += moved.weights;
        moved
    }
}

impl Unit {
    fn add(&mut self, tensor: &Tensor, used: (u64, u64)) {
        self.work.add(tensor, used);
        self.largest_tensor = self.largest_tensor.max(tensor.bytes);
    }
}

impl Work {
    /// Adds a tensor of which a token uses `used` parts in `parts`.
    fn add(&mut self, tensor: &Tensor, (used, parts): (u64, u64)) {
        self.weights += tensor.bytes;
        self.read_bytes += tensor.bytes / parts * used;
        self.parameters += tensor.elements / parts * used;
    }
}

/// Splits `blk.7.attn_q.weight` into 7 and `attn_q.weight`.
fn in_block(name: &str) -> Option<(usize, &str)> {
    let (index, role) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((index.parse().ok()?, role))
}
