//! `run`: a command with dies of its own.
//!
//! This process takes the lease and stays outside the job, where it is never frozen. Its child
//! joins the job and becomes the command. The daemon watches the job, not this process.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use barswap_client::{Client, Error};
use barswap_core::LeaseId;
use barswap_core::protocol::{FaultKind, Grant};
use barswap_core::text::joined;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::args::Run;
use crate::queue;

/// Those that are passed on, and the one that says that the command has ended.
const HANDLED: [Signal; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGCHLD];
/// The `si_code` of a signal from the terminal, which the command gets too.
const FROM_KERNEL: i32 = 0x80;

pub fn run(socket: &Path, args: &Run) -> Result<ExitCode> {
    let mut acquire = args.which.acquire(socket, args.raw)?;
    acquire.share = args.share.then_some(true);
    // The lease is tied to this connection until the command has joined it.
    let (_connection, grant) = match queue::acquire(socket, acquire.clone(), Duration::ZERO) {
        Err(Error::Refused(busy)) if busy.is(FaultKind::Busy) => {
            eprintln!("barswap: waiting: {busy}");
            queue::acquire(socket, acquire, args.wait.flatten().unwrap_or(Duration::MAX))?
        }
        grant => grant?,
    };

    let mut command = Command::new("/proc/self/exe");
    command.arg0("barswap").args(["enter", &grant.lease.to_string(), "--"]).args(&args.command);
    command.env("BARSWAP_SOCKET", std::path::absolute(socket)?).envs(environment(&grant));
    let wake = || {
        let (socket, lease) = (socket.to_owned(), grant.lease);
        // A daemon that is not there, or too old, gives the job a turn anyway. One that hangs must
        // not hold up the next signal.
        std::thread::spawn(move || Client::connect(&socket)?.wake(lease));
    };
    let status = supervise(&mut command, || {
        if args.share {
            wake()
        }
    })?;

    // The daemon would see for itself. Asking makes the dies free by the time this returns.
    match Client::connect(socket).and_then(|mut client| client.release(grant.lease)) {
        Err(Error::Refused(fault)) if fault.is(FaultKind::NoSuchLease) => {}
        Err(error) => eprintln!("barswap: {error}"),
        Ok(()) => {}
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// Joins the lease's job and becomes the command. Returns only if that fails.
pub fn enter(mut client: Client, lease: LeaseId, command: &[OsString]) -> Result<ExitCode> {
    client.join(lease)?;
    SigSet::from_iter(HANDLED).thread_unblock()?;
    let (program, arguments) = command.split_first().context("there is no command")?;
    let error = Command::new(program).args(arguments).exec();
    eprintln!("barswap: cannot run {}: {error}", program.display());
    // As a shell has it.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

fn environment(grant: &Grant) -> Vec<(&'static str, String)> {
    let dies = || grant.dies.iter();
    let nodes = || dies().flat_map(|die| &die.nodes);
    let mut variables = vec![
        ("BARSWAP_LEASE", grant.lease.to_string()),
        ("BARSWAP_DIES", joined(dies().map(|die| die.address), " ")),
        ("BARSWAP_BASES", joined(dies().map(|die| format!("{:#x}", die.base)), " ")),
        ("BARSWAP_NODES", joined(nodes().map(|node| node.display()), " ")),
    ];
    match dies().map(|die| die.uuid.as_ref()).collect::<Option<Vec<_>>>() {
        Some(uuids) => variables.push(("CUDA_VISIBLE_DEVICES", joined(uuids, ","))),
        // CUDA numbers only the GPUs that it can open, and in the job those are the lease's.
        None => variables.extend([
            ("CUDA_VISIBLE_DEVICES", joined(0..grant.dies.len(), ",")),
            ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()),
        ]),
    }
    variables
}

/// Runs a command to its end, passing on the signals that are sent to this process.
fn supervise(command: &mut Command, on_signal: impl Fn()) -> Result<ExitStatus> {
    let handled = SigSet::from_iter(HANDLED);
    handled.thread_block()?;
    let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?;
    let mut child = command.spawn().context("cannot start the command")?;
    let pid = Pid::from_raw(child.id().try_into()?);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if let Some(info) = signals.read_signal()? {
            let signal = Signal::try_from(i32::try_from(info.ssi_signo)?)?;
            // A hang-up from the kernel may go to the leader of the session alone.
            if signal == SIGHUP || signal != SIGCHLD && info.ssi_code != FROM_KERNEL {
                kill(pid, signal)?;
            }
            if signal != SIGCHLD {
                on_signal();
            }
        }
    }
}
