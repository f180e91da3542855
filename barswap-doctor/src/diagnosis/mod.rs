//! From a report to its causes, its remedies, and what it leaves open.

mod advice;
mod case;
mod checks;
mod demand;
mod driver;
mod evidence;
mod findings;
mod potential;
mod remedies;
mod rules;
mod shortfall;

use barswap_core::config::Config;
use barswap_core::machine::report::{Missing, Report};
use barswap_protocol::Range;
use serde::Serialize;

pub use self::advice::Remedy;
use self::case::Case;
pub use self::checks::{Check, Verdict};
use self::demand::is_big;
pub use self::driver::DriverReason;
pub use self::findings::Outcome;
pub use self::rules::Cause;
use crate::gap::{Gap, REPORT_COMMAND};
use crate::gpus::{Gpu, gpus};

/// The most GPUs in a report. It is more than PCI has buses for, once each has a bridge.
const MAX_GPUS: usize = 128;

/// The error for a report that lists more GPUs than one machine can have.
#[derive(Debug, thiserror::Error)]
#[error("the report lists {0} GPUs, and the limit is {MAX_GPUS}; is it of one machine?")]
pub struct TooManyGpus(usize);

/// All that `doctor` concludes from a report. `None` means that the report does not say.
#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    /// The outcome in a word.
    pub outcome: Outcome,
    /// The outcome in a sentence or two.
    pub verdict: String,
    /// What the report proves, as clauses.
    pub shows: Vec<String>,
    /// The usual suspects that it clears.
    pub rules_out: Vec<String>,
    /// What it does not settle.
    pub leaves_open: Vec<String>,
    /// The command that would give the outcome and its cause, where this report does not.
    pub settling_command: Option<&'static str>,
    /// The width of the CPU's physical addresses.
    pub address_bits: Option<u8>,
    /// The first address above RAM.
    pub ram_top: Option<u64>,
    /// The addresses that firmware declares for PCI.
    pub root_windows: Option<Vec<Region>>,
    /// The GPUs, in PCI order.
    pub gpus: Vec<Gpu>,
    /// How many GPUs lack a BAR for want of space.
    pub lacking: usize,
    /// The causes that the report proves.
    pub causes: Vec<Cause>,
    /// A sentence for each cause.
    pub explanations: Vec<String>,
    /// What NVIDIA's driver itself says is wrong.
    pub driver_reasons: Vec<DriverReason>,
    /// The most big-BAR dies that barswap could route at once with their companions, undeclared
    /// space allowed.
    pub max_live_dies: Option<usize>,
    /// The slots that barswap would use for that.
    pub slots: Vec<Region>,
    /// The remedies, in the order to try them. With no cause, they are only the likely ones.
    pub remedies: Vec<Remedy>,
    /// What else could get in the way.
    pub checks: Vec<Check>,
    /// What the report leaves out.
    pub missing: Vec<Gap>,
}

/// A range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Region {
    /// Its first address.
    pub base: u64,
    /// Its size in bytes.
    pub size: u64,
}

impl From<Range> for Region {
    fn from(range: Range) -> Self {
        Self {
            base: range.start(),
            size: range.size(),
        }
    }
}

