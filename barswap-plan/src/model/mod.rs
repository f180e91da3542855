//! A model, and the memory that llama.cpp needs for it.
//!
//! ```
//! use barswap_plan::{model::Model, settings::Settings};
//!
//! let model = Model::of_size(5 << 30, 32)?;
//! let footprint = model.footprint(&Settings::new(8192))?;
//! // 32 blocks and the output layer on one die.
//! assert_eq!(footprint.layers(0..33).kv, 1 << 30);
//! # Ok::<(), barswap_plan::model::ModelError>(())
//! ```

mod architecture;
mod arena;
mod cache;
mod contents;
mod envelope;
mod error;
mod footprint;
mod graph;
mod measure;
pub(crate) mod ollama;
mod replay;
mod shape;
mod shards;
mod typical;
mod weights;

use std::path::{Path, PathBuf};

use barswap_protocol::size::{MIB, Size};
use barswap_protocol::text::{counted, printable};

use architecture::TABLE;
pub use architecture::known_architectures;
use contents::Contents;
use error::Defect;
pub use error::ModelError;
pub use footprint::{Footprint, Memory};
use ollama::Manifest;
use shape::{Projection, Shape};
use weights::Weights;
pub use weights::Work;

use crate::gguf::{self, Header, MAX_BLOCKS, MAX_DATA_BYTES};
use crate::settings::Settings;

/// The largest context that can be planned.
pub const MAX_CONTEXT: u32 = 1 << 24;
/// The most sequences that llama.cpp runs at once.
pub(crate) const MAX_SEQUENCES: u32 = 256;

/// A language model's shape and the sizes of its weights.
#[derive(Clone, Debug)]
pub struct Model {
    path: Option<PathBuf>,
    /// The name in the header, or else the file's.
    pub name: String,
    /// The architecture that the header names, such as `llama`.
    pub architecture: String,
    /// The length of the context that it was trained on, in tokens.
    pub trained_context: u32,
    /// What had to be assumed about it.
    pub warnings: Vec<String>,
    /// What Ollama would use of this model, and llama-server does not get.
    pub(crate) omission: Option<String>,
    pub(crate) shape: Shape,
    weights: Weights,
}

impl Model {
    /// Reads the header of a GGUF file, or of every part of a split one. `path` may also be one of
    /// Ollama's manifests, or the name of one of its models.
    ///
    /// # Errors
    /// Fails if a file is missing, truncated, damaged, of another format, or not a language model.
    pub fn read(path: &Path) -> Result<Self, ModelError> {
        let manifest = if path.exists() {
            Manifest::at(path)
        } else {
            Manifest::find(path)?
        };
        let blob = manifest.as_ref().map(Manifest::weights).transpose();
        let blob = blob.map_err(|defect| ModelError::Unusable {
            path: path.to_owned(),
            defect,
        })?;
        let (path, header) = gguf::read(blob.as_deref().unwrap_or(path))?;
        let mut model = Self::from_header(&path, &header)
            .map_err(|defect| ModelError::Unusable { path, defect })?;
        model.omission = manifest.and_then(|manifest| manifest.omission());
        Ok(model)
    }

    fn from_header(path: &Path, header: &Header) -> Result<Self, Defect> {
        let contents = Contents::new(header)?;
        let known = TABLE.known.get(contents.architecture).copied();
        let (blocks, shape) = measure::measure(&contents, known.unwrap_or_default())?;
        let weights = Weights::sort(&contents, blocks, &shape)?;
        let trained_context = contents.required("context_length", 1..=u32::MAX.into())?;
        let name = header
            .text("general.name")
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let unknown = known.is_none().then(|| {
            format!(
                "the architecture {:?} is unknown to barswap, so its cache and compute buffer \
                 follow generic rules and may be far off; check them against llama.cpp's log",
                contents.architecture
            )
        });
        Ok(Self {
            path: Some(path.to_owned()),
            name: printable(name.unwrap_or(&stem)),
            architecture: contents.architecture.to_owned(),
            trained_context: u32::try_from(trained_context).unwrap_or(u32::MAX),
            warnings: unknown.into_iter().collect(),
            omission: None,
            shape,
            weights,
        })
    }

