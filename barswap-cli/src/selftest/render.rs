//! The report, for people.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use barswap_protocol::text::{counted, joined, named, printable};

use super::report::{Health, Outcome, Report};
use crate::output::table;

pub fn render(report: &Report, saved_as: &Path) -> String {
    let kinds: BTreeSet<_> = report.checks.iter().map(|check| check.check).collect();
    let rows = kinds.iter().map(|&kind| {
        let count = |outcome| {
            let checks = report.checks.iter();
            checks
                .filter(|c| c.check == kind && c.outcome == outcome)
                .count()
                .to_string()
        };
        let counts = [Outcome::Passed, Outcome::Failed, Outcome::NotTested].map(count);
        [kind.to_string()].into_iter().chain(counts).collect()
    });
    let mut lines = vec![
        table(&["CHECK", "PASSED", "FAILED", "NOT TESTED"], rows),
        String::new(),
    ];
    lines.extend(remarks(report));
    lines.extend(ranges(report));
    if let Some(time) = &report.swap_time {
        let ms = |us: u128| format!("{}.{} ms", us / 1000, us % 1000 / 100);
        lines.push(format!(
            "Swap time{}: median {}, worst {}, over {}.",
            if time.simulated { " (simulated)" } else { "" },
            ms(time.median_us),
            ms(time.worst_us),
            counted(time.swaps, "swap"),
        ));
    }
    if !report.write {
        lines.push(
            "Reads alone cannot prove which die answered. --write can, and puts back what it \
             overwrites."
                .to_owned(),
        );
    }
    if !report.finished {
        lines.push("The test was interrupted.".to_owned());
    }
    lines.push(report.verdict.clone());
    lines.push(format!(
        "The report is in {}. Attach it to any bug.",
        saved_as.display()
    ));
    lines.join("\n")
}

/// Returns one line for all the checks of a kind that say the same.
fn remarks(report: &Report) -> impl Iterator<Item = String> {
    let mut groups: BTreeMap<_, (BTreeSet<_>, BTreeSet<_>)> = BTreeMap::new();
    for check in report
        .checks
        .iter()
        .filter(|check| !check.detail.is_empty())
    {
        let (dies, slots) = groups
            .entry((check.outcome, check.check, &check.detail))
            .or_default();
        dies.extend(check.dies.iter().copied());
        slots.extend(check.slot);
    }
    groups
        .into_iter()
        .map(|((outcome, kind, detail), (dies, slots))| {
            let dies = (!dies.is_empty()).then(|| named("die", dies));
            let slots = (!slots.is_empty()).then(|| named("slot", slots));
            let subject = [Some(kind.to_string()), dies, slots].into_iter().flatten();
            format!("{outcome}: {}: {detail}.", joined(subject, ", "))
        })
}

/// Returns one line for each dead range, and one for all the slots that have another verdict alike.
fn ranges(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    let mut others: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for range in &report.ranges {
        let span = format!("{:#x}-{:#x}", range.base, range.base + (range.size - 1));
        let detail = printable(&range.detail);
        match (range.verdict, range.slot) {
            (Health::Dead, None) => lines.push(format!("Dead: {span}: {detail}.")),
            (Health::Dead, Some(slot)) => lines.push(format!(
                "DEAD: slot {slot}: {detail}. Put avoid = [\"{span}\"] in the config, and \
                 restart barswapd."
            )),
            _ => others.entry(detail).or_default().extend(range.slot),
        }
    }
    for (detail, slots) in others {
        lines.push(match detail.as_str() {
            "" => format!("Good: {}.", named("slot", slots)),
            _ => format!("No verdict: {}: {detail}.", named("slot", slots)),
        });
    }
    lines
}