/// Works out why the report's GPUs lack BARs, and what would help.
///
/// # Errors
/// Fails if the report has more GPUs than one machine can.
pub fn diagnose(report: &Report, config: &Config) -> Result<Diagnosis, TooManyGpus> {
    let gpus = gpus(report, config);
    if gpus.len() > MAX_GPUS {
        return Err(TooManyGpus(gpus.len()));
    }
    let case = Case::new(report, config, &gpus);
    let outcome = findings::outcome(&case);

    let is_settled = |gpu: &Gpu| {
        let is_sized = gpu.big_bar.is_some() || !gpu.bars.iter().any(|bar| bar.goes_high);
        is_sized && gpu.assigned.is_some() && (!gpu.lacks_a_bar() || case.is_lost(gpu))
    };
    let max_live_dies = match &case.potential {
        _ if report.facts.history.omits_devices || !report.knows(Missing::Devices) => None,
        Some(potential) => potential.max_live_dies,
        // Where every die has its BARs they are all live, and barswap only hands out leases.
        None => gpus
            .iter()
            .all(is_settled)
            .then(|| gpus.iter().filter(|gpu| is_big(gpu) || gpu.shrunk).count()),
    };
    let whole_bar = remedies::whole_bar::remedies(&case);
    let (causes, remedies) = match outcome {
        Outcome::Failing | Outcome::Suspect => rules::apply(&case, outcome == Outcome::Failing),
        Outcome::Healthy | Outcome::Unknown if !whole_bar.is_empty() => (Vec::new(), whole_bar),
        Outcome::Healthy if gpus.iter().any(|gpu| gpu.shrunk) => {
            let text = "They have them because their big BARs were shrunk. That lasts until the \
                 next boot, so keep barswap, or whatever else shrank them.";
            (
                Vec::new(),
                vec![advice::remedy("keep-shrinking", text, Vec::new())],
            )
        }
        Outcome::Healthy => {
            let text = if gpus.len() == 1 && report.facts.history.lists_one_device {
                "This GPU does not need barswap. The report does not show whether there are others."
            } else {
                "You do not need barswap: no GPU here lacks a BAR."
            };
            (Vec::new(), vec![advice::remedy("none", text, Vec::new())])
        }
        _ => Default::default(),
    };
    let (causes, explanations): (Vec<_>, _) = causes.into_iter().unzip();
    let mut driver_reasons = case.driver_reasons.clone();
    // A missing BAR explains a mere code.
    driver_reasons.retain(|reason| outcome != Outcome::Failing || !reason.is_a_code());
    let is_stated =
        outcome == Outcome::DriverFails && !driver_reasons.iter().all(DriverReason::is_a_code);
    let is_answered = !causes.is_empty()
        || is_stated
        || matches!(
            outcome,
            Outcome::Healthy | Outcome::Served | Outcome::Unavailable
        );
    let is_nameless = outcome == Outcome::Failing && case.lacking.is_empty();
    let slots = case
        .potential
        .iter()
        .flat_map(|potential| potential.widest.slots());
    let windows = report
        .machine
        .root_windows
        .iter()
        .map(|window| window.range.into());
    Ok(Diagnosis {
        outcome,
        verdict: findings::verdict(&case, outcome),
        shows: findings::shows(&case, !causes.is_empty()),
        rules_out: findings::rules_out(&case, outcome),
        leaves_open: findings::leaves_open(&case, outcome, !causes.is_empty()),
        settling_command: (!is_answered).then_some(REPORT_COMMAND),
        address_bits: case.address_bits(),
        ram_top: report.knows(Missing::Ram).then(|| report.machine.ram_top()),
        root_windows: report
            .knows(Missing::RootWindows)
            .then(|| windows.collect()),
        lacking: if is_nameless {
            case.history.nameless_failures
        } else {
            case.lacking.len()
        },
        max_live_dies,
        slots: slots.map(|&slot| slot.into()).collect(),
        remedies: driver::remedies(&driver_reasons, remedies),
        driver_reasons,
        checks: checks::run(&case),
        missing: gaps(&case),
        causes,
        explanations,
        gpus,
    })
}

fn gaps(case: &Case) -> Vec<Gap> {
    let has_pairs = case.gpus.iter().any(|gpu| gpu.die.0 != gpu.card.0);
    let parts = case
        .report
        .missing
        .iter()
        .filter(|&&part| part != Missing::Acs || has_pairs);
    let mut gaps: Vec<_> = parts.map(|&part| Gap::from(part)).collect();
    if case.gpus.iter().any(|gpu| gpu.assigned.is_none()) {
        gaps.push(Gap {
            what: "whether each GPU has its BARs",
            command: "sudo lspci -nnvv",
        });
    }
    if case.lacking.iter().any(|gpu| gpu.id.vendor == 0) {
        gaps.push(Gap {
            what: "the GPUs' ids, for the config",
            command: "lspci -nn",
        });
    }
    let is_unsized =
        |gpu: &&Gpu| gpu.big_bar.is_none() || gpu.bars.iter().any(|b| b.size.is_none());
    if case.lacking.iter().any(is_unsized) {
        gaps.push(Gap {
            what: "the sizes of the unplaced BARs",
            command: "sudo journalctl -k -b",
        });
    }
    gaps
}
