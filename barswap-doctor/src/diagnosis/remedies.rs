//! What to do, least risky first. The commands hold only numbers and ids, never a report's text.

use std::collections::BTreeSet;

use barswap_core::machine::live::ASSUMED_BIG_BAR;
use barswap_core::pci::PciId;
use barswap_core::size::{MIB, Size};
use barswap_core::text::counted;
use serde::Serialize;

use super::causes::bar_that_ram_shuts_out;
use super::{Case, Cause, is_big};

/// A resizable BAR of this size fits below 4 GiB.
const SMALL_BAR: u64 = 256 * MIB;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Remedy {
    /// A name for scripts, such as `pci=nocrs`.
    pub kind: &'static str,
    pub text: String,
    pub commands: Vec<String>,
}

fn remedy(kind: &'static str, text: impl Into<String>, commands: Vec<String>) -> Remedy {
    Remedy { kind, text: text.into(), commands }
}

pub(super) fn suggest(case: &Case, causes: &[Cause], is_all_known: bool) -> Vec<Remedy> {
    if case.lacking.is_empty() {
        let reason =
            if case.gpus.is_empty() { "there is no GPU here" } else { "every GPU has its BARs" };
        let nothing = remedy("none", format!("You do not need barswap: {reason}."), Vec::new());
        return if is_all_known { vec![nothing] } else { Vec::new() };
    }
    let has = |cause| causes.contains(&cause);
    let is_space_enough = ![Cause::RamInTheWay, Cause::TooManyDies].into_iter().any(has);
    let is_set = |name: &str| {
        let mut options = case.report.facts.pci_options.iter().flatten();
        options.any(|option| option == name || option.strip_suffix("=on") == Some(name))
    };
    let demand = case.kernel_demand();
    let is_declared_enough = case.high_windows().iter().any(|window| window.size() >= demand);
    let is_cramped = has(Cause::NoHighWindow) || has(Cause::WindowTooSmall);

    let would_kernel_fit = case.potential.is_none()
        || case.report.machine.high_space().is_some_and(|space| space.size() >= demand);

    let mut remedies = Vec::new();
    if !is_set("realloc")
        && (has(Cause::KernelOversizing) && is_declared_enough || has(Cause::LowWindowFull))
    {
        let text = "Let the kernel resize the bridge windows that firmware set up. You may then need nothing else.";
        remedies.push(kernel_option("pci=realloc", text));
    }
    if !is_set("nocrs") && is_cramped && is_space_enough && would_kernel_fit {
        let text = "Let the kernel use space that firmware does not declare. You may then need no \
                    barswap, and no BIOS flash. If the machine misbehaves, take it out again.";
        remedies.push(kernel_option("pci=nocrs", text));
    }
    remedies.extend(shrink(case));
    if has(Cause::No64BitBridge) {
        let text = "Move the card to a socket or riser whose bridges have 64-bit windows, such as the CPU's x16 socket.";
        remedies.push(remedy("move-card", text, Vec::new()));
    }
    remedies.extend(barswap(case));
    if has(Cause::LowWindowFull) {
        let text = "Make room below 4 GiB: in the firmware's settings lower Max TOLUD, or turn off \
                    the integrated graphics and other devices that you do not use.";
        remedies.push(remedy("low-window", text, Vec::new()));
    }
    remedies.extend(less_ram(case, has(Cause::TooManyDies)));
    let ids: BTreeSet<_> = case.lacking.iter().map(|gpu| gpu.id).collect();
    remedies.extend(ids.into_iter().filter_map(small_bar_mode));
    remedies
}

fn kernel_option(option: &'static str, text: &str) -> Remedy {
    let edit = format!("sudo sed -i 's/^GRUB_CMDLINE_LINUX=\"/&{option} /' /etc/default/grub");
    remedy(
        option,
        format!("Boot with {option}. {text}"),
        vec![edit, "sudo update-grub && sudo reboot".into()],
    )
}

