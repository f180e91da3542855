//! What the user asks of a plan.

mod extra;
mod outside;

use barswap_core::layout::LayoutError;
use barswap_protocol::size::MIB;
use barswap_protocol::text::{counted, joined};
use barswap_protocol::{CardIndex, DieIndex, PciId};
pub use outside::Setting;
use smart_default::SmartDefault;

use crate::model::{MAX_CONTEXT, MAX_SEQUENCES, ModelError};
use crate::rig::{self, DieSpec};
use crate::settings::{CacheType, SplitMode, on_off};

/// The context of a request that names none, unless the model was trained on less.
pub const DEFAULT_CONTEXT: u32 = 8192;
/// The default of llama.cpp's `-b`, which caps `-ub`.
pub const MAX_UBATCH: u32 = 2048;
/// The most dies for one instance. llama.cpp schedules on 16 backends, of which the CPU takes one.
pub const MAX_DIES: usize = 15;
/// llama-server's default port.
pub const FIRST_PORT: usize = 8080;
/// The word for which llama-swap puts each instance's port.
pub const PORT_MACRO: &str = "${PORT}";
/// The [`Request::n_cpu_moe`] that keeps every model's experts in host RAM, as `--cpu-moe` does.
pub const ALL_EXPERTS: usize = crate::gguf::MAX_BLOCKS;
pub(crate) const DEFAULT_MARGIN: u64 = 512 * MIB;

/// Why a request makes no sense, however much room there is.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("{what} must be 1 to {most}")]
    OutOfRange { what: &'static str, most: u32 },
    #[error("a plan needs at least one instance and one die")]
    Empty,
    #[error(
        "each instance needs a die, and no rig has more than {}; ask for fewer instances",
        rig::MAX_DIES
    )]
    TooManyInstances,
    #[error("{0} would undo the plan; give the planner {1} instead")]
    Planned(String, &'static str),
    #[error(
        "{0} would move memory from where the plan has it; leave it out. --max-dies puts layers in \
         host RAM, and --n-cpu-moe puts experts there"
    )]
    Moves(String),
    #[error(
        "{0} takes memory that the plan does not count; leave it out, or keep room for it on each \
         die with a wider --margin, such as 3GiB"
    )]
    Adds(String),
    #[error("{0} needs a number of layers, such as 12")]
    NoCount(String),
    #[error("an RPC server takes one client, so remotes serve one instance of one model")]
    SharedRemote,
    #[error("there is no {noun} {index}: the rig has {}, from 0 on", counted(*count, noun))]
    NotInRig {
        noun: &'static str,
        index: usize,
        count: usize,
    },
    #[error(
        "it is unknown how much memory {name} has. Put what a program can use of one die in \
         a file like this, and name it with --measured FILE:\n  [[gpu]]\n  id = \"{id}\"\n  \
         memory = \"6000MiB\""
    )]
    UnknownMemory { name: String, id: PciId },
    #[error("{0}")]
    Unsupported(String),
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error(transparent)]
    Model(#[from] ModelError),
}

/// How to run one model. The planner chooses whatever is `None`.
#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Request {
    /// The tokens of all sequences together.
    pub context: Option<u32>,
    /// The most tokens that are computed in one batch.
    pub ubatch: Option<u32>,
    /// The sequences that one instance serves at once.
    #[default = 1]
    pub sequences: u32,
    /// Whether to use flash attention.
    pub flash_attention: Option<bool>,
    /// The type of the K cache.
    pub key_type: CacheType,
    /// The type of the V cache.
    pub value_type: CacheType,
    /// How to split the model between dies.
    pub split: Option<SplitMode>,
    /// The number of blocks, from the first on, whose experts stay in host RAM.
    pub n_cpu_moe: usize,
    /// How many copies to run, each on dies of its own.
    #[default = 1]
    pub instances: usize,
    /// The most dies for one instance.
    pub max_dies: Option<usize>,
    /// The cards to choose from. If this and `dies` are both empty, the choice is from the whole
    /// rig.
    pub cards: Vec<CardIndex>,
    /// The dies to choose from, besides those of `cards`.
    pub dies: Vec<DieIndex>,
    /// The bytes that are kept free on each die for what the figures leave out: CUDA's context and
    /// pools.
    #[default(DEFAULT_MARGIN)]
    pub margin: u64,
    /// More flags for llama-server.
    pub extra_args: Vec<String>,
    /// Whether several instances get a `--port` each. A caller that sets their addresses itself
    /// turns this off.
    #[default = true]
    pub assigns_ports: bool,
    /// The port from which its instances count up, if that is not llama-server's own.
    pub first_port: Option<usize>,
}

