//! Works out a model's shape from its header. The tensors' dimensions count for more than the
//! metadata.

use super::Defect;
use super::architecture::{Architecture, Rope, Routing};
use super::contents::{Contents, MAX_WIDTH, dimension, within};
use super::shape::{
    Attention, Block, Dense, Experts, Gating, Latent, Projection, Recurrence, RecurrenceKind, Shape,
};
use crate::gguf::MAX_BLOCKS;

const MAX_HEADS: u64 = 1 << 10;
const MAX_HEAD_SIZE: u64 = 1 << 13;
const MAX_EXPERTS: u64 = 1 << 12;
const MAX_USED_EXPERTS: u64 = 1 << 7;
const MAX_VOCABULARY: u64 = 1 << 24;
const MAX_KERNEL: u64 = 1 << 6;

/// Returns the number of blocks in the file, and the shape.
pub fn measure(contents: &Contents, architecture: Architecture) -> Result<(usize, Shape), Defect> {
    let count = |number| usize::try_from(number).expect("a number of blocks is small");
    let stored = contents.required("block_count", 1..=MAX_BLOCKS as u64)?;
    let hidden = contents.required("embedding_length", 1..=MAX_WIDTH)?;
    let running = stored - contents.or_zero("nextn_predict_layers", stored - 1)?;
    let cached = running - contents.or_zero("attention.shared_kv_layers", running - 1)?;
    let embedding = contents.tensor("token_embd.weight");
    let embedding = embedding.ok_or(Defect::Lacks("the tensor token_embd.weight".into()))?;
    let window = contents.optional("attention.sliding_window", 0..=u32::MAX.into())?;
    let block_embedding = match contents.tensor("per_layer_token_embd.weight") {
        Some(tensor) => dimension(tensor, 0, MAX_WIDTH)? / running,
        None => 0,
    };
    let sectioned = contents.list("rope.dimension_sections").is_some();
    let mut shape = Shape {
        architecture,
        hidden,
        vocabulary: dimension(embedding, 1, MAX_VOCABULARY)?,
        window: window.unwrap_or(architecture.default_window),
        block_embedding,
        scales_branches: contents.has_key("residual_scale"),
        position_axes: if sectioned { 4 } else { 1 },
        blocks: Vec::new(),
    };
    let cached = architecture.cached_blocks.unwrap_or(count(cached));
    for index in 0..count(running) {
        let reader = Reader {
            contents,
            shape: &shape,
            index,
            cached,
        };
        shape.blocks.push(reader.block()?);
    }
    Ok((count(stored), shape))
}

/// A reader of one block's shape.
struct Reader<'a> {
    contents: &'a Contents<'a>,
    shape: &'a Shape,
    index: usize,
    /// How many blocks have a cache of their own.
    cached: usize,
}

