//! The calls of the protocol, one function each.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use barswap_protocol::text::counted;
use barswap_protocol::{
    Acquire, CardIndex, Description, DieIndex, DiePair, FaultKind, Grant, JobOptions, Join,
    LeaseId, LeasedDie, OpenedWindow, Prefetch, Release, Reserve, Route, Status, Straps, Transfer,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Error;
use crate::wire::{self, OnSignal};

/// A connection with the protocol's plain calls. Every method fails if the connection does, or if
/// the daemon refuses the call.
#[derive(Debug)]
pub struct Client {
    stream: UnixStream,
    /// The memfd that reads and writes go through, and its size.
    buffer: Option<(File, usize)>,
}

impl Client {
    /// Connects to the daemon at `socket`.
    pub fn connect(socket: &Path) -> Result<Self, Error> {
        let stream = UnixStream::connect(socket).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotRunning(socket.into()),
            ErrorKind::PermissionDenied => Error::NoPermission(socket.into()),
            _ => Error::Io(error),
        })?;
        Ok(Self {
            stream,
            buffer: None,
        })
    }

    /// Returns the daemon's slots, cards, leases and queue.
    pub fn status(&mut self) -> Result<Status, Error> {
        Ok(self.call("Status", &json!({}))?.0)
    }

    /// Returns the machine and the config that the daemon's layout was made from.
    pub fn describe(&mut self) -> Result<Description, Error> {
        Ok(self.call("Describe", &json!({}))?.0)
    }

    /// Takes a lease, which ends with this connection unless it is reserved or joined.
    pub fn acquire(&mut self, request: &Acquire) -> Result<Grant, Error> {
        Ok(self.take(request, OnSignal::GoOn)?.0)
    }

    /// Takes a lease as [`Client::acquire`] does, and also returns the reply's descriptors. A
    /// connection whose call a signal has cut short is of no more use.
    pub(crate) fn take(
        &mut self,
        request: &Acquire,
        on_signal: OnSignal,
    ) -> Result<(Grant, Vec<OwnedFd>), Error> {
        let granted = wire::call(&self.stream, "Acquire", request, on_signal)?;
        // The daemon withdraws a grant that lies unread, as while this process is suspended.
        if request.wait_ms.is_some() && wire::is_closed(&self.stream) {
            return Err(Error::Disconnected);
        }
        Ok(granted)
    }

    /// Makes a lease outlive its connection. Unlike with `Acquire`'s `reserve`, the caller knows
    /// its number even if the daemon dies before it replies.
    pub fn reserve(&mut self, lease: LeaseId) -> Result<(), Error> {
        self.call_unit(
            "Reserve",
            &Reserve {
                lease,
                limit_ms: None,
            },
        )
    }

    /// Makes a reserved lease last this long from now.
    pub fn renew(&mut self, lease: LeaseId, limit: Duration) -> Result<(), Error> {
        let limit_ms = Some(
            limit
                .as_nanos()
                .div_ceil(1_000_000)
                .try_into()
                .unwrap_or(u64::MAX),
        );
        self.call_unit("Reserve", &Reserve { lease, limit_ms })
    }

    /// Names the dies that this connection will want next, soonest first.
    pub fn prefetch(&mut self, dies: &[DieIndex]) -> Result<(), Error> {
        self.call_unit(
            "Prefetch",
            &Prefetch {
                dies: dies.to_vec(),
            },
        )
    }

    /// Returns how data can go from one die to another just now.
    pub fn route(&mut self, from: DieIndex, to: DieIndex) -> Result<Route, Error> {
        Ok(self.call("Route", &DiePair { from, to })?.0)
    }

    /// Ends a lease.
    pub fn release(&mut self, lease: LeaseId) -> Result<(), Error> {
        self.call_unit("Release", &Release { lease, force: None })
    }

    /// Ends a lease, and first kills its job's processes, while its dies are routed.
    pub fn force_release(&mut self, lease: LeaseId) -> Result<(), Error> {
        self.call_unit(
            "Release",
            &Release {
                lease,
                force: Some(true),
            },
        )
    }

    /// Returns all the dies of some cards, since a request names one card at most.
    pub fn dies_of(&mut self, cards: &[CardIndex]) -> Result<Vec<DieIndex>, Error> {
        let known = self.status()?.cards;
        let mut dies = Vec::new();
        for index in BTreeSet::from_iter(cards) {
            let card = known.get(index.0).ok_or_else(|| {
                let has = counted(known.len(), "card");
                FaultKind::InvalidRequest
                    .saying(format!("there is no card {index}: the machine has {has}"))
            })?;
            dies.extend(card.dies.iter().map(|die| die.index));
        }
        Ok(dies)
    }

    /// Puts this process into the lease's job. The lease then lasts until the job's last process
    /// has gone, and the job can open no other GPU.
    pub fn join(&mut self, lease: LeaseId) -> Result<(), Error> {
        self.join_with(lease, JobOptions::default())
    }

    /// Joins a job as [`Client::join`] does, with options for the job that this begins.
    pub fn join_with(&mut self, lease: LeaseId, options: JobOptions) -> Result<(), Error> {
        self.call_unit("Join", &Join::new(lease, options))
    }

    /// Returns a file that maps a raw die's window. Each access gets SIGBUS once the lease has
    /// ended.
    pub fn open_window(&mut self, lease: LeaseId, die: DieIndex) -> Result<File, Error> {
        Ok(self.window(lease, die)?.1)
    }

    pub(crate) fn window(
        &mut self,
        lease: LeaseId,
        die: DieIndex,
    ) -> Result<(OpenedWindow, File), Error> {
        let (opened, descriptors) = self.call("OpenWindow", &LeasedDie { lease, die })?;
        Ok((opened, only_file(descriptors)?))
    }

    /// Returns the device descriptor of a die in a VFIO lease.
    pub fn open_device(&mut self, lease: LeaseId, die: DieIndex) -> Result<File, Error> {
        only_file(
            self.call::<IgnoredAny>("OpenDevice", &LeasedDie { lease, die })?
                .1,
        )
    }

    /// Returns the registers that set the size of a raw NVIDIA die's BAR1.
    pub fn read_straps(&mut self, lease: LeaseId, die: DieIndex) -> Result<Straps, Error> {
        Ok(self.call("ReadStraps", &LeasedDie { lease, die })?.0)
    }

    /// Fills `data` from a die's window.
    pub fn read(
        &mut self,
        lease: LeaseId,
        die: DieIndex,
        mut offset: u64,
        data: &mut [u8],
    ) -> Result<(), Error> {
        for part in data.chunks_mut(self.buffer()?.1) {
            let length = part.len() as u64;
            self.call_unit(
                "Read",
                &Transfer {
                    lease,
                    die,
                    offset,
                    length,
                },
            )?;
            self.buffer()?.0.read_exact_at(part, 0)?;
            offset += length;
        }
        Ok(())
    }

    /// Copies `data` to a die's window. If it fails, the start of `data` may have been written.
    pub fn write(
        &mut self,
        lease: LeaseId,
        die: DieIndex,
        mut offset: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        for part in data.chunks(self.buffer()?.1) {
            let length = part.len() as u64;
            self.buffer()?.0.write_all_at(part, 0)?;
            self.call_unit(
                "Write",
                &Transfer {
                    lease,
                    die,
                    offset,
                    length,
                },
            )?;
            offset += length;
        }
        Ok(())
    }

    fn buffer(&mut self) -> Result<&(File, usize), Error> {
        #[derive(Deserialize)]
        struct Opened {
            size: std::num::NonZeroUsize,
        }
        let buffer = match self.buffer.take() {
            Some(buffer) => buffer,
            None => {
                let (Opened { size }, descriptors) = self.call("OpenBuffer", &json!({}))?;
                (only_file(descriptors)?, size.get())
            }
        };
        Ok(self.buffer.insert(buffer))
    }

    /// Makes a call whose reply says nothing but that it succeeded.
    fn call_unit(&mut self, method: &str, parameters: &impl Serialize) -> Result<(), Error> {
        self.call::<IgnoredAny>(method, parameters).map(drop)
    }

    fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        parameters: &impl Serialize,
    ) -> Result<(T, Vec<OwnedFd>), Error> {
        wire::call(&self.stream, method, parameters, OnSignal::GoOn)
    }
}

fn only_file(mut descriptors: Vec<OwnedFd>) -> Result<File, Error> {
    Ok(descriptors
        .pop()
        .ok_or_else(|| io::Error::other("the reply has no descriptor"))?
        .into())
}