impl Request {
    /// Fails for the mistakes that show without a model or a rig.
    pub(crate) fn check(&self) -> Result<(), RequestError> {
        let within = |what, value: Option<u32>, most: u32| match value {
            Some(value) if value == 0 || value > most => {
                Err(RequestError::OutOfRange { what, most })
            }
            _ => Ok(()),
        };
        within("the context", self.context, MAX_CONTEXT)?;
        within("the batch", self.ubatch, MAX_UBATCH)?;
        within(
            "the number of parallel sequences",
            Some(self.sequences),
            MAX_SEQUENCES,
        )?;
        if self.instances == 0 || self.max_dies == Some(0) {
            return Err(RequestError::Empty);
        }
        if self.instances > rig::MAX_DIES {
            return Err(RequestError::TooManyInstances);
        }
        self.check_flags()
    }

    /// Returns whether `cards` and `dies` leave this die to be chosen.
    pub(crate) fn allows(&self, die: &DieSpec) -> bool {
        !self.names_dies() || self.cards.contains(&die.card) || self.dies.contains(&die.index)
    }

    /// Returns whether it restricts the choice of dies.
    pub(crate) fn names_dies(&self) -> bool {
        !self.cards.is_empty() || !self.dies.is_empty()
    }

    /// Returns the options of `barswap plan` that ask for this, without the flags after `--`.
    pub fn options(&self) -> Vec<String> {
        let changed = self.changes_from(&Self::default()).into_iter();
        changed
            .filter_map(|(option, value)| Some([option.to_owned(), value?]))
            .flatten()
            .collect()
    }

    /// Returns each option that differs, with its value here, or with `None` where it is left out.
    pub(crate) fn changes_from(&self, other: &Self) -> Vec<(&'static str, Option<String>)> {
        let both = self.values().into_iter().zip(other.values());
        both.filter(|(own, other)| own != other)
            .map(|(own, _)| own)
            .collect()
    }

    fn values(&self) -> [(&'static str, Option<String>); 13] {
        let list = |items: String| (!items.is_empty()).then_some(items);
        let margin = match self.margin {
            bytes if bytes.is_multiple_of(MIB) => format!("{}MiB", bytes / MIB),
            bytes => bytes.to_string(),
        };
        [
            ("--ctx", self.context.map(|tokens| tokens.to_string())),
            ("--ubatch", self.ubatch.map(|tokens| tokens.to_string())),
            ("--parallel", Some(self.sequences.to_string())),
            (
                "--flash-attn",
                self.flash_attention.map(|on| on_off(on).into()),
            ),
            ("--cache-type-k", Some(self.key_type.to_string())),
            ("--cache-type-v", Some(self.value_type.to_string())),
            ("--split", self.split.map(|mode| mode.to_string())),
            ("--n-cpu-moe", Some(self.n_cpu_moe.to_string())),
            ("--instances", Some(self.instances.to_string())),
            ("--margin", Some(margin)),
            ("--max-dies", self.max_dies.map(|count| count.to_string())),
            ("--card", list(joined(&self.cards, ","))),
            ("--die", list(joined(&self.dies, ","))),
        ]
    }
}
