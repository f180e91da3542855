//! The headline, and the map of the slots in which dies take turns.

use std::collections::BTreeSet;

use anstyle::{AnsiColor, Style};
use barswap_protocol::size::Size;
use barswap_protocol::text::{counted, joined};
use barswap_protocol::{DieIndex, LeaseStatus, SlotStatus, Status};

/// The width to draw for where no terminal gives one.
pub const COLUMNS: usize = 80;
const BOX_WIDTH: usize = 18;

/// Returns whether any dies take turns. Where none do, slots and swaps are of no concern to the
/// owner.
pub fn has_swaps(status: &Status) -> bool {
    let usable = status.dies().filter(|die| die.unavailable.is_none());
    status.paging.is_some() || status.capacity.live_dies < usable.count()
}

/// Returns the slots in which dies take turns. Those that a fixed or paged die has for good never
/// change, and are left out.
fn swapped_slots(status: &Status) -> Vec<&SlotStatus> {
    let is_fixed = |slot: &SlotStatus| {
        status
            .dies()
            .any(|die| (die.fixed || die.paged_in.is_some()) && die.slot == Some(slot.index))
    };
    if !has_swaps(status) {
        return Vec::new();
    }
    status.slots.iter().filter(|slot| !is_fixed(slot)).collect()
}

/// Sums up the machine, as in "16 dies on 8 cards, 15 shrunk to 256 MiB, 2 slots".
pub fn headline(status: &Status) -> String {
    let dies = counted(status.dies().count(), "die");
    let mut text = format!("{dies} on {}", counted(status.cards.len(), "card"));
    let shrunk: Vec<_> = status
        .dies()
        .filter(|die| die.shrunk_from.is_some())
        .collect();
    let sizes: BTreeSet<_> = shrunk
        .iter()
        .filter_map(|die| die.bar_size.map(Size))
        .collect();
    if !sizes.is_empty() {
        text += &format!(", {} shrunk to {}", shrunk.len(), joined(&sizes, " or "));
    }
    let slots = swapped_slots(status).len();
    if let Some(paging) = &status.paging {
        let paged = status.dies().filter(|die| die.paged_in.is_some()).count();
        text += &format!(
            ", {paged} paged through {}",
            counted(paging.slots.len(), "slot")
        );
    } else if slots > 0 {
        text += &format!(", {}", counted(slots, "slot"));
    }
    text
}

pub fn slot_map(status: &Status, columns: usize) -> String {
    let per_row = (columns.saturating_sub(1) / (BOX_WIDTH + 1)).max(1);
    let slots = swapped_slots(status);
    let rows = slots.chunks(per_row).map(|slots| {
        let boxes: Vec<_> = slots.iter().map(|slot| slot_box(status, slot)).collect();
        let rule = |joint| joined(slots.iter().map(|_| "─".repeat(BOX_WIDTH)), joint);
        let lines = (0..4).map(|line| {
            let cells = boxes.iter().map(|(style, lines)| {
                format!(
                    "{style} {:width$}{style:#}",
                    lines[line],
                    width = BOX_WIDTH - 1
                )
            });
            format!("│{}│\n", joined(cells, "│"))
        });
        format!("┌{}┐\n{}└{}┘", rule("┬"), joined(lines, ""), rule("┴"))
    });
    joined([headline(status)].into_iter().chain(rows), "\n")
}

/// Returns the slot map in one line, unless there is no slot to show.
pub fn slot_line(status: &Status) -> Option<String> {
    let slots = swapped_slots(status);
    if slots.is_empty() {
        return None;
    }
    let cells = slots.iter().map(|slot| {
        let (style, _) = slot_box(status, slot);
        let vacant = if slot.companion_of.is_some() {
            "flank"
        } else {
            "free"
        };
        let occupant = slot
            .die
            .map_or(vacant.to_owned(), |die| format!("die {die}"));
        format!("{style}[{occupant}]{style:#}")
    });
    Some(format!("Slots: {}", joined(cells, " ")))
}

fn slot_box(status: &Status, slot: &SlotStatus) -> (Style, [String; 4]) {
    let title = format!("slot {}, {}", slot.index, Size(slot.size));
    let base = format!("{:#x}", slot.base);
    let Some(die) = slot.die else {
        let state = slot
            .companion_of
            .map_or("free".to_owned(), |die| format!("flank of die {die}"));
        return (Style::new().dimmed(), [title, base, state, String::new()]);
    };
    let card = status
        .cards
        .iter()
        .find(|card| card.dies.iter().any(|d| d.index == die));
    let occupant = format!(
        "die {die}{}",
        joined(card.map(|c| format!(", card {}", c.index)), "")
    );
    let state = status.dies().find(|own| own.index == die);
    let is_unavailable = state.is_some_and(|die| die.unavailable.is_some());
    let is_resident = state.is_some_and(|die| die.resident);
    let (colour, holder) = match lease_on(status, die) {
        None if is_unavailable => (AnsiColor::Red, "unavailable".to_owned()),
        None if is_resident => (AnsiColor::Blue, "resident".to_owned()),
        None => (AnsiColor::Blue, "not leased".to_owned()),
        Some(lease) if lease.quarantine.is_some() => (AnsiColor::Red, "quarantined".to_owned()),
        Some(lease) => (AnsiColor::Green, format!("lease {}", lease.lease)),
    };
    (colour.on_default(), [title, base, occupant, holder])
}

pub fn lease_on(status: &Status, die: DieIndex) -> Option<&LeaseStatus> {
    status.leases.iter().find(|lease| lease.has_die(die))
}
