use std::fmt::Display;
use std::path::PathBuf;

use crate::gguf::GgufError;
use crate::settings::CacheType;

/// Why a model cannot be read, or cannot have some settings.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// The file cannot be read as GGUF.
    #[error(transparent)]
    File(#[from] GgufError),
    /// Neither a file nor one of Ollama's models has this name.
    #[error(
        "{name:?} is no file, and no Ollama model in {stores}. Give a name that `ollama list` \
         shows, or the store's folder in OLLAMA_MODELS"
    )]
    NotFound {
        /// The name that was given.
        name: PathBuf,
        /// The folders that were searched.
        stores: String,
    },
    /// The file is valid GGUF, but no model that can be planned.
    #[error("{}: {defect}", path.display())]
    Unusable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        defect: Defect,
    },
    /// A size or a setting is out of range.
    #[error("{0}")]
    OutOfRange(String),
    /// A V cache of this type was asked for without flash attention.
    #[error("a {0} V cache needs flash attention; turn that on, or quantise only the K cache")]
    QuantisedValues(CacheType),
    /// A cache type's blocks do not divide an attention head.
    #[error(
        "a {kind} {cache} cache stores blocks of {block}, which do not divide this model's heads \
         of {head}; use f16"
    )]
    IndivisibleHead {
        /// Which cache it is: K or V.
        cache: char,
        /// The cache's type.
        kind: CacheType,
        /// The numbers in one block of that type.
        block: u64,
        /// The numbers in one head.
        head: u64,
    },
}

/// Why a sound GGUF file is not a model that can be planned.
#[derive(Debug, thiserror::Error)]
pub enum Defect {
    #[error("this is {what}, not a model; name the model that it goes with")]
    Accessory { what: &'static str },
    #[error(
        "this file is in Ollama's own layout, which llama.cpp cannot load; download a GGUF of the \
         same model that was made for llama.cpp"
    )]
    MadeForOllama,
    #[error(
        "this model has an adapter, without which it is another model. Name {} instead, and add \
         `--margin 2GiB -- --lora {adapters}`",
        model.display()
    )]
    HasAdapter { model: PathBuf, adapters: String },
    #[error("the header lacks {0}; is this a whole language model?")]
    Lacks(String),
    #[error("the header is damaged: {0}; download it again")]
    Damaged(String),
}

impl ModelError {
    pub(super) fn check_range<T: PartialOrd + Display>(
        what: &'static str,
        found: T,
        least: T,
        most: T,
    ) -> Result<(), Self> {
        if least <= found && found <= most {
            return Ok(());
        }
        Err(Self::OutOfRange(format!(
            "{what} must be from {least} to {most}, not {found}"
        )))
    }
}
