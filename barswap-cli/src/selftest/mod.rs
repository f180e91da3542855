//! `selftest`: what an owner runs first on real hardware. It is an ordinary client of the daemon.
//!
//! ```text
//! every die through every slot -> patterns (--write) -> CUDA, exclusive -> CUDA, paged
//! ```

mod interrupt;
mod job;
mod modes;
mod patterns;
pub mod probe;
mod ranges;
mod render;
mod report;
mod routing;
mod tour;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use barswap_client::Client;

use self::interrupt::Interrupt;
use self::report::{Outcome, Report};
use self::tour::Tour;
use crate::args::Selftest;
use crate::output::Output;

pub fn run(socket: &Path, args: &Selftest, output: Output) -> Result<ExitCode> {
    let status = Client::connect(socket)?.status()?;
    let interrupt = Interrupt::catch()?;
    let mut report = Report::new(&status, args.write);
    // The report is saved before each step, so that a step that hangs the machine leaves the
    // earlier findings.
    report.save(&args.report)?;

    let mut tour = Tour::new(socket, &status);
    routing::check(&mut tour, &interrupt, &mut report);
    if args.write {
        report.save(&args.report)?;
        patterns::check(&mut tour, &interrupt, &mut report);
    }
    report.save(&args.report)?;
    let modes = modes::Modes {
        socket,
        status: &status,
        interrupt: &interrupt,
    };
    modes.check_exclusive(&mut report);
    report.save(&args.report)?;
    modes.check_paging(&mut report);

    report.ranges = ranges::judge(&status, &report.checks);
    report.conclude(!interrupt.is_raised());
    report.save(&args.report)?;
    output.print(&report, || render::render(&report, &args.report))?;
    let any = |outcome| report.checks.iter().any(|check| check.outcome == outcome);
    Ok(if any(Outcome::Failed) || !report.finished {
        ExitCode::FAILURE
    } else if any(Outcome::Passed) {
        ExitCode::SUCCESS
    } else {
        crate::BUSY.into()
    })
}
