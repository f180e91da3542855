//! What the leases in an earlier daemon's journal have become.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use barswap_core::layout::Layout;
use barswap_core::schedule::{Lease, Scheduler, Stage, Tenure};
use barswap_core::seating::need::Access;

use crate::clock::now;
use crate::helper::keeper::{self, Kept, Order};
use crate::journal::Leases;
use crate::session::Session;

/// How long a job that was told to freeze is given to be frozen.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);

/// Whether a lease goes on, or at least needs more than a swap to end.
pub fn outlives_the_daemon(lease: &Lease) -> bool {
    match lease.stage {
        Stage::Granted => false,
        _ if lease.mode.access != Access::Raw || lease.tenure == Tenure::Job => true,
        stage => stage == Stage::Active && lease.tenure == Tenure::Reserved,
    }
}

/// Of a lease that was ending there may be no record, so this takes every slot that none holds.
pub fn revoke_lost_windows(session: &Session, survivors: &[Lease]) -> Result<()> {
    let seats = || survivors.iter().flat_map(|lease| &lease.seats);
    let layout = session.layout();
    let mut slots = layout.slots().to_vec();
    slots.retain(|&slot| !seats().any(|seat| seat.slots.overlaps(slot)));
    let dies = layout.inventory().dies.iter().filter(|die| !seats().any(|s| s.die == die.index));
    let bars: Vec<_> = dies.filter_map(|die| Some(die.big_bar(layout.machine())?.0)).collect();
    session.hardware.host.revoke(&bars, &slots)
}

/// A scheduler with the surviving leases. Those that lost their holder are marked as ending.
pub fn reinstate(session: &Session, layout: Layout, journalled: Leases) -> Result<Scheduler> {
    let mut scheduler = Scheduler::new(layout, journalled.next_lease);
    for mut lease in journalled.leases {
        if lease.stage == Stage::Starting || matches!(lease.tenure, Tenure::Connection(_)) {
            lease.stage = Stage::Ending;
            // Connections are numbered afresh, and this one is nobody's.
            if lease.tenure != Tenure::Job {
                lease.tenure = Tenure::Reserved;
            }
        }
        lease.quarantine = None;
        let name = lease.to_string();
        let seated = match is_safe_to_park(session, &lease)? {
            true => scheduler.reinstate_parked(lease),
            false => scheduler.reinstate(lease),
        };
        ensure!(seated, "the journal's {name} does not fit; reboot");
    }
    Ok(scheduler)
}

/// Turns are not journalled. The freezer is the record: a job runs only while it is routed.
fn is_safe_to_park(session: &Session, lease: &Lease) -> Result<bool> {
    if !lease.mode.shared || lease.tenure != Tenure::Job {
        return Ok(false);
    }
    let mut job = session.hardware.host.job(lease.id)?;
    // A process that is killed thaws to exit, which soon ends. One that never froze does not.
    let limit = now() + SETTLE_LIMIT;
    while !job.state()?.is_frozen {
        if !job.is_told_to_freeze()? || now() > limit {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    // The last daemon may have died between the freeze and the keeper's answer.
    if !lease.nodes.is_empty() {
        let keeper = keeper::reach(&session.lease_file(lease.id, "keeper"))?;

        keeper.send(&Order::Keep { processes: job.processes()? }, &[])?;
        if let (Err(problem), _) = keeper.receive::<Kept>()? {
            bail!("cannot keep the descriptors of {lease}: {problem}");
        }
    }
    Ok(true)
}
