//! What proves each cause. Each function gives a sentence with the figures, or nothing.

use barswap_core::machine::platform::Kind;
use barswap_core::machine::report::Missing;
use barswap_protocol::size::{MIB, Size};
use barswap_protocol::text::{counted, joined};
use barswap_protocol::{Access, PciAddress, Range};

use super::case::Case;
use super::demand::{is_big, kernel_demand, size_of, total};
use super::potential::Potential;
use super::shortfall::{Exact, Shortfall};
use crate::gpus::Gpu;

pub fn hyper_v_window(case: &Case) -> Option<String> {
    let needed = Exact(case.history.refused_by_hyper_v?);
    Some(format!(
        "The device needs {needed} of addresses, and Hyper-V gives this guest less."
    ))
}

pub fn device_tree_window(case: &Case) -> Option<String> {
    let size = total(case.windows().map(Range::size));
    // A bridge has a window for each kind of BAR, in whole MiB.
    let needed = total([true, false].map(|goes_high| {
        let sizes = case
            .bars()
            .filter(|bar| bar.goes_high == goes_high)
            .filter_map(|bar| bar.size);
        total(sizes).div_ceil(MIB).saturating_mul(MIB)
    }));
    (case.platform() == Some(Kind::DeviceTree) && (1..needed).contains(&size)).then(|| {
        let size = Exact(size);
        let needed = Exact(needed);
        format!("The device tree gives this PCIe controller {size}, where {needed} is needed.")
    })
}

pub fn lost_in_reallocation(case: &Case) -> Option<String> {
    let lost: Vec<_> = case
        .bars()
        .filter(|bar| bar.base.is_none())
        .map(|bar| bar.id)
        .collect();
    let first = lost.first()?;
    let were_placed = lost
        .iter()
        .all(|bar| case.history.placed_by_firmware.contains(bar));
    if !case.history.has_reallocated || !were_placed {
        return None;
    }
    let why = if case.history.has_unplaced_virtual_function {
        " for virtual functions"
    } else {
        ""
    };
    Some(format!(
        "Firmware had placed {first}. The kernel then laid the windows out again{why}, and lost it."
    ))
}

/// Whether the root windows could give every short window what it needs, if that is known.
fn root_has_room(case: &Case) -> Option<bool> {
    if !case.report.knows(Missing::RootWindows) || case.history.omits_devices {
        return None;
    }
    let needed = |is_prefetch| total(case.short_needs(is_prefetch));
    let prefetch = needed(true).max(kernel_demand(case.lacking.iter().copied()));
    let largest = case.largest_unplaced_bar().unwrap_or(MIB);
    let holds = |windows: &[Range], size: u64, block: u64| {
        let fits =
            |free: &Range| free.size() >= size && free.aligned_blocks(block).next().is_some();
        size == 0 || case.free(windows).iter().any(fits)
    };
    let high = case.high_windows();
    let low = case.low_windows();
    Some(
        holds(&high, prefetch, largest) && holds(&low, needed(false), MIB)
            || holds(&low, prefetch.saturating_add(needed(false)), largest),
    )
}

fn listed<'a>(shortfalls: impl Iterator<Item = &'a Shortfall>) -> Option<String> {
    // Two are enough to name, since a rig's ports are all alike.
    Some(joined(shortfalls.take(2), ", and ")).filter(|text| !text.is_empty())
}

pub fn misaligned_window(case: &Case) -> Option<String> {
    let short = listed(case.shortfalls.iter().filter(|short| short.is_misaligned))?;
    (root_has_room(case) != Some(false)).then(|| {
        format!(
            "A window was sized as the plain sum of its BARs, with no room to align them: {short}."
        )
    })
}

pub fn hot_plug_window(case: &Case) -> Option<String> {
    let short = listed(
        case.shortfalls
            .iter()
            .filter(|short| case.is_hot_plugged(short.gpu)),
    )?;
    (root_has_room(case) != Some(false))
        .then(|| format!("The card is below a hot-plug port that reserves too little: {short}."))
}

pub fn bridge_window(case: &Case) -> Option<String> {
    let short = listed(case.shortfalls.iter())?;
    let is_narrow = narrow_bridge(case).is_some();
    (root_has_room(case)? && !is_narrow).then(|| format!("The root window has room, but {short}."))
}

pub fn no_high_window(case: &Case) -> Option<String> {
    let text =
        "Firmware declares no window above 4 GiB, so the kernel has nowhere to put a big BAR.";
    let is_pc = case.platform() != Some(Kind::DeviceTree);
    // Small BARs may fit below 4 GiB, and an excerpt does not show what else is there.
    let low = size_of(&case.low_windows());
    let is_small = case
        .lacking
        .iter()
        .all(|gpu| gpu.big_bar.is_some_and(|size| size <= low / 2));
    let is_moot = is_small && case.history.omits_devices;
    (is_pc && !is_moot && case.report.knows(Missing::RootWindows) && case.high_windows().is_empty())
        .then(|| text.to_owned())
}

pub fn ram_in_the_way(case: &Case) -> Option<String> {
    let size = Size(case.bar_that_ram_shuts_out()?);
    let top = Size(case.machine.ram_top());
    let limit = Size(case.machine.address_limit());
    Some(format!(
        "RAM ends at {top} and the CPU's addresses at {limit}, which leaves no aligned place for a \
         BAR of {size}."
    ))
}

fn narrow_bridge_above(case: &Case, gpu: &Gpu) -> Option<PciAddress> {
    let mut above = case.machine.ancestors(gpu.address);
    let narrow = above.find(|device| device.bridge.is_some_and(|bridge| !bridge.wide_prefetch))?;
    (gpu.assigned == Some(false)).then_some(narrow.address)
}

