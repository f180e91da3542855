//! Whole messages, with descriptors, between the daemon and one of its helpers.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Result, bail};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE_BYTES: usize = 128 * 1024;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(253));

pub struct Channel(pub OwnedFd);

fn new_socket() -> Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// A socket for [`Channel::accept`].
pub fn listen(path: &Path) -> Result<OwnedFd> {
    let socket = new_socket()?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    net::listen(&socket, 8)?;
    Ok(socket)
}

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (a, b) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(a), Self(b)))
    }

    pub fn connect(path: &Path) -> Result<Self> {
        let socket = new_socket()?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(Self(socket))
    }

    pub fn accept(listener: impl AsFd) -> Result<Self> {
        Ok(Self(net::accept_with(listener, SocketFlags::CLOEXEC)?))
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[OwnedFd]) -> Result<()> {
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            bail!("too many descriptors for one message");
        }
        let (bytes, flags) =
            (serde_json::to_vec(message)?, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, flags)?;
        Ok(())
    }

    /// Waits for the next message.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        loop {
            if let Some(message) = self.receive_with(RecvFlags::empty())? {
                return Ok(message);
            }
        }
    }

    /// The next message, if it has come.
    pub fn poll<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        self.receive_with(RecvFlags::DONTWAIT)
    }

    fn receive_with<T: DeserializeOwned>(
        &self,
        flags: RecvFlags,
    ) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let length = match net::recv(self, &mut [0; 1], flags | RecvFlags::PEEK | RecvFlags::TRUNC)
        {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Ok((_, 0)) => bail!("the helper process has gone"),
            peeked => peeked?.1,
        };
        let mut bytes = vec![0; length.min(MAX_MESSAGE_BYTES)];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            self,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        Ok(Some((serde_json::from_slice(&bytes)?, descriptors)))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
