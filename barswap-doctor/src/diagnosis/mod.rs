//! From a report to its causes, its remedies, and what it leaves open.

mod causes;
mod checks;
mod potential;
mod remedies;

use barswap_core::Range;
use barswap_core::config::Config;
use barswap_core::machine::live::ASSUMED_BIG_BAR;
use barswap_core::machine::report::{Missing, Report};
use barswap_core::size::GIB;
use serde::Serialize;

pub use self::causes::Cause;
pub use self::checks::{Check, Verdict};
use self::potential::Potential;
pub use self::remedies::Remedy;
use crate::Gap;
use crate::gpus::{Gpu, gpus};

/// More than PCI has buses for, once each has a bridge.
pub const MAX_GPUS: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("the report lists {0} GPUs, and the limit is {MAX_GPUS}; is it of one machine?")]
pub struct TooManyGpus(usize);

/// `None` means that the report does not say.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    pub address_bits: Option<u8>,
    pub ram_top: Option<u64>,
    pub root_windows: Option<Vec<Region>>,
    pub gpus: Vec<Gpu>,
    /// How many GPUs lack a BAR for want of space.
    pub lacking: usize,
    pub causes: Vec<Cause>,
    /// A sentence for each cause.
    pub explanations: Vec<String>,
    /// The most big-BAR dies that barswap could route at once with their companions, undeclared
    /// space allowed.
    pub max_live_dies: Option<usize>,
    /// The slots that it would use for that.
    pub slots: Vec<Region>,
    /// Least risky first.
    pub remedies: Vec<Remedy>,
    pub checks: Vec<Check>,
    pub missing: Vec<Gap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Region {
    pub base: u64,
    pub size: u64,
}

impl From<Range> for Region {
    fn from(range: Range) -> Self {
        Self { base: range.start(), size: range.size() }
    }
}

/// What the parts of a diagnosis work from.
struct Case<'a> {
    report: &'a Report,
    gpus: &'a [Gpu],
    /// Not those that have fallen off the bus: no address would help them.
    lacking: Vec<&'a Gpu>,
    /// `None` if no GPU lacks a BAR, or the report is too thin to lay out.
    potential: Option<Potential>,
    /// The same with the usual size for each big BAR whose own is unknown. It proves no cause.
    assumed: Option<Potential>,
}

impl Case<'_> {
    /// The declared addresses above RAM and above 4 GiB that the CPU can reach.
    fn high_windows(&self) -> Vec<Range> {
        let machine = &self.report.machine;
        let limit = if self.report.knows(Missing::AddressBits) {
            machine.address_limit()
        } else {
            u64::MAX
        };
        let high = Range::new(4 * GIB, limit - 1);
        let windows = machine.root_windows.iter().filter_map(|w| w.range.intersection(high?));
        windows.flat_map(|window| window.without(machine.ram.iter().copied())).collect()
    }

    /// What Linux, up to 6.12 at least, asks for to hold the big GPUs. It rounds each bridge's
    /// window up to half of the largest BAR in it.
    fn kernel_demand(&self) -> u64 {
        let demand = |gpu: &Gpu| {
            let big = gpu.big_bar.unwrap_or(0);
            let has_companion = gpu.bars.iter().filter(|bar| bar.goes_high).count() > 1;
            big.saturating_add(if has_companion { big / 2 } else { 0 })
        };
        self.gpus.iter().filter(|gpu| is_big(gpu)).map(demand).fold(0, u64::saturating_add)
    }
}

/// Whether a GPU needs a place above 4 GiB.
fn is_big(gpu: &Gpu) -> bool {
    gpu.assigned == Some(false) || gpu.big_bar.is_some_and(|size| size >= 4 * GIB)
}

/// # Errors
/// If the report has more than [`MAX_GPUS`].
pub fn diagnose(report: &Report, config: &Config) -> Result<Diagnosis, TooManyGpus> {
    let gpus = gpus(report, config);
    if gpus.len() > MAX_GPUS {
        return Err(TooManyGpus(gpus.len()));
    }
    let is_lacking = |gpu: &&Gpu| gpu.lacks_a_bar() && !report.facts.lost.contains(&gpu.address);
    let lacking: Vec<_> = gpus.iter().filter(is_lacking).collect();
    let potential = if lacking.is_empty() { None } else { Potential::of(report, config, &gpus) };
    let assume = || {
        let mut sized = gpus.clone();
        sized.iter_mut().for_each(|gpu| {
            gpu.big_bar = gpu.big_bar.or(Some(ASSUMED_BIG_BAR).filter(|_| gpu.lacks_a_bar()))
        });
        Potential::of(report, config, &sized)
    };
    let assumed = (potential.is_none() && !lacking.is_empty()).then(assume).flatten();
    let case = Case { report, gpus: &gpus, lacking, potential, assumed };

    let is_all_known = report.knows(Missing::Devices) && gpus.iter().all(|g| g.assigned.is_some());
    let max_live_dies = match &case.potential {
        // Where every die has its BARs they are all live, and barswap only hands out leases.
        None if case.lacking.is_empty() => {
            let is_sized =
                |gpu: &Gpu| gpu.big_bar.is_some() || !gpu.bars.iter().any(|bar| bar.goes_high);
            (is_all_known && gpus.iter().all(is_sized))
                .then(|| gpus.iter().filter(|gpu| is_big(gpu)).count())
        }
        None => None,
        Some(potential) => potential.max_live_dies,
    };
    let (causes, explanations): (Vec<_>, _) = causes::find(&case).into_iter().unzip();
    let machine = &report.machine;
    Ok(Diagnosis {
        address_bits: report.knows(Missing::AddressBits).then_some(machine.address_bits),
        ram_top: report.knows(Missing::Ram).then(|| machine.ram_top()),
        root_windows: (report.knows(Missing::RootWindows))
            .then(|| machine.root_windows.iter().map(|window| window.range.into()).collect()),
        lacking: case.lacking.len(),
        max_live_dies,
        slots: (case.potential.iter().flat_map(|potential| potential.widest.slots()))
            .map(|&slot| slot.into())
            .collect(),
        remedies: remedies::suggest(&case, &causes, is_all_known),
        checks: checks::run(&case),
        missing: gaps(&case),
        causes,
        explanations,
        gpus,
    })
}

fn gaps(case: &Case) -> Vec<Gap> {
    let has_pairs = case.gpus.iter().any(|gpu| gpu.die.0 != gpu.card.0);
    let parts = case.report.missing.iter().filter(|&&part| part != Missing::Acs || has_pairs);
    let mut gaps: Vec<_> =
        parts.map(|part| part.explain()).map(|(what, command)| Gap { what, command }).collect();
    if case.gpus.iter().any(|gpu| gpu.assigned.is_none()) {
        gaps.push(Gap { what: "whether each GPU has its BARs", command: "sudo lspci -nnvv" });
    }
    if case.lacking.iter().any(|gpu| gpu.id.vendor == 0) {
        gaps.push(Gap { what: "the GPUs' ids, for the config", command: "lspci -nn" });
    }
    let is_unsized =
        |gpu: &&Gpu| gpu.big_bar.is_none() || gpu.bars.iter().any(|b| b.size.is_none());
    if case.lacking.iter().any(is_unsized) {
        gaps.push(Gap { what: "the sizes of the unplaced BARs", command: "sudo journalctl -k -b" });
    }
    gaps
}
