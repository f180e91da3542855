//! `setup`: from doctor's verdict to a machine that works after the next boot.
//!
//! ```text
//! survey -> choice -> files -> changes, shown -> consent -> record -> changes, made
//! ```

mod boot;
mod changes;
mod choice;
mod cmdline;
mod config_text;
mod containers;
mod disk;
mod files;
mod packages;
mod paging;
mod preview;
mod reasons;
mod record;
mod secure_boot;
mod shrinking;
mod survey;
mod tools;

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use barswap_core::config::DEFAULT_CONFIG;
use barswap_protocol::text::{joined, printable};
use nix::unistd::Uid;
use serde::Serialize;

use self::changes::Change;
pub use self::preview::preview;
use self::record::{RECORD, Record};
use self::secure_boot::{BLUE_SCREEN, Key};
use self::shrinking::Shrink;
use self::survey::Survey;
use crate::output::Output;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,

    /// Make the changes without asking
    #[arg(long, short)]
    yes: bool,

    /// Take back what earlier runs changed
    #[arg(long)]
    undo: bool,

    /// Keep every die routed and bound, as ordinary GPUs [default: if they all fit]
    #[arg(long, conflicts_with_all = ["undo", "leased"])]
    resident: bool,

    /// Give dies only to the programs that ask barswap for them [default: if they do not all fit]
    #[arg(long, conflicts_with = "undo")]
    leased: bool,

    /// Swap the big BARs as they are [default: shrink those of K80s]
    #[arg(long, conflicts_with_all = ["undo", "try_shrink"])]
    no_shrink: bool,

    /// Also try to shrink NVIDIA boards on which nobody has tried that yet
    #[arg(long, conflicts_with = "undo")]
    try_shrink: bool,

    /// Page the dies that neither shrink nor fit at once. NVIDIA's driver has never met this
    #[arg(long, conflicts_with = "undo")]
    paging: bool,

    /// Do not register barswap-runtime with Docker and podman
    #[arg(long, conflicts_with = "undo")]
    no_runtime: bool,

    /// Have barswapd try the dead ranges of addresses again, as after a change of board or firmware
    #[arg(long, conflicts_with = "undo")]
    forget_ranges: bool,
}

#[derive(Default, Serialize)]
struct Proposal {
    summary: String,
    changes: Vec<Change>,
    /// What is left for the owner to do.
    notes: Vec<String>,
    applied: bool,
}

pub fn run(socket: &Path, args: &Args, output: Output) -> Result<()> {
    ensure!(
        Uid::effective().is_root(),
        "setup takes root, even to look; run `sudo barswap setup`"
    );
    let mut record = Record::load(RECORD)?;
    let mut proposal = if args.undo {
        let summary = "Taking back what setup changed.".to_owned();
        Proposal {
            summary,
            changes: changes::to_undo(&record)?,
            ..Proposal::default()
        }
    } else {
        propose(socket, args, &record)?
    };
    if !output.json {
        output.print(&proposal, || render(&proposal))?;
    }
    if !args.dry_run && !proposal.changes.is_empty() {
        if !args.yes {
            if output.json {
                // Standard output is for the one JSON value at the end.
                writeln!(io::stderr(), "{}", render(&proposal))?;
            }
            ask()?;
        }
        changes::make(&proposal.changes, &mut record)?;
        proposal.applied = true;
    }
    if args.undo && !args.dry_run {
        record.forget()?;
    }
    output.print(&proposal, || closing(&proposal))
}

fn propose(socket: &Path, args: &Args, record: &Record) -> Result<Proposal> {
    let survey = Survey::take(socket)?;
    let resident = (args.resident || args.leased).then_some(args.resident);
    let shrink = match (args.no_shrink, args.try_shrink) {
        (true, _) => Shrink::Nothing,
        (_, true) => Shrink::EveryBoard,
        _ => Shrink::KnownBoards,
    };
    let config_text = paging::config_text(&survey.rig, &survey.config_text, args.paging)?;
    let Some(choice) = choice::choose(&survey.rig, &config_text, resident, shrink)? else {
        let summary = "Every GPU here has its BARs, so barswap has nothing to set up.".to_owned();
        return Ok(Proposal {
            summary,
            ..Proposal::default()
        });
    };
    survey::check_installed()?;
    let mut notes = survey.notes.clone();
    notes.extend(choice.notes.iter().cloned());
    notes.extend(survey::driver_advice(&choice));
    notes.extend(paging::note(&survey.rig, &choice));
    let mut wanted = vec![(DEFAULT_CONFIG, Some(choice.config_text.clone()))];
    wanted.extend(files::wanted(&choice, record, &mut notes)?);
    wanted.extend(containers::wanted(
        choice.has_dies_to_share_out() && !args.no_runtime,
    )?);
    let mut changes = changes::to_set_up(wanted, &choice, record)?;
    changes.extend(changes::to_try_again(args.forget_ranges));
    if choice.needs_signed_module {
        changes.extend(enrol(!args.yes || io::stdin().is_terminal(), &mut notes)?);
    }
    Ok(Proposal {
        summary: choice.summary(),
        changes,
        notes,
        applied: false,
    })
}

/// Proposes to enrol the module's key. mokutil asks for a password, so with nobody to type one it
/// is left to the owner.
fn enrol(can_ask: bool, notes: &mut Vec<String>) -> Result<Option<Change>> {
    let certificate = match secure_boot::key()? {
        Key::Enrolled => return Ok(None),
        Key::Requested => {
            notes.push(format!(
                "the module's key is waiting to be enrolled: {BLUE_SCREEN}"
            ));
            return Ok(None);
        }
        Key::Unknown(certificate) => certificate,
    };
    if !can_ask {
        let command = printable(&format!("sudo mokutil --import {certificate}"));
        notes.push(format!(
            "to enrol the module's key, run `{command}` and choose a password"
        ));
    }
    notes.push(BLUE_SCREEN.to_owned());
    Ok(can_ask.then_some(Change::Key { certificate }))
}

fn render(proposal: &Proposal) -> String {
    let mut parts = vec![proposal.summary.clone()];
    if !proposal.changes.is_empty() {
        let numbered = proposal.changes.iter().zip(1usize..);
        parts.push(joined(
            numbered.map(|(change, number)| format!("{number}. {change}")),
            "\n",
        ));
    }
    parts.extend(proposal.notes.iter().map(|note| format!("Note: {note}.")));
    parts.join("\n\n")
}

fn closing(proposal: &Proposal) -> String {
    match proposal {
        Proposal { applied: true, .. } => "\nDone. Reboot to finish.",
        Proposal { changes, .. } if changes.is_empty() => "\nThere is nothing to change.",
        _ => "\nThis was a dry run: nothing has changed.",
    }
    .to_owned()
}

fn ask() -> Result<()> {
    write!(io::stderr(), "\nMake these changes? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let is_yes = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
    ensure!(is_yes, "nothing has changed; answer y, or give --yes");
    Ok(())
}
