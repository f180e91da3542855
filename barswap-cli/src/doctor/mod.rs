//! `doctor`, for a person: the verdict and the first fix, and then all that they rest on.

mod machine;
mod tables;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use barswap_client::{Client, Error};
use barswap_doctor::diagnosis::{Diagnosis, Outcome, Remedy, diagnose};
use barswap_protocol::text::joined;

use crate::args::Source;
use crate::output::Output;
use crate::source;

pub fn run(socket: &Path, source: &Source, output: Output) -> Result<ExitCode> {
    if source.from.is_empty() && matches!(Client::connect(socket), Err(Error::NoPermission(_))) {
        bail!("barswapd is running, and only it knows which dies work; run `sudo barswap doctor`");
    }
    let (report, config) = source::load(socket, source)?;
    let diagnosis = diagnose(&report, &config)?;
    output.print(&diagnosis, || render(&diagnosis, source.from.is_empty()))?;
    let is_broken = diagnosis.lacking > 0 || diagnosis.outcome == Outcome::Unavailable;
    Ok(if is_broken {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn render(diagnosis: &Diagnosis, is_live: bool) -> String {
    let later = (2..).zip(diagnosis.remedies.iter().skip(1));
    let later = later.map(|(number, remedy): (usize, _)| format!("{number}. {}", steps(remedy)));
    let gaps = diagnosis
        .missing
        .iter()
        .map(|gap| format!("  {}: {}", gap.what, gap.command));
    let settle = if is_live {
        None
    } else {
        diagnosis.settling_command
    };
    let settle = settle.map(|command| format!("     {command}"));
    let gaps = if is_live {
        titled(
            "What this could not see (`sudo barswap doctor` sees more):",
            gaps,
        )
    } else if settle.is_none() && diagnosis.outcome != Outcome::DriverFails {
        titled("The report lacks these. Each command adds one:", gaps)
    } else {
        None
    };
    let indent = |line| format!("  {line}");
    let parts = [
        Some(headline(diagnosis)),
        titled("If that does not help:", later),
        titled(
            "To settle it, run this on that machine, and give doctor the file:",
            settle,
        ),
        titled("The report shows:", diagnosis.shows.iter().map(indent)),
        titled("It rules out:", diagnosis.rules_out.iter().map(indent)),
        titled("It leaves open:", diagnosis.leaves_open.iter().map(indent)),
        tables::gpus(diagnosis),
        machine::figures(diagnosis),
        machine::picture(diagnosis),
        tables::checks(diagnosis),
        gaps,
    ];
    joined(parts.into_iter().flatten(), "\n\n")
}

/// Returns the lines below their title, unless there are none.
fn titled(title: &str, lines: impl IntoIterator<Item = String>) -> Option<String> {
    let body = joined(lines, "\n");
    (!body.is_empty()).then(|| format!("{title}\n{body}"))
}

fn headline(diagnosis: &Diagnosis) -> String {
    let causes = diagnosis
        .explanations
        .iter()
        .map(|text| format!("Cause: {text}"));
    let reasons = diagnosis
        .driver_reasons
        .iter()
        .map(|said| match said.gpus[..] {
            [] => format!("Driver: {}", said.text),
            _ => format!("Driver, of {}: {}", joined(&said.gpus, ", "), said.text),
        });
    let lead = match diagnosis.outcome {
        Outcome::Healthy | Outcome::Unknown => "",
        Outcome::DriverFails | Outcome::Unavailable if diagnosis.settling_command.is_none() => {
            "Fix: "
        }
        Outcome::Failing if !diagnosis.driver_reasons.is_empty() => {
            "A BAR needs its own fix, below. First: "
        }
        Outcome::Failing if diagnosis.causes.is_empty() => {
            "The cause is not in this report.\nLikeliest fix: "
        }
        Outcome::Failing => "Fix: ",
        _ => "Likeliest fix, if so: ",
    };
    let first = diagnosis
        .remedies
        .first()
        .map(|remedy| format!("{lead}{}", steps(remedy)));
    joined(
        [diagnosis.verdict.clone()]
            .into_iter()
            .chain(causes)
            .chain(reasons)
            .chain(first),
        "\n",
    )
}

fn steps(remedy: &Remedy) -> String {
    let commands = remedy
        .commands
        .iter()
        .map(|command| format!("\n     {command}"));
    format!("{}{}", remedy.text, joined(commands, ""))
}
