//! Receiving a message together with its descriptors.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

/// The kernel's limit for one message.
const MAX_DESCRIPTORS: usize = 253;
const MAX_REPLY_BYTES: usize = 64 << 20;

/// The reply to the one call in flight, without its final NUL.
pub fn message(stream: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let (mut message, mut descriptors) = (Vec::new(), Vec::new());
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let mut bytes = [0; 16 * 1024];
    while message.pop_if(|last| *last == 0).is_none() {
        let mut data = [IoSliceMut::new(&mut bytes)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let received = match recvmsg::<()>(stream.as_raw_fd(), &mut data, Some(&mut control), flags)
        {
            Err(Errno::EINTR) => continue,
            received => received?,
        };
        for control in received.cmsgs()? {
            if let ControlMessageOwned::ScmRights(numbers) = control {
                // SAFETY: the kernel has just made these descriptors for this process, and nothing
                // else knows their numbers. nix offers no owned form of them.
                descriptors.extend(numbers.iter().map(|&fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        match received.bytes {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            _ if message.len() > MAX_REPLY_BYTES => return Err(io::Error::other("endless reply")),
            count => message.extend(&bytes[..count]),
        }
    }
    Ok((message, descriptors))
}
