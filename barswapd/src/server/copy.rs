//! Copies between a die's window and a connection's buffer, a step at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use barswap_core::protocol::{BUFFER_BYTES, Fault, FaultKind, Transfer};
use barswap_core::scheduler::Holder;
use barswap_core::size::{KIB, Size};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::manager::{Manager, failed};

/// Uncached reads over a riser take about a microsecond a word, and other clients wait meanwhile.
const STEP_BYTES: u64 = 64 * KIB;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    FromDie,
    ToDie,
}

pub struct Copy {
    direction: Direction,
    transfer: Transfer,
    done: u64,
}

/// A memfd for a client to share. It is sealed, so that the client cannot resize it.
pub fn new_buffer() -> Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let buffer = File::from(memfd_create("barswap-buffer", flags)?);
    buffer.set_len(BUFFER_BYTES)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&buffer, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(buffer)
}

impl Copy {
    /// Checks the whole transfer, so that a bad one copies nothing.
    pub fn start(
        manager: &mut Manager,
        peer: &Holder,
        direction: Direction,
        transfer: Transfer,
    ) -> Result<Self, Fault> {
        manager.addresses(peer, &transfer)?;
        if transfer.length > BUFFER_BYTES {
            let limit = Size(BUFFER_BYTES);
            let message = format!("one call copies at most {limit}, the size of the buffer");
            return Err(FaultKind::OutOfRange.saying(message));
        }
        Ok(Self { direction, transfer, done: 0 })
    }

    /// Whether it must wait for its shared lease's turn.
    pub fn is_paused(&self, manager: &Manager) -> bool {
        manager.is_parked(self.transfer.lease)
    }

    /// Copies the next part, and returns whether that was the last. The lease is checked each
    /// time, since it may have ended and its slot gone to another die.
    pub fn step(
        &mut self,
        manager: &mut Manager,
        peer: &Holder,
        buffer: &File,
    ) -> Result<bool, Fault> {
        if self.is_paused(manager) {
            return Ok(false);
        }
        let length = STEP_BYTES.min(self.transfer.length - self.done);
        let part = Transfer { offset: self.transfer.offset + self.done, length, ..self.transfer };
        if let Some(addresses) = manager.addresses(peer, &part)? {
            let copy = || {
                let window = manager.map(addresses)?;
                if self.direction == Direction::FromDie {
                    buffer.write_all_at(&window.read(), self.done).context("cannot fill the buffer")
                } else {
                    let mut data = vec![0; usize::try_from(length)?];
                    buffer.read_exact_at(&mut data, self.done).context("cannot read the buffer")?;
                    window.write(&data);
                    Ok(())
                }
            };
            copy().map_err(|error| failed(&error))?;
        }
        self.done += length;
        Ok(self.done == self.transfer.length)
    }
}
