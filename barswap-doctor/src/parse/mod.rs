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
mod platform;
mod web;
mod wrapping;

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

/// The shortest line that is searched. Searching a line has a fixed cost, which a flood of tiny
/// lines would multiply.
const SHORTEST_MESSAGE: usize = "Linux version 6".len();

/// What each parser has gathered.
#[derive(Default)]
struct Sources {
    lspci: lspci::Listing,
    tree: lspci::Tree,
    log: log::Boot,
    iomem: iomem::Listing,
    hwloc: hwloc::Topology,
    platform: platform::Signs,
    address_bits: Option<u8>,
}

/// Parses the one machine that all of `texts` describe.
pub fn report(texts: &[String]) -> Result<Report, ParseError> {
    if texts.iter().map(String::len).sum::<usize>() > MAX_REPORT_BYTES {
        return Err(ParseError::TooLarge);
    }
    let mut sources = Sources::default();
    let mut buffer = String::new();
    for text in texts {
        // A line is held until the next has shown that it is whole.
        let mut held = String::new();
        for raw in web::plain(&wrapping::unquoted(text))
            .split(['\n', '\r'])
            .filter(|raw| !raw.is_empty())
        {
            let line = clean::line(raw, &mut buffer);
            if line.is_empty() || wrapping::join(&mut held, line) {
                continue;
            }
            sources.take(&held);
            line.clone_into(&mut held);
            if sources.most_functions() > MAX_FUNCTIONS {
                return Err(ParseError::TooManyFunctions);
            }
        }
        sources.take(&held);
        sources.lspci.interrupt();
    }
    merge::report(sources)
}

/// Adds to the report of a live machine what only its log tells. How its BARs stand is known
/// already.
pub fn add_history(live: &mut Report, log: impl Iterator<Item = String>) {
    let Ok(logged) = report(&[log.flat_map(|line| [line, "\n".to_owned()]).collect()]) else {
        return;
    };
    let history = &mut live.facts.history;
    *history = logged.facts.history;
    history.complaints.clear();
    history.unsettled.clear();
    history.has_nameless_complaint = false;
    history.nameless_failures = history.refused_by_hyper_v.iter().count();
    history.omits_devices = false;
    history.ends_early = false;
    history.has_cut_line = false;
}

impl Sources {
    fn take(&mut self, line: &str) {
        self.log.statements.take(line);
        let is_taken = line.is_empty()
            || self.iomem.take(line)
            || self.hwloc.take(line)
            || self.tree.take(line)
            || self.lspci.take(line);
        // grep marks the lines that it leaves out like this.
        if line == "--" {
            self.log.interrupt();
        }
        if !is_taken && line.len() >= SHORTEST_MESSAGE {
            self.log.take(line);
            self.platform.take(line);
            self.address_bits = cpu::address_bits(line).or(self.address_bits);
        }
    }

    fn most_functions(&self) -> usize {
        [
            &self.lspci.functions,
            &self.tree.functions,
            &self.log.functions,
            &self.hwloc.functions,
        ]
        .iter()
        .fold(0, |most, functions| most.max(functions.len()))
    }
}

/// Whether `text` contains any of `phrases`.
fn has_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}
