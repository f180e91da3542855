//! `barswap copy`, which copies bytes from one die to another.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use barswap_client::{Error, Lease, Place, RouteKind, Session};
use barswap_protocol::size::Size;
use barswap_protocol::{DieIndex, LeaseStatus};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::unistd::Uid;
use serde_json::json;

use crate::args::Copy;
use crate::output::Output;
use crate::queue;

/// A copy that is done sooner shows no bar.
const QUIET: Duration = Duration::from_millis(300);

pub fn run(socket: &Path, args: &Copy, output: Output) -> Result<()> {
    let &Copy { from, to, .. } = args;
    let length = args.length.0;

    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
    )?;
    let bar =
        ProgressBar::with_draw_target(Some(length), ProgressDrawTarget::hidden()).with_style(style);
    let began = Instant::now();
    let mut is_shown = false;

    let mut progress = |done| {
        if !is_shown && began.elapsed() > QUIET {
            is_shown = true;
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.set_position(done);
        ControlFlow::Continue(())
    };
    // Only a copy that is still in the queue can begin again: one that has begun has failed.
    let copied = queue::persist(socket, queue::patience(args.wait), |wait| {
        let session = Session::connect(socket)?;
        let leases = session.status()?.leases;
        let source = own_lease(&session, &leases, from)?;
        let target = own_lease(&session, &leases, to)?;
        let start = Place {
            die: from,
            offset: args.from_offset.0,
            lease: source.as_ref(),
        };
        let end = Place {
            die: to,
            offset: args.to_offset.0,
            lease: target.as_ref(),
        };
        match session.copy(start, end, length, wait, &mut progress) {
            copied if bar.position() > 0 => Ok(copied),
            copied => copied.map(Ok),
        }
    })
    .flatten();
    // The position is read first, because finishing a bar moves it to its end.
    let done = bar.position();
    bar.finish_and_clear();
    let copied = match done {
        0 => copied?,
        _ => copied.with_context(|| format!("copied only {done} bytes"))?,
    };

    let route = &copied.route;
    let took_turns = copied.took_turns;
    let result = json!({
        "from": from, "to": to, "length": length, "route": route, "took_turns": took_turns
    });
    output.print(&result, || {
        let turns = if took_turns {
            ", the dies taking turns on one slot"
        } else {
            ""
        };
        let kind = if route.kind == RouteKind::Peer {
            "peer"
        } else {
            "relay"
        };
        format!(
            "Copied {} from die {from} to die {to} with the CPU{turns}.\n\
             The route for an engine is {kind}: {}.",
            Size(length),
            route.reason
        )
    })
}

/// Returns the caller's reservation of a die, or the lease of the `barswap run` that it is under.
fn own_lease(
    session: &Session,
    leases: &[LeaseStatus],
    die: usize,
) -> Result<Option<Lease>, Error> {
    let job = std::env::var("BARSWAP_LEASE").ok();
    let is_own = |lease: &&LeaseStatus| {
        lease.holder.uid == Uid::effective().as_raw()
            && (lease.reserved || job == Some(lease.lease.to_string()))
            && lease.has_die(DieIndex(die))
    };
    leases
        .iter()
        .find(is_own)
        .map(|lease| session.borrow(lease.lease))
        .transpose()
}
