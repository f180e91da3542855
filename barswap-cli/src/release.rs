//! `barswap release`, which ends leases.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use barswap_client::{Client, Error};
use barswap_protocol::text::named;
use barswap_protocol::{FaultKind, LeaseId, LeaseStatus};
use nix::unistd::Uid;
use serde_json::json;

use crate::args::Release;
use crate::output::{Output, tell};
use crate::queue;

/// How long Slurm's epilog waits for a job's slots to come free.
const EPILOG_LIMIT: Duration = Duration::from_secs(60);

/// Ends the chosen leases. If one cannot be ended, the others still are.
pub fn run(socket: &Path, args: &Release, output: Output) -> Result<()> {
    if let Some(job) = args.slurm_job {
        return print(&release_slurm_job(socket, job)?, output);
    }
    let mut client = Client::connect(socket)?;
    let before = client.status()?.leases;
    let release = if args.force {
        Client::force_release
    } else {
        Client::release
    };
    let mut released = BTreeSet::new();
    let mut failures = Vec::new();
    for id in chosen(&mut client, args, &before)? {
        match release(&mut client, id) {
            // A spill goes with its base, and any lease may end by itself meanwhile. So a listed
            // lease that has gone counts as released.
            Err(error)
                if !(error.is(FaultKind::NoSuchLease)
                    && before.iter().any(|lease| lease.lease == id)) =>
            {
                failures.push(error);
            }
            _ => {
                released.insert(id);
            }
        }
    }
    let Some(last) = failures.pop() else {
        return print(&released, output);
    };
    if !released.is_empty() {
        tell(format!("released {}", named("lease", &released)));
    }
    for failure in failures {
        tell(failure);
    }
    Err(last.into())
}

fn chosen(
    client: &mut Client,
    args: &Release,
    leases: &[LeaseStatus],
) -> Result<BTreeSet<LeaseId>> {
    let dies = if args.card.is_empty() {
        Vec::new()
    } else {
        client.dies_of(&args.card)?
    };
    let is_chosen = |lease: &&LeaseStatus| {
        let is_own = lease.holder.uid == Uid::effective().as_raw();
        args.all && is_own || dies.iter().any(|&die| lease.has_die(die))
    };
    let found = leases.iter().filter(is_chosen).map(|lease| lease.lease);
    Ok(found.chain(args.leases.iter().copied()).collect())
}

fn print(leases: &BTreeSet<LeaseId>, output: Output) -> Result<()> {
    let result = json!({ "lease": leases.first(), "leases": leases });
    output.print(&result, || format!("Released {}.", named("lease", leases)))
}

/// Ends a Slurm job's leases. Fails if one of its leases still has its slots, so that Slurm drains
/// the node.
fn release_slurm_job(socket: &Path, job: u64) -> Result<BTreeSet<LeaseId>> {
    let cgroup = format!("job_{job}");
    let began = Instant::now();
    let mut leases = BTreeSet::new();
    // From Slurm 26.05 a job's cgroup is named by its SLUID, which the epilog is given.
    let is_this_job = std::env::var("SLURM_JOB_ID") == Ok(job.to_string());
    let sluid = std::env::var("SLURM_JOB_SLUID")
        .ok()
        .filter(|sluid| is_this_job && !sluid.is_empty());
    let is_of_job = |lease: &LeaseStatus| {
        let mut folders = lease.origin.iter().flat_map(|cgroup| cgroup.split('/'));
        folders.any(|folder| folder == cgroup || Some(folder) == sluid.as_deref())
    };
    loop {
        let attempt = queue::persist(socket, EPILOG_LIMIT, |left| {
            let mut client = queue::connect(socket, left)?;
            let Some(lease) = client.status()?.leases.into_iter().find(is_of_job) else {
                return Ok(false);
            };
            leases.insert(lease.lease);
            client.force_release(lease.lease).map(|()| true)
        });
        match attempt {
            Ok(false) => return Ok(leases),
            Ok(true) => {}
            Err(Error::Refused(_)) if began.elapsed() < EPILOG_LIMIT => {
                std::thread::sleep(Duration::from_millis(200))
            }
            Err(error) => return Err(error.into()),
        }
    }
}
