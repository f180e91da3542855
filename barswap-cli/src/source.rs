//! Getting a report: from this machine, a snapshot, or what someone pasted.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use barswap_core::config::Config;
use barswap_core::machine::live::System;
use barswap_core::machine::report::Report;
use barswap_core::machine::snapshot;
use barswap_core::text::{joined, printable};
use barswap_doctor::parse;

use crate::args::Source;

pub fn load(source: &Source) -> Result<(Report, Config)> {
    let config = Config::load(source.config.as_deref())?;
    if source.from.is_empty() {
        return Ok((System::default().report(&config.board_table())?, config));
    }
    let mut texts = Vec::new();
    for path in &source.from {
        let text = read(path).with_context(|| name(path))?;
        if snapshot::is_snapshot(&text) {
            if source.from.len() > 1 {
                bail!("{} is a snapshot of a whole machine; give it alone", name(path));
            }
            return Ok((snapshot::parse(&text).with_context(|| name(path))?, config));
        }
        texts.push(text);
    }
    let names = || joined(source.from.iter().map(|path| name(path)), ", ");
    Ok((parse::report(&texts).with_context(names)?, config))
}

fn read(path: &Path) -> Result<String> {
    Ok(if is_stdin(path) {
        parse::read(io::stdin().lock())
    } else {
        parse::read(File::open(path)?)
    }?)
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".to_owned() } else { printable(&path.to_string_lossy()) }
}
