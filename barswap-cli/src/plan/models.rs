//! The models that one command is about: a GGUF file, or those of a models file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use barswap_plan::llama_swap::{self, Entry};
use barswap_plan::model::Model;
use barswap_plan::{Plan, PlanError, Request};
use itertools::Itertools;

use crate::output::tell;

pub const TOO_FEW_SLOTS: &str = "the slots cannot hold all these instances. Serve fewer, or let \
                                 them unload each other with `barswap export llama-swap`";

/// The models, each with its request, and with its name if a models file gave one.
pub struct Models(Vec<(Option<String>, Model, Request)>);

impl Models {
    pub fn one(path: &Path, request: Request) -> Result<Self> {
        Ok(Self(vec![(None, Model::read(path)?, request)]))
    }

    pub fn listed(entries: &[Entry]) -> Result<Self> {
        let read = |entry: &Entry| {
            let name = &entry.name;
            let model = Model::read(&entry.path).with_context(|| format!("model {name:?}"))?;
            Ok((Some(name.clone()), model, entry.request.clone()))
        };
        entries.iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub fn first(&self) -> &Model {
        &self.0[0].1
    }

    pub fn plan(
        &self,
        plan: impl FnOnce(&[(&Model, &Request)]) -> Result<Vec<Plan>, (usize, PlanError)>,
    ) -> Result<Vec<Plan>> {
        let requests = self.0.iter().map(|(_, model, request)| (model, request));
        let requests: Vec<_> = requests.collect();
        plan(&requests).map_err(|(position, error)| self.blame(position, anyhow!(error)))
    }

    /// Says which model an error is about.
    pub fn blame(&self, position: usize, error: anyhow::Error) -> anyhow::Error {
        match &self.0[position].0 {
            Some(name) => error.context(format!("model {name:?}")),
            None => error,
        }
    }
}

/// Returns the entries of a models file that is to be served, or `None` if `path` is one model.
/// `given` is what the command line asks for.
pub fn read_list(path: &Path, given: &Request) -> Result<Option<Vec<Entry>>> {
    let ending = path.extension().unwrap_or_default();
    if !ending.eq_ignore_ascii_case("toml") {
        return Ok(None);
    }
    ensure!(
        *given == Request::default(),
        "a models file holds each model's options; put them there, as in `ctx = \"32K\"`"
    );
    let entries = llama_swap::load(path)?;
    if entries.iter().any(|entry| entry.ttl.unwrap_or(0) > 0) {
        tell(
            "`serve` keeps every model loaded, whatever its `ttl`. To load them on demand, use \
             `barswap export llama-swap`.",
        );
    }
    Ok(Some(entries))
}

/// Prints each note once, on standard error.
pub fn tell_notes(plans: &[Plan], others: &[String]) {
    let notes = plans.iter().flat_map(|plan| &plan.notes).chain(others);
    notes.unique().for_each(tell);
}
