//! Starting: afresh, or from what an earlier daemon has left.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::config::Config;
use barswap_core::lease::{Engine, Outcome, outlives_the_daemon};
use barswap_core::schedule::{Holder, Lease, Tenure};
use barswap_core::sim::Fabric;
use barswap_core::text::counted;
use log::{error, info, warn};
use nix::unistd::{Pid, Uid};

use crate::backend::{Session, StartAgain};
use crate::journal::{Leases, attempt};
use crate::linux::clock::now;
use crate::linux::keeper::{self, Order, Secured};
use crate::options::Options;

/// How long a job that was told to freeze is given to be frozen, and its keeper to answer.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);

/// The hardware follows the engine that it returns.
pub fn start(options: &Options, rig: Option<Fabric>, config: &Config) -> Result<(Session, Engine)> {
    let is_live = rig.is_none();
    if is_live {
        attempt::begin()?;
    }
    let mut has_hung = false;
    let started = route(options, rig, config).map(|(mut session, engine)| {
        if let Err(error) = session.backend().bind_residents(&mut session, engine.scheduler()) {
            error!("not every resident die has its driver: {error:#}");
            has_hung = error.is::<StartAgain>();
        }
        (session, engine)
    });
    if is_live && !has_hung {
        attempt::finish()?;
    }
    started
}

/// Puts the hardware back as it was found, resident dies too.
pub fn give_back(options: &Options, rig: Option<Fabric>, config: &Config) -> Result<()> {
    let (mut session, was_left) = Session::open(options, rig, config)?;
    if !was_left {
        return Ok(());
    }
    ensure!(
        !session.journal.leases()?.leases.iter().any(outlives_the_daemon),
        "leases are held; start barswapd, and end those that `barswap status` lists"
    );
    revoke_lost_windows(&session, &[])?;
    if session.has_residents() {
        session.backend().unbind_residents(&session).context("a resident die is in use")?;
    }
    session.restore()
}

/// Whether the resident dies stay as they are. They go only for a config that moves them, when idle.
fn keeps_residents(session: &mut Session, config: &Config) -> Result<bool> {
    if !session.has_residents() {
        return Ok(false);
    }
    if *config == session.found.config || session.adopt(config)? {
        return Ok(true);
    }
    match session.backend().unbind_residents(session) {
        Err(error) if error.is::<StartAgain>() => Err(error),
        unbound => {
            Ok(unbound.inspect_err(|error| warn!("a resident die is in use: {error:#}")).is_err())
        }
    }
}

fn route(options: &Options, rig: Option<Fabric>, config: &Config) -> Result<(Session, Engine)> {
    let (mut session, was_left) = Session::open(options, rig, config)?;
    let Leases { next_lease, mut leases } = session.journal.leases()?;
    leases.retain(outlives_the_daemon);
    let uid = Uid::effective().as_raw();
    let own = Holder {
        uid,
        pid: Pid::this().as_raw(),
        user: uid.to_string(),
        command: "barswapd".into(),
    };

    if was_left {
        revoke_lost_windows(&session, &leases)?;
        let is_in_use = !leases.is_empty() || keeps_residents(&mut session, config)?;
        let is_unchanged = *config == session.found.config;
        if is_in_use || is_unchanged && session.backend().resumes_when_idle() {
            info!("picking up {} from the journal", counted(leases.len(), "lease"));
            if !is_unchanged {
                warn!("the config has changed; it takes effect at a restart with no die in use");
            }
            let mut engine = Engine::new(session.layout(), next_lease, own);
            let with_job = |lease| job_of(&session, &lease).map(|job| (lease, job));
            engine.take_up(leases.into_iter().map(with_job).collect::<Result<_>>()?, now())?;
            session.listen()?;
            (session.backend().route_all(&mut session, engine.scheduler()))
                .context("cannot route the journal's leases")?;
            return Ok((session, engine));
        }
        info!("putting back the registers that the last barswapd left");
        session.restore()?;
        session.begin_afresh(config)?;
    }
    session.journal.save_leases(next_lease, [].iter())?;
    let taken = session.take_over().and_then(|layout| {
        let engine = Engine::new(layout, next_lease, own);
        session.listen()?;
        session.backend().route_all(&mut session, engine.scheduler())?;
        session.complete().map(|()| engine)
    });
    match taken {
        Ok(engine) => Ok((session, engine)),
        Err(error) => match session.restore() {
            Ok(()) => Err(error),
            Err(also) => Err(error.context(format!("{also:#}. Before that"))),
        },
    }
}

/// Of a lease that was ending there may be no record, so this takes all that no lease holds.
fn revoke_lost_windows(session: &Session, survivors: &[Lease]) -> Result<()> {
    let seats = || survivors.iter().flat_map(|lease| &lease.seats);
    let layout = session.layout();
    let mut slots = layout.slots().to_vec();
    slots.retain(|&slot| !seats().any(|seat| seat.slots.overlaps(slot)));
    let dies = layout.inventory().dies.iter().filter(|die| !seats().any(|s| s.die == die.index));
    let bars: Vec<_> = dies.filter_map(|die| Some(die.big_bar(layout.machine())?.0)).collect();
    session.host().revoke(&bars, &slots)
}

/// The freezer is the record of turns: a job runs only while it is routed.
fn job_of(session: &Session, lease: &Lease) -> Result<Outcome> {
    if lease.tenure != Tenure::Job {
        return Ok(Outcome::Running);
    }
    let mut job = session.host().job(lease)?;
    // A process that is killed thaws to exit, which soon ends. One that never froze does not.
    let limit = now() + SETTLE_LIMIT;
    loop {
        match (job.state()?, job.is_told_to_freeze()?) {
            (Outcome::Frozen, _) | (Outcome::Empty, true) if lease.mode.shared => break,
            (Outcome::Running, true) if now() < limit => {
                std::thread::sleep(Duration::from_millis(5))
            }
            (state, _) => return Ok(state),
        }
    }
    // The last daemon may have died between the freeze and the keeper's answer.
    if !lease.nodes.is_empty() {
        let keeper = keeper::reach(&session.lease_file(lease.id, "keeper"))?;
        keeper
            .send(&Order::Secure { processes: job.processes()?, dies: Default::default() }, &[])?;
        match keeper.receive::<Secured>(Some(SETTLE_LIMIT))? {
            Some((Ok(()), _)) => {}
            Some((Err(problem), _)) => bail!("cannot keep the descriptors of {lease}: {problem}"),
            None => bail!(StartAgain(format!("the keeper of {lease} does not answer"))),
        }
    }
    Ok(Outcome::Frozen)
}
