//! `doctor`, for a person: the machine, its GPUs, the cause, and what to do.

use std::process::ExitCode;

use anyhow::Result;
use barswap_core::size::{GIB, MIB, Size};
use barswap_core::text::{counted, joined, printable};
use barswap_doctor::diagnosis::{Diagnosis, Region, Verdict, diagnose};
use barswap_doctor::gpus::{Gpu, GpuBar};

use crate::args::Source;
use crate::output::{Output, table};
use crate::source;

const PICTURE_WIDTH: u64 = 64;
const LABEL_WIDTH: usize = 14;

pub fn run(source: &Source, output: Output) -> Result<ExitCode> {
    let (report, config) = source::load(source)?;
    let diagnosis = diagnose(&report, &config)?;
    output.print(&diagnosis, || render(&diagnosis, source.from.is_empty()))?;
    Ok(if diagnosis.lacking > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn render(diagnosis: &Diagnosis, is_live: bool) -> String {
    let mut parts = vec![machine(diagnosis)];
    parts.extend(picture(diagnosis));
    if !diagnosis.gpus.is_empty() {
        let heading = ["DIE", "CARD", "PCI ADDRESS", "GPU", "BARS"];
        parts.push(table(&heading, diagnosis.gpus.iter().map(gpu_row)));
    }
    parts.push(finding(diagnosis));
    if diagnosis.lacking > 0 && !diagnosis.remedies.is_empty() {
        let remedies = (1..).zip(&diagnosis.remedies).map(|(number, remedy): (usize, _)| {
            let commands = remedy.commands.iter().map(|command| format!("\n     {command}"));
            format!("{number}. {}{}", remedy.text, joined(commands, ""))
        });
        parts.push(format!("What to do, least risky first:\n{}", joined(remedies, "\n")));
    }
    let checks = diagnosis.checks.iter().map(|check| {
        let verdict = match check.verdict {
            Verdict::Ok => "ok",
            Verdict::Note => "note",
            Verdict::Warning => "WARNING",
            Verdict::Unknown => "unknown",
        };
        vec![check.check.to_owned(), verdict.to_owned(), check.text.clone()]
    });
    parts.push(table(&["CHECK", "RESULT", ""], checks));
    if !diagnosis.missing.is_empty() {
        let title = if is_live {
            "What this could not see (`sudo barswap doctor` sees more):"
        } else {
            "The report lacks these. Add the output of each command:"
        };
        let gaps = diagnosis.missing.iter().map(|gap| format!("  {}: {}", gap.what, gap.command));
        parts.push(format!("{title}\n{}", joined(gaps, "\n")));
    }
    parts.join("\n\n")
}

fn machine(diagnosis: &Diagnosis) -> String {
    let bits = diagnosis.address_bits.map(|bits| format!("{bits} bits, {}", Size(limit(bits))));
    let ram = diagnosis.ram_top.map(|top| format!("{} ({top:#x})", Size(top)));
    let windows = diagnosis.root_windows.as_ref().map(|windows| {
        // Those in the first MiB are for VGA and option ROMs.
        let windows = windows.iter().filter(|window| window.base >= MIB);
        let lines = windows.map(|w| format!("{} at {:#x}", Size(w.size), w.base));
        joined(lines, &format!("\n{:LABEL_WIDTH$}", ""))
    });
    let lines = [("Addresses", bits), ("Top of RAM", ram), ("Root windows", windows)];
    let line = |(label, value): (&str, Option<String>)| {
        format!("{label:LABEL_WIDTH$}{}", value.as_deref().unwrap_or("unknown"))
    };
    joined(lines.map(line), "\n")
}

fn limit(address_bits: u8) -> u64 {
    1 << address_bits.min(62)
}

/// One row for each kind of thing, over the addresses that are in use.
fn picture(diagnosis: &Diagnosis) -> Option<String> {
    let limit = limit(diagnosis.address_bits?);
    let ram = diagnosis.ram_top.map(|size| vec![Region { base: 0, size }]);
    let bars = diagnosis.gpus.iter().flat_map(|gpu| &gpu.bars);
    let bars = bars.filter_map(|bar| Some(Region { base: bar.base?, size: bar.size? }));
    let rows = [
        ("RAM", ram),
        ("root windows", diagnosis.root_windows.clone()),
        ("GPU BARs", Some(bars.collect())),
        ("barswap slots", Some(diagnosis.slots.clone()).filter(|slots| !slots.is_empty())),
    ];
    // A wide CPU's whole range would squeeze all there is into the first column.
    let regions = rows.iter().flat_map(|(_, regions)| regions.iter().flatten());
    let used = regions.map(|region| region.base.saturating_add(region.size)).max().unwrap_or(0);
    let cell = used.max(64 * GIB).min(limit).max(4 * GIB).next_power_of_two() / PICTURE_WIDTH;
    let quarter = PICTURE_WIDTH / 4;
    let scale = (0..=4).map(|mark| format!("{:16}", Size(mark * quarter * cell).to_string()));
    let mut lines = vec![format!("{:LABEL_WIDTH$}{}", "", joined(scale, "").trim_end())];
    for (label, regions) in rows {
        let Some(regions) = regions else { continue };
        let cells = (0..PICTURE_WIDTH).map(|column| {
            let (start, end) = (column * cell, (column + 1) * cell);
            let inside = |r: &Region| {
                r.base.saturating_add(r.size).min(end).saturating_sub(r.base.max(start))
            };
            let starts_one = regions.iter().any(|region| region.base == start && start > 0);
            match regions.iter().map(inside).fold(0, u64::saturating_add) {
                0 => '·',
                filled if filled < cell => '▒',
                _ if starts_one => '▐',
                _ => '█',
            }
        });
        lines.push(format!("{label:LABEL_WIDTH$}{}", cells.collect::<String>()));
    }
    Some(lines.join("\n"))
}

fn gpu_row(gpu: &Gpu) -> Vec<String> {
    let bar = |bar: &GpuBar| {
        let device = bar.id.device;
        let function =
            if device == gpu.address { String::new() } else { format!(" of .{}", device.function) };
        let size = joined(bar.size.map(|size| format!(" {}", Size(size))), "");
        let place = bar.base.map_or("NOT PLACED".to_owned(), |base| format!("at {base:#x}"));
        format!("BAR{}{function}{size} {place}", bar.id.index)
    };
    let mut bars: Vec<_> = gpu.bars.iter().map(bar).collect();
    match gpu.assigned {
        None => bars.push("not in the report".to_owned()),
        Some(false) if gpu.bars.iter().all(|bar| bar.base.is_some()) => {
            bars.push("its big BAR is NOT PLACED".to_owned())
        }
        Some(_) => {}
    }
    let (die, card) = (gpu.die.to_string(), gpu.card.to_string());
    vec![die, card, gpu.address.to_string(), printable(&gpu.name), bars.join("\n")]
}

fn finding(diagnosis: &Diagnosis) -> String {
    if diagnosis.lacking == 0 {
        let unknown = "The report does not show whether any GPU lacks a BAR.";
        return diagnosis.remedies.first().map_or(unknown, |remedy| &remedy.text).to_owned();
    }
    let gpus = counted(diagnosis.gpus.len(), "GPU");
    let mut lines = vec![format!("A BAR is missing on {} of {gpus}.", diagnosis.lacking)];
    lines.extend(diagnosis.explanations.iter().map(|text| format!("Cause: {text}")));
    if diagnosis.causes.is_empty() {
        lines.push("Cause: not known from this report.".to_owned());
    }
    lines.push(match diagnosis.max_live_dies {
        Some(dies) => format!("With barswap, {} can be live at once.", counted(dies, "die")),
        None => "How many dies can be live depends on what the report lacks: see below.".to_owned(),
    });
    lines.join("\n")
}
