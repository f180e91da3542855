//! `barswap reserve`, which takes a lease that outlives the command, or renews one.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use barswap_client::{Client, Error};
use barswap_protocol::size::Size;
use barswap_protocol::text::joined;
use barswap_protocol::{FaultKind, Grant, LeaseId};
use serde_json::json;

use crate::args::Reserve;
use crate::output::{Output, table};
use crate::queue;

/// How long a reservation that has failed waits for a daemon that can end it.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(10);

pub fn run(socket: &Path, args: &Reserve, output: Output) -> Result<()> {
    let Some((id, limit)) = args.renew.zip(args.limit) else {
        return reserve(socket, args, output);
    };
    Client::connect(socket)?.renew(id, limit)?;
    let result = json!({ "lease": id, "expires_in_ms": queue::milliseconds(limit) });
    let limit = humantime::format_duration(limit);
    output.print(&result, || {
        format!("Lease {id} is yours for {limit} from now.")
    })
}

/// Takes a lease and reserves it. If this fails, either no lease is left or the message names it.
fn reserve(socket: &Path, args: &Reserve, output: Output) -> Result<()> {
    let (mut client, grant) = queue::persist(socket, queue::patience(args.wait), |left| {
        let mut client = Client::connect(socket)?;
        let mut request = args.which.request(&mut client, args.raw)?;
        request.spill = args.spill;
        request.limit_ms = args
            .limit
            .map(|limit| queue::milliseconds(limit).unsigned_abs());
        queue::acquire(&mut client, &request, left).map(|grant| (client, grant))
    })?;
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
    queue::persist(socket, CLEAN_UP_LIMIT, |_| {
        Client::connect(socket)?.release(lease)
    })
}

fn print_grant(grant: &Grant, args: &Reserve, output: Output) -> Result<()> {
    let variables = variables(grant);
    let mut result = json!(grant);
    result["environment"] = variables
        .iter()
        .map(|(name, value)| (*name, value.as_str()))
        .collect();
    output.print(&result, || {
        let last_heading = if grant.dies.iter().any(|die| !die.nodes.is_empty()) {
            "DEVICE"
        } else {
            ""
        };
        let rows = grant.dies.iter().map(|die| {
            let base = format!("{:#x}", die.base);
            let size = Size(die.size).to_string();
            let nodes = joined(die.nodes.iter().map(|node| node.display()), " ");
            vec![
                die.index.to_string(),
                die.address.to_string(),
                base,
                size,
                nodes,
            ]
        });
        let lease = grant.lease;
        let dies = table(&["DIE", "PCI ADDRESS", "BASE", "SIZE", last_heading], rows);
        let limit = args.limit.map(humantime::format_duration);
        let limit = limit.map_or(String::new(), |time| format!(" for {time}"));
        let settings = variables
            .iter()
            .map(|(name, value)| format!("{name}={}", shlex::try_quote(value).unwrap_or_default()));
        format!(
            "Lease {lease} is yours{limit}. End it with `barswap release {lease}`.\n{dies}\n\
             Run a command in it with `barswap run --lease {lease} COMMAND`, or set:\n\
             export {}",
            joined(settings, " ")
        )
    })
}

/// Returns the variables that hold outside a job. There CUDA may see other GPUs too, so only a UUID
/// can name a die.
fn variables(grant: &Grant) -> Vec<(&'static str, String)> {
    let has_uuids = grant.dies.iter().all(|die| die.uuid.is_some());
    let mut variables = grant.environment();
    variables.retain(|(name, value)| !value.is_empty() && (has_uuids || !name.starts_with("CUDA")));
    variables
}
