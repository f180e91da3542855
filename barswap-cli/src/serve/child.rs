//! A program that `serve` has started, and its last lines.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use barswap_plan::Invocation;
use barswap_protocol::text::printable;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::signals::{self, TICK};
use crate::time::poll;

/// The lines that are kept, which are enough for llama-server's whole `--help`.
const KEPT_LINES: usize = 2000;
const MAX_LINE_BYTES: u64 = 1000;
const SHOWN_LINES: usize = 15;
/// The time from SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
/// How long to wait after SIGKILL for a child's processes to end, and for its last output.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// A child process. When this is dropped, it is stopped with all that it started.
pub struct Child {
    name: String,
    process: process::Child,
    lines: Arc<Mutex<VecDeque<String>>>,
    reader: JoinHandle<()>,
}

impl Child {
    /// Starts a program, which is told to stop if the calling thread ends. With a `listener`, it
    /// gets that in place of the TCP port that it asks for.
    pub fn start(
        name: &str,
        invocation: &Invocation,
        env: &BTreeMap<String, String>,
        listener: Option<UnixListener>,
        on_line: impl Fn(&str) + Send + 'static,
    ) -> Result<Self> {
        let (output, input) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("barswap")
            .args(["prelude", &process::id().to_string()]);
        match listener {
            Some(listener) => command
                .arg("--listen-on-stdin")
                .stdin(OwnedFd::from(listener)),
            None => command.stdin(Stdio::null()),
        };
        // `--tied` lets a unit's limits and its last SIGKILL reach the engine.
        let argv = invocation.argv(&["--tied", "--wait"]);
        command.arg("--").args(argv);
        command.envs(env).env_remove("NOTIFY_SOCKET");
        // In a group of its own, the child misses the terminal's Ctrl-C, which would make a second
        // signal.
        command
            .process_group(0)
            .stdout(input.try_clone()?)
            .stderr(input);
        let lines = Arc::default();
        let kept = Arc::clone(&lines);
        let reader = thread::Builder::new().spawn(move || keep_lines(output, &kept, on_line))?;
        let process = command
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        Ok(Self {
            name: name.to_owned(),
            process,
            lines,
            reader,
        })
    }

    /// Runs a program that needs no die to its end. Returns `None` if that takes longer than
    /// `limit`.
    pub fn finish(program: &str, args: &[&str], limit: Duration) -> Result<Option<Self>> {
        let invocation = Invocation::without_lease(program, args);
        let child = Self::start(program, &invocation, &BTreeMap::new(), None, |_| {})?;
        let began = Instant::now();
        signals::wait_for(|| {
            Ok((child.ending().is_some() || began.elapsed() > limit).then_some(()))
        })?;
        Ok(child.ending().map(|_| child))
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    /// Returns how it ended, if it has. This does not reap it, so no other process can take its
    /// group's number.
    fn ending(&self) -> Option<String> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        // `barswap run` reports its command's signal as a shell does.
        let signal = |status: i32| Signal::try_from(status - 128).ok();
        match waitid(Id::Pid(self.pid()), flags) {
            Ok(WaitStatus::Exited(_, status)) => Some(match signal(status) {
                Some(signal) => format!("was killed by {signal}"),
                None => format!("exited with status {status}"),
            }),
            Ok(WaitStatus::Signaled(_, signal, _)) => Some(format!("was killed by {signal}")),
            Ok(_) => None,
            Err(error) => Some(format!("has gone ({error})")),
        }
    }

    /// Checks that it is still running.
    ///
    /// # Errors
    /// Fails if it has ended, and says how.
    pub fn check(&self) -> Result<()> {
        let Some(ending) = self.ending() else {
            return Ok(());
        };
        bail!("{} {ending}{}", self.name, self.last_lines())
    }

    /// Ends it if need be, and returns all that it printed.
    pub fn output(&self) -> String {
        self.final_lines().make_contiguous().join("\n")
    }

    /// Ends it if need be, and returns its last lines as the end of a sentence.
    pub fn last_lines(&self) -> String {
        let mut lines = self.final_lines();
        match lines.make_contiguous().rchunks(SHOWN_LINES).next() {
            Some(last) => format!(". Its last lines:\n  {}", last.join("\n  ")),
            None => ", and printed nothing".to_owned(),
        }
    }

    fn final_lines(&self) -> MutexGuard<'_, VecDeque<String>> {
        self.kill();
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn kill(&self) {
        // This fails only if no process of the group is left.
        let _ = killpg(self.pid(), Signal::SIGKILL);
        poll(LAST_WAIT, TICK / 10, || {
            self.reader.is_finished() && self.ending().is_some()
        });
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // The child gets only one SIGTERM, since llama-server takes a second as an order to exit
        // uncleanly. It is not reaped yet, so this cannot fail.
        let _ = kill(self.pid(), Signal::SIGTERM);
        poll(GRACE, TICK / 10, || {
            self.ending().is_some() || signals::is_in_a_hurry()
        });
        self.kill();
        if !matches!(self.process.try_wait(), Ok(Some(_))) {
            let pid = self.pid();
            eprintln!(
                "barswap: {} (process {pid}) does not end, even after SIGKILL",
                self.name
            );
        }
    }
}

fn keep_lines(output: PipeReader, lines: &Mutex<VecDeque<String>>, on_line: impl Fn(&str)) {
    let mut output = BufReader::new(output);
    let mut bytes = Vec::new();
    while let Ok(1..) = (&mut output)
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut bytes)
    {
        let text = String::from_utf8_lossy(&bytes);
        let line = printable(&console::strip_ansi_codes(text.trim_end()).replace('\t', " "));
        bytes.clear();
        if !line.is_empty() {
            on_line(&line);
            let mut lines = lines.lock().unwrap_or_else(PoisonError::into_inner);
            if lines.len() == KEPT_LINES {
                lines.pop_front();
            }
            lines.push_back(line);
        }
    }
}
