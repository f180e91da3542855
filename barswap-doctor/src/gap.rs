//! What a report leaves out.

use serde::Serialize;

/// Something that the report does not tell, and the command that does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Gap {
    pub what: &'static str,
    pub command: &'static str,
}
