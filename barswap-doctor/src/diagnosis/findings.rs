//! The verdict, and what the report shows, rules out and leaves open.

use barswap_core::machine::history::Complaint;
use barswap_core::machine::report::Missing;
use barswap_protocol::size::{GIB, Size};
use barswap_protocol::text::{counted, joined, printable};
use serde::Serialize;

use super::case::Case;
use super::demand::size_of;
use super::driver::DriverReason;
use super::shortfall::Exact;
use crate::gpus::{Gpu, Kind};

/// The most GPUs that are named, since a rig's GPUs all fail alike.
const MOST_NAMED: usize = 3;
/// The most memory BARs that a GPU has.
const MOST_BARS: usize = 3;

/// What a report shows, in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// The report shows that each GPU has its BARs.
    Healthy,
    /// barswapd routes each GPU that lacks its BARs.
    Served,
    /// barswapd has given a die its addresses, and the die does not work all the same.
    Unavailable,
    /// The driver does not start a GPU, and no BAR is shown to be at fault.
    DriverFails,
    /// The report shows that a GPU lacks a BAR.
    Failing,
    /// The report shows signs of that, and no proof.
    Suspect,
    /// The report shows too little.
    Unknown,
}

pub fn outcome(case: &Case) -> Outcome {
    let history = case.history;
    let is_shown = |gpu: &Gpu| {
        let is_listed =
            !case.facts.unlisted_bars.contains(&gpu.address) || gpu.bars.len() >= MOST_BARS;
        gpu.assigned.is_some() && (is_listed || case.is_lost(gpu))
    };
    // A list with no GPU in it may be the start of a longer one. Only a live report knows the
    // module.
    let has_subject = !case.gpus.is_empty() || case.facts.module.is_some();
    let is_whole = case.report.knows(Missing::Devices)
        && !(history.omits_devices || history.ends_early || history.has_cut_line);
    let is_clear = is_whole && has_subject && case.gpus.iter().all(is_shown);
    let is_refused = history.refused_prefetch.values().any(|&size| size >= GIB);
    let unclassified = case
        .machine
        .devices
        .iter()
        .filter(|device| device.class == 0);
    let mut bars = unclassified.flat_map(|device| &device.bars);
    if !case.lacking.is_empty()
        || history.nameless_failures > 0 && !is_clear
        || history.refused_by_hyper_v.is_some()
    {
        Outcome::Failing
    } else if !case.facts.unavailable.is_empty() {
        Outcome::Unavailable
    } else if case
        .driver_reasons
        .iter()
        .any(|reason| !reason.is_a_code() || are_placed(case))
    {
        Outcome::DriverFails
    } else if case.facts.served.is_some() {
        Outcome::Served
    } else if !case.suspects.is_empty() || !case.driver_reasons.is_empty() {
        Outcome::Suspect
    } else if is_clear {
        Outcome::Healthy
    } else if history.has_nameless_complaint || is_refused || bars.any(|bar| !bar.assigned) {
        Outcome::Suspect
    } else {
        Outcome::Unknown
    }
}

fn are_placed(case: &Case) -> bool {
    !case.gpus.is_empty() && case.gpus.iter().all(|gpu| gpu.assigned == Some(true))
}

pub fn verdict(case: &Case, outcome: Outcome) -> String {
    let lacking = case.lacking.len();
    let gpus = counted(case.gpus.len(), "GPU");

    let headline: &str = match outcome {
        Outcome::Failing if lacking == 0 => "A device that looks like a GPU lacks a BAR.",
        Outcome::Failing if case.gpus.len() == 1 => &format!("{}.", lack(case.lacking[0])),
        Outcome::Failing => &format!("A BAR is missing on {lacking} of {gpus}."),
        Outcome::Unavailable => {
            let dies = &case.facts.unavailable;
            let first = dies
                .first_key_value()
                .map(|(die, why)| format!("{die}: {}.", printable(why)));
            &format!(
                "Of {gpus}, {} cannot be used. {}",
                dies.len(),
                first.unwrap_or_default()
            )
        }
        Outcome::Served => "No GPU is left without addresses.",
        Outcome::DriverFails if case.driver_reasons.iter().all(DriverReason::is_a_code) => {
            "A GPU has its BARs and does not start. The likely causes are a missing power cable, \
             addresses at which nothing answers, and a failed card."
        }
        Outcome::DriverFails => "A GPU does not work, and the log says why.",
        Outcome::Suspect if !case.driver_reasons.is_empty() => {
            "A GPU does not start, and this report does not prove why. The likely causes are a \
             BAR with no address, a missing power cable, and a failed card."
        }
        Outcome::Suspect => "A BAR may be missing, but this report does not prove it.",
        Outcome::Healthy if case.gpus.is_empty() => "There is no GPU here.",
        Outcome::Healthy => &format!("Every GPU in this report has its BARs ({gpus})."),
        Outcome::Unknown if are_placed(case) => &format!(
            "No BAR is missing in this excerpt ({gpus}), but it cannot clear the whole machine."
        ),
        Outcome::Unknown if case.not_resized().next().is_some() => {
            "This excerpt shows no missing BAR."
        }
        Outcome::Unknown => "This report shows no missing BAR, but too little to rule one out.",
    };
    let mut text = headline.to_owned();
    if let Some(dies) = &case.facts.served {
        text += &format!(" barswapd is running, with {}", counted(dies.len(), "die"));
        if !case.facts.shrunk.is_empty() {
            text += &format!(", of which it has shrunk {}", case.facts.shrunk.len());
        }
        text += ". `barswap status` shows them.";
    }
    let dead = &case.machine.findings.dead;
    if !dead.is_empty() {
        let ranges = joined(dead.iter().map(|dead| dead.range), " and ");
        text += &format!(" barswap keeps off {ranges}, where no die works.");
    }
    for gpu in case
        .gpus
        .iter()
        .filter(|gpu| case.is_lost(gpu))
        .take(MOST_NAMED)
    {
        text += &format!(" {} has fallen off the bus.", gpu.address);
    }

    for Gpu { address, .. } in case.not_resized().take(MOST_NAMED) {
        text +=
            &format!(" Only a resize failed for {address}, which has its BARs at their old sizes.");
    }
    text
}

