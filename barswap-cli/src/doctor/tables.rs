//! The GPUs, and the checks.

use barswap_doctor::diagnosis::{Diagnosis, Verdict};
use barswap_doctor::gpus::{Gpu, GpuBar, Kind};
use barswap_protocol::size::Size;
use barswap_protocol::text::{joined, printable};

use crate::output::table;
use crate::status::grouped;

/// Returns the table of GPUs. Those that differ only in their addresses share a row.
pub fn gpus(diagnosis: &Diagnosis) -> Option<String> {
    let likeness = |gpu: &Gpu| (gpu.name.clone(), bars(gpu, false));
    let groups = grouped(diagnosis.gpus.iter().map(|gpu| (likeness(gpu), gpu)));
    let row = |(_, group): &(_, Vec<&Gpu>)| {
        let first = group[0];
        let name = printable(&first.name);
        let dies = group.iter().filter(|gpu| gpu.kind != Kind::BuiltIn);
        let addresses = match group[..] {
            [first, _, _, _, .., last] => format!("{}\n...\n{}", first.address, last.address),
            _ => joined(group.iter().map(|gpu| gpu.address), "\n"),
        };
        vec![
            spans(dies.clone().map(|gpu| gpu.die.0)),
            spans(dies.map(|gpu| gpu.card.0)),
            addresses,
            if group.len() > 1 {
                format!("{} x {name}", group.len())
            } else {
                name
            },
            bars(first, group.len() == 1),
        ]
    };
    let heading = ["DIE", "CARD", "PCI ADDRESS", "GPU", "BARS"];
    (!groups.is_empty()).then(|| table(&heading, groups.iter().map(row)))
}

/// Returns numbers in runs, such as `0, 2-5`. Unlike in `status`, two numbers make a run, as a
/// card's two dies do.
fn spans(numbers: impl Iterator<Item = usize>) -> String {
    let numbers: Vec<_> = numbers.collect();
    let runs = numbers
        .chunk_by(|a, b| (*a..=a + 1).contains(b))
        .map(|run| match run {
            [first, .., last] if first != last => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    joined(runs, ", ")
}

fn bars(gpu: &Gpu, with_addresses: bool) -> String {
    let bar = |bar: &GpuBar| {
        let device = bar.id.device;
        let function = if device == gpu.address {
            String::new()
        } else {
            format!(" of .{}", device.function)
        };
        let size = joined(bar.size.map(|size| format!(" {}", Size(size))), "");
        let place = match bar.base {
            None => "NOT PLACED".to_owned(),
            Some(base) if with_addresses => format!("at {base:#x}"),
            Some(_) => "placed".to_owned(),
        };
        format!("BAR{}{function}{size} {place}", bar.id.index)
    };
    let mut bars: Vec<_> = gpu.bars.iter().map(bar).collect();
    match gpu.assigned {
        None => bars.push("its big BAR is not in the report".to_owned()),
        Some(false) if gpu.bars.iter().all(|bar| bar.base.is_some()) => {
            bars.push("its big BAR is NOT PLACED".to_owned())
        }
        Some(_) => {}
    }
    bars.join("\n")
}

/// Returns the table of checks. What is unknown matters only to someone who will use barswap.
pub fn checks(diagnosis: &Diagnosis) -> Option<String> {
    let wants_barswap = diagnosis
        .remedies
        .iter()
        .any(|remedy| ["barswap", "shrink"].contains(&remedy.kind));
    let rows = diagnosis.checks.iter().filter_map(|check| {
        let verdict = match check.verdict {
            Verdict::Ok => "ok",
            Verdict::Note => "note",
            Verdict::Warning => "WARNING",
            Verdict::Unknown if wants_barswap => "unknown",
            Verdict::Unknown => return None,
        };
        Some(vec![
            check.check.to_owned(),
            verdict.to_owned(),
            check.text.clone(),
        ])
    });
    let rows: Vec<_> = rows.collect();
    (!rows.is_empty()).then(|| table(&["CHECK", "RESULT", ""], rows))
}