impl Reader<'_> {
    fn has(&self, stem: &str) -> bool {
        self.contents.weight(self.index, stem).is_some()
    }

    fn block(&self) -> Result<Block, Defect> {
        let recurrence = self.recurrence()?;
        let attends = ["attn_q", "attn_q_a", "attn_q_b"]
            .iter()
            .any(|stem| self.has(stem))
            || (self.has("attn_qkv") && (recurrence.is_none() || self.has("attn_output")));
        Ok(Block {
            attention: attends.then(|| self.attention()).transpose()?,
            recurrence,
            linear: !attends && self.has("attn_output"),
            dense: self.dense("")?,
            experts: self.experts()?,
            post_norms: self.has("post_ffw_norm"),
            scales_output: self.has("layer_output_scale"),
        })
    }

    fn attention(&self) -> Result<Attention, Defect> {
        let contents = self.contents;
        let heads = contents.for_block("attention.head_count", self.index, MAX_HEADS)?;
        let heads = heads.ok_or(Defect::Lacks("the number of attention heads".into()))?;
        let heads = within("the number of attention heads", heads, 1..=MAX_HEADS)?;
        let cache_heads = contents.for_block("attention.head_count_kv", self.index, MAX_HEADS)?;
        let cache_heads = cache_heads.unwrap_or(heads);
        let cache_heads = within("the number of KV heads", cache_heads, 1..=heads)?;
        let windowed = self.is_windowed()?;
        let head_size = |key: &str| {
            let general = contents.optional(key, 1..=MAX_HEAD_SIZE)?;
            let in_window = contents.optional(&format!("{key}_swa"), 1..=MAX_HEAD_SIZE)?;
            let stated = if windowed {
                in_window.or(general)
            } else {
                general
            };
            let size = stated.unwrap_or(self.shape.hidden / heads);
            within("the size of a head", size, 1..=MAX_HEAD_SIZE)
        };
        let key = head_size("attention.key_length")?;
        let value = head_size("attention.value_length")?;
        let projection = if self.has("attn_kv_a_mqa") {
            Projection::Latent(self.latent(key, value)?)
        } else if self.has("attn_qkv") {
            Projection::Fused
        } else if self.has("attn_v") {
            Projection::Separate
        } else {
            Projection::KeysOnly
        };
        let rope = match self.shape.architecture.rope {
            Rope::Always => true,
            Rope::Never => false,
            Rope::Windowed => windowed,
            Rope::Stated => contents.optional("rope.scaling.finetuned", 0..=1)? != Some(0),
        };
        let borrows_from = (self.index >= self.cached)
            .then(|| self.cache_owner(windowed))
            .transpose()?;
        let head_norms = self.has("attn_q_norm");
        Ok(Attention {
            heads,
            cache_heads,
            key,
            value,
            projection,
            windowed,
            rope,
            head_norms,
            borrows_from,
        })
    }

    /// Returns the last block with a cache of the same kind.
    fn cache_owner(&self, windowed: bool) -> Result<usize, Defect> {
        let is_alike = |block: &Block| block.attention.is_some_and(|own| own.windowed == windowed);
        let owner = self.shape.blocks[..self.cached].iter().rposition(is_alike);
        let index = self.index;
        owner.ok_or_else(|| {
            Defect::Damaged(format!("block {index} shares a cache that no block has"))
        })
    }

    fn is_windowed(&self) -> Result<bool, Defect> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let usual = match self.shape.architecture.window_period {
            Some(period) if self.shape.window > 0 => period,
            _ => return Ok(false),
        };
        if self.contents.list(PATTERN).is_some() {
            return Ok(self.contents.for_block(PATTERN, self.index, 1)? == Some(1));
        }
        let period = self
            .contents
            .optional(PATTERN, 0..=u32::MAX.into())?
            .unwrap_or(usual);
        Ok(!(self.index as u64 + 1).is_multiple_of(period))
    }

    fn latent(&self, key: u64, value: u64) -> Result<Latent, Defect> {
        let size = |key| self.contents.optional(key, 1..=MAX_HEAD_SIZE);
        let head_key = size("attention.key_length_mla")?;
        let query = self.contents.weight(self.index, "attn_q_a");
        Ok(Latent {
            query_rank: query.map_or(Ok(0), |tensor| dimension(tensor, 1, MAX_WIDTH))?,
            rank: self
                .contents
                .required("attention.kv_lora_rank", 1..=MAX_HEAD_SIZE)?,
            rotated: self
                .contents
                .or_zero("rope.dimension_count", head_key.unwrap_or(key))?,
            head_key: head_key.unwrap_or(key),
            head_value: size("attention.value_length_mla")?.unwrap_or(value),
            absorbed: head_key.is_some(),
        })
    }

    fn recurrence(&self) -> Result<Option<Recurrence>, Defect> {
        if !self.has("ssm_conv1d") {
            return Ok(None);
        }
        let kind = if self.has("ssm_ba") {
            RecurrenceKind::DeltaNext {
                fused: !self.has("attn_qkv"),
            }
        } else if self.has("ssm_beta") {
            RecurrenceKind::Delta
        } else {
            RecurrenceKind::Mamba2
        };
        Ok(Some(Recurrence {
            kind,
            kernel: self.contents.required("ssm.conv_kernel", 1..=MAX_KERNEL)?,
            inner: self.contents.required("ssm.inner_size", 1..=MAX_WIDTH)?,
            state: self
                .contents
                .required("ssm.state_size", 1..=MAX_HEAD_SIZE)?,
            heads: self.contents.or_zero("ssm.time_step_rank", MAX_WIDTH)?,
            groups: self.contents.or_zero("ssm.group_count", MAX_HEADS)?,
        }))
    }

    /// Returns the network whose matrices' names end in `suffix`.
    fn dense(&self, suffix: &str) -> Result<Option<Dense>, Defect> {
        let matrix = |role| {
            self.contents
                .weight(self.index, &format!("ffn_{role}{suffix}"))
        };
        let Some(down) = matrix("down") else {
            return Ok(None);
        };
        let width = dimension(down, 0, MAX_WIDTH)?;
        let gating = match (matrix("gate"), matrix("up")) {
            (Some(_), _) => Gating::Separate,
            (None, Some(up)) if up.dimensions[1] == width => Gating::None,
            (None, _) => Gating::Fused,
        };
        Ok(Some(Dense { width, gating }))
    }

    fn experts(&self) -> Result<Option<Experts>, Defect> {
        let Self {
            contents, index, ..
        } = *self;
        let Some(each) = self.dense("_exps")? else {
            return Ok(None);
        };
        let count = contents.required("expert_count", 1..=MAX_EXPERTS)?;
        let routing = match self.shape.architecture.routing {
            Routing::Stated if contents.or_zero("expert_weights_norm", 1)? == 0 => Routing::Plain,
            Routing::Stated => Routing::Normalised,
            fixed => fixed,
        };
        let groups = contents.or_zero("expert_group_count", count)?;
        let used_groups = contents.or_zero("expert_group_used_count", count)?;
        let latent = contents.weight(index, "ffn_latent_down");
        Ok(Some(Experts {
            count,
            used: contents.required("expert_used_count", 1..=count.min(MAX_USED_EXPERTS))?,
            each,
            latent: latent
                .map(|tensor| dimension(tensor, 1, MAX_WIDTH))
                .transpose()?,
            routing,
            biased: contents
                .tensor(&format!("blk.{index}.exp_probs_b.bias"))
                .is_some(),
            groups: (groups > 1).then_some((groups, used_groups)),
            shared: self.dense("_shexp")?,
            gates_shared: self.has("ffn_gate_inp_shexp"),
        }))
    }
}
