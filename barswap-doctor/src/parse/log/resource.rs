//! What the kernel says of a BAR or a bridge's window.
//!
//! ```text
//! reg 0x14: [mem 0x00000000-0x3ffffffff 64bit pref]            BAR 1 [mem 0x0-0x3ffffffff ...]
//! BAR 1: assigned [mem 0x400000000-0x7ffffffff 64bit pref]     BAR 1 [mem ...]: assigned
//! BAR 15: no space for [mem size 0xc00000000 64bit pref]       bridge window [mem ...]: can't ...
//! ```

use barswap_core::Range;
use barswap_core::pci::reg;

use crate::parse::fields::{after, between, first_word, hex, range};
use crate::parse::function::{BAR_COUNT, Function, Width, bar};

/// A bridge's memory windows are resources 14 and 15, or 8 and 9 in a kernel without SR-IOV.
const WINDOWS: [u8; 2] = [14, 15];
const WINDOWS_WITHOUT_IOV: [u8; 2] = [8, 9];
const BRIDGE_CLASS: u32 = 0x0604;

const UNPLACED: [&str; 9] = [
    "no space",
    "failed to assign",
    "can't assign",
    "can't claim",
    "conflicts with",
    "not assigned",
    "not claimed",
    "releasing",
    "released",
];

pub struct Resource {
    /// `None` for one that is called a bridge window.
    number: Option<u8>,
    event: Event,
    range: Option<Range>,
    size: Option<u64>,
    /// `None` where the wording leaves it out.
    wide: Option<bool>,
    prefetchable: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    Listed,
    Placed,
    Unplaced,
}

pub fn read(message: &str) -> Option<Resource> {
    let Some((before, rest)) = message.split_once("[mem ") else { return old_failure(message) };
    let (inside, behind) = rest.split_once(']')?;
    let (number, verb) = subject(before)?;
    let says = |words: &&str| before.contains(words) || behind.contains(words);
    let event = if UNPLACED.iter().any(says) {
        Event::Unplaced
    } else if ["assigned", "trying firmware assignment"].iter().any(says) {
        Event::Placed
    } else if verb.is_empty() && behind.is_empty() && !inside.contains("disabled") {
        Event::Listed
    } else {
        return None;
    };
    let range = range(first_word(inside));
    let stated = inside.strip_prefix("size ").map(first_word).and_then(hex);
    Some(Resource {
        number,
        event,
        range,
        size: range.map(Range::size).or(stated),
        wide: Some(inside.contains("64bit")),
        prefetchable: inside.contains("pref"),
    })
}

/// Reads `BAR 1: can't assign mem pref (size 0x400000000)`.
fn old_failure(message: &str) -> Option<Resource> {
    let kind = after(message, "can't assign mem")?;
    Some(Resource {
        number: Some(subject(message)?.0?),
        event: Event::Unplaced,
        range: None,
        size: between(kind, "(size ", ')').and_then(hex),
        wide: None,
        prefetchable: kind.contains("pref"),
    })
}

/// The resource's number, and the words after its name. ROMs and VF BARs give `None`.
fn subject(text: &str) -> Option<(Option<u8>, &str)> {
    let text = text.trim_start_matches("can't enable device: ").trim_start_matches("can't claim ");
    if let Some(rest) = text.strip_prefix("bridge window") {
        return Some((None, rest.trim()));
    }
    let (kind, rest) = text.split_once(' ')?;
    let (number, rest) = rest.split_once(' ')?;
    let number = number.trim_end_matches(':');
    let number = match kind {
        "BAR" | "resource" => number.parse().ok()?,
        "reg" => Some(hex::<u8>(number)?.checked_sub(reg::BAR0)? / 4).filter(|&n| n < BAR_COUNT)?,
        _ => return None,
    };
    Some((Some(number), rest.trim()))
}

impl Resource {
    /// Whether this is a BAR as the kernel first found it.
    pub fn is_listing(&self) -> bool {
        self.event == Event::Listed && self.number.is_some()
    }

    /// Whether the function's BARs have all been listed by now. A GPU's last register is for I/O.
    pub fn ends_listing(&self) -> bool {
        let registers = if self.wide == Some(true) { 2 } else { 1 };
        !self.is_listing() || self.number.is_some_and(|index| index >= BAR_COUNT - 1 - registers)
    }

    pub fn apply(&self, function: &mut Function) {
        let placed = self.range.filter(|range| self.event != Event::Unplaced && range.start() != 0);
        let is_bridge = function.class.is_some_and(|class| class >> 8 == BRIDGE_CLASS);
        let is_window = |n| WINDOWS.contains(&n) || is_bridge && WINDOWS_WITHOUT_IOV.contains(&n);
        match self.number {
            Some(index) if index < BAR_COUNT => {
                let known = function.bars.get(&index);
                let size = self.size.filter(|size| size.is_power_of_two());
                let size = size.or(known.and_then(|bar| bar.size));
                let needs_64_bits = size.is_some_and(|size| size > u32::MAX.into());
                let wide = self.wide.or(known.map(|bar| bar.wide)).unwrap_or(needs_64_bits);
                let address = placed.map_or(0, Range::start);
                function.bars.insert(index, bar(index, address, size, wide, self.prefetchable));
            }
            Some(number) if !is_window(number) => {}
            _ if self.prefetchable => {
                function.prefetch_window = Some(placed);
                if let Some(wide) = self.wide {
                    function.show_width(if wide { Width::Shown64 } else { Width::Shown32 });
                }
            }
            _ => function.memory_window = Some(placed),
        }
    }
}
