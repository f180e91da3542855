//! Receiving a message together with its descriptors.

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

const MAX_REPLY_BYTES: usize = 64 << 20;

/// The reply to the one call in flight, without its final NUL.
pub fn message(stream: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let (mut message, mut descriptors) = (Vec::new(), Vec::new());
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
    let mut bytes = [0; 16 * 1024];
    while message.pop_if(|last| *last == 0).is_none() {
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut data = [IoSliceMut::new(&mut bytes)];
        let received =
            retry_on_intr(|| recvmsg(stream, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC))?;
        for control in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = control {
                descriptors.extend(rights);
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
