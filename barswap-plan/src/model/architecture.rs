//! The table of architectures whose figures were checked against llama.cpp.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

/// How an architecture differs from Llama's, which is the default and also the guess for an unknown
/// one.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Architecture {
    pub wiring: Wiring,
    /// One in this many blocks sees the whole context, and the others see a sliding window. Without
    /// a period, llama.cpp ignores the file's window.
    pub window_period: Option<u64>,
    pub default_window: u64,
    pub rope: Rope,
    pub routing: Routing,
    /// The gate for attention's result, if the query's matrix also makes one.
    pub gate: Option<Gate>,
    /// The blocks after these read an earlier block's cache.
    pub cached_blocks: Option<usize>,
    pub scales_input: bool,
    /// A block's last sum overwrites the residual, not the feed-forward network's result.
    pub adds_to_residual: bool,
    pub normalises_values: bool,
    /// The blocks for multi-token prediction are not even loaded.
    pub skips_draft_blocks: bool,
    /// The tokens that want logits are picked out after the last block, not inside it.
    pub picks_outputs_last: bool,
}

/// How a block joins its mixer (attention or a recurrence) and its feed-forward network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Wiring {
    #[default]
    Sequential,
    /// The block is sequential, but is skipped if it has no feed-forward network.
    Pruned,
    /// Both read one layer norm of the block's input.
    Parallel,
    /// A block has one or the other.
    Single,
    /// Four streams run side by side, and one goes through the block, as in Gemma 3n's AltUp.
    Alternating,
}

/// Which blocks rotate queries and keys by their position.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rope {
    #[default]
    Always,
    Never,
    Windowed,
    /// All blocks do, unless the file turns `rope.scaling.finetuned` off.
    Stated,
}

/// What happens to the weights of the chosen experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Routing {
    #[default]
    Normalised,
    Plain,
    SoftmaxLast,
    /// They are normalised or left plain, as the file's `expert_weights_norm` says.
    Stated,
}

/// Whether the gate is taken out of the query's matrix before attention or after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Gate {
    Early,
    Late,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// The architectures that no known build can split by tensors.
    pub no_tensor_split: Vec<String>,
    /// The architectures that only builds after b9222 can split by tensors.
    pub late_tensor_split: Vec<String>,
    pub known: BTreeMap<String, Architecture>,
}

pub static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/architectures.toml"))
        .expect("the built-in architecture table is valid")
});

/// Returns the architectures whose figures were checked against llama.cpp, in alphabetical order.
pub fn known_architectures() -> impl Iterator<Item = &'static str> {
    TABLE.known.keys().map(String::as_str)
}
