//! One sample, as text of a given size or as JSON.

use barswap_protocol::Status;
use barswap_protocol::text::{counted, joined, printable};
use console::truncate_str;
use humantime::{format_rfc3339_millis, format_rfc3339_seconds};
use serde_json::{Value, json};
use textwrap::{Options, WordSplitter};

use super::samples::Sample;
use crate::status;

pub fn json(sample: &Sample) -> Value {
    let mut fields = match &sample.status {
        Ok(status) => json!(status),
        Err(error) => json!({ "error": "Failed", "message": error.to_string() }),
    };
    fields["time"] = json!(format_rfc3339_millis(sample.time).to_string());
    fields["up"] = json!(sample.status.is_ok());
    fields["restarts"] = json!(sample.restarts);
    fields["swaps_per_second"] = json!(sample.swaps_per_second);
    fields
}

/// Renders a sample for a pipe, which has room for everything.
pub fn whole(sample: &Sample) -> String {
    let body = match &sample.status {
        Ok(status) => full_view(sample, status, status::COLUMNS),
        Err(error) => printable(&error.to_string()),
    };
    format!("{}\n{body}", format_rfc3339_seconds(sample.time))
}

/// Renders a sample in at most `rows` lines, none wider than `columns`.
pub fn fitted(sample: &Sample, columns: usize, rows: usize) -> Vec<String> {
    let text = match &sample.status {
        Ok(status) => Some(full_view(sample, status, columns))
            .filter(|text| text.lines().count() < rows)
            .unwrap_or_else(|| compact_view(sample, status, columns, rows)),
        Err(error) => wrapped(&printable(&error.to_string()), columns),
    };
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    lines.push(format!("{}  q quits", format_rfc3339_seconds(sample.time)));
    lines
        .iter()
        .take(rows)
        .map(|line| truncate_str(line, columns, "…").into_owned())
        .collect()
}

fn full_view(sample: &Sample, status: &Status, columns: usize) -> String {
    let heading = joined(
        [summary(sample, status)]
            .into_iter()
            .chain(notes(sample, status)),
        "\n",
    );
    let parts = [heading, status::slot_map(status, columns)];
    let lists = [
        Some(status::cards(status)),
        status::leases(status, columns),
        status::queue(status),
    ];
    joined(parts.into_iter().chain(lists.into_iter().flatten()), "\n\n")
}

/// Renders a sample for a small terminal. The lists share the rows that there are, so that a long
/// one does not hide the others.
fn compact_view(sample: &Sample, status: &Status, columns: usize, rows: usize) -> String {
    let heading = [Some(summary(sample, status)), status::slot_line(status)];
    let heading: Vec<_> = heading.into_iter().flatten().collect();
    let notes = joined(notes(sample, status), "\n");
    let lists = [
        Some(notes),
        status::leases(status, columns),
        status::queue(status),
    ];
    let lists: Vec<Vec<_>> = lists
        .iter()
        .flatten()
        .map(|list| list.lines().collect())
        .collect();
    let room = rows.saturating_sub(heading.len());
    let fits = |&cap: &usize| lists.iter().map(|list| list.len().min(cap)).sum::<usize>() <= room;
    let cap = (1..=room).rev().find(fits).unwrap_or(1);
    let shown = lists.iter().flat_map(|list| {
        let mut lines: Vec<_> = list.iter().take(cap).map(|&line| line.to_owned()).collect();
        if list.len() > cap {
            lines[cap - 1] = format!("… and {} more", list.len() - cap + 1);
        }
        lines
    });
    joined(heading.into_iter().chain(shown), "\n")
}

fn summary(sample: &Sample, status: &Status) -> String {
    let rate = sample
        .swaps_per_second
        .map_or("?".to_owned(), |rate| format!("{rate:.1}"));
    let leases = counted(status.leases.len(), "lease");
    let waiting = status.queue.len();
    if !status::has_swaps(status) {
        return format!("{leases}, {waiting} waiting.");
    }
    format!(
        "{rate} swaps/s, {leases}, {waiting} waiting. {}",
        status::totals(status)
    )
}

fn notes(sample: &Sample, status: &Status) -> Vec<String> {
    let mut notes = Vec::new();
    if status.simulated {
        notes.push(status::SIMULATED.to_owned());
    }
    let restarts = sample.restarts;
    if restarts > 0 {
        notes.push(format!(
            "Restarts of barswapd: {restarts}. The counters start again at each."
        ));
    }
    notes.extend(status::quarantines(status));
    notes.extend(status::unavailable(status));
    notes
}

/// Wraps an error's text. It ends with what to do, so it is not cut off like a table's row.
fn wrapped(text: &str, columns: usize) -> String {
    // Words stay whole, since they may be paths or commands to copy.
    let options = Options::new(columns).break_words(false);
    textwrap::fill(text, options.word_splitter(WordSplitter::NoHyphenation))
}
