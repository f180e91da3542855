//! The sentences below the tables: what is wrong, and what limits the machine.

use barswap_protocol::text::{counted, joined, named, printable};
use barswap_protocol::{DieStatus, PagingStatus, Status};

use super::slots::has_swaps;
use super::spans::{grouped, spans};

pub fn all(status: &Status) -> impl Iterator<Item = String> {
    let dead = status.dead.iter().map(|dead| format!("{dead}."));
    let not_shrunk = once_each(status, "did not shrink", |die| die.not_shrunk.as_ref());
    dead.chain(not_shrunk)
        .chain(unavailable(status))
        .chain(quarantines(status))
        .chain(limits(status))
        .chain(paging(status))
        .chain(has_swaps(status).then(|| totals(status)))
}

pub fn unavailable(status: &Status) -> Vec<String> {
    once_each(status, "is unavailable", |die| die.unavailable.as_ref())
}

/// Returns one sentence for each reason, which names all the dies that have it.
fn once_each(
    status: &Status,
    trouble: &str,
    reason_of: impl Fn(&DieStatus) -> Option<&String>,
) -> Vec<String> {
    let reasons = status
        .dies()
        .filter_map(|die| Some((printable(reason_of(die)?), die)));
    let sentence = |(reason, dies): (String, Vec<&DieStatus>)| match dies[..] {
        [die] => format!("Die {} ({}) {trouble}: {reason}.", die.index, die.address),
        _ => {
            let numbers = spans(dies.iter().map(|die| die.index.0));
            format!("Each of dies {numbers} {trouble}: {reason}.")
        }
    };
    grouped(reasons).into_iter().map(sentence).collect()
}

pub fn quarantines(status: &Status) -> impl Iterator<Item = String> {
    status.leases.iter().filter_map(|lease| {
        if let Some(clearing) = lease.clearing {
            return Some(format!("Lease {} is {clearing}.", lease.lease));
        }
        let reason = printable(lease.quarantine.as_ref()?);
        Some(format!("Lease {} is in quarantine: {reason}.", lease.lease))
    })
}

pub fn totals(status: &Status) -> String {
    let counters = status.counters;
    format!(
        "Swaps: {}. Config writes: {}.",
        counters.swaps, counters.config_writes
    )
}

fn limits(status: &Status) -> Vec<String> {
    let capacity = &status.capacity;
    let live = counted(capacity.live_dies, "die");
    let mut lines = Vec::new();
    if status.cards.len() > 1 || has_swaps(status) {
        lines.push(format!(
            "{live} can be live at once: {}.",
            capacity.live_limit
        ));
        let could_page = status
            .dies()
            .any(|die| die.slots.len() > 1 || die.slot.is_none());
        if could_page && capacity.shared_cards == 0 {
            lines.push(format!(
                "No die is paged: {}.",
                printable(&capacity.shared_limit)
            ));
        }
    }
    let needy: Vec<_> = status
        .dies()
        .filter(|die| die.needs_module)
        .map(|die| die.index)
        .collect();
    if !needy.is_empty() && !status.module && !status.simulated {
        let are_all = status
            .dies()
            .all(|die| die.needs_module || die.driver.is_none());
        let which = if are_all {
            String::new()
        } else {
            format!(" on {}", named("die", needy))
        };
        lines.push(format!(
            "The barswap kernel module is not loaded, so only raw leases work{which}."
        ));
    }
    lines
}

fn paging(status: &Status) -> Vec<String> {
    let Some(PagingStatus { slots, counters }) = &status.paging else {
        return Vec::new();
    };
    let bases = slots.iter().map(|slot| format!("{:#x}", slot.base));
    let mut lines = vec![format!(
        "Paging goes through {}. Peer-to-peer is off.",
        joined(bases, ", ")
    )];
    if counters.failures > 0 {
        let times = counters.failures;
        lines.push(format!(
            "Paging has failed to set a bridge {times} times; `dmesg` names it."
        ));
    }
    lines
}
