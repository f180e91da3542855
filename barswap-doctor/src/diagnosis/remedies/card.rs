//! What can be done with the cards and the RAM, and barswap itself.

use barswap_core::machine::live::ASSUMED_BIG_BAR;
use barswap_core::machine::platform::Kind;
use barswap_core::machine::report::ResizableBar;
use barswap_core::pci::BarId;
use barswap_core::shrink::SMALL_BAR;
use barswap_core::shrink::strap::TESLA_K80;
use barswap_protocol::size::{MIB, Size};
use barswap_protocol::text::counted;
use barswap_protocol::{PciId, Range};

use super::firmware::DESKTOP_ADDRESS_BITS;
use super::{Case, Remedy, remedy};
use crate::diagnosis::demand::is_big;
use crate::diagnosis::potential::{Fit, Potential};
use crate::gpus::{self, Gpu};

/// A card whose firmware has a mode with a small BAR.
struct TwoModes {
    name: &'static str,
    devices: &'static [u16],
    tool: &'static str,
    result: &'static str,
}

const TWO_MODES: [TwoModes; 3] = [
    TwoModes {
        name: "Tesla M60",
        devices: &[0x13f2],
        tool: "gpumodeswitch",
        result: "gives it a BAR of 256 MiB",
    },
    TwoModes {
        name: "Tesla P100",
        devices: &[0x15f7, 0x15f8],
        tool: "nvflash",
        result: "gave one owner's a BAR of 256 MiB",
    },
    TwoModes {
        name: "Tesla P40",
        devices: &[0x1b38],
        tool: "nvflash",
        result: "ended one owner's BAR errors",
    },
];

/// Offers the largest size at which each resizable BAR has an even share of the window that is too
/// small.
pub fn resize(case: &Case) -> Option<Remedy> {
    let resizable = case.facts.resizable.iter();
    let commands: Vec<_> = resizable
        .filter_map(|bar| resize_command(case, bar))
        .collect();
    let text = "Shrink the resizable BARs, with no driver bound. It takes Linux 6.1, and lasts \
         until the next boot.";
    (!commands.is_empty()).then(|| remedy("resize", text, commands))
}

fn resize_command(case: &Case, resizable: &ResizableBar) -> Option<String> {
    let machine = case.machine;
    let BarId { device, index } = resizable.bar;
    let is_beside = |gpu: &&Gpu| machine.root_bus(gpu.address) == machine.root_bus(device);
    let mut shortfalls = case.shortfalls.iter();
    let short =
        shortfalls.find(|short| short.is_prefetch && machine.is_below(device, short.bridge));
    let shares = |gpu: &Gpu| short.is_none_or(|short| machine.is_below(gpu.address, short.bridge));
    let dies = case
        .gpus
        .iter()
        .filter(|gpu| is_beside(gpu) && shares(gpu) && is_big(gpu))
        .count();
    let largest = |windows: Vec<Range>| windows.into_iter().map(Range::size).max();
    let root = || largest(case.high_windows()).or_else(|| largest(case.free(&case.low_windows())));
    // Half is left for the companions and the kernel's rounding.
    let share = |space: u64| space / dies.max(1) as u64 / 2;
    let in_short = short.map(|short| share(short.window.size()));
    let in_short = in_short.filter(|&share| resizable.sizes.iter().any(|&size| size <= share));
    let share = in_short.or_else(|| root().map(share)).unwrap_or(SMALL_BAR);
    let size = *resizable
        .sizes
        .iter()
        .filter(|size| (MIB..=share).contains(size))
        .max()?;
    let mut bars = case.gpus.iter().flat_map(|gpu| &gpu.bars);
    let current = bars.find(|bar| bar.id == resizable.bar)?.size?;
    let file = format!("/sys/bus/pci/devices/{device}/resource{index}_resize");
    (size < current && case.lacking.iter().any(is_beside)).then(|| {
        format!(
            "echo {} | sudo tee {file}   # {}",
            (size / MIB).ilog2(),
            Size(size)
        )
    })
}

pub fn move_card(_: &Case) -> Option<Remedy> {
    let text = "Move the card to a socket or riser whose bridges have 64-bit windows, such as the \
         CPU's x16 socket.";
    Some(remedy("move-card", text, Vec::new()))
}

fn fit(case: &Case, potential: &Potential) -> Fit {
    if case.may_use_undeclared {
        potential.undeclared
    } else {
        potential.declared
    }
}

/// Whether barswap is made for this kind of machine, and for a GPU that is attached like this one.
fn suits(case: &Case, gpu: &Gpu) -> bool {
    let is_its_platform = match case.platform() {
        None | Some(Kind::Pc | Kind::Mac) => true,
        Some(Kind::Qemu) => case
            .address_bits()
            .is_some_and(|bits| bits <= DESKTOP_ADDRESS_BITS),
        Some(_) => false,
    };
    is_its_platform && gpu.kind == gpus::Kind::Gpu && !case.is_hot_plugged(gpu.address)
}

