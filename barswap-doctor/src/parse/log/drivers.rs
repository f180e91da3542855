//! The complaints of GPU drivers.

use barswap_core::machine::history::Complaint;
use barswap_core::machine::lines::fields::{address, after, between, first_word, hex};
use barswap_protocol::PciAddress;

use crate::parse::function::{Function, Functions, bar};

const DISPLAY_CLASS_CODE: u32 = 0x03_0000;
const MAX_WORDS: usize = 16;
/// Each driver, and what to call a GPU that is known only by it.
const DRIVERS: [(&str, &str); 6] = [
    ("nvidia", "NVIDIA GPU"),
    ("nouveau", "NVIDIA GPU"),
    ("amdgpu", "AMD GPU"),
    ("radeon", "AMD GPU"),
    ("i915", "Intel GPU"),
    ("xe", "Intel GPU"),
];

/// What amdgpu, i915 and xe say when they keep a small BAR.
const NOT_RESIZED: [&str; 5] = [
    "Failed to resize BAR",
    "Problem resizing BAR",
    "Not enough PCI address space for a large BAR",
    "Using a reduced BAR size",
    "Small BAR device",
];

#[derive(Default)]
pub struct Drivers {
    /// What a line said of a GPU that it did not name. The probe's failure follows, and does.
    pub pending: Option<Complaint>,
    /// The GPU that a driver last spoke of.
    latest: Option<PciAddress>,
}

impl Drivers {
    /// Reads a line of NVIDIA's resource manager.
    pub fn take_nvrm(&mut self, message: &str, functions: &mut Functions) {
        if message.contains("assigned to your NVIDIA device is invalid") {
            self.pending = Some(Complaint::BarIsMissing);
        } else if message.contains("probe routine failed") && self.latest.is_none() {
            self.pending = self.pending.max(Some(Complaint::ProbeFailed));
        }
        let is_lost = message.contains("fallen off the bus") || message.contains("): 79,");
        let is_empty =
            after(message, "M @ ").is_some_and(|rest| hex(first_word(rest)) == Some(0u64));
        let index = between(message, "BAR", ' ').and_then(|index| index.parse().ok());
        let empty_bar = if is_empty { index } else { None };
        if !is_lost && empty_bar.is_none() {
            return;
        }
        let Some(address) = nvrm_address(message) else {
            self.pending = self.pending.max(empty_bar.map(|_| Complaint::BarIsMissing));
            return;
        };
        let function = self.gpu(address, "NVIDIA GPU", functions);
        function.is_lost |= is_lost;
        if let Some(index) = empty_bar {
            self.pending = None;
            function.logged.complaint = Some(Complaint::BarIsMissing);
            unassign(function, index);
        }
    }

    /// Reads any other line. `device` is the function that it begins with. Returns whether a
    /// GPU's driver spoke of it.
    pub fn take(
        &mut self,
        line: &str,
        device: Option<PciAddress>,
        functions: &mut Functions,
    ) -> bool {
        let probed = after(line, "probe of ").map(first_word).and_then(address);
        let says = |words| line.contains(words);
        let is_missing = says("BAR=0M") || says("register mmio base: 0x00000000");
        let has_failed = says("Fatal error during GPU init") || says("probe ") && says(" failed");
        let failure = has_failed.then_some(Complaint::ProbeFailed);
        let complaint = if is_missing {
            Some(Complaint::BarIsMissing)
        } else {
            failure
        };
        if complaint.is_none() && device.is_none() {
            return false;
        }
        let is_speaker = |&&(driver, _): &&(&str, &str)| {
            let mut words = line
                .split(' ')
                .take(MAX_WORDS)
                .map(|word| word.trim_end_matches(':'));
            words.any(|word| word.rsplit(';').next() == Some(driver))
        };
        // A host may be named after a driver, and `pci` speaks for none.
        let is_from_pci = says("pci 0") || says("port 0");
        let speaker = if is_from_pci {
            None
        } else {
            DRIVERS.iter().find(is_speaker)
        };
        match (speaker, probed.or(device)) {
            (Some((_, name)), Some(address)) => {
                let said = complaint.and_then(|_| self.pending.take()).max(complaint);
                let logged = &mut self.gpu(address, name, functions).logged;
                logged.complaint = logged.complaint.max(said);
                logged.is_not_resized |= NOT_RESIZED.into_iter().any(says);
            }
            // Older kernels leave the function out of what DRM prints.
            (_, None) if is_missing || says("GPU init") => {
                self.pending = self.pending.max(complaint)
            }
            _ => {}
        }
        speaker.is_some()
    }

    fn gpu<'a>(&mut self, at: PciAddress, name: &str, all: &'a mut Functions) -> &'a mut Function {
        self.latest = Some(at);
        let function = all.entry(at).or_default();
        function.class.get_or_insert(DISPLAY_CLASS_CODE);
        function.name.get_or_insert_with(|| name.to_owned());
        function
    }
}

/// Marks a BAR as having no address. The driver says the same of upper halves and unused registers.
/// Only BARs 0 and 1 must exist.
fn unassign(function: &mut Function, index: u8) {
    function.logged.unsettled.remove(&index);
    if let Some(known) = function.bars.get_mut(&index) {
        known.address = 0;
        known.assigned = false;
    } else if index <= 1 && !function.is_upper_half(index) {
        function
            .bars
            .insert(index, bar(index, 0, None, index == 1, index == 1));
    }
}

/// Finds `0000:03:00.0`, `(PCI:0000:03:00.0)`, `(PCI:0000:03:00):`, or old drivers'
/// `(PCI:0003:00.0)`.
pub fn nvrm_address(message: &str) -> Option<PciAddress> {
    message.split(' ').take(MAX_WORDS).find_map(|word| {
        let word = word
            .trim_matches(['(', ')', ':', ',', '.'])
            .trim_start_matches("PCI:");
        match word.len() {
            9 => address(word.strip_prefix("00")?),
            10 => address(&format!("{word}.0")),
            _ => address(word),
        }
    })
}
