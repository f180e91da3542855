//! A status in Prometheus's text format.
//!
//! A label's value is a word from this file or the number of a die. So clients add no series
//! without bound, and nobody else's text needs escaping.

use barswap_protocol::{LeaseStatus, SlotStatus, Stage, Status};

use crate::status::lease_on;

pub fn render(status: Option<&Status>) -> String {
    let up = gauge("up", "Whether barswapd answered.", status.is_some().into());
    let Some(status) = status else { return up };
    let counters = status.counters;
    let paging = status
        .paging
        .as_ref()
        .map(|paging| paging.counters)
        .unwrap_or_default();

    let routed = status.dies().filter(|die| die.slot.is_some()).count();
    let leased = status
        .dies()
        .filter(|die| lease_on(status, die.index).is_some())
        .count();
    let unavailable = status
        .dies()
        .filter(|die| die.unavailable.is_some())
        .count();
    let paged = status.dies().filter(|die| die.paged_in.is_some()).count();
    let slots = status.slots.iter().map(|slot| slot_state(status, slot));
    let leases = status.leases.iter().map(lease_state);
    [
        up,
        gauge(
            "simulated",
            "Whether the machine is the simulator.",
            status.simulated.into(),
        ),
        gauge(
            "module_loaded",
            "Whether the kernel module is loaded.",
            status.module.into(),
        ),
        counter("swaps", "Times that dies were routed.", counters.swaps),
        counter(
            "config_writes",
            "Writes to PCI config space.",
            counters.config_writes,
        ),
        counter("grants", "Leases granted.", counters.grants),
        counter(
            "repairs",
            "Times that a bridge was found reset or rewritten.",
            counters.repairs,
        ),
        gauge("cards", "Cards found.", status.cards.len()),
        gauge("dies", "Dies found.", status.dies().count()),
        gauge("dies_routed", "Dies that the CPU can reach.", routed),
        gauge("dies_leased", "Dies in a lease.", leased),
        gauge("dies_unavailable", "Dies that cannot be used.", unavailable),
        gauge(
            "dead_ranges",
            "Ranges of addresses in which no die works.",
            status.dead.len(),
        ),
        gauge(
            "max_live_dies",
            "The most dies that can be live at once.",
            status.capacity.live_dies,
        ),
        by_state("slots", "Slots, by state.", &SLOT_STATES, slots),
        by_state("leases", "Leases, by state.", &LEASE_STATES, leases),
        gauge(
            "queue_length",
            "Requests that are waiting.",
            status.queue.len(),
        ),
        each_die(status),
        gauge("dies_paged", "Dies that are paged.", paged),
        counter(
            "paging_borrows",
            "Times that a die was routed for one access by the kernel.",
            paging.borrows,
        ),
        counter(
            "paging_failures",
            "Times that paging could not set a bridge.",
            paging.failures,
        ),
        counter(
            "paging_refusals",
            "Mappings and accesses that paging refused.",
            paging.refusals,
        ),
    ]
    .concat()
}

const SLOT_STATES: [&str; 5] = ["free", "flank", "idle", "leased", "quarantined"];

fn slot_state(status: &Status, slot: &SlotStatus) -> &'static str {
    match slot.die.map(|die| lease_on(status, die)) {
        None if slot.companion_of.is_some() => "flank",
        None => "free",
        Some(None) => "idle",
        Some(Some(lease)) if lease.quarantine.is_some() => "quarantined",
        Some(Some(_)) => "leased",
    }
}

const LEASE_STATES: [&str; 4] = ["starting", "active", "ending", "quarantined"];

fn lease_state(lease: &LeaseStatus) -> &'static str {
    match lease.stage {
        _ if lease.quarantine.is_some() => "quarantined",
        Stage::Starting => "starting",
        Stage::Active => "active",
        Stage::Ending => "ending",
    }
}

fn each_die(status: &Status) -> String {
    let mut text = heading("die_leased", "gauge", "Whether this die is in a lease.");
    for card in &status.cards {
        for die in &card.dies {
            let labels = format!(r#"card="{}",die="{}""#, card.index, die.index);
            let leased = u8::from(lease_on(status, die.index).is_some());
            text += &format!("barswap_die_leased{{{labels}}} {leased}\n");
        }
    }
    text
}

fn by_state(
    name: &str,
    help: &str,
    states: &[&str],
    found: impl Iterator<Item = &'static str> + Clone,
) -> String {
    let mut text = heading(name, "gauge", help);
    for &state in states {
        let count = found.clone().filter(|&own| own == state).count();
        text += &format!("barswap_{name}{{state=\"{state}\"}} {count}\n");
    }
    text
}

fn gauge(name: &str, help: &str, value: usize) -> String {
    format!("{}barswap_{name} {value}\n", heading(name, "gauge", help))
}

fn counter(name: &str, help: &str, value: u64) -> String {
    let name = format!("{name}_total");
    format!(
        "{}barswap_{name} {value}\n",
        heading(&name, "counter", help)
    )
}

fn heading(name: &str, kind: &str, help: &str) -> String {
    format!("# HELP barswap_{name} {help}\n# TYPE barswap_{name} {kind}\n")
}