fn lack(gpu: &Gpu) -> String {
    let unplaced = gpu.bars.iter().filter(|bar| bar.base.is_none());
    let bars = unplaced.map(|bar| match bar.size {
        Some(size) => format!("BAR{} ({})", bar.id.index, Size(size)),
        None => format!("BAR{}", bar.id.index),
    });
    let bars = Some(joined(bars, ", ")).filter(|text| !text.is_empty());
    let name = match gpu.kind {
        Kind::Unknown => "like a GPU, by its BARs".to_owned(),
        _ => printable(&gpu.name),
    };
    format!(
        "{} ({name}) has no address for {}",
        gpu.address,
        bars.as_deref().unwrap_or("its big BAR")
    )
}

pub fn shows(case: &Case, has_cause: bool) -> Vec<String> {
    let mut found: Vec<_> = case
        .lacking
        .iter()
        .take(MOST_NAMED)
        .map(|gpu| lack(gpu))
        .collect();
    for (gpu, complaint) in case.history.complaints.iter().take(MOST_NAMED) {
        found.push(match complaint {
            Complaint::BarIsMissing => format!("the driver of {gpu} says that a BAR is missing"),
            Complaint::ProbeFailed => format!("the driver of {gpu} gave up"),
        });
    }
    // A cause names the window that matters, and others are short only because of that one.
    if has_cause {
        return found;
    }
    found.extend(
        case.shortfalls
            .iter()
            .take(MOST_NAMED)
            .map(ToString::to_string),
    );
    let high = Exact(size_of(&case.high_windows()));
    let demand = Exact(case.kernel_demand());
    if !case.lacking.is_empty() && (1..demand.0).contains(&high.0) {
        found.push(format!(
            "the root window above 4 GiB has {high}, where the kernel asks for {demand}"
        ));
    }
    found
}

pub fn rules_out(case: &Case, outcome: Outcome) -> Vec<String> {
    if !matches!(outcome, Outcome::Failing | Outcome::Suspect) {
        return Vec::new();
    }
    let is_physical = case.platform().is_some_and(|kind| !kind.is_guest());
    let is_board = case.platform() == Some(barswap_core::machine::platform::Kind::DeviceTree);
    let facts = [
        (
            case.has_high_space() && !is_board,
            "Above 4G Decoding being off: there is space above 4 GiB",
        ),
        (
            case.lacks_only_low_bars(),
            "a want of room for the big BAR: it has its place",
        ),
        (is_physical, "a hypervisor's setting: this is no guest"),
        (
            case.has_option("realloc"),
            "a want of pci=realloc: it is set",
        ),
        (case.has_option("nocrs"), "a want of pci=nocrs: it is set"),
    ];
    that_hold(&facts)
}

pub fn leaves_open(case: &Case, outcome: Outcome, has_cause: bool) -> Vec<String> {
    let history = case.history;
    if outcome == Outcome::DriverFails {
        return Vec::new();
    }
    let is_failing = outcome == Outcome::Failing;
    let mut open: Vec<_> = (case.suspects.iter().take(MOST_NAMED))
        .map(|gpu| format!("whether {} got its BARs in the end", gpu.address))
        .collect();
    let is_told = case
        .lacking
        .iter()
        .any(|gpu| history.complaints.contains_key(&gpu.address));
    // Only the log gives the size of a BAR that has no place.
    let is_by_log = case
        .bars()
        .any(|bar| bar.base.is_none() && bar.size.is_some());
    let facts = [
        (
            history.has_cut_line,
            "what some lines say: the paste is wrapped or cut at the right. Attach it as a file",
        ),
        (is_failing && !has_cause, "the cause"),
        (is_failing && case.lacking.is_empty(), "which device it is"),
        (history.omits_devices, "what other devices there are"),
        (
            history.ends_early && !is_failing,
            "what the kernel did after the log ends",
        ),
        (
            history.omits_devices && is_by_log && !is_told,
            "whether a later try of the kernel's placed it",
        ),
    ];
    open.extend(that_hold(&facts));
    open
}

fn that_hold(facts: &[(bool, &str)]) -> Vec<String> {
    facts
        .iter()
        .filter(|(holds, _)| *holds)
        .map(|&(_, text)| text.to_owned())
        .collect()
}
