//! The probe, running under `barswap run` as an owner's program would.

use std::io::{self, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

use barswap_protocol::DieIndex;
use barswap_protocol::text::joined;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;

use super::interrupt::Interrupt;
use super::probe::Progress;
use super::report::CheckError;
use crate::time::poll;

/// How long one step may take. The daemon gives a driver 120 s to bind.
const STEP_LIMIT: Duration = Duration::from_secs(180);
/// How long a job that is no longer wanted gets to give its dies back.
const EXIT_LIMIT: Duration = Duration::from_secs(10);
pub const POLL: Duration = Duration::from_millis(3);

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Progress(Progress),
    Error { error: String, message: String },
}

pub struct Job {
    pub cuda_version: i32,
    /// Whether CUDA lets one of its dies write to another.
    pub has_peers: bool,
    run: Child,
    messages: Receiver<Message>,
}

impl Job {
    /// Returns once the probe has its contexts, and has found its VRAM sound.
    pub fn start(
        socket: &Path,
        dies: &[DieIndex],
        interrupt: &Interrupt,
    ) -> Result<Self, CheckError> {
        interrupt.check()?;
        let mut job = Self::spawn(socket, dies).map_err(|error| {
            CheckError::NotTested(format!("cannot start `barswap run`: {error}"))
        })?;
        let progress = job
            .next(interrupt)
            .map_err(|error| error.without_path(socket))?;
        let Progress::Ready {
            cuda_version,
            has_peers,
        } = progress
        else {
            return Err(CheckError::Failed("the probe skipped a step".into()));
        };
        job.cuda_version = cuda_version;
        job.has_peers = has_peers;
        Ok(job)
    }

    fn spawn(socket: &Path, dies: &[DieIndex]) -> io::Result<Self> {
        let program = std::env::current_exe()?;
        let mut run = Command::new(&program)
            .env("BARSWAP_SOCKET", socket)
            .args(["--json", "run", "--label=selftest", "--wait=0s"])
            .args(["--die", &joined(dies, ",")])
            .arg("--")
            .arg(&program)
            .args(["--json", "cuda-probe"])
            // Ctrl-C must not reach the job, or its death would look like a fault.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let output = BufReader::new(run.stdout.take().expect("it is piped"));
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            let stream = serde_json::Deserializer::from_reader(output).into_iter();
            stream
                .map_while(Result::ok)
                .all(|message| sender.send(message).is_ok())
        });
        Ok(Self {
            cuda_version: 0,
            has_peers: false,
            run,
            messages,
        })
    }

    /// Has the probe use its contexts once more, and waits until its dies are free again.
    pub fn finish(mut self, interrupt: &Interrupt) -> Result<(), CheckError> {
        self.run.stdin = None;
        self.next(interrupt)?;
        let failed = |why: String| Err(CheckError::Failed(why));
        match self.wait(STEP_LIMIT) {
            Some(status) if status.success() => Ok(()),
            Some(status) => failed(format!("the probe did its work, but ended with {status}")),
            None => failed("the probe did its work, but does not end".to_owned()),
        }
    }

    /// Returns what the probe has said since the last call.
    pub fn poll_progress(&mut self) -> Result<Option<Progress>, CheckError> {
        match self.messages.try_recv() {
            Ok(Message::Progress(progress)) => Ok(Some(progress)),
            Ok(Message::Error { error, message }) => Err(match error.as_str() {
                "Busy" => CheckError::busy(),
                "NeverFits" => CheckError::NotTested(message),
                _ => CheckError::Failed(message),
            }),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => {
                Err(CheckError::Failed(match self.wait(EXIT_LIMIT) {
                    Some(status) => format!("the probe ended early, with {status}"),
                    None => "the probe's output makes no sense".to_owned(),
                }))
            }
        }
    }

    fn next(&mut self, interrupt: &Interrupt) -> Result<Progress, CheckError> {
        let began = Instant::now();
        while began.elapsed() < STEP_LIMIT {
            if let Some(progress) = self.poll_progress()? {
                return Ok(progress);
            }
            interrupt.check()?;
            std::thread::sleep(POLL);
        }
        Err(CheckError::Failed(format!(
            "CUDA has not answered after {} s",
            STEP_LIMIT.as_secs()
        )))
    }

    fn wait(&mut self, limit: Duration) -> Option<std::process::ExitStatus> {
        poll(limit, POLL, || !matches!(self.run.try_wait(), Ok(None)));
        self.run.try_wait().ok().flatten()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.run.stdin = None;
        if self.wait(EXIT_LIMIT).is_none()
            && let Ok(pid) = self.run.id().try_into()
        {
            // `run` passes the signal on. A probe that is stuck in the driver is left to the
            // daemon.
            _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
        }
    }
}
