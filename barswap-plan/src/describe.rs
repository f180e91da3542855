//! Turning placements into a plan: the figures for each die, the commands and the notes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use barswap_core::DieIndex;
use barswap_core::text::printable;

use crate::command::{self, CommandError, Launch};
use crate::model::Memory;
use crate::place::{self, Fitter, Placement};
use crate::plan::{DiePlan, Instance, ModelSummary, Part, Plan};
use crate::request::PORT_MACRO;
use crate::rig::Rig;
use crate::settings::SplitMode;

/// Stands for the file of a model that was given only by its size.
const NO_FILE: &str = "MODEL.gguf";
/// llama-server's default.
const FIRST_PORT: usize = 8080;

/// What all the instances that are planned together mean for each.
pub(crate) struct JointSettings {
    /// The dies of those that do not take turns.
    pub exclusive_dies: BTreeSet<DieIndex>,
    /// The bytes of each one's prompt cache.
    pub cache_ram: u64,
    pub notes: Vec<String>,
}

pub(crate) fn plan(
    rig: &Rig,
    launch: &Launch,
    joint: &JointSettings,
    mut fitter: Fitter,
    placements: Vec<Placement>,
) -> Result<Plan, CommandError> {
    let (model, request) = (fitter.model, fitter.request);
    let file = model.path().map_or(Ok(NO_FILE.into()), std::path::absolute);
    let file = file.map_err(CommandError::NoFolder)?;
    let file = file.to_str().ok_or(CommandError::PathNotUtf8)?;
    let warnings = model.warnings().iter().chain(rig.warnings());
    let mut notes: Vec<_> = warnings.map(|warning| format!("Warning: {warning}.")).collect();
    if model.path().is_none() {
        notes.push(format!("Put the model's path for {NO_FILE}."));
    }
    notes.extend(joint.notes.iter().cloned());
    let trained = model.trained_context();
    if (1..fitter.context() / request.sequences).contains(&trained) {
        notes.push(format!(
            "The model was trained on {trained} tokens, and llama-server gives a sequence no more."
        ));
    }
    let is_cut = |placement: &Placement| placement.dies.len() > 1 || placement.fit.on_host > 0;
    if model.shares_caches() && placements.iter().any(is_cut) {
        notes.push(
            "This model's later layers share an earlier one's cache, and llama.cpp may abort when \
             they are apart. A smaller --ctx or quantisation may keep it on one die."
                .to_owned(),
        );
    }
    let names_port = request.extra_args.iter().any(|arg| arg == "--port");
    if names_port && placements.len() > 1 && !request.extra_args.iter().any(|arg| arg == PORT_MACRO)
    {
        return Err(CommandError::SharedPort);
    }

    let mut instances = Vec::new();
    for (port, mut placement) in (FIRST_PORT..).zip(placements) {
        let (estimates, reason) = place::choose_split(rig, &mut fitter, &mut placement);
        let mut args = launch.args(rig, file, &placement, joint.cache_ram)?;
        if request.instances > 1 && !names_port {
            args.extend(["--port".to_owned(), port.to_string()]);
        }
        args.extend(request.extra_args.iter().cloned());
        let mut env = BTreeMap::new();
        match command::peer_to_peer(rig, &placement.dies) {
            Ok(true) => {
                env.insert("GGML_CUDA_P2P".to_owned(), "1".to_owned());
            }
            Err(why) if !notes.iter().any(|note| note == why) => notes.push(why.to_owned()),
            _ => {}
        }
        let obstacle = placement.obstacle.take().map(|obstacle| obstacle.reason);
        let shared = obstacle.is_none() && !joint.exclusive_dies.contains(&placement.dies[0]);
        let argv = match obstacle {
            None => [launch.run(rig, &placement.dies, shared), args.clone()].concat(),
            Some(_) => Vec::new(),
        };
        let command = obstacle.is_none().then(|| command::shell_line(&env, &argv)).transpose()?;
        let (dies, host) = parts(rig, &fitter, &placement);
        let (settings, split) = (placement.fit.settings, placement.fit.split);
        instances.push(Instance {
            dies,
            host,
            settings,
            split,
            reason,
            estimates,
            shared,
            env,
            args,
            argv,
            command,
            obstacle,
        });
    }
    Ok(Plan {
        model: ModelSummary {
            name: printable(model.name()),
            architecture: printable(model.architecture()),
            layers: model.blocks(),
            weights_bytes: model.weights(),
            exact: model.is_exact(),
        },
        rig: printable(rig.name()),
        first: instances.first().expect("a checked request has an instance").clone(),
        instances,
        at_once: None,
        remedies: Vec::new(),
        notes,
    })
}

fn parts(
    rig: &Rig,
    fitter: &Fitter,
    Placement { dies, fit, .. }: &Placement,
) -> (Vec<DiePlan>, Part) {
    let (footprint, blocks) = (fitter.footprint(&fit.settings), fitter.model.blocks());
    let part = |run: Range<usize>, memory: Memory| Part {
        first_layer: run.start,
        layers: run.end.min(blocks) - run.start,
        output: run.end > blocks,
        weights_bytes: memory.weights,
        kv_bytes: memory.kv,
        compute_bytes: memory.compute,
    };
    let on_die = |(&index, run): (&DieIndex, &Range<usize>)| {
        let (memory, margin_bytes) = match fit.split {
            SplitMode::Layer => (
                footprint.die(run.clone(), fit.on_host),
                fitter.margin(footprint, dies.len(), fit.on_host, run.start),
            ),
            SplitMode::Tensor => (footprint.tensor_share(dies.len()), fitter.request.margin),
        };
        DiePlan {
            index,
            card: rig.dies()[index.0].card,
            part: part(run.clone(), memory),
            margin_bytes,
            memory_bytes: rig.dies()[index.0].gpu.memory,
        }
    };
    let host = part(0..fit.on_host, footprint.host(fit.on_host));
    (dies.iter().zip(&fit.runs).map(on_die).collect(), host)
}
