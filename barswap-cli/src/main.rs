//! The `barswap` command.

mod args;
mod copy;
mod demo;
mod doctor;
mod export;
mod manuals;
mod metrics;
mod output;
mod plan;
mod queue;
mod release;
mod reserve;
mod run;
mod selftest;
mod serve;
mod setup;
mod snapshot;
mod source;
mod status;
mod time;
mod topo;
mod watch;
mod window;

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Result;
use barswap_client::{Client, Error};
use barswap_protocol::FaultKind;
use barswap_protocol::text::presentable;
use clap::Parser;
use nix::sys::prctl;

use crate::args::{Args, Command, Copy, Reserve, Status};
use crate::output::Output;

/// The exit code EX_TEMPFAIL, which says that the same command may work later.
const BUSY: u8 = 75;
const USAGE: u8 = 2;

fn main() -> ExitCode {
    // A process that was started as /proc/self/exe would be called "exe" in `status`. The name is
    // only a label, so a failure is ignored.
    if prctl::get_name().is_ok_and(|name| name == c"exe") {
        let _ = prctl::set_name(c"barswap");
    }
    let args = match Args::try_parse() {
        Ok(args) => args,
        // clap's message quotes the arguments, among which a shell's pattern can put any file's
        // name.
        Err(error) if error.use_stderr() && has_odd_argument() => {
            eprintln!("{}", presentable(error));
            return USAGE.into();
        }
        Err(error) => error.exit(),
    };
    let output = Output { json: args.json };
    let may_wait = matches!(
        &args.command,
        Command::Reserve(Reserve { wait: None, .. }) | Command::Copy(Copy { wait: None, .. })
    );
    let error = match execute(args, output) {
        Ok(code) => return code,
        Err(error) => error,
    };
    // The reader of a pipe, such as `head`, has all that it wants, so no error is printed.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|e| e.kind() == ErrorKind::BrokenPipe)
    {
        return ExitCode::FAILURE;
    }
    let fault = match error.downcast_ref() {
        Some(Error::Refused(fault)) => Some(fault),
        _ => error.downcast_ref(),
    };
    output.error(&error, fault, may_wait);
    match fault {
        Some(fault) if fault.is(FaultKind::Busy) => BUSY.into(),
        _ => ExitCode::FAILURE,
    }
}

fn has_odd_argument() -> bool {
    std::env::args_os().any(|word| presentable(word.display()) != word.to_string_lossy())
}

fn execute(args: Args, output: Output) -> Result<ExitCode> {
    let connect = || Client::connect(&args.socket);
    match args.command {
        Command::Run(run) => return run::run(&args.socket, &run),
        Command::Enter(enter) => return run::enter(connect()?, enter),
        Command::Selftest(test) => return selftest::run(&args.socket, &test, output),
        Command::Doctor(source) => return doctor::run(&args.socket, &source, output),
        Command::Setup(setup) => setup::run(&args.socket, &setup, output),
        Command::Plan(plan) => return plan::run(&args.socket, &plan, output),
        Command::Serve(serve) => serve::run(&args.socket, &serve, output),
        Command::Prelude(prelude) => serve::prelude::run(&prelude),
        Command::Export(export) => export::run(&args.socket, &export, output),
        Command::Topo(topo) => topo::run(&args.socket, &topo, output),
        Command::Snapshot(snapshot) => snapshot::run(&args.socket, &snapshot),
        Command::WriteManuals { dir } => manuals::write(&dir),
        Command::CudaProbe => selftest::probe::run(),
        Command::Demo => demo::run(output),
        Command::Metrics(metrics) => metrics::run(&args.socket, &metrics, output),
        Command::Status(Status {
            watch: Some(interval),
        }) => watch::run(&args.socket, interval, output),
        Command::Status(Status { watch: None }) => {
            let status = connect()?.status()?;
            output.print(&status, || status::render(&status))
        }
        Command::Reserve(reserve) => reserve::run(&args.socket, &reserve, output),
        Command::Release(release) => release::run(&args.socket, &release, output),
        Command::Read(read) => window::read(&mut connect()?, &read, output),
        Command::Copy(copy) => copy::run(&args.socket, &copy, output),
        Command::Write(write) => window::write(&mut connect()?, &write, output),
    }
    .map(|()| ExitCode::SUCCESS)
}
