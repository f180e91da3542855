//! A program's connection to the daemon, through which it takes leases.

use std::path::Path;
use std::sync::Arc;

use barswap_protocol::{CardStatus, DEFAULT_SOCKET, DieIndex, JobOptions, LeaseId, Route, Status};

use crate::connection::Connection;
use crate::held::Held;
use crate::shared::Shared;
use crate::wire::OnSignal;
use crate::{Client, Error, Lease, Request};

/// One connection, which clones share. Calls take turns on it, so give each thread that waits for
/// dies a session of its own.
///
/// When the daemon restarts, one call fails with [`Error::Disconnected`] and the session's leases
/// are gone. The next call connects again.
#[derive(Clone, Debug)]
pub struct Session(Arc<Shared>);

impl Session {
    /// Connects to the socket that `BARSWAP_SOCKET` names, or else the default one.
    ///
    /// # Errors
    /// Fails as [`Session::connect`] does.
    pub fn open() -> Result<Self, Error> {
        let socket = std::env::var_os("BARSWAP_SOCKET").filter(|path| !path.is_empty());
        Self::connect(socket.as_deref().map_or(DEFAULT_SOCKET.as_ref(), Path::new))
    }

    /// Connects to the daemon at `socket`.
    ///
    /// # Errors
    /// Fails if the daemon is not running, or this user may not use it.
    pub fn connect(socket: &Path) -> Result<Self, Error> {
        Ok(Self(Arc::new(Shared::connect(socket)?)))
    }

    /// Takes a lease, or picks up a kept one that meets `request`.
    ///
    /// # Errors
    /// Fails with `Busy` if the dies are not free in time, and `NeverFits` if they never will be.
    /// Fails with [`Error::Interrupted`] if a signal handler without `SA_RESTART` runs during the
    /// wait.
    pub fn lease(&self, request: &Request) -> Result<Lease, Error> {
        Lease::take(self.0.clone(), request)
    }

    /// Takes a lease and makes this process its job, as `barswap run` does with a command. The job
    /// can open no other GPU, and has the dies until this process and all that it starts have
    /// ended. So dropping or releasing the result leaves the lease as it is. Under Slurm the job is
    /// tied, and so ends with this process.
    ///
    /// # Errors
    /// Fails as [`Session::lease`] does, and if this process is in a job already.
    pub fn join(&self, request: &Request) -> Result<Lease, Error> {
        // A failure closes this connection, and so leaves no lease.
        let mut client = Client::connect(&self.0.socket)?;
        let (grant, _) = client.take(&request.0, OnSignal::Stop)?;
        // A job that left Slurm's cgroup would leave its limits and its device filter too.
        let options = JobOptions {
            tied: std::env::var_os("SLURM_JOB_ID").is_some(),
            ..JobOptions::default()
        };
        client.join_with(grant.lease, options)?;
        self.borrow(grant.lease)
    }

    /// Borrows a lease that something else holds, such as `barswap reserve`, or `barswap run`,
    /// which puts its number in `BARSWAP_LEASE`. Dropping or releasing this leaves it as it is.
    ///
    /// # Errors
    /// Fails with `NoSuchLease` if there is none.
    pub fn borrow(&self, id: LeaseId) -> Result<Lease, Error> {
        let lease = self.status()?.lease(id)?.clone();
        // It does not end with this session's connection, so it should not fail with it.
        let connection = Connection::open(&self.0.socket)?;
        Ok(Lease::new(
            self.0.clone(),
            Held::borrowed(connection, lease),
        ))
    }

    /// Names the dies that will be wanted next, soonest first, in place of any named before. The
    /// daemon routes as many as there are free slots for. It is a hint, and reserves nothing.
    ///
    /// # Errors
    /// Fails if there is no such die.
    pub fn prefetch(&self, dies: impl IntoIterator<Item = usize>) -> Result<(), Error> {
        self.0.prefetch(&Request::count(0).next(dies))
    }

    /// Returns how data can go from one die to another. A peer route lasts as long as both are
    /// leased.
    ///
    /// # Errors
    /// Fails if there is no such die.
    pub fn route(&self, from: usize, to: usize) -> Result<Route, Error> {
        self.0
            .connection()?
            .call(|client| client.route(DieIndex(from), DieIndex(to)))
    }

    /// Returns the cards, each with its dies.
    ///
    /// # Errors
    /// Fails if the daemon has gone.
    pub fn cards(&self) -> Result<Vec<CardStatus>, Error> {
        Ok(self.status()?.cards)
    }

    /// Returns the daemon's slots, cards, leases and queue.
    ///
    /// # Errors
    /// Fails if the daemon has gone.
    pub fn status(&self) -> Result<Status, Error> {
        self.0.connection()?.call(|client| client.status())
    }
}
