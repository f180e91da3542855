//! Why a GPU lacks its BAR. A cause is named only if the report proves it.

use barswap_core::layout::MIN_SLOT;
use barswap_core::machine::report::Missing;
use barswap_core::pci::PciAddress;
use barswap_core::seating::need::{Access, Mode};
use barswap_core::size::Size;
use barswap_core::text::counted;
use serde::Serialize;

use super::potential::Potential;
use super::{Case, is_big};
use crate::gpus::Gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// Firmware declares no root window above 4 GiB.
    NoHighWindow,
    /// RAM leaves no aligned place at all for the BAR below the CPU's limit.
    RamInTheWay,
    /// Every BAR would fit in the declared windows, packed tightly.
    KernelOversizing,
    /// At least one die fits, but not all at once, even in undeclared space.
    TooManyDies,
    /// A high root window exists but cannot hold them all, and undeclared space could.
    WindowTooSmall,
    /// The big BARs would fit, but the BARs that must lie below 4 GiB do not.
    LowWindowFull,
    /// A bridge above it has no 64-bit prefetchable window.
    #[serde(rename = "no-64-bit-bridge")]
    No64BitBridge,
}

pub(super) fn find(case: &Case) -> Vec<(Cause, String)> {
    let mut causes = Vec::new();
    if case.lacking.is_empty() {
        return causes;
    }
    let machine = &case.report.machine;
    if case.report.knows(Missing::RootWindows) && case.high_windows().is_empty() {
        let text =
            "Firmware declares no window above 4 GiB, so the kernel has nowhere to put a big BAR.";
        causes.push((Cause::NoHighWindow, text.to_owned()));
    }
    if let Some(size) = bar_that_ram_shuts_out(case) {
        let (top, limit) = (Size(machine.ram_top()), Size(machine.address_limit()));
        let text = format!(
            "RAM ends at {top} and the CPU's addresses at {limit}, which leaves no aligned place \
             for a BAR of {}.",
            Size(size)
        );
        causes.push((Cause::RamInTheWay, text));
    }
    let low_bar =
        case.lacking.iter().flat_map(|gpu| &gpu.bars).find(|b| !b.goes_high && b.base.is_none());
    match &case.potential {
        Some(potential) => causes.extend(of_capacity(case, potential, low_bar.is_some())),
        // It takes no layout to see that BARs fit where they are.
        None if low_bar.is_some() && case.gpus.iter().all(|gpu| gpu.assigned == Some(true)) => {
            causes.push(low_window_full());
        }
        None => {}
    }
    if let Some((gpu, bridge)) =
        case.lacking.iter().find_map(|gpu| Some((gpu, narrow_bridge(case, gpu)?)))
    {
        let text = format!(
            "Bridge {bridge}, above {}, has no 64-bit prefetchable window, so it cannot forward a big BAR.",
            gpu.address
        );
        causes.push((Cause::No64BitBridge, text));
    }
    causes
}

/// The size of the largest unplaced BAR, if it has no place between RAM and the CPU's limit.
pub(super) fn bar_that_ram_shuts_out(case: &Case) -> Option<u64> {
    let machine = &case.report.machine;
    let unplaced = case.lacking.iter().filter(|gpu| gpu.assigned == Some(false));
    let size = unplaced.filter_map(|gpu| gpu.big_bar).max().filter(|&size| size >= MIN_SLOT)?;
    let has_place =
        machine.high_space().and_then(|space| space.aligned_blocks(size).next()).is_some();
    (case.report.knows(Missing::AddressBits) && case.report.knows(Missing::Ram) && !has_place)
        .then_some(size)
}

fn narrow_bridge(case: &Case, gpu: &Gpu) -> Option<PciAddress> {
    if gpu.assigned != Some(false) {
        return None;
    }
    (case.report.machine.ancestors(gpu.address))
        .find(|device| device.bridge.is_some_and(|b| !b.wide_prefetch))
        .map(|bridge| bridge.address)
}

fn low_window_full() -> (Cause, String) {
    let text =
        "The big BARs would fit, but the space below 4 GiB is too small for the GPUs' other BARs.";
    (Cause::LowWindowFull, text.to_owned())
}

/// The causes that come from counting what fits.
fn of_capacity(case: &Case, potential: &Potential, lacks_low_bar: bool) -> Vec<(Cause, String)> {
    let Potential { declared, undeclared, .. } = *potential;
    // No amount of space would help a die behind a narrow bridge.
    let reachable = |gpu: &Gpu| narrow_bridge(case, gpu).is_none();
    let dies = case.gpus.iter().filter(|gpu| is_big(gpu) && reachable(gpu)).count();
    let mut causes = Vec::new();
    if !case.lacking.iter().any(|gpu| reachable(gpu)) {
        return causes;
    }
    if undeclared.raw < dies {
        let text = format!(
            "There are {dies} dies with big BARs, and the address space has room for {} at a time.",
            undeclared.raw
        );
        if undeclared.raw > 0 {
            causes.push((Cause::TooManyDies, text));
        }
        return causes;
    }
    let is_low_full = lacks_low_bar || undeclared.live < dies && potential.max_live_dies.is_some();
    let high = Size(case.high_windows().iter().map(|w| w.size()).fold(0, u64::saturating_add));
    if case.report.knows(Missing::RootWindows) && high.0 > 0 {
        if declared.raw < dies || declared.live < undeclared.live {
            let text = format!(
                "The {high} that firmware declares above 4 GiB cannot hold {}, but the free space \
                 around it could.",
                counted(dies, "big BAR")
            );
            causes.push((Cause::WindowTooSmall, text));
        } else if !is_low_full {
            causes.push((Cause::KernelOversizing, oversizing(case, potential, high)));
        }
    }
    if is_low_full {
        causes.push(low_window_full());
    }
    causes
}

fn oversizing(case: &Case, potential: &Potential, high: Size) -> String {
    let mut text = format!(
        "The BARs would fit if packed tightly, but the kernel rounds bridge windows up: it asks for \
         {}, aligned, and firmware declares {high}.",
        Size(case.kernel_demand())
    );
    let layout = &potential.widest;
    if let [die] = layout.swapped_dies().collect::<Vec<_>>().as_slice() {
        let mut seats =
            layout.seats_for(die.index, Mode { access: Access::Vfio, shared: false }).iter();
        let seat = seats.find(|seat| case.high_windows().iter().any(|w| w.covers(seat.span())));
        if let Some((seat, flank)) = seat.and_then(|seat| Some((seat, seat.flank?))) {
            let side = if flank < seat.slots { "below" } else { "above" };
            text += &format!(
                " The big BAR fits at {}, with the other just {side}.",
                Size(seat.slots.start())
            );
        }
    }
    text
}
