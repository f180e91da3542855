//! `reserve` and `release`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use barswap_client::{Client, Error};
use barswap_core::LeaseId;
use barswap_core::protocol::{FaultKind, Grant};
use barswap_core::size::Size;
use barswap_core::text::joined;
use serde_json::json;

use crate::args::Reserve;
use crate::output::{Output, table};
use crate::queue;

/// How long a reservation that has failed waits for a daemon that can end it.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(10);

/// It fails only if there is no lease, or with a message that names it.
pub fn reserve(socket: &Path, args: &Reserve, output: Output) -> Result<()> {
    let mut acquire = args.which.acquire(socket, args.raw)?;
    acquire.spill = args.spill;
    acquire.limit_ms = args.limit.map(|limit| queue::milliseconds(limit).unsigned_abs());
    let (mut client, grant) = queue::acquire(socket, acquire, queue::patience(args.wait))?;
    let lease = grant.lease;
    let failure = match client.reserve(lease) {
        Ok(()) => match print_grant(&grant, args, output) {
            Ok(()) => return Ok(()),
            Err(error) => error,
        },
        Err(error @ Error::Refused(_)) => return Err(error.into()),
        Err(error) => error.into(),
    };
    let released = match client.release(lease) {
        Err(Error::Disconnected) => release_after_restart(socket, lease),
        released => released,
    };
    match released {
        Err(error) if !error.is(FaultKind::NoSuchLease) => {
            bail!(
                "{failure:#}. Lease {lease} may still stand; end it with `barswap release {lease}`"
            )
        }
        _ => Err(failure),
    }
}

fn release_after_restart(socket: &Path, lease: LeaseId) -> Result<(), Error> {
    queue::reconnect(socket, CLEAN_UP_LIMIT)?;
    queue::persist(socket, CLEAN_UP_LIMIT, |_| Client::connect(socket)?.release(lease))
}

fn print_grant(grant: &Grant, args: &Reserve, output: Output) -> Result<()> {
    output.print(grant, || {
        let nodes = if grant.dies.iter().any(|die| !die.nodes.is_empty()) { "DEVICE" } else { "" };
        let rows = grant.dies.iter().map(|die| {
            let (base, size) = (format!("{:#x}", die.base), Size(die.size).to_string());
            vec![
                die.index.to_string(),
                die.address.to_string(),
                base,
                size,
                joined(die.nodes.iter().map(|node| node.display()), " "),
            ]
        });
        let (lease, dies) =
            (grant.lease, table(&["DIE", "PCI ADDRESS", "BASE", "SIZE", nodes], rows));
        let limit = args.limit.map(|time| format!(" for {}", humantime::format_duration(time)));
        let limit = limit.unwrap_or_default();
        format!("Lease {lease} is yours{limit}. End it with `barswap release {lease}`.\n{dies}")
    })
}

pub fn release(client: &mut Client, lease: LeaseId, output: Output) -> Result<()> {
    client.release(lease)?;
    output.print(&json!({ "lease": lease }), || format!("Released lease {lease}."))
}
