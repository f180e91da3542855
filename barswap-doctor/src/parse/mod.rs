//! Reading what owners paste.
//!
//! A paste may hold several commands' output, in any order and with nothing to mark where each
//! begins. So each line is cleaned and offered to every parser, and what they gather is merged.

mod clean;
mod error;
mod function;
mod hwloc;
mod input;
mod iomem;
mod log;
mod lspci;
mod merge;
mod names;

use barswap_core::machine::lines::cpu;
use barswap_core::machine::report::Report;

pub use error::ParseError;
pub use input::read;

/// The most text that is read, before and after decompression.
pub const MAX_REPORT_BYTES: usize = 64 << 20;
/// The most PCI functions in a report.
pub const MAX_FUNCTIONS: usize = 4096;
/// The most RAM ranges, reserved ranges and root windows in a report, all told.
pub const MAX_RANGES: usize = 4096;

/// Searching a line has a fixed cost, which a flood of tiny lines would multiply.
const SHORTEST_MESSAGE: usize = "Linux version 6".len();

/// What each parser has gathered.
#[derive(Default)]
struct Sources {
    lspci: lspci::Listing,
    tree: lspci::Tree,
    log: log::Boot,
    iomem: iomem::Listing,
    hwloc: hwloc::Topology,
    address_bits: Option<u8>,
}

/// The one machine that all of `texts` describe.
pub fn report(texts: &[String]) -> Result<Report, ParseError> {
    if texts.iter().map(String::len).sum::<usize>() > MAX_REPORT_BYTES {
        return Err(ParseError::TooLarge);
    }
    let mut sources = Sources::default();
    let mut buffer = String::new();
    for text in texts {
        for raw in text.split(['\n', '\r']).filter(|raw| !raw.is_empty()) {
            sources.take(clean::line(raw, &mut buffer));
            if sources.most_functions() > MAX_FUNCTIONS {
                return Err(ParseError::TooManyFunctions);
            }
        }
        sources.lspci.interrupt();
    }
    merge::report(sources)
}

impl Sources {
    fn take(&mut self, line: &str) {
        let is_taken = line.is_empty()
            || self.iomem.take(line)
            || self.hwloc.take(line)
            || self.tree.take(line)
            || self.lspci.take(line);
        if !is_taken && line.len() >= SHORTEST_MESSAGE {
            self.log.take(line);
            self.address_bits = cpu::address_bits(line).or(self.address_bits);
        }
    }

    fn most_functions(&self) -> usize {
        [&self.lspci.functions, &self.tree.functions, &self.log.functions, &self.hwloc.functions]
            .iter()
            .fold(0, |most, functions| most.max(functions.len()))
    }
}
