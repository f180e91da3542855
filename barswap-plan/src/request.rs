//! What the user asks of a plan.

use barswap_core::layout::LayoutError;
use barswap_core::text::counted;
use barswap_core::{CardIndex, DieIndex};

use crate::model::{MAX_CONTEXT, MAX_SEQUENCES, ModelError};
use crate::settings::{CacheType, SplitMode};

/// The context of a request that names none, unless the model was trained on less.
pub const DEFAULT_CONTEXT: u32 = 8192;
/// llama.cpp's `-b`, which caps `-ub`.
pub const MAX_UBATCH: u32 = 2048;
/// llama.cpp schedules on 16 backends, of which the CPU and BLAS take two.
pub const MAX_DIES: usize = 14;
/// llama-swap puts each instance's port here.
pub(crate) const PORT_MACRO: &str = "${PORT}";

/// The flags that would undo a plan, and what to ask the planner for instead.
const PLANNED: [(&[&str], &str); 9] = [
    (&["-m", "--model"], "MODEL"),
    (&["-c", "--ctx-size"], "--ctx"),
    (&["-ub", "--ubatch-size"], "--ubatch"),
    (&["-np", "--parallel"], "--parallel"),
    (&["-fa", "--flash-attn"], "--flash-attn"),
    (&["-ctk", "--cache-type-k"], "--cache-type-k"),
    (&["-ctv", "--cache-type-v"], "--cache-type-v"),
    (&["-sm", "--split-mode"], "--split"),
    (
        &["-ngl", "--gpu-layers", "--n-gpu-layers", "-ts", "--tensor-split", "-dev", "--device"],
        "--card, --die or --max-dies",
    ),
];

/// Why a request makes no sense, however much room there is.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error("{what} must be 1 to {most}")]
    OutOfRange { what: &'static str, most: u32 },
    #[error("a plan needs at least one instance and one die")]
    Empty,
    #[error("{flag} would undo the plan; give the planner {instead} instead")]
    PlannedFlag { flag: String, instead: &'static str },
    #[error("there is no {noun} {index}: the rig has {}, from 0 on", counted(*count, noun))]
    NotInRig { noun: &'static str, index: usize, count: usize },
    #[error("{0}")]
    NoTensorSplit(String),
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error(transparent)]
    Model(#[from] ModelError),
}

/// Whatever is `None` is the planner's to choose.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// The tokens of all sequences together.
    pub context: Option<u32>,
    pub ubatch: Option<u32>,
    pub sequences: u32,
    pub flash_attention: Option<bool>,
    pub key_type: CacheType,
    pub value_type: CacheType,
    pub split: Option<SplitMode>,
    pub instances: usize,
    /// The most dies for one instance.
    pub max_dies: Option<usize>,
    /// With `dies`, what to choose from. If both are empty, the whole rig.
    pub cards: Vec<CardIndex>,
    pub dies: Vec<DieIndex>,
    /// Bytes kept free on each die, for what the figures leave out: CUDA's context and pools.
    pub margin: u64,
    /// More flags for llama-server.
    pub extra_args: Vec<String>,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            context: None,
            ubatch: None,
            sequences: 1,
            flash_attention: None,
            key_type: CacheType::F16,
            value_type: CacheType::F16,
            split: None,
            instances: 1,
            max_dies: None,
            cards: Vec::new(),
            dies: Vec::new(),
            margin: 512 << 20,
            extra_args: Vec::new(),
        }
    }
}

impl Request {
    /// The faults that show without a model or a rig.
    pub(crate) fn check(&self) -> Result<(), RequestError> {
        let within = |what, value: Option<u32>, most: u32| match value {
            Some(value) if value == 0 || value > most => {
                Err(RequestError::OutOfRange { what, most })
            }
            _ => Ok(()),
        };
        within("the context", self.context, MAX_CONTEXT)?;
        within("the batch", self.ubatch, MAX_UBATCH)?;
        within("the number of parallel sequences", Some(self.sequences), MAX_SEQUENCES)?;
        if self.instances == 0 || self.max_dies == Some(0) {
            return Err(RequestError::Empty);
        }
        for arg in &self.extra_args {
            let flag = arg.split('=').next().unwrap_or(arg);
            if let Some(&(_, instead)) = PLANNED.iter().find(|(names, _)| names.contains(&flag)) {
                return Err(RequestError::PlannedFlag { flag: flag.to_owned(), instead });
            }
        }
        Ok(())
    }
}
