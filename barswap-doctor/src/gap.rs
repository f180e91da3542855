//! What a report leaves out.

use barswap_core::machine::report::Missing;
use serde::Serialize;

/// The command that gives all that a diagnosis takes.
pub const REPORT_COMMAND: &str =
    "(lscpu; sudo journalctl -k -b; sudo lspci -nnvv; sudo cat /proc/iomem) > report.txt";

/// Something that the report does not tell, and the command that does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Gap {
    /// What is not known.
    pub what: &'static str,
    /// The command that would show it.
    pub command: &'static str,
}

impl Gap {
    pub(crate) fn sentence(&self) -> String {
        format!("Unknown: {}; see `{}`.", self.what, self.command)
    }
}

impl From<Missing> for Gap {
    fn from(part: Missing) -> Self {
        let (what, command) = part.explain();
        Self { what, command }
    }
}
