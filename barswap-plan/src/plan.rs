//! A finished plan. It serialises to the JSON of `barswap plan`.

use std::collections::BTreeMap;

use barswap_protocol::{CardIndex, DieIndex};
use serde::Serialize;

use crate::cost::Estimate;
use crate::invocation::Invocation;
use crate::place::Estimates;
use crate::settings::{Settings, SplitMode};

/// Where a model's instances go, and the commands that start them.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// Whether it runs, and how, in a sentence.
    pub verdict: String,
    /// Whether every instance has a command, and there is no `refusal`.
    pub runs: bool,
    /// Why the commands would fail until the machine is set up otherwise.
    pub refusal: Option<String>,
    /// The model that was planned.
    pub model: ModelSummary,
    /// The name of the machine that it was planned for.
    pub rig: String,
    /// The first of `instances` again.
    #[serde(flatten)]
    pub first: Instance,
    /// Every copy of the model that is to run.
    pub instances: Vec<Instance>,
    /// How many such instances the rig has room for. This is `None` if they cannot run, the
    /// slots are unknown, the rig is very large, or other models were planned with it.
    pub at_once: Option<AtOnce>,
    /// For a plan with an obstacle, the changes that would let it run. For a mixture of experts
    /// with layers in host RAM, the change that would put them all on dies.
    pub remedies: Vec<String>,
    /// For a plan that needs paging while it is off, the changes that would do without it.
    pub without_sharing: Vec<String>,
    /// The number of its set. Plans that were made together and have the same number can run at
    /// once.
    #[serde(skip)]
    pub set: usize,
    /// Warnings and advice, each in whole sentences.
    pub notes: Vec<String>,
}

impl Plan {
    /// Returns whether every instance has a command.
    pub fn has_commands(&self) -> bool {
        self.obstacle().is_none()
    }

    /// Returns the first reason why an instance's dies cannot work together.
    pub fn obstacle(&self) -> Option<&str> {
        let mut instances = self.instances.iter();
        instances.find_map(|instance| instance.obstacle.as_deref())
    }

    /// Returns the seconds that the instances take to load, one after another.
    pub fn load_s(&self) -> f64 {
        let estimates = self.instances.iter().filter_map(Instance::estimate);
        estimates.map(|estimate| estimate.load_s).sum()
    }

    /// Returns [`Self::remedies`] as the end of a message.
    pub fn advice(&self) -> String {
        advice(&self.remedies)
    }

    /// Returns [`Self::without_sharing`] as the end of a message, unless it is empty.
    pub fn advice_without_paging(&self) -> Option<String> {
        let changes = self.without_sharing.join("\n  ");
        (!changes.is_empty())
            .then(|| format!("Any one of these would do without paging:\n  {changes}"))
    }

    /// Records why the commands would fail, unless it is known already that the plan does not run.
    pub fn refuse(&mut self, reason: String) {
        if self.runs {
            self.verdict = format!("It cannot run yet: {reason}.");
            self.runs = false;
            self.refusal = Some(reason);
        }
    }
}

/// What a plan tells of its model.
#[derive(Clone, Debug, Serialize)]
pub struct ModelSummary {
    /// The model's name.
    pub name: String,
    /// Its architecture, such as `llama`.
    pub architecture: String,
    /// The number of its blocks.
    pub layers: usize,
    /// The size of all its tensors.
    pub weights_bytes: u64,
    /// Whether its memory follows rules that were checked against llama.cpp.
    pub exact: bool,
}

/// One llama-server.
#[derive(Clone, Debug, Serialize)]
pub struct Instance {
    /// Its dies, in the order of their layers.
    pub dies: Vec<DiePlan>,
    /// What stays in host RAM.
    pub host: Part,
    /// The settings with which it fits.
    pub settings: Settings,
    /// How it is split between the dies.
    pub split: SplitMode,
    /// Why that split was chosen.
    pub reason: String,
    /// Its expected speed under each split.
    pub estimates: Estimates,
    /// Whether any of its dies is paged.
    pub shared: bool,
    /// The variables that llama-server needs.
    pub env: BTreeMap<String, String>,
    /// llama-server's arguments.
    pub args: Vec<String>,
    /// The whole command: `barswap run`, or `barswap serve` if there are `rpc_servers`. Empty if
    /// there is an obstacle.
    pub argv: Vec<String>,
    /// The command as a line for a shell, with the variables that it needs.
    pub command: Option<String>,
    /// Why the dies cannot work together.
    pub obstacle: Option<String>,
    /// llama-server, under `barswap run` if it has dies on this host.
    #[serde(skip)]
    pub engine: Invocation,
    /// The RPC servers of the other hosts, in the order of their layers.
    pub rpc_servers: Vec<RpcServer>,
    /// What to run first on the rig's other hosts.
    pub workers: Vec<Worker>,
}