    /// Returns a typical dense model with `bytes` of weights. A warning says what was assumed.
    ///
    /// # Errors
    /// Fails if either figure is absurd.
    pub fn of_size(bytes: u64, layers: u32) -> Result<Self, ModelError> {
        let blocks = layers as usize;
        ModelError::check_range(
            "a model's size",
            Size(bytes),
            Size(MIB),
            Size(MAX_DATA_BYTES),
        )?;
        ModelError::check_range("the number of layers", blocks, 1, MAX_BLOCKS)?;
        let (shape, weights, assumed) = typical::typical(bytes, blocks);
        Ok(Self {
            path: None,
            name: format!("a model of {}", Size(bytes)),
            architecture: "llama".to_owned(),
            trained_context: typical::CONTEXT,
            warnings: vec![assumed],
            omission: None,
            shape,
            weights,
        })
    }

    /// Returns the file to give llama.cpp, which for a split model is the first part. A model from
    /// [`Self::of_size`] has none.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Returns how many blocks `-ngl` and `-ts` count. The output layer makes one unit more.
    pub fn blocks(&self) -> usize {
        self.weights.units.len() - 1
    }

    /// Returns how many numbers pass from block to block for each token.
    pub fn hidden(&self) -> u64 {
        self.shape.hidden
    }

    /// Returns whether it is a mixture of experts.
    pub fn is_moe(&self) -> bool {
        self.shape
            .blocks
            .iter()
            .any(|block| block.experts.is_some())
    }

    /// Returns whether any of the first `blocks` has experts that can stay in host RAM.
    pub(crate) fn has_experts_in(&self, blocks: usize) -> bool {
        let mut experts = self.weights.experts.iter().take(blocks);
        experts.any(|experts| experts.weights > 0)
    }

    /// Returns the bytes of all the tensors in the files.
    pub fn weights(&self) -> u64 {
        self.weights.stored
    }

    /// Returns whether the figures come from a file of an architecture that was checked.
    pub fn is_exact(&self) -> bool {
        self.warnings.is_empty()
    }

    /// Returns whether only builds of llama.cpp after b9222 have a tensor split for it.
    pub(crate) fn has_late_tensor_split(&self) -> bool {
        TABLE.late_tensor_split.contains(&self.architecture)
    }

    /// Returns why no known build's `-sm tensor` spreads this model over `dies`, whatever the
    /// settings.
    pub fn tensor_split_obstacle(&self, dies: usize) -> Option<String> {
        if TABLE.no_tensor_split.contains(&self.architecture) {
            return Some(format!(
                "a tensor split of {} needs a newer build of llama.cpp than any that barswap knows",
                self.architecture
            ));
        }
        for (block, unit) in self.shape.blocks.iter().zip(&self.weights.units) {
            if block.attention.is_none() && block.recurrence.is_none() {
                // Each die is counted as holding LFM2's convolutions whole.
                if self.has_late_tensor_split() {
                    continue;
                }
                return Some(
                    "barswap knows no way to cut blocks that have no attention".to_owned(),
                );
            }
            let misreads_fused = block.attention.is_some_and(|attention| {
                attention.projection == Projection::Fused
                    && attention.heads * attention.key != self.shape.hidden
            });
            let cuts = unit.shards.cuts();
            if misreads_fused || cuts.iter().any(|cut| cut.length % cut.step > 0) {
                return Some("barswap knows no way to cut it between whole heads".to_owned());
            }
            let groups = unit.shards.mixer.length / unit.shards.mixer.step;
            if groups < dies as u64 {
                let groups = counted(usize::try_from(groups).unwrap_or(dies), "group");
                return Some(format!(
                    "its heads form only {groups}, too few for {dies} dies"
                ));
            }
        }
        None
    }

    /// Returns what the model takes with these settings, wherever its layers go.
    ///
    /// # Errors
    /// Fails if llama.cpp would refuse the settings for this model.
    pub fn footprint(&self, settings: &Settings) -> Result<Footprint, ModelError> {
        Footprint::new(&self.shape, &self.weights, settings)
    }
}
