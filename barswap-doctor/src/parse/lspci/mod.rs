//! lspci, at any verbosity.

mod dump;
mod entry;
mod heading;
mod headless;
mod tree;

pub use tree::Tree;

use super::function::Functions;
use entry::Entry;
use headless::Headless;

/// The labels of an entry's last lines.
const LATE_LABELS: [&str; 3] = [
    "Capabilities: ",
    "Kernel driver in use: ",
    "Kernel modules: ",
];

#[derive(Default)]
pub struct Listing {
    pub functions: Functions,
    pub shows_iommu: bool,
    /// Whether this lspci can tag an open window as 64-bit, so that its 32-bit tags are true.
    pub has_true_tags: bool,
    pub headless: Headless,
    /// Whether lines were left out before an entry.
    pub has_hole: bool,
    is_interrupted: bool,
    current: Option<Entry>,
}

impl Listing {
    pub fn take(&mut self, line: &str) -> bool {
        if let Some((address, function)) = heading::read(line) {
            self.has_hole |= self.is_interrupted;
            // A lower address begins another listing, and this one may have been cut off.
            self.close(
                self.current
                    .as_ref()
                    .is_some_and(|entry| entry.address < Some(address)),
            );
            self.current = Some(Entry::new(address, function));
            return true;
        }
        if self
            .current
            .as_ref()
            .is_some_and(|entry| entry.has_passed(line))
        {
            self.interrupt();
        }
        self.has_hole |= self.current.is_none()
            && self.functions.is_empty()
            && LATE_LABELS.iter().any(|label| line.starts_with(label));
        let is_taken = match &mut self.current {
            Some(entry) => entry.take(line),
            None => self.headless.take(line),
        };
        // An entry ends at grep's mark for lines left out, and at the next command.
        if !is_taken && (line == "--" || line.contains("lspci")) {
            self.interrupt();
            self.is_interrupted = line == "--" && !self.functions.is_empty();
        }
        is_taken
    }

    /// Ends the current function's entry, which may have had more to it.
    pub fn interrupt(&mut self) {
        self.close(false);
    }

    fn close(&mut self, is_whole: bool) {
        self.headless.close();
        let Some(entry) = self.current.take() else {
            return;
        };
        self.shows_iommu |= entry.has_iommu_group;
        self.has_true_tags |= entry.has_open_64_bit_tag;
        let Some(address) = entry.address else { return };
        let mut function = entry.finish(is_whole);
        if let Some(earlier) = self.functions.remove(&address) {
            function.fill_from(earlier);
        }
        self.functions.insert(address, function);
    }
}
