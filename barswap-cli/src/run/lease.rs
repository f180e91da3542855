//! Finding the lease that a command runs in: a new one, or one of the user's own.

use std::path::Path;
use std::time::Duration;

use barswap_client::{Client, Error};
use barswap_protocol::{Access, Acquire, DieIndex, FaultKind, LeaseId, LeaseStatus, Stage, Status};
use nix::unistd::Uid;

use crate::args::Run;
use crate::output::tell;
use crate::queue;

pub struct Lease {
    pub id: LeaseId,
    pub environment: Vec<(&'static str, String)>,
    /// The connection that a new lease ends with, until the command has joined it.
    pub connection: Option<Client>,
}

/// Returns the lease to run in. This waits as long as the arguments allow, whatever becomes of the
/// daemon meanwhile.
pub fn find(socket: &Path, args: &Run, is_tied: bool) -> Result<Lease, Error> {
    queue::connect(socket, queue::patience(args.wait))?;
    let limit = args.wait.flatten().unwrap_or(Duration::MAX);
    queue::persist(socket, limit, |left| {
        let mut client = Client::connect(socket)?;
        if let Some(id) = args.lease {
            return named(&client.status()?, id);
        }
        let request = args.which.request(&mut client, args.raw)?;
        let grant = match client.acquire(&request) {
            Err(Error::Refused(busy)) if busy.is(FaultKind::Busy) => {
                let status = client.status()?;
                let dies = named_dies(&status, &request);
                // barswap's own jobs, which have labels, leave a user's reservation alone.
                match own_reservation(&status, &dies).filter(|_| args.label.is_none()) {
                    Some(own) if !is_tied && suits(&status, own, &dies, args.raw) => {
                        tell(format!("using your lease {}", own.lease));
                        return Ok(joined(own, |die| dies.contains(&die)));
                    }
                    // Waiting would not help, since nobody else is going to end the user's own
                    // reservation.
                    Some(own) if own.expires_in_ms.is_none() && args.wait.is_none() => {
                        return Err(busy.into());
                    }
                    _ => tell(format!("waiting: {busy}")),
                }
                queue::acquire(&mut client, &request, left)?
            }
            grant => grant?,
        };
        Ok(Lease {
            id: grant.lease,
            environment: grant.environment(),
            connection: Some(client),
        })
    })
}

fn named(status: &Status, id: LeaseId) -> Result<Lease, Error> {
    let lease = status.lease(id)?;
    if lease.reserved || lease.job {
        return Ok(joined(lease, |_| true));
    }
    let holder = &lease.holder;
    let message = format!(
        "lease {id} ends with the connection of {holder}, so no other command can run in it"
    );
    Err(FaultKind::InvalidRequest.saying(message).into())
}

fn joined(lease: &LeaseStatus, is_wanted: impl Fn(DieIndex) -> bool) -> Lease {
    Lease {
        id: lease.lease,
        environment: lease.grant().environment_for(is_wanted),
        connection: None,
    }
}

fn named_dies(status: &Status, request: &Acquire) -> Vec<DieIndex> {
    match request.card.and_then(|card| status.cards.get(card.0)) {
        Some(card) => card.dies.iter().map(|die| die.index).collect(),
        None => request.dies.clone().unwrap_or_default(),
    }
}

/// Returns a reservation of this user's that has any of the dies.
fn own_reservation<'a>(status: &'a Status, dies: &[DieIndex]) -> Option<&'a LeaseStatus> {
    status.leases.iter().find(|lease| {
        lease.reserved
            && lease.stage == Stage::Active
            && lease.holder.uid == Uid::effective().as_raw()
            && dies.iter().any(|&die| lease.has_die(die))
    })
}

/// Returns whether a lease has all the dies, with a driver just where the command wants one.
fn suits(status: &Status, lease: &LeaseStatus, dies: &[DieIndex], raw: bool) -> bool {
    let has_driver = status
        .dies()
        .any(|die| dies.contains(&die.index) && die.driver.is_some());
    let access = if has_driver && !raw {
        Access::Driver
    } else {
        Access::Raw
    };
    lease.access == access && dies.iter().all(|&die| lease.has_die(die))
}
