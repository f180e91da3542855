//! The complaints of NVIDIA's driver.

use barswap_core::machine::lines::fields::{address, after, between};
use barswap_core::pci::PciAddress;

use crate::parse::function::{Function, Functions, bar};

const DISPLAY_CLASS_CODE: u32 = 0x03_0000;
const MAX_WORDS: usize = 16;

pub fn take(line: &str, functions: &mut Functions) {
    let Some(message) = after(line, "NVRM:") else { return };
    let is_lost = message.contains("fallen off the bus") || message.contains("): 79,");
    let empty_bar = match between(message, "BAR", ' ') {
        Some(index) if message.contains(" is 0M @ 0x0") => index.parse().ok(),
        _ => None,
    };
    if !is_lost && empty_bar.is_none() {
        return;
    }
    let Some(address) = gpu(message) else { return };

    let function = functions.entry(address).or_default();
    function.class.get_or_insert(DISPLAY_CLASS_CODE);
    function.name.get_or_insert_with(|| "NVIDIA GPU".to_owned());
    function.is_lost |= is_lost;
    if let Some(index) = empty_bar {
        unassign(function, index);
    }
}

/// The driver says the same of upper halves and unused registers. Only BARs 0 and 1 must exist.
fn unassign(function: &mut Function, index: u8) {
    if let Some(known) = function.bars.get_mut(&index) {
        (known.address, known.assigned) = (0, false);
    } else if index <= 1 && !function.is_upper_half(index) {
        function.bars.insert(index, bar(index, 0, None, index == 1, index == 1));
    }
}

/// Finds `0000:03:00.0`, `(PCI:0000:03:00.0)` or `(PCI:0000:03:00):`.
fn gpu(message: &str) -> Option<PciAddress> {
    message.split(' ').take(MAX_WORDS).find_map(|word| {
        let word = word.trim_matches(['(', ')', ':', ',', '.']).trim_start_matches("PCI:");
        let has_no_function = word.len() == "0000:00:00".len();
        match address(word) {
            None if has_no_function => address(&format!("{word}.0")),
            found => found,
        }
    })
}
