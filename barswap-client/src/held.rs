//! A granted lease and its mappings, which last even while a kept lease is put down.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use barswap_memory::{KeepFlag, Mapping, MemoryType};
use barswap_protocol::{LeaseId, LeaseStatus, OpenedWindow, Stage};

use crate::connection::Connection;
use crate::wire::OnSignal;
use crate::{Die, Error, Request};

#[derive(Debug)]
pub struct Held {
    pub connection: Arc<Connection>,
    pub id: LeaseId,
    pub dies: Vec<Die>,
    pub ownership: Ownership,
    /// Each die's mapping, once it is asked for. It holds `None` if the daemon makes the copies.
    mappings: Vec<OnceLock<Option<Mapping>>>,
}

/// What a release does to the lease.
#[derive(Debug)]
pub enum Ownership {
    /// A release ends the lease.
    Owned,
    /// A release puts the lease down, and a request like this one picks it up again.
    Kept(KeepFlag, Request),
    /// A release does nothing, since the lease is another's.
    Borrowed,
}

impl Held {
    pub fn take(connection: Arc<Connection>, request: &Request) -> Result<Self, Error> {
        let mut acquire = request.0.clone();
        // A later call for a window would wait for the prefetch that follows the grant.
        acquire.windows = (acquire.next.is_some() || acquire.release.is_some()).then_some(true);
        // To stop waiting is to close the connection. One that has a lease in use never waits.
        let may_wait = acquire.wait_ms.is_some() && connection.in_use.load(Ordering::Relaxed) == 0;
        let on_signal = if may_wait {
            OnSignal::Stop
        } else {
            OnSignal::GoOn
        };
        // A failure in here closes the connection, and so leaves no lease behind.
        connection.clone().call(|client| {
            let (grant, descriptors) = client.take(&acquire, on_signal)?;
            let mut files = descriptors.into_iter().map(File::from);
            let mut ownership = Ownership::Owned;
            if acquire.keep.is_some()
                && let Some(file) = files.next()
            {
                let flag = KeepFlag::new(&file).map_err(Error::Map)?;
                ownership = Ownership::Kept(flag, request.clone());
            }
            let mapping = |die| {
                let opened = grant.windows.zip(files.next());
                let mapped = opened.and_then(|(window, file)| map(window, &file, die).ok());
                mapped.map_or_else(OnceLock::new, |mapping| Some(mapping).into())
            };
            let mappings = grant.dies.iter().map(mapping).collect();
            Ok(Self {
                connection,
                id: grant.lease,
                dies: grant.dies,
                ownership,
                mappings,
            })
        })
    }

    pub fn borrowed(connection: Arc<Connection>, lease: LeaseStatus) -> Self {
        let mappings = lease.dies.iter().map(|_| OnceLock::new()).collect();
        let ownership = Ownership::Borrowed;
        Self {
            connection,
            id: lease.lease,
            dies: lease.dies,
            ownership,
            mappings,
        }
    }

    /// Returns the mapping of the die at `position`, or `None` if the daemon makes its copies.
    pub fn mapping(&self, position: usize) -> Result<Option<&Mapping>, Error> {
        if let Some(mapping) = self.mappings[position].get() {
            return Ok(mapping.as_ref());
        }
        let die = &self.dies[position];
        let mapping = match self
            .connection
            .call(|client| client.window(self.id, die.index))
        {
            Err(Error::Refused(fault)) if fault.is_no_module() => None,
            Err(error) => return Err(error),
            Ok((window, file)) => {
                Some(map(window, &file, die).map_err(|error| self.explain(Error::Map(error)))?)
            }
        };
        Ok(self.mappings[position].get_or_init(|| mapping).as_ref())
    }

    /// Asks the daemon whether the lease still holds.
    pub fn check(&self) -> Result<(), Error> {
        let status = self.connection.call(|client| client.status())?;
        let holds = status
            .lease(self.id)
            .is_ok_and(|lease| lease.stage == Stage::Active);
        if holds {
            Ok(())
        } else {
            Err(Error::Revoked(self.id))
        }
    }

    /// Returns why the lease has ended, or `error` if it has not.
    pub fn explain(&self, error: Error) -> Error {
        self.check().err().unwrap_or(error)
    }

    pub fn is_still_kept(&self) -> bool {
        !self.connection.is_lost()
            && matches!(&self.ownership, Ownership::Kept(flag, _) if !flag.is_recalled())
    }

    pub fn pick_up_for(&self, wanted: &Request) -> bool {
        match &self.ownership {
            Ownership::Kept(flag, own) => wanted.is_met_by(own) && flag.pick_up(),
            _ => false,
        }
    }

    /// Drops the mappings, so that the release which follows has nothing to revoke.
    pub fn unmap(self) -> (Arc<Connection>, LeaseId) {
        (self.connection, self.id)
    }
}

fn map(window: OpenedWindow, file: &File, die: &Die) -> io::Result<Mapping> {
    let memory = if window.write_combined {
        MemoryType::Device
    } else {
        MemoryType::Cached
    };
    Mapping::new(file, 0, die.size, memory)
}