pub fn shrink_k80(case: &Case) -> Option<Remedy> {
    let is_k80 =
        |gpu: &Gpu| gpu.id == TESLA_K80 || gpu.id.vendor == 0 && gpu.name.contains("Tesla K80");
    let lacks_big_bar = |gpu: &&Gpu| is_k80(gpu) && gpu.assigned == Some(false) && suits(case, gpu);
    if !case.lacking.iter().any(lacks_big_bar) {
        return None;
    }
    let result = match case
        .potential
        .as_ref()
        .and_then(|potential| fit(case, potential).shrunk)
    {
        Some(0) => return None,
        Some(live) => format!(", for {} at once", counted(live, "die")),
        None => String::new(),
    };
    let text = format!(
        "Have barswap shrink each K80's big BAR to {} at boot{result}, with no BIOS flash. One \
         owner has run CUDA on 16 dies shrunk like this (dcherrera/Foundry).",
        Size(SMALL_BAR)
    );
    Some(remedy(
        "shrink",
        text,
        vec!["sudo barswap setup".to_owned()],
    ))
}

pub fn barswap(case: &Case) -> Option<Remedy> {
    let potential = case.potential.as_ref().or(case.assumed.as_ref())?;
    let live = fit(case, potential).live;
    let dies = counted(live, "die");
    let would_shrink = shrink_k80(case).is_some();
    let text = if case.potential.is_none() {
        format!(
            "Use barswap, which would work for a BAR of the usual {}.",
            Size(ASSUMED_BIG_BAR)
        )
    } else if would_shrink {
        format!(
            "Use barswap to swap the big BARs as they are, for up to {dies} at a time. It tries \
             each slot first, since on that owner's board only one of three worked."
        )
    } else {
        format!("Use barswap, for {dies} at a time, with no BIOS flash.")
    };
    let command = format!(
        "sudo barswap setup{}",
        if would_shrink { " --no-shrink" } else { "" }
    );
    (live > 0 && case.lacking.iter().any(|gpu| suits(case, gpu)))
        .then(|| remedy("barswap", text, vec![command]))
}

pub fn less_ram(case: &Case) -> Option<Remedy> {
    let size = case.bar_that_ram_shuts_out()?;
    let limit = case.machine.address_limit();
    if size >= limit {
        let text = "This CPU cannot address such a BAR at all; use a newer one.";
        return Some(remedy("newer-cpu", text, Vec::new()));
    }
    let text = format!(
        "Take out a memory module: no software helps until RAM ends below {}, and it ends higher \
         than its size, since some is remapped. mem= does not help.",
        Size(limit - size)
    );
    Some(remedy("less-ram", text, Vec::new()))
}

pub fn fewer_cards(case: &Case) -> Option<Remedy> {
    let unless = if case
        .lacking
        .iter()
        .any(|gpu| gpu.kind == gpus::Kind::Unknown)
    {
        " But first add `lspci -nn` to the report: if they are GPUs, barswap may serve them all."
    } else {
        ""
    };
    let text = format!("Take out cards, or move them to a machine with more address bits.{unless}");
    barswap(case)
        .is_none()
        .then(|| remedy("fewer-cards", text, Vec::new()))
}

pub fn less_ram_for_more_slots(case: &Case) -> Option<Remedy> {
    let slot = case.potential.as_ref()?.widest.slots().first()?.size();
    let gained = (case.machine.ram_top().checked_sub(1)? / slot)
        .try_into()
        .ok()?;
    let text = format!(
        "Take out RAM until it ends below {}, to gain {}.",
        Size(slot),
        counted(gained, "slot")
    );
    (gained > 0).then(|| remedy("less-ram", text, Vec::new()))
}

pub fn small_bar_mode(case: &Case) -> Option<Remedy> {
    let is_lacking = |card: &&TwoModes| {
        case.lacking.iter().any(|gpu| {
            let has_id = gpu.id.vendor == PciId::NVIDIA && card.devices.contains(&gpu.id.device);
            gpu.assigned == Some(false) && (has_id || gpu.name.contains(card.name))
        })
    };
    let TwoModes {
        name, tool, result, ..
    } = TWO_MODES.iter().find(is_lacking)?;
    let text = format!(
        "Last, put the {name} in graphics mode with NVIDIA's {tool}, which {result}. It rewrites \
         the card's firmware, so save that first. It may need a machine where the card works."
    );
    let command = format!("sudo ./{tool} --gpumode graphics");
    Some(remedy("small-bar-mode", text, vec![command]))
}
