//! The llama.cpp settings that decide how much memory a model takes.

use std::str::FromStr;

use barswap_protocol::text::joined;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

/// The llama-server flags that decide how much memory a model takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Settings {
    /// `-c`: the tokens of all sequences together.
    pub context: u32,
    /// `-ub`: the most tokens that are computed in one batch.
    pub ubatch: u32,
    /// `-np`: the number of sequences. Each has a cache of its own, with its share of the context.
    pub sequences: u32,
    /// `-fa`: whether flash attention is on.
    pub flash_attention: bool,
    /// `-ctk`: the type of the cached keys.
    pub key_type: CacheType,
    /// `-ctv`: the type of the cached values.
    pub value_type: CacheType,
    /// `-ncmoe`: the number of blocks, from the first on, whose experts stay in host RAM.
    pub n_cpu_moe: usize,
}

/// Returns the word for a switch, as llama.cpp and barswap's own options spell it.
pub fn on_off(is_on: bool) -> &'static str {
    if is_on { "on" } else { "off" }
}

impl Settings {
    /// Returns the settings for one sequence, with llama.cpp's default batch and cache types, and
    /// no flash attention.
    pub fn new(context: u32) -> Self {
        Self {
            context,
            ubatch: 512,
            sequences: 1,
            flash_attention: false,
            key_type: CacheType::F16,
            value_type: CacheType::F16,
            n_cpu_moe: 0,
        }
    }
}

/// `-sm`: how a model is split between dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SplitMode {
    /// Each die has a run of whole layers.
    Layer,
    /// Each die has a part of every layer.
    Tensor,
}

/// The type of the numbers in a KV cache, from the largest to the smallest. Each has the value by
/// which ggml numbers that type.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Display,
    IntoStaticStr,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[serde(into = "&str", try_from = "String")]
#[strum(serialize_all = "lowercase")]
pub enum CacheType {
    /// 32-bit floats.
    F32 = 0,
    /// 16-bit floats, which are llama.cpp's default.
    #[default]
    F16 = 1,
    /// 16-bit floats with the range of 32-bit ones.
    Bf16 = 30,
    /// 8 bits a number, with a scale for each block.
    Q8_0 = 8,
    /// 5 bits a number, with a scale and an offset for each block.
    Q5_1 = 7,
    /// 5 bits a number, with a scale for each block.
    Q5_0 = 6,
    /// 4 bits a number, with a scale and an offset for each block.
    Q4_1 = 3,
    /// 4 bits a number, with a scale for each block.
    Q4_0 = 2,
    /// 4 bits a number, on a scale that is not linear.
    #[strum(serialize = "iq4_nl")]
    Iq4Nl = 20,
}

impl CacheType {
    /// Returns whether it stores blocks of small integers rather than floats.
    pub fn is_quantised(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }
}

impl FromStr for CacheType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = Self::VARIANTS.iter().copied();
        let known = all.find(|&kind| text.eq_ignore_ascii_case(kind.into()));
        known.ok_or_else(|| format!("{text:?} is none of {}", joined(Self::VARIANTS, ", ")))
    }
}

impl TryFrom<String> for CacheType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
