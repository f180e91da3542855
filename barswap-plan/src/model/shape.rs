//! The dimensions of a model, as far as they decide the size of its caches and its graph.

use super::architecture::{Architecture, Routing};

#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub architecture: Architecture,
    pub hidden: u64,
    pub vocabulary: u64,
    /// The tokens that a windowed block looks back over.
    pub window: u64,
    /// The width of the extra embedding that Gemma 3n and 4 feed to each block, or 0.
    pub block_embedding: u64,
    /// Each branch is scaled before it joins the residual.
    pub scales_branches: bool,
    /// The numbers that give one token's position.
    pub position_axes: u64,
    /// The blocks that run. Those for multi-token prediction follow them in the file.
    pub blocks: Vec<Block>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    pub attention: Option<Attention>,
    pub recurrence: Option<Recurrence>,
    /// One matrix stands in for attention.
    pub linear: bool,
    pub dense: Option<Dense>,
    pub experts: Option<Experts>,
    /// The results of the mixer and of the feed-forward network are normalised too.
    pub post_norms: bool,
    pub scales_output: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attention {
    pub heads: u64,
    pub cache_heads: u64,
    pub key: u64,
    pub value: u64,
    pub projection: Projection,
    pub windowed: bool,
    pub rope: bool,
    /// Each head's query and key are normalised.
    pub head_norms: bool,
    /// The earlier block whose cache this one reads, having none.
    pub borrows_from: Option<usize>,
}

/// How the queries, keys and values are made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Projection {
    #[default]
    Separate,
    Fused,
    /// The keys serve as the values too.
    KeysOnly,
    Latent(Latent),
}

/// DeepSeek's multi-head latent attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Latent {
    /// The rank of the query's projection, or 0 if the query is made in one step.
    pub query_rank: u64,
    pub rank: u64,
    /// The part of a key that carries its position.
    pub rotated: u64,
    pub head_key: u64,
    pub head_value: u64,
    /// The cache holds the latent vector alone. Older files expand it into keys and values.
    pub absorbed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    pub kind: RecurrenceKind,
    pub kernel: u64,
    pub inner: u64,
    pub state: u64,
    pub heads: u64,
    pub groups: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RecurrenceKind {
    Mamba2,
    /// Qwen 3.5's gated delta net.
    Delta,
    /// Qwen3-Next's gated delta net, with one matrix for both rates. In older files all else is
    /// `fused` too.
    DeltaNext {
        fused: bool,
    },
}

/// A feed-forward network that every token passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dense {
    pub width: u64,
    pub gating: Gating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gating {
    None,
    Separate,
    /// One matrix of twice the width makes both halves.
    Fused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Experts {
    pub count: u64,
    pub used: u64,
    pub each: Dense,
    /// The width that the experts read and write, if not the model's.
    pub latent: Option<u64>,
    pub routing: Routing,
    pub biased: bool,
    /// How many groups the experts fall into, and how many of those are used.
    pub groups: Option<(u64, u64)>,
    pub shared: Option<Dense>,
    pub gates_shared: bool,
}

impl Shape {
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.blocks
            .iter()
            .filter_map(|block| block.attention.as_ref())
    }

    /// Returns whether some blocks read the cache of an earlier one.
    pub fn shares_caches(&self) -> bool {
        self.attentions()
            .any(|attention| attention.borrows_from.is_some())
    }
}

impl Attention {
    /// Returns its latent attention, if the cache holds the latent vector alone.
    pub fn absorbed(&self) -> Option<Latent> {
        match self.projection {
            Projection::Latent(latent) if latent.absorbed => Some(latent),
            _ => None,
        }
    }

    pub fn caches_values(&self) -> bool {
        self.absorbed().is_none()
    }
}

impl Recurrence {
    pub fn channels(&self) -> u64 {
        self.inner + 2 * self.groups * self.state
    }

    /// Returns how many numbers are kept for one sequence's convolution.
    pub fn history(&self) -> u64 {
        (self.kernel - 1) * self.channels()
    }

    /// Returns how many numbers are in one sequence's state.
    pub fn memory(&self) -> u64 {
        self.state * self.inner
    }
}
