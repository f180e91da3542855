//! Looks things up in a header, and refuses figures large enough to overflow later arithmetic.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::Defect;
use crate::gguf::{Header, Tensor, Value};

/// The largest width of a layer, which is many times any real model's.
pub const MAX_WIDTH: u64 = 1 << 20;
/// The blocks of a vision or audio encoder, which llama.cpp wants in a file of their own.
const ENCODERS: [&str; 2] = ["v.blk.", "a.blk."];

pub struct Contents<'a> {
    pub header: &'a Header,
    pub architecture: &'a str,
    tensors: HashMap<&'a str, &'a Tensor>,
}

impl<'a> Contents<'a> {
    pub fn new(header: &'a Header) -> Result<Self, Defect> {
        let architecture = header.text("general.architecture");
        let accessory = match (header.text("general.type"), architecture) {
            (Some("adapter"), _) => Some("a LoRA adapter"),
            (Some("imatrix"), _) => Some("an importance matrix"),
            (Some("mmproj"), _) | (_, Some("clip")) => Some("a multimodal projector (mmproj)"),
            (_, Some("controlvector")) => Some("a control vector"),
            _ => None,
        };
        if let Some(what) = accessory {
            return Err(Defect::Accessory { what });
        }
        let architecture = architecture.ok_or(Defect::Lacks("general.architecture".into()))?;
        let tensors = header
            .tensors
            .iter()
            .map(|tensor| (tensor.name.as_str(), tensor))
            .collect();
        let contents = Self {
            header,
            architecture,
            tensors,
        };
        if contents.is_made_for_ollama() {
            Err(Defect::MadeForOllama)
        } else {
            Ok(contents)
        }
    }

    /// Returns whether the file has Ollama's own layout. Ollama repairs such files as it loads
    /// them, and llama.cpp does not.
    fn is_made_for_ollama(&self) -> bool {
        let any = |is_sign: fn(&str) -> bool| self.tensors.keys().any(|name| is_sign(name));
        let rows = |name| self.tensor(name).map(|tensor| tensor.dimensions[1]);
        let has_own_layout = match self.architecture {
            // llama.cpp has other names for these.
            "gptoss" | "glm4moelite" | "olmo3" | "qwen25vl" | "deepseekocr" | "glmocr"
            | "nemotron_h_omni" => true,
            "qwen3next" | "qwen35" | "qwen35moe" => {
                any(|name| name.ends_with("ssm_dt") || name.starts_with("mtp."))
            }
            "nemotron_h_moe" => {
                any(|name| name.starts_with("mtp.") || name.contains("ffn_latent_in"))
            }
            "lfm2" => {
                rows("output_norm.weight").is_some() && rows("token_embd_norm.weight").is_none()
            }
            "gemma3n" => rows("token_embd.weight")
                .zip(rows("per_layer_token_embd.weight"))
                .is_some_and(|(tokens, per_layer)| tokens != per_layer),
            _ => false,
        };
        has_own_layout || any(|name| ENCODERS.iter().any(|start| name.starts_with(start)))
    }

    /// Reads one of the architecture's own keys, and fails if it is missing or out of range.
    pub fn required(&self, key: &str, range: RangeInclusive<u64>) -> Result<u64, Defect> {
        self.optional(key, range)?
            .ok_or_else(|| Defect::Lacks(self.full_key(key)))
    }

    pub fn optional(&self, key: &str, range: RangeInclusive<u64>) -> Result<Option<u64>, Defect> {
        let key = self.full_key(key);
        self.header
            .number(&key)
            .map(|found| within(&key, found, range))
            .transpose()
    }

    /// Reads a number of up to `most`, or returns 0 if the key is missing.
    pub fn or_zero(&self, key: &str, most: u64) -> Result<u64, Defect> {
        Ok(self.optional(key, 0..=most)?.unwrap_or(0))
    }

    /// Reads a key that has either one number for all blocks, or one for each.
    pub fn for_block(&self, key: &str, block: usize, most: u64) -> Result<Option<u64>, Defect> {
        let Some(list) = self.list(key) else {
            return self.optional(key, 0..=most);
        };
        let key = self.full_key(key);
        let short = || Defect::Damaged(format!("{key} has no entry for block {block}"));
        within(&key, *list.get(block).ok_or_else(short)?, 0..=most).map(Some)
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.header.metadata.contains_key(&self.full_key(key))
    }

    pub fn list(&self, key: &str) -> Option<&[u64]> {
        match self.header.metadata.get(&self.full_key(key))? {
            Value::Numbers(list) => Some(list),
            _ => None,
        }
    }

    pub fn tensor(&self, name: &str) -> Option<&'a Tensor> {
        self.tensors.get(name).copied()
    }

    /// Returns the tensor `blk.BLOCK.STEM.weight`.
    pub fn weight(&self, block: usize, stem: &str) -> Option<&'a Tensor> {
        self.tensor(&format!("blk.{block}.{stem}.weight"))
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}

pub fn dimension(tensor: &Tensor, axis: usize, most: u64) -> Result<u64, Defect> {
    within(
        &format!("a dimension of {}", tensor.name),
        tensor.dimensions[axis],
        1..=most,
    )
}

pub fn within(what: &str, found: u64, range: RangeInclusive<u64>) -> Result<u64, Defect> {
    if range.contains(&found) {
        return Ok(found);
    }
    let (least, most) = range.into_inner();
    Err(Defect::Damaged(format!(
        "{what} is {found}, not from {least} to {most}"
    )))
}
