//! Whole messages, with descriptors, between the daemon and one of its helpers.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use barswap_memory::{receive_with_descriptors, send_with_descriptors};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// No send or connect may hold up the daemon.
const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

pub struct Channel(pub OwnedFd);

/// Runs this program again as a helper, with `socket` as its input. Returns its pid.
/// The event loop reaps it.
pub fn spawn(role: &str, socket: OwnedFd) -> Result<u32> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("barswapd").args(["--helper", role]).stdin(socket).stdout(Stdio::null());
    Ok(command.process_group(0).spawn().context("cannot start a helper process")?.id())
}

/// A socket for [`Channel::accept`].
pub fn listen(path: &Path) -> Result<OwnedFd> {
    let socket =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    socket::bind(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    socket::listen(&socket, Backlog::MAXCONN)?;
    Ok(socket)
}

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (a, b) = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, FLAGS)?;
        Ok((Self(a), Self(b)))
    }

    pub fn connect(path: &Path) -> Result<Self> {
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?;
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        Ok(Self(socket))
    }

    pub fn accept(listener: &UnixListener) -> Result<Self> {
        Ok(Self(listener.accept()?.0.into()))
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[OwnedFd]) -> Result<()> {
        Ok(send_with_descriptors(self, &serde_json::to_vec(message)?, descriptors).map(drop)?)
    }

    pub fn is_silent(&self) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(0)
    }

    /// The next message, if it comes in time. Only a helper may wait with no limit.
    pub fn receive<T: DeserializeOwned>(
        &self,
        limit: Option<Duration>,
    ) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let timeout = limit.map_or(Ok(PollTimeout::NONE), PollTimeout::try_from)?;
        if poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], timeout)? == 0 {
            return Ok(None);
        }
        let length =
            socket::recv(self.0.as_raw_fd(), &mut [], MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC)?;
        ensure!(length > 0, "the helper process has gone");
        let (mut bytes, mut descriptors) = (vec![0; length], Vec::new());
        receive_with_descriptors(self, &mut bytes, &mut descriptors)?;
        Ok(Some((serde_json::from_slice(&bytes)?, descriptors)))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
