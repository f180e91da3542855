//! Turns placements into a plan: the figures for each die, the commands and the notes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use barswap_protocol::DieIndex;
use barswap_protocol::text::{counted, printable};
use itertools::Itertools;

use crate::command::{self, CommandError, Launch, Ports};
use crate::model::Memory;
use crate::place::{self, Fitter, Placed, Placement};
use crate::plan::{DiePlan, Instance, ModelSummary, Part, Plan};
use crate::request::{FIRST_PORT, PORT_MACRO};
use crate::rig::Rig;
use crate::settings::SplitMode;

/// The file name that is shown for a model that was given only by its size.
const NO_FILE: &str = "MODEL.gguf";
const ON_OTHER_HOSTS: &str = "Put each host's address for HOST1 and so on. RPC has no \
    authentication, so use a private network or an ssh tunnel.";

/// What follows for each instance from all those that are planned together.
pub(crate) struct JointSettings {
    /// The bytes of each instance's prompt cache.
    pub cache_ram: u64,
    pub notes: Vec<String>,
}

pub(crate) fn plan(
    rig: &Rig,
    launch: &Launch,
    joint: &JointSettings,
    placed: Placed,
) -> Result<Plan, CommandError> {
    let Placed {
        mut fitter,
        placements,
        ..
    } = placed;
    let model = fitter.model;
    let request = fitter.request;
    let file = model.path().map_or(Ok(NO_FILE.into()), std::path::absolute);
    let file = file.map_err(CommandError::NoFolder)?;
    let file = file.to_str().ok_or(CommandError::PathNotUtf8)?;
    let warnings = model.warnings.iter().chain(&model.omission);
    let warnings = warnings.chain(rig.warnings());
    let mut notes: Vec<_> = warnings
        .map(|warning| format!("Warning: {warning}."))
        .collect();
    if model.path().is_none() {
        notes.push(format!("Put the model's path for {NO_FILE}."));
    }
    notes.extend(joint.notes.iter().cloned());
    let trained = model.trained_context;
    if (1..fitter.settings.context / request.sequences).contains(&trained) {
        notes.push(format!(
            "The model was trained on {trained} tokens, and llama-server gives a sequence no more."
        ));
    }
    let is_cut = |placement: &Placement| placement.dies.len() > 1 || placement.fit.on_host > 0;
    if model.shape.shares_caches() && placements.iter().any(is_cut) {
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
    let mut rpc_ports = Ports::new();
    let mut remarks = Vec::new();
    let first_port = request.first_port.unwrap_or(FIRST_PORT);
    let needs_ports = request.instances > 1 || request.first_port.is_some();
    for (port, mut placement) in (first_port..).zip(placements) {
        let (estimates, reason) = place::choose_split(&mut fitter, &mut placement);
        if let (SplitMode::Tensor, Some(need)) = (placement.fit.split, fitter.tensor_doubt) {
            remarks.push(format!("Warning: {need}. --server-help checks yours."));
        }
        let shared = placement.dies.iter().any(|die| rig.is_paged(*die));
        let rpc_servers = launch.rpc_servers(rig, &placement, &mut rpc_ports);
        let workers = launch.workers(rig, &rpc_servers)?;
        if !workers.is_empty() {
            remarks.push(ON_OTHER_HOSTS.to_owned());
        }
        let mut extra = request.extra_args.clone();
        if request.assigns_ports && needs_ports && !names_port {
            extra.splice(..0, ["--port".to_owned(), port.to_string()]);
        }
        let mut args = launch.args(rig, file, &placement, &rpc_servers, joint.cache_ram)?;
        request.check_outside(&launch.settings, &args)?;
        args.extend_from_slice(&extra);
        let own = placement.own_dies(rig);
        let mut env = BTreeMap::new();
        match command::peer_to_peer(rig, &own) {
            Ok(variables) => env = variables,
            Err(reason) => remarks.push(reason.to_owned()),
        }
        let engine = launch.engine(rig, &own, args.clone());
        let (argv, command) = if placement.obstacle.is_some() {
            (Vec::new(), None)
        } else if rpc_servers.is_empty() {
            let argv = engine.argv(&[]);
            let line = command::shell_line(&env, &argv)?;
            (argv, Some(line))
        } else {
            env.extend(command::client_environment(!own.is_empty()));
            let argv = launch.serve(rig, file, request, &placement, &rpc_servers, &extra);
            let line = command::shell_line(&BTreeMap::new(), &argv)?;
            (argv, Some(line))
        };
        let (dies, host) = parts(rig, &fitter, &placement);

        instances.push(Instance {
            dies,
            host,
            settings: placement.fit.settings,
            split: placement.fit.split,
            reason,
            estimates,
            shared,
            env,
            args,
            argv,
            command,
            obstacle: placement.obstacle,
            engine,
            rpc_servers,
            workers,
        });
    }
    // Several instances may give rise to the same remark.
    notes.extend(remarks.into_iter().unique());
    notes.extend(placed.notes);
    Ok(Plan {
        verdict: verdict(&instances),
        refusal: None,
        runs: instances.iter().all(|instance| instance.obstacle.is_none()),
        model: ModelSummary {
            name: printable(&model.name),
            architecture: printable(&model.architecture),
            layers: model.blocks(),
            weights_bytes: model.weights(),
            exact: model.is_exact(),
        },
        rig: printable(rig.name()),
        first: instances
            .first()
            .expect("a checked request has an instance")
            .clone(),
        instances,
        at_once: None,
        remedies: placed.remedies,
        without_sharing: Vec::new(),
        set: 0,
        notes,
    })
}

fn verdict(instances: &[Instance]) -> String {
    if let Some(obstacle) = instances
        .iter()
        .find_map(|instance| instance.obstacle.as_ref())
    {
        return format!("It cannot run: {obstacle}.");
    }
    let dies = || instances.iter().flat_map(|instance| &instance.dies);
    let count = counted(dies().count(), "die");
    let mut text = match instances.len() {
        1 => format!("It runs on {count}"),
        times => format!("It runs {times} times on {count}"),
    };
    let hosts: BTreeSet<_> = dies().map(|die| die.host).collect();
    if hosts.len() > 1 {
        text += &format!(" of {} hosts", hosts.len());
    }
    if instances
        .iter()
        .any(|instance| !instance.rpc_servers.is_empty())
    {
        text += ", through llama.cpp's RPC backend";
    }
    let on_host = instances.iter().map(|instance| instance.host.layers).max();
    if let Some(layers @ 1..) = on_host {
        text += &format!(", slowly, with {} in host RAM", counted(layers, "layer"));
    }
    if let Some(layers @ 1..) = instances.first().map(|first| first.settings.n_cpu_moe) {
        text += &format!(
            ", with the experts of {} in host RAM",
            counted(layers, "layer")
        );
    }
    if instances.iter().any(|instance| instance.shared) {
        text += ", with paging";
    }
    text + "."
}

fn parts(rig: &Rig, fitter: &Fitter, placement: &Placement) -> (Vec<DiePlan>, Part) {
    let Placement { dies, fit, .. } = placement;
    let footprint = fitter.footprint(&fit.settings);
    let blocks = fitter.model.blocks();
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
            card: rig.die(index).card,
            host: rig.die(index).host,
            part: part(run.clone(), memory),
            margin_bytes,
            memory_bytes: rig.die(index).gpu.memory,
        }
    };
    let output = fit.leaves_output(fitter.units());
    let host = Part {
        output,
        ..part(0..fit.on_host, fitter.host(fit))
    };
    (dies.iter().zip(&fit.runs).map(on_die).collect(), host)
}