pub fn narrow_bridge(case: &Case) -> Option<String> {
    let mut lacking = case.lacking.iter();
    let (bridge, gpu) =
        lacking.find_map(|gpu| Some((narrow_bridge_above(case, gpu)?, gpu.address)))?;
    Some(format!(
        "Bridge {bridge}, above {gpu}, has no 64-bit prefetchable window, so it cannot forward a \
         big BAR."
    ))
}

/// Returns what fits, and how many big dies there are. A die behind a narrow bridge does not count,
/// since no space would help it.
fn capacity<'a>(case: &'a Case) -> Option<(&'a Potential, usize)> {
    let is_reachable = |gpu: &Gpu| narrow_bridge_above(case, gpu).is_none();
    let dies = case
        .gpus
        .iter()
        .filter(|gpu| is_big(gpu) && is_reachable(gpu))
        .count();
    let potential = case.potential.as_ref()?;
    case.lacking
        .iter()
        .any(|gpu| is_reachable(gpu))
        .then_some((potential, dies))
}

pub fn too_many_dies(case: &Case) -> Option<String> {
    let (potential, dies) = capacity(case)?;
    let room = potential.undeclared.raw;
    (1..dies).contains(&room).then(|| {
        format!(
            "There are {dies} dies with big BARs, and the address space has room for {room} at a \
             time."
        )
    })
}

/// Returns the declared space above 4 GiB, if there is some, and whether it could hold every die
/// packed tightly.
fn declared_space(case: &Case) -> Option<(Exact, bool)> {
    let (
        Potential {
            declared,
            undeclared,
            ..
        },
        dies,
    ) = capacity(case)?;
    let high = size_of(&case.high_windows());
    let is_known = high > 0 && undeclared.raw >= dies && !case.history.omits_devices;
    let devices = case
        .lacking
        .iter()
        .filter_map(|gpu| case.machine.device(gpu.address));
    let bars = devices
        .flat_map(|device| &device.bars)
        .filter(|bar| bar.goes_high());
    let holds_sum = total(bars.filter_map(|bar| bar.size)) <= high;
    let is_enough = holds_sum && declared.raw >= dies && declared.live >= undeclared.live;
    is_known.then_some((Exact(high), is_enough))
}

pub fn window_too_small(case: &Case) -> Option<String> {
    let (high, _) = declared_space(case).filter(|(_, is_enough)| !is_enough)?;
    let dies = counted(capacity(case)?.1, "big BAR");
    let demand = Exact(case.kernel_demand());
    Some(format!(
        "The {high} that firmware declares above 4 GiB is too small for {dies} and the small ones \
         beside: the kernel asks for {demand}, aligned. The free space around it could hold them."
    ))
}

pub fn kernel_oversizing(case: &Case) -> Option<String> {
    let (high, _) = declared_space(case).filter(|(_, is_enough)| *is_enough)?;
    if low_window_full(case).is_some() {
        return None;
    }
    let mut text = match case.kernel_demand() {
        demand if demand > high.0 => format!(
            "The BARs would fit if packed tightly, but the kernel rounds bridge windows up: it \
             asks for {}, and firmware declares {high}.",
            Exact(demand)
        ),
        _ => format!(
            "The BARs would fit in the {high} that firmware declares, but the kernel found no \
             aligned place there for their bridges' windows."
        ),
    };
    let layout = &case.potential.as_ref()?.widest;
    if let [die] = layout.swapped_dies().collect::<Vec<_>>().as_slice() {
        let mut seats = layout.seats_for(die.index, Access::Vfio).iter();
        let seat = seats.find(|seat| case.high_windows().iter().any(|w| w.covers(seat.span())));
        if let Some((seat, flank)) = seat.and_then(|seat| Some((seat, seat.flank?))) {
            let side = if flank < seat.slots { "below" } else { "above" };
            let base = Size(seat.slots.start());
            text += &format!(" The big BAR fits at {base}, with the other just {side}.");
        }
    }
    Some(text)
}

pub fn low_window_full(case: &Case) -> Option<String> {
    let is_full = match &case.potential {
        Some(potential) => {
            let fit = potential.undeclared;
            let dies = capacity(case)?.1;
            let lacks_companions = fit.live < dies && potential.max_live_dies.is_some();
            fit.raw >= dies && (case.lacks_low_bar() || lacks_companions)
        }
        // It takes no layout to see that BARs fit where they are.
        None => case.lacks_only_low_bars(),
    };
    // Where the root's room is unknown, a short window or a retry is as likely to be the cause.
    let has_rival = root_has_room(case).is_none()
        && (case.history.has_reallocated
            || case.history.has_unplaced_virtual_function
            || case.shortfalls.iter().any(|short| !short.is_prefetch));
    if !is_full || has_rival || case.platform() == Some(Kind::DeviceTree) {
        return None;
    }
    let mut text =
        "The big BARs would fit, but the GPUs' other BARs find too little space below 4 GiB."
            .to_owned();
    let is_above_a_gpu = |bridge: PciAddress| {
        let is_below = |gpu: &&Gpu| case.machine.is_below(gpu.address, bridge);
        !case.report.knows(Missing::Tree) || case.lacking.iter().any(is_below)
    };
    let mut refused = case.history.refused_memory.iter();
    if let Some((bridge, size)) = refused.find(|(bridge, _)| is_above_a_gpu(**bridge)) {
        text += &format!(" Bridge {bridge} asked for {} there.", Exact(*size));
    }
    let low = case.low_windows();
    if !low.is_empty() {
        let size = Exact(size_of(&low));
        let free = Exact(size_of(&case.free(&low)));
        text += &format!(" The root window has {size}, and other devices leave at most {free}.");
    }
    Some(text)
}
