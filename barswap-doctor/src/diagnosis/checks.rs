//! What else could get in an owner's way.

use barswap_core::machine::report::Missing;
use barswap_protocol::size::{GIB, Size};
use barswap_protocol::text::{joined, named, printable};
use serde::Serialize;

use super::case::Case;
use super::demand::is_big;
use super::remedies::firmware::has_settings;
use crate::gpus::Gpu;

/// The result of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Nothing is in the way.
    Ok,
    /// There is something to know, which needs no action now.
    Note,
    /// Something is in the way.
    Warning,
    /// The report does not say.
    Unknown,
}

/// One thing besides the BARs that could get in an owner's way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    /// A short name for scripts, such as `iommu`.
    pub check: &'static str,
    /// What the check found.
    pub verdict: Verdict,
    /// The finding in words.
    pub text: String,
}

fn wants_undeclared_space(case: &Case) -> bool {
    let potential = case.potential.as_ref().or(case.assumed.as_ref());
    let is_cramped = match potential {
        Some(potential) => potential.undeclared.live > potential.declared.live,
        None => !case.lacking.is_empty() && !case.has_high_space(),
    };
    is_cramped && !case.may_use_undeclared && has_settings(case)
}

pub(super) fn run(case: &Case) -> Vec<Check> {
    use Verdict::{Note, Ok, Unknown, Warning};
    let machine = case.machine;
    let facts = case.facts;
    // What would hinder barswap is only worth a warning to someone who needs it.
    let hindrance = if case.lacking.is_empty() {
        Note
    } else {
        Warning
    };
    let mut checks = Vec::new();
    let mut add = |check, verdict, text: &str| {
        checks.push(Check {
            check,
            verdict,
            text: printable(text),
        });
    };

    for gpu in case.gpus.iter().filter(|gpu| case.is_lost(gpu)) {
        let text = format!(
            "{} has fallen off the bus. That is not for want of addresses: check its power, \
             cooling and riser, and reboot",
            gpu.address
        );
        add("bus", Warning, &text);
    }
    for (die, problem) in &facts.unavailable {
        add("die", Warning, &format!("{die} is unavailable: {problem}"));
    }
    for dead in &machine.findings.dead {
        add("range", Warning, &dead.to_string());
    }
    if wants_undeclared_space(case)
        && let Some(remedy) = case.host.remedy()
    {
        add("host", Note, &format!("for room above 4 GiB, {remedy}"));
    }
    let high_ram = machine.ram.iter().filter(|ram| ram.last() >= 4 * GIB);
    let mut windows = machine.root_windows.iter().map(|window| window.range);
    if let Some(window) = windows.find(|window| high_ram.clone().any(|ram| ram.overlaps(*window))) {
        let top = Size(machine.ram_top());
        let text =
            format!("{window} overlaps RAM, which ends at {top}. No BAR or slot may go there");
        add("root-window", Warning, &text);
    }

    let (verdict, text) = match facts.lockdown.as_deref() {
        Some("none") => (Ok, "off"),
        Some(_) if facts.module == Some(true) => (Ok, "on, and the module makes the writes"),
        Some(mode) => (
            Note,
            &*format!(
                "{mode}: barswap needs its module, signed; `sudo barswap setup` enrols the key"
            ),
        ),
        None => (Unknown, "see `cat /sys/kernel/security/lockdown`"),
    };
    add("lockdown", verdict, text);

    let is_module_needless = !facts.shrunk.is_empty() && !case.gpus.iter().any(Gpu::lacks_a_bar);
    let (verdict, text) = match facts.module {
        Some(true) => (Ok, "barswap's kernel module is loaded"),
        Some(false) if is_module_needless => (
            Ok,
            "not loaded, and not needed: the kernel has placed the shrunk dies",
        ),
        Some(false) => (
            Note,
            "not loaded; CUDA through barswap needs it, or the rescan backend",
        ),
        None => (Unknown, "see `lsmod | grep barswap`"),
    };
    add("module", verdict, text);

    let (verdict, text) = match facts.iommu {
        Some(true) => (
            Note,
            "on, so VFIO leases work; with a GPU driver, prefer iommu=pt",
        ),
        Some(false) => (Ok, "off; only VFIO leases need one"),
        None => (Unknown, "see `ls /sys/kernel/iommu_groups`"),
    };
    add("iommu", verdict, text);

    let siblings = |card| case.gpus.iter().filter(move |gpu| gpu.card == card).count();
    let paired: Vec<_> = case
        .gpus
        .iter()
        .filter(|gpu| siblings(gpu.card) > 1)
        .collect();
    let port_above = |gpu: &Gpu| machine.ancestors(gpu.address).next();
    let redirected = paired
        .iter()
        .filter(|gpu| port_above(gpu).is_some_and(|p| p.acs_redirect));
    let mut cards: Vec<_> = redirected.map(|gpu| gpu.card).collect();
    cards.dedup();
    if !cards.is_empty() {
        let cards = named("card", &cards);
        let text = format!(
            "traffic between the dies of {cards} is redirected through the CPU, which is slow; see \
             pci=disable_acs_redir"
        );
        add("acs", Warning, &text);
    } else if !paired.is_empty() && case.report.knows(Missing::Acs) {
        add("acs", Ok, "no redirect between a card's dies");
    } else if !paired.is_empty() {
        add("acs", Unknown, "see `sudo lspci -nnvv`");
    }

    // A shrunk die is never parked.
    let can_park = !case.gpus.iter().any(|gpu| gpu.shrunk) || case.gpus.iter().any(is_big);
    match &facts.watchers {
        Some(names) if can_park && !names.is_empty() => {
            let names = joined(names, ", ");
            let text = format!("{names} would open leased dies, and keep drivers from unbinding");
            add("programs", hindrance, &text);
        }
        Some(_) => add(
            "programs",
            Ok,
            "none is running that would hold leased dies open",
        ),
        None => add("programs", Unknown, "see `pgrep -a nvidia`"),
    }
    checks
}
