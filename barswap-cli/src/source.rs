//! Getting a report: from this machine, the simulator, a rig file, a snapshot, or what someone
//! pasted.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use barswap_client::Client;
use barswap_core::config::Config;
use barswap_core::machine::live::System;
use barswap_core::machine::report::Report;
use barswap_core::machine::snapshot;
use barswap_core::rig::Rig;
use barswap_core::trial::{Memory, RANGES_FILE};
use barswap_doctor::parse;
use barswap_protocol::Status;
use barswap_protocol::text::{joined, printable};

use crate::args::Source;

pub fn load(socket: &Path, source: &Source) -> Result<(Report, Config)> {
    let config = Config::load(source.config.as_deref())?;
    if source.from.is_empty() {
        let system = System::default();
        let mut report = system.report(&config.board_table())?;
        parse::add_history(&mut report, system.kernel_log());
        report.machine.findings.dead = Memory::load(RANGES_FILE.as_ref())?.dead;
        let status = Client::connect(socket).and_then(|mut client| client.status());
        if let Some(status) = status.ok().filter(|status| !status.simulated) {
            add_status(&mut report, &status);
        }
        return Ok((report, config));
    }
    let mut texts = Vec::new();
    for path in &source.from {
        let text = read(path).with_context(|| name(path))?;
        if snapshot::is_snapshot(&text) {
            if source.from.len() > 1 {
                bail!(
                    "{} is a snapshot of a whole machine; give it alone",
                    name(path)
                );
            }
            return Ok((snapshot::parse(&text).with_context(|| name(path))?, config));
        }
        texts.push(text);
    }
    let names = || joined(source.from.iter().map(|path| name(path)), ", ");
    Ok((parse::report(&texts).with_context(names)?, config))
}

/// Returns a rig as it is at boot.
pub fn load_rig(rig: &Path, source: &Source) -> Result<(Report, Config)> {
    let mut config = Config::load(source.config.as_deref())?;
    let description = Rig::describe(rig, &config.board_table())?;
    config.boards.extend(description.boards);
    Ok((description.report, config))
}

/// Returns the machine of a simulator that listens on the socket, or else what [`load`] returns.
pub fn load_simulator_first(socket: &Path, source: &Source) -> Result<(Report, Config)> {
    if source.from.is_empty()
        && let Ok(mut client) = Client::connect(socket)
        && let Ok(status) = client.status()
        && status.simulated
    {
        let described = client.describe()?;
        let config = match &source.config {
            Some(path) => Config::load(Some(path))?,
            None => serde_json::from_value(described.config)
                .context("this barswap cannot read barswapd's config; restart barswapd")?,
        };
        let mut report = snapshot::parse(&described.snapshot)?;
        add_status(&mut report, &status);
        return Ok((report, config));
    }
    load(socket, source)
}

/// Adds what a running barswapd knows of each die and range.
fn add_status(report: &mut Report, status: &Status) {
    let served = status.dies().filter(|die| die.unavailable.is_none());
    report.facts.served = Some(served.map(|die| die.address).collect());
    let placed = status.dies().filter(|die| die.resident || die.fixed);
    let problems = placed.filter_map(|die| Some((die.address, die.unavailable.clone()?)));
    report.facts.unavailable = problems.collect();
    for dead in &status.dead {
        report.machine.findings.add(dead.clone());
    }
    let shrunk = status.dies().filter(|die| die.shrunk_from.is_some());
    report.facts.shrunk = shrunk.map(|die| die.address).collect();
}

fn read(path: &Path) -> Result<String> {
    if is_stdin(path) {
        return Ok(parse::read(io::stdin().lock())?);
    }
    Ok(parse::read(File::open(path)?)?)
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn name(path: &Path) -> String {
    if is_stdin(path) {
        "standard input".to_owned()
    } else {
        printable(&path.to_string_lossy())
    }
}
