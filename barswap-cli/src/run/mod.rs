//! `run`: a command with dies of its own.
//!
//! This process takes the lease and stays outside the job. Its child
//! joins the job and becomes the command. The daemon watches the job, not this process.

mod escapes;
mod lease;
mod notify;
mod signals;

use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::path::Path;
use std::process::{self, Command, ExitCode};

use anyhow::{Context, Result};
use barswap_client::Client;
use barswap_protocol::text::joined;
use barswap_protocol::{FaultKind, JobOptions, LeaseId};

use crate::args::{Enter, Run};
use crate::output::tell;

/// The variables that say which process systemd's sockets or its watchdog are meant for.
const ADDRESSEES: [&str; 2] = ["LISTEN_PID", "WATCHDOG_PID"];

pub fn run(socket: &Path, args: &Run) -> Result<ExitCode> {
    escapes::check(&args.command)?;
    // Slurm drains a node where a step's output stays open after its last SIGKILL.
    let is_tied = args.tied || std::env::var_os("SLURM_JOB_ID").is_some();
    let lease = lease::find(socket, args, is_tied)?;
    let is_new = lease.connection.is_some();
    let is_tied = is_tied && is_new;

    // The signals are caught before any thread starts, so that every thread has them blocked.
    let signals = signals::Signals::catch(is_tied)?;
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("barswap")
        .args(["enter", &lease.id.to_string()]);
    if is_tied {
        command.arg("--tied");
    }
    command.args(args.label.iter().map(|label| format!("--label={label}")));
    command.arg("--").args(&args.command);
    command
        .env("BARSWAP_SOCKET", std::path::absolute(socket)?)
        .envs(lease.environment);
    command.envs(notify::relay()?);
    let status = signals.supervise(&mut command)?;

    if is_new {
        release(socket, lease.id, is_tied);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code
        .and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from))
}

/// Ends the lease, so that the dies are free by the time `run` returns. The daemon would otherwise
/// notice by itself, but later.
fn release(socket: &Path, id: LeaseId, is_tied: bool) {
    let release = if is_tied {
        Client::force_release
    } else {
        Client::release
    };
    match Client::connect(socket).and_then(|mut client| release(&mut client, id)) {
        Err(error) if !error.is(FaultKind::NoSuchLease) => tell(error),
        _ => {}
    }
}

/// Joins the lease's job and becomes the command. Returns only if that fails.
pub fn enter(mut client: Client, args: Enter) -> Result<ExitCode> {
    let line = joined(args.command.iter().map(|word| word.display()), " ");
    let options = JobOptions {
        tied: args.tied,
        leaf: false,
        command: args.label.or(Some(line)),
    };
    client.join_with(args.lease, options)?;
    signals::unblock()?;
    let (program, arguments) = args.command.split_first().context("there is no command")?;
    let names_parent =
        |name: &&str| std::env::var(name).is_ok_and(|pid| pid == parent_id().to_string());
    let readdressed = ADDRESSEES
        .into_iter()
        .filter(names_parent)
        .map(|name| (name, process::id().to_string()));
    let error = Command::new(program)
        .args(arguments)
        .envs(readdressed)
        .exec();
    tell(format!("cannot run {}: {error}", program.display()));
    // These are the exit codes that a shell gives.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound {
        127
    } else {
        126
    }))
}
