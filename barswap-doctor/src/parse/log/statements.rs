//! Finding the drivers' own reasons in the log, wherever a line has been broken.

use barswap_core::machine::history::Statement;
use barswap_protocol::PciAddress;

use super::drivers::nvrm_address;
use crate::driver_rules::{NVIDIAFB, NVIDIAFB_LETS_GO, RULES};
use crate::parse::has_any;

/// The most statements that are kept, which is more than one machine's GPUs can earn.
const MOST_STATEMENTS: usize = 1024;
/// The most of a line that is searched. syslog puts a message of several lines on one.
const MOST_BYTES: usize = 2048;

#[derive(Default)]
pub struct Statements {
    pub found: Vec<Statement>,
    /// The last line, if it was a driver's, and the GPU that it named.
    previous: Option<(String, Option<PciAddress>)>,
}

impl Statements {
    pub fn take(&mut self, line: &str) {
        let is_drivers = has_any(line, &["NVRM", "nvrm", "nvidia", "RmInit"]);
        if let Some((start, gpu)) = self.previous.take() {
            let whole = start.clone() + &squeezed(line);
            let is_new_message = is_drivers || nvrm_address(line).is_some();
            let end = if is_new_message {
                start.len()
            } else {
                whole.len()
            };
            self.search(&whole, end, gpu);
        }
        if is_drivers {
            let text = squeezed(line);
            let gpu = nvrm_address(line);
            self.search(&text, text.len(), gpu);
            self.previous = Some((text, gpu));
        }
    }

    /// Notes each rule whose words begin before `end`.
    fn search(&mut self, text: &str, end: usize, gpu: Option<PciAddress>) {
        let after = |words: &&str| {
            let words = squeezed(words);
            let start = text.find(&words).filter(|&start| start < end)?;
            Some(&text[start + words.len()..])
        };
        for rule in RULES {
            if rule.name == NVIDIAFB && after(&NVIDIAFB_LETS_GO).is_some() {
                self.found.retain(|old| old.reason != rule.name);
            } else if let Some(rest) = rule.words.iter().find_map(after) {
                self.found
                    .retain(|old| old.reason != rule.name || old.gpu != gpu);
                self.found.push(Statement {
                    reason: rule.name.to_owned(),
                    gpu,
                    number: rest.chars().take_while(Statement::is_of_a_number).collect(),
                });
                self.found.truncate(MOST_STATEMENTS);
            }
        }
    }
}

fn squeezed(text: &str) -> String {
    let kept = text.bytes().take(MOST_BYTES).filter(u8::is_ascii_graphic);
    kept.map(|byte| char::from(byte.to_ascii_lowercase()))
        .collect()
}
