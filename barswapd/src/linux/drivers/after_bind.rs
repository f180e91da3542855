//! The owner's command for each die that has just got its driver, such as a power limit.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use barswap_core::lease::DeviceNode;
use barswap_protocol::text::{joined, printable};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use super::Binding;
use crate::linux::tools::system_tool;

/// How long the commands of one bind may take. They run side by side.
const LIMIT: Duration = Duration::from_secs(30);
/// How much of what a command has printed goes into its failure.
const SHOWN_BYTES: u64 = 400;

/// Runs the command of each die that has one. Returns the outcomes in the order of the dies.
pub fn run(dies: &[(&Binding, Vec<DeviceNode>)]) -> Vec<Result<()>> {
    run_within(LIMIT, dies)
}

fn run_within(limit: Duration, dies: &[(&Binding, Vec<DeviceNode>)]) -> Vec<Result<()>> {
    let began = Instant::now();
    let started: Vec<_> = dies.iter().map(|(die, nodes)| start(die, nodes)).collect();
    let finish = |(started, (die, _)): (Result<Option<Running>>, &(&Binding, _))| {
        started
            .and_then(|running| running.map_or(Ok(()), |running| running.finish(began, limit)))
            .with_context(|| format!("the config's after_bind has failed for die {}", die.index))
    };
    started.into_iter().zip(dies).map(finish).collect()
}

struct Running {
    child: Child,
    /// It prints to a file, since a program that it leaves running could hold a pipe open.
    output: File,
}

fn start(die: &Binding, nodes: &[DeviceNode]) -> Result<Option<Running>> {
    let Some(script) = &die.after_bind else {
        return Ok(None);
    };
    let output = File::from(memfd_create("after_bind", MFdFlags::MFD_CLOEXEC)?);
    let uuid = nodes.iter().find_map(|node| node.uuid.as_ref());
    let child = system_tool("sh")
        .args(["-c", script])
        .env("BARSWAP_DIE", die.index.to_string())
        .env("BARSWAP_DIES", die.address.to_string())
        .env(
            "BARSWAP_NODES",
            joined(nodes.iter().map(|node| node.path.display()), " "),
        )
        .envs(uuid.map(|uuid| ("CUDA_VISIBLE_DEVICES", uuid)))
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .process_group(0)
        .spawn()?;
    Ok(Some(Running { child, output }))
}

impl Running {
    fn finish(mut self, began: Instant, limit: Duration) -> Result<()> {
        let pid = Pid::from_child(&self.child);
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        let left = PollTimeout::try_from(limit.saturating_sub(began.elapsed()))?;
        let has_ended = poll(&mut [PollFd::new(process.as_fd(), PollFlags::POLLIN)], left)? > 0;
        if !has_ended {
            // It is not waited for, because a process that a driver holds cannot die.
            kill_process_group(pid, Signal::KILL)?;
        }
        ensure!(
            has_ended,
            "it was still running after {} s",
            limit.as_secs()
        );
        let status = self.child.wait()?;
        let mut printed = Vec::new();
        self.output.rewind()?;
        self.output.take(SHOWN_BYTES).read_to_end(&mut printed)?;
        let printed = joined(String::from_utf8_lossy(&printed).split_whitespace(), " ");
        ensure!(
            status.success(),
            "it ended with {status}, and printed \"{}\"",
            printable(&printed)
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use barswap_protocol::DieIndex;

    use super::*;

    #[test]
    fn each_die_has_its_own_outcome_and_all_share_one_deadline() {
        let scripts = [
            Some("sleep 60"),
            Some("echo $BARSWAP_DIE $BARSWAP_DIES; exit 3"),
            Some("true"),
            None,
        ];
        let binding = |(index, script): (usize, Option<&str>)| Binding {
            after_bind: script.map(str::to_owned),
            ..Binding::found(DieIndex(index), "0f:00.0".parse().unwrap(), "")
        };
        let bindings: Vec<_> = scripts.into_iter().enumerate().map(binding).collect();
        let dies: Vec<_> = bindings.iter().map(|die| (die, Vec::new())).collect();
        let failures: Vec<_> = run_within(Duration::from_secs(2), &dies)
            .into_iter()
            .map(|outcome| Some(outcome.err()?.root_cause().to_string()))
            .collect();
        let late = "it was still running after 2 s".to_owned();
        let failed = "it ended with exit status: 3, and printed \"1 0000:0f:00.0\"".to_owned();
        assert_eq!(failures, [Some(late), Some(failed), None, None]);
    }
}
