//! Printing results and errors, for people or as JSON.

use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use barswap_plan::PlanError;
use barswap_protocol::text::presentable;
use barswap_protocol::{Fault, FaultKind};
use comfy_table::{Table, presets};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as JSON, or else `text`. Colours in `text` are dropped unless standard output
    /// is a terminal.
    pub fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json {
            serde_json::to_string_pretty(value)?
        } else {
            text()
        };
        // It is one write, so that a script which waits for `serve`'s URLs never finds only some.
        let lines = format!("{}\n", text.trim_end());
        Ok(anstream::stdout().write_all(lines.as_bytes())?)
    }

    /// Prints an error on standard error, and with `--json` on standard output too.
    pub fn error(self, error: &anyhow::Error, fault: Option<&Fault>, may_wait: bool) {
        let is_busy = fault.is_some_and(|fault| fault.is(FaultKind::Busy));
        let hint = if is_busy && may_wait {
            ". Try again later, or queue with --wait"
        } else {
            ""
        };
        tell(format!("{error:#}{hint}"));
        if self.json {
            let fault = fault
                .cloned()
                .unwrap_or(FaultKind::Failed.saying(format!("{error:#}")));
            let mut fields = json!(fault.parameters);
            fields["message"] = json!(fields["message"].as_str().map(presentable));
            fields["error"] = json!(fault.error.rsplit('.').next());
            if let Some(PlanError::NothingFits { remedies, .. }) = error.downcast_ref() {
                fields["error"] = json!("NeverFits");
                fields["remedies"] = json!(remedies);
            }
            if let Err(also) = self.print(&fields, String::new) {
                tell(also);
            }
        }
    }
}

/// Prints an error or a note on standard error.
pub fn tell(message: impl Display) {
    eprintln!("barswap: {}", presentable(message));
}

/// Returns the file that an `--output` names, unless it is `-` for standard output.
pub fn named_file(path: Option<&Path>) -> Option<&Path> {
    path.filter(|path| path.as_os_str() != "-")
}

pub fn write_file(path: &Path, text: String) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// Lays out columns with a heading and no rules.
pub fn table(heading: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(heading)
        .add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
