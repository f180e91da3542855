//! The kernel's passes over all BARs, and what is plugged in afterwards.

use barswap_core::machine::history::History;
use barswap_core::machine::lines::fields::{after, first_word, hex};

/// Messages that come after the kernel has placed what it found at boot.
const ENDS: [&str; 4] = [
    "PCI: CLS ",
    "Freeing unused kernel",
    "Trying to unpack rootfs",
    "Some PCI device resources are unassigned",
];

#[derive(Default)]
pub struct Allocation {
    /// Whether what is found from now on was plugged in.
    pub is_hot_plugging: bool,
    pub has_ended: bool,
}

impl Allocation {
    pub fn take(&mut self, line: &str, history: &mut History) {
        let says = |words: &str| line.contains(words);
        if says("VF BAR ") || says("VF(n) BAR") {
            history.has_unplaced_virtual_function |= says("no space") || says("failed to assign");
        } else if says("try to assign unassigned res") {
            history.has_reallocated = true;
        } else if says("thunderbolt ") && says("new device found") {
            history.has_thunderbolt = true;
            self.is_hot_plugging = true;
        } else if says("pciehp") && (says("Card present") || says("Link Up") || says("Attention")) {
            self.is_hot_plugging = true;
        } else if let Some(size) = after(line, "Need 0x")
            && says("MMIO space")
        {
            history.refused_by_hyper_v = history.refused_by_hyper_v.max(hex(first_word(size)));
        } else if !self.has_ended {
            self.has_ended = ENDS.into_iter().any(says) || says("pci_bus ") && says(": resource ");
        }
    }
}
