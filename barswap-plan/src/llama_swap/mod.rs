//! A config for llama-swap, which puts every instance behind one endpoint.

mod models;

use std::collections::{BTreeMap, BTreeSet};

use barswap_protocol::text::printable;
use serde::Serialize;
use serde_json::{Value, json};

pub use models::{Entry, load};

use crate::command::{CommandError, shell_line};
use crate::plan::{Instance, Plan};
use crate::request::PORT_MACRO;

/// llama-swap's own wait for a model to load, in seconds.
const DEFAULT_TIMEOUT: f64 = 120.0;
/// The idle seconds after which a model that keeps others out gives its dies back.
const DEFAULT_TTL: u32 = 600;
/// The requests that may wait in a llama-server before llama-swap answers 429.
const MAX_WAITING: u32 = 100;

/// Why some plans cannot be written as a config.
#[derive(Debug, thiserror::Error)]
pub enum SwapError {
    /// A model's name has characters that llama-swap or a terminal would act on.
    #[error("the name {0:?} has a control character or `${{`; choose another")]
    BadName(String),
    /// Two models or instances have this name.
    #[error("two models would be called {0:?}; give one another name")]
    DuplicateName(String),
    /// The model of this name cannot run, for the reason that follows.
    #[error("model {0:?}: {1}")]
    CannotRun(String, String),
    /// This word of a command looks like one of llama-swap's macros.
    #[error("llama-swap would take {0:?} for a macro; rename it")]
    Macro(String),
    /// A command cannot be written as one line.
    #[error(transparent)]
    Command(#[from] CommandError),
    /// The config cannot be written as YAML.
    #[error(transparent)]
    Yaml(#[from] serde_saphyr::ser::Error),
}

/// A whole config for llama-swap.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SwapConfig {
    health_check_timeout: u64,
    /// This turns off llama-swap's monitor, whose nvidia-smi would hold leased dies open.
    performance: Value,
    models: BTreeMap<String, Server>,
    groups: BTreeMap<String, Group>,
    hooks: Value,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    selectors: BTreeMap<String, Selector>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Server {
    cmd: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<String>,
    /// Whether it is hidden, so that clients see only its selector.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unlisted: bool,
    concurrency_limit: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl: Option<u32>,
}

/// Servers that run side by side. If the group is exclusive, loading one of them unloads the other
/// groups.
#[derive(Clone, Debug, Serialize)]
struct Group {
    swap: bool,
    exclusive: bool,
    members: Vec<String>,
}

/// One name for a model's instances. A request goes on to the next when one has no free sequence.
#[derive(Clone, Debug, Serialize)]
struct Selector {
    strategy: &'static str,
    targets: Vec<String>,
    settings: Value,
}

impl SwapConfig {
    /// Returns the config for `plans`, which were made together from the requests of `entries`.
    ///
    /// # Errors
    /// Fails if a plan cannot run, two names clash, or llama-swap would not take some text as it
    /// is.
    pub fn new(entries: &[Entry], plans: &[Plan]) -> Result<Self, SwapError> {
        let mut models = BTreeMap::new();
        let mut selectors = BTreeMap::new();
        let mut names = BTreeSet::new();
        let mut claim = |name: &str| {
            if name.contains("${") || printable(name) != name {
                Err(SwapError::BadName(name.to_owned()))
            } else if names.insert(name.to_owned()) {
                Ok(())
            } else {
                Err(SwapError::DuplicateName(name.to_owned()))
            }
        };
        let mut sets: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let exclusive = plans.iter().any(|plan| plan.set > 0);
        for (entry, plan) in entries.iter().zip(plans) {
            let name = &entry.name;
            claim(name)?;
            if let Some(obstacle) = plan.obstacle() {
                let reason = format!("{obstacle}. {}", plan.advice());
                return Err(SwapError::CannotRun(name.clone(), reason));
            }
            let ttl = entry.ttl.or(exclusive.then_some(DEFAULT_TTL));
            let members = sets.entry(plan.set).or_default();
            if let [only] = &plan.instances[..] {
                models.insert(name.clone(), Server::new(only, false, ttl)?);
                members.push(name.clone());
                continue;
            }
            let mut targets = Vec::new();
            for (number, instance) in (1..).zip(&plan.instances) {
                let id = format!("{name}-{number}");
                claim(&id)?;
                models.insert(id.clone(), Server::new(instance, true, ttl)?);
                targets.push(id);
            }
            members.extend_from_slice(&targets);
            let selector = Selector {
                strategy: "spillover",
                targets,
                settings: json!({ "spillover": entry.request.sequences }),
            };
            selectors.insert(name.clone(), selector);
        }
        let mut groups = BTreeMap::new();
        let mut preload = Vec::new();
        for (set, mut members) in sets {
            members.sort();
            // The file's first model is loaded at the start, with those that run beside it.
            if set == plans[0].set {
                preload.clone_from(&members);
            }
            let name = match set {
                0 => "barswap".to_owned(),
                _ => format!("barswap-{}", set + 1),
            };
            let group = Group {
                swap: false,
                exclusive,
                members,
            };
            groups.insert(name, group);
        }
        Ok(Self {
            health_check_timeout: timeout(plans),
            performance: json!({ "disabled": true }),
            models,
            groups,
            hooks: json!({ "on_startup": { "preload": preload } }),
            selectors,
        })
    }

    /// Returns the text of the config file.
    ///
    /// # Errors
    /// Fails if the YAML writer does, which it should not, since every key is text.
    pub fn to_yaml(&self) -> Result<String, SwapError> {
        let yaml = serde_saphyr::to_string(self)?;
        Ok(format!(
            "# Written by `barswap export llama-swap`. Without -listen, anyone on the network \
             may use it:\n\
             #   llama-swap -config FILE -listen 127.0.0.1:8080\n{yaml}"
        ))
    }
}

impl Server {
    fn new(instance: &Instance, unlisted: bool, ttl: Option<u32>) -> Result<Self, SwapError> {
        let words = instance
            .argv
            .strip_suffix(&[PORT_MACRO.to_owned()])
            .unwrap_or(&instance.argv);
        // llama-swap expands macros even in quotes, and has no escape for them.
        if let Some(word) = words.iter().find(|word| word.contains("${")) {
            return Err(SwapError::Macro(word.clone()));
        }
        let line = shell_line(&BTreeMap::new(), words)?;
        let cmd = format!("{line} {PORT_MACRO}");
        // `barswap serve` sets the variables of what it starts.
        let mut env = Vec::new();
        if instance.rpc_servers.is_empty() {
            for (name, value) in &instance.env {
                env.push(format!("{name}={value}"));
            }
        }
        Ok(Self {
            cmd,
            env,
            unlisted,
            concurrency_limit: instance.settings.sequences + MAX_WAITING,
            ttl,
        })
    }
}

/// Returns enough seconds for every instance to load, one after another, as they may when their
/// dies are paged.
fn timeout(plans: &[Plan]) -> u64 {
    let loads: f64 = plans.iter().map(Plan::load_s).sum();
    std::time::Duration::try_from_secs_f64(DEFAULT_TIMEOUT + loads)
        .map_or(u64::MAX, |time| time.as_secs())
}
