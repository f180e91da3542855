//! A journal from shared mode, whose jobs took turns on the same slots by being frozen.
//!
//! The job whose turn it was goes on as an ordinary one. Each other stays frozen until its slots
//! are free.

use std::fs;
use std::os::fd::AsRawFd;

use anyhow::Result;
use barswap_core::layout::{Layout, Rules};
use barswap_core::lease::{Kind, Lease};
use barswap_core::routing;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};

use crate::backend::Session;

fn is_from_shared_mode(session: &Session) -> bool {
    session.found.config.allow_shared && session.found.rules < Rules::Third
}

/// Only the hardware knows whose turn it was.
pub fn put_routed_first(session: &mut Session, layout: &Layout, leases: &mut [Lease]) {
    if is_from_shared_mode(session) {
        let bus = &mut session.hardware;
        leases.sort_by_cached_key(|lease| {
            !lease
                .seats
                .iter()
                .all(|seat| routing::is_routed(bus, layout, seat))
        });
    }
}

/// Lets a frozen job go on. Its dies must be routed.
pub fn thaw(session: &Session, lease: &Lease) -> Result<()> {
    if !is_from_shared_mode(session) || lease.kind != Kind::Job {
        return Ok(());
    }
    // A helper process held the job's descriptors, so that no kill could close them while it was
    // parked.
    let keeper = session.lease_file(lease.id, "keeper");
    if keeper.exists() {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        if socket::connect(socket.as_raw_fd(), &UnixAddr::new(&keeper)?).is_ok() {
            socket::send(socket.as_raw_fd(), b"\"Quit\"", MsgFlags::MSG_NOSIGNAL)?;
        }
        fs::remove_file(keeper)?;
    }
    session.host().find_job(lease)?.thaw()
}
