//! `barswap plan MODELS.toml`, which places the models side by side, as `serve` would.

use anyhow::Result;
use barswap_plan::llama_swap::Entry;
use barswap_plan::{FIRST_PORT, PORT_MACRO, Plan};
use barswap_protocol::text::{counted, printable};
use serde::Serialize;

use super::models::{Models, TOO_FEW_SLOTS};
use super::render;
use super::target::Survey;

#[derive(Serialize)]
pub struct ListPlan {
    verdict: String,
    pub runs: bool,
    models: Vec<NamedPlan>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct NamedPlan {
    name: String,
    #[serde(flatten)]
    plan: Plan,
}

impl ListPlan {
    pub fn new(mut entries: Vec<Entry>, survey: &Survey) -> Result<Self> {
        assign_ports(&mut entries);
        let mut planner = survey.planner();
        let plans = Models::listed(&entries)?.plan(|requests| planner.plan_together(requests))?;
        let is_crowded = plans.iter().all(|plan| plan.runs) && !planner.can_run_together(&plans);
        let mut models = Vec::new();
        for (entry, mut plan) in entries.iter().zip(plans) {
            if is_crowded {
                plan.refuse(TOO_FEW_SLOTS.to_owned());
            }
            survey.check(&mut plan)?;
            let name = printable(&entry.name);
            models.push(NamedPlan { name, plan });
        }
        let failed = models.iter().find(|model| !model.plan.runs);
        Ok(Self {
            verdict: match failed {
                Some(model) => model.plan.verdict.clone(),
                None => format!("It runs {} at once.", counted(models.len(), "model")),
            },
            runs: failed.is_none(),
            models,
            notes: survey.notes.clone(),
        })
    }

    pub fn text(&self) -> String {
        let mut parts = vec![self.verdict.clone()];
        if !self.notes.is_empty() {
            parts.push(self.notes.join("\n"));
        }
        let mut told = Vec::new();
        for NamedPlan { name, plan } in &self.models {
            let mut plan = plan.clone();
            plan.notes.retain(|note| !told.contains(note));
            told.extend_from_slice(&plan.notes);
            parts.push(format!("{name}: {}", render::plan(&plan)));
        }
        parts.join("\n\n")
    }
}

/// Gives each instance a port in place of llama-swap's macro, so that the commands can run as they
/// are printed.
fn assign_ports(entries: &mut [Entry]) {
    let mut port = FIRST_PORT;
    for Entry { request, .. } in entries {
        let args = &mut request.extra_args;
        args.retain(|arg| arg != "--port" && arg != PORT_MACRO);
        request.first_port = Some(port);
        port = port.saturating_add(request.instances);
    }
}
