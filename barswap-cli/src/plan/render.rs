//! Prints a plan for a person to read.

use std::collections::BTreeSet;

use barswap_plan::settings::{SplitMode, on_off};
use barswap_plan::{AtOnce, Instance, Part, Plan};
use barswap_protocol::size::{MIB, Size};
use barswap_protocol::text::{counted, joined, named};
use itertools::Itertools;

use crate::output::table;

pub fn plan(plan: &Plan) -> String {
    let model = &plan.model;
    let first = &plan.first;
    let mut parts = vec![format!(
        "{}\n\n{} ({}, {}, {}) on {}\n{}",
        plan.verdict,
        model.name,
        model.architecture,
        counted(model.layers, "layer"),
        Size(model.weights_bytes),
        plan.rig,
        summary(first),
    )];
    let distinct = plan.instances.iter().unique_by(|instance| sizes(instance));
    for (number, instance) in distinct.enumerate() {
        if number > 0 {
            parts.push(summary(instance));
        }
        parts.extend([memory(instance), estimates(instance)]);
    }
    let counts = plan.at_once.map(at_once);
    parts.push(joined(counts.iter().chain(&plan.notes), "\n"));
    parts.extend(plan.advice_without_paging());
    if plan.refusal.is_some() {
        parts.push("Once what the first line says is done:".to_owned());
    }
    parts.push(if plan.has_commands() {
        commands(plan)
    } else {
        plan.advice()
    });
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

fn commands(plan: &Plan) -> String {
    let workers = plan.instances.iter().flat_map(|instance| &instance.workers);
    let mut lines: Vec<_> = workers
        .map(|worker| format!("# On host {}:\n{}", worker.host, worker.command))
        .collect();
    if !lines.is_empty() {
        lines.push("# Then on host 0:".to_owned());
    }
    for instance in &plan.instances {
        lines.extend(instance.command.clone());
    }
    lines.join("\n")
}

/// Returns the used and the whole bytes of each die. Instances that agree in these are shown once.
fn sizes(instance: &Instance) -> Vec<(u64, u64)> {
    instance
        .dies
        .iter()
        .map(|die| (die.part.total_bytes(), die.memory_bytes))
        .collect()
}

fn summary(instance: &Instance) -> String {
    let dies = &instance.dies;
    let settings = &instance.settings;
    let cards: BTreeSet<_> = dies.iter().map(|die| die.card).collect();
    let overflow = match instance.host.layers {
        0 => String::new(),
        layers => format!(", and {} in host RAM", counted(layers, "layer")),
    };
    format!(
        "{} of {}{overflow}: context {}, batch {}, flash attention {}.",
        counted(dies.len(), "die"),
        named("card", cards),
        settings.context,
        settings.ubatch,
        on_off(settings.flash_attention),
    )
}

fn memory(instance: &Instance) -> String {
    let mut rows = Vec::new();
    for die in &instance.dies {
        let card = match die.host {
            0 => die.card.to_string(),
            host => format!("{} (host {host})", die.card),
        };
        let used = die.part.total_bytes() + die.margin_bytes;
        let spare = die.memory_bytes.saturating_sub(used);
        let mut row = memory_row(die.index.to_string(), card, &die.part);
        row.extend([mib(die.margin_bytes), (spare / MIB).to_string()]);
        rows.push(row);
    }
    rows.push(memory_row("host".to_owned(), String::new(), &instance.host));
    let heading = [
        "DIE",
        "CARD",
        "LAYERS",
        "WEIGHTS",
        "KV",
        "COMPUTE",
        "MARGIN",
        "SPARE (MiB)",
    ];
    table(&heading, rows)
}

fn memory_row(place: String, card: String, part: &Part) -> Vec<String> {
    let first = part.first_layer;
    let mut layers = match part.layers {
        0 => Vec::new(),
        1 => vec![first.to_string()],
        count => vec![format!("{first}-{}", first + count - 1)],
    };
    if part.output {
        layers.push("output".to_owned());
    }
    let mut row = vec![place, card, layers.join(", ")];
    row.extend([part.weights_bytes, part.kv_bytes, part.compute_bytes].map(mib));
    row
}

fn mib(bytes: u64) -> String {
    bytes.div_ceil(MIB).to_string()
}

fn estimates(instance: &Instance) -> String {
    let both = [
        (SplitMode::Layer, &instance.estimates.layer),
        (SplitMode::Tensor, &instance.estimates.tensor),
    ];
    let tally = |count: usize, seconds: f64| match count {
        0 => "none".to_owned(),
        _ => format!("{count}, ~{:.1} ms", seconds * 1e3),
    };
    let mut rows = Vec::new();
    for (mode, estimate) in both {
        let Some(estimate) = estimate else { continue };
        rows.push(vec![
            format!("{mode} split"),
            format!("~{:.0} s", estimate.load_s.ceil()),
            format!("~{:.1} tok/s", estimate.decode_tokens_per_s),
            format!("~{:.0} tok/s", estimate.prefill_tokens_per_s),
            tally(estimate.swaps, estimate.swap_s),
            match mode {
                SplitMode::Layer => tally(estimate.hops, estimate.hop_s),
                SplitMode::Tensor => String::new(),
            },
        ]);
    }
    let heading = [
        "ESTIMATES",
        "LOAD",
        "DECODE",
        "PREFILL",
        "SWAPS A TOKEN",
        "HOPS A TOKEN",
    ];
    let mut text = table(&heading, rows);
    if let Some(estimate) = instance.estimate()
        && !estimate.notes.is_empty()
    {
        text += &format!("\nIn these, {}.", estimate.notes.join("; "));
    }
    if instance.dies.len() > 1 {
        text += &format!("\nUse the {} split. {}", instance.split, instance.reason);
    }
    text
}

fn at_once(counts: AtOnce) -> String {
    let mut text = format!(
        "The free dies have memory for {}. This machine runs {} at once",
        counted(counts.fit, "such instance"),
        counts.exclusive
    );
    if counts.shared > counts.exclusive {
        text += &format!(", or {} with paging", counts.shared);
    }
    text + "."
}