/// llama.cpp's server for the dies of one card.
#[derive(Clone, Debug, Serialize)]
pub struct RpcServer {
    /// The host that it runs on. Host 0 is the one where llama-server runs.
    pub host: usize,
    /// The dies that it lends.
    pub dies: Vec<DieIndex>,
    /// Its address, as HOST:PORT.
    pub address: String,
    /// These two are always empty, since the server's own host starts it. The JSON has both keys.
    env: BTreeMap<String, String>,
    argv: Vec<String>,
}

impl RpcServer {
    pub(crate) fn new(host: usize, dies: &[DieIndex], address: String) -> Self {
        Self {
            host,
            dies: dies.to_vec(),
            address,
            env: BTreeMap::new(),
            argv: Vec::new(),
        }
    }
}

/// A `barswap serve --worker` command. HOST1 in it stands for host 1's address.
#[derive(Clone, Debug, Serialize)]
pub struct Worker {
    /// The host to run it on.
    pub host: usize,
    /// The command, word by word.
    pub argv: Vec<String>,
    /// The command as a line for a shell.
    pub command: String,
}

/// One die's share of an instance.
#[derive(Clone, Debug, Serialize)]
pub struct DiePlan {
    /// The die's number in the rig.
    pub index: DieIndex,
    /// The card that it is on.
    pub card: CardIndex,
    /// The host that it is in.
    pub host: usize,
    /// What it holds.
    #[serde(flatten)]
    pub part: Part,
    /// The bytes that are kept free on it.
    pub margin_bytes: u64,
    /// The bytes that a program can use of it.
    pub memory_bytes: u64,
}

/// What a die, or host RAM, holds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Part {
    /// The number of its first block.
    pub first_layer: usize,
    /// How many blocks it has.
    pub layers: usize,
    /// Whether it has the output layer too.
    pub output: bool,
    /// The size of its weights.
    pub weights_bytes: u64,
    /// The size of its KV cache and recurrent state.
    pub kv_bytes: u64,
    /// The size of its buffer for intermediate results.
    pub compute_bytes: u64,
}

impl Part {
    /// Returns the sum of the three sizes.
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes
            .saturating_add(self.kv_bytes)
            .saturating_add(self.compute_bytes)
    }
}

impl Instance {
    /// Returns the dies of its lease on host 0. It takes none if it has no die there.
    pub fn own_dies(&self) -> Vec<DieIndex> {
        self.dies
            .iter()
            .filter(|die| die.host == 0)
            .map(|die| die.index)
            .collect()
    }

    /// Returns the estimate for the split that was chosen.
    pub fn estimate(&self) -> Option<&Estimate> {
        match self.split {
            SplitMode::Layer => self.estimates.layer.as_ref(),
            SplitMode::Tensor => self.estimates.tensor.as_ref(),
        }
    }
}

/// How many instances of this size the rig has room for, beside the present leases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct AtOnce {
    /// How many fit in the memory of its free dies.
    pub fit: usize,
    /// How many run on the machine as it is set up.
    pub exclusive: usize,
    /// How many run with paging.
    pub shared: usize,
}

/// Why there is no plan.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PlanError {
    /// The request makes no sense, however much room there is.
    #[error("{0}")]
    Invalid(String),
    /// The model does not fit on the dies that it may have.
    #[error("it cannot run: {problem}. {}", advice(remedies))]
    NothingFits {
        /// The limit that it ran into.
        problem: String,
        /// The changes to the request, any one of which would make it fit.
        remedies: Vec<String>,
    },
}

/// Returns the remedies as the end of a message.
fn advice(remedies: &[String]) -> String {
    if remedies.is_empty() {
        return "No smaller context, batch or cache is enough: use a smaller quantisation of the \
                model, or a smaller model."
            .to_owned();
    }
    format!("Any one of these would do:\n  {}", remedies.join("\n  "))
}