/// The largest size at which each resizable BAR has an even share of the declared space.
fn shrink(case: &Case) -> Option<Remedy> {
    let dies = case.gpus.iter().filter(|gpu| is_big(gpu)).count().max(1) as u64;
    let space = case.high_windows().iter().map(|window| window.size()).max().unwrap_or(0);
    // Half is left for the kernel's rounding.
    let share = (space / dies / 2).max(SMALL_BAR);
    let mut commands = Vec::new();
    for resizable in &case.report.facts.resizable {
        let mut bars = case.gpus.iter().flat_map(|gpu| &gpu.bars);
        let current = bars.find(|bar| bar.id == resizable.bar).and_then(|bar| bar.size);
        let size =
            resizable.sizes.iter().copied().filter(|size| (MIB..=share).contains(size)).max();
        if let Some(size) = size.filter(|&size| current.is_some_and(|current| size < current)) {
            let (device, index) = (resizable.bar.device, resizable.bar.index);
            let file = format!("/sys/bus/pci/devices/{device}/resource{index}_resize");
            commands.push(format!(
                "echo {} | sudo tee {file}   # {}",
                (size / MIB).ilog2(),
                Size(size)
            ));
        }
    }
    let text = "Shrink the resizable BARs, with no driver bound. It takes Linux 6.1, and lasts until the next boot.";
    (!commands.is_empty()).then(|| remedy("resize", text, commands))
}

fn barswap(case: &Case) -> Option<Remedy> {
    let live = case.potential.as_ref().or(case.assumed.as_ref())?.undeclared.live;
    let is_locked_down = case.report.facts.lockdown.as_ref().is_some_and(|mode| mode != "none");
    let text = if is_locked_down {
        "Use barswap with the rescan backend, one card at a time.".to_owned()
    } else if case.potential.is_none() {
        format!("Use barswap, which would work for a BAR of the usual {}.", Size(ASSUMED_BIG_BAR))
    } else {
        format!("Use barswap, for {} at a time, with no BIOS flash.", counted(live, "die"))
    };
    (live > 0).then(|| remedy("barswap", text, vec!["sudo barswap setup".to_owned()]))
}

fn less_ram(case: &Case, has_too_many_dies: bool) -> Option<Remedy> {
    let machine = &case.report.machine;
    let text = match bar_that_ram_shuts_out(case) {
        Some(size) if size >= machine.address_limit() => {
            return Some(remedy(
                "newer-cpu",
                "This CPU cannot address such a BAR at all; use a newer one.",
                Vec::new(),
            ));
        }
        Some(size) => format!(
            "Take out a memory module: no software helps until RAM ends below {}, and it ends \
             higher than its size, since some is remapped. mem= does not help.",
            Size(machine.address_limit() - size)
        ),
        None => {
            let slot = case.potential.as_ref()?.widest.slots().first()?.size();
            let gained = (machine.ram_top().checked_sub(1)? / slot).try_into().ok()?;
            let gained = Some(gained).filter(|&count| count > 0 && has_too_many_dies)?;
            format!(
                "Take out RAM until it ends below {}, to gain {}.",
                Size(slot),
                counted(gained, "slot")
            )
        }
    };
    Some(remedy("less-ram", text, Vec::new()))
}

/// These rewrite the card's firmware, which is why they come last.
fn small_bar_mode(id: PciId) -> Option<Remedy> {
    let (text, commands): (_, &[&str]) = match (id.vendor, id.device) {
        (0x10de, 0x13f2) => (
            "Put the Tesla M60 in graphics mode with NVIDIA's gpumodeswitch, which gives it a BAR \
             of 256 MiB. It rewrites the card's firmware, and may need a machine where the card works.",
            &["sudo ./gpumodeswitch --gpumode graphics"],
        ),
        _ => return None,
    };
    Some(remedy("small-bar-mode", text, commands.iter().map(ToString::to_string).collect()))
}
