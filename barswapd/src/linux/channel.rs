//! Whole messages, with descriptors, between the daemon and one of its helpers.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use barswap_memory::{receive_with_descriptors, send_with_descriptors};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// No send may hold up the daemon.
const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

pub struct Channel(pub OwnedFd);

/// Runs this program again as a helper, with `socket` as its input. The event loop reaps it.
pub fn spawn(socket: OwnedFd) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("barswapd")
        .arg("--helper")
        .stdin(socket)
        .stdout(Stdio::null());
    command
        .process_group(0)
        .spawn()
        .context("cannot start a helper process")
        .map(drop)
}

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (a, b) = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, FLAGS)?;
        Ok((Self(a), Self(b)))
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[OwnedFd]) -> Result<()> {
        Ok(send_with_descriptors(&self.0, &serde_json::to_vec(message)?, descriptors).map(drop)?)
    }

    /// Returns the next message, if it comes in time. Only a helper may wait with no limit.
    pub fn receive<T: DeserializeOwned>(
        &self,
        limit: Option<Duration>,
    ) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let timeout = limit.map_or(Ok(PollTimeout::NONE), PollTimeout::try_from)?;
        if poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            timeout,
        )? == 0
        {
            return Ok(None);
        }
        let length = socket::recv(
            self.0.as_raw_fd(),
            &mut [],
            MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC,
        )?;
        ensure!(length > 0, "the helper process has gone");
        let mut bytes = vec![0; length];
        let mut descriptors = Vec::new();
        receive_with_descriptors(&self.0, &mut bytes, &mut descriptors)?;
        Ok(Some((serde_json::from_slice(&bytes)?, descriptors)))
    }
}
