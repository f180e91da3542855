//! `barswap snapshot`, which saves a machine as one JSON file.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use barswap_core::machine::snapshot;

use crate::args::Snapshot;
use crate::output::{named_file, write_file};
use crate::source;

pub fn run(socket: &Path, args: &Snapshot) -> Result<()> {
    let (report, _) = source::load(socket, &args.source)?;
    let json = snapshot::to_json(&report)? + "\n";
    match named_file(args.output.as_deref()) {
        Some(path) => write_file(path, json)?,
        None => io::stdout().write_all(json.as_bytes())?,
    }
    for part in &report.missing {
        let (what, command) = part.explain();
        eprintln!("barswap: the snapshot lacks {what}, which `{command}` shows");
    }
    Ok(())
}
