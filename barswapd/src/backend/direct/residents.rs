//! Binding drivers as barswapd starts: to the resident dies, and to any die for a trial.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use barswap_core::layout::Layout;
use barswap_core::lease::{Engine, Lease};
use barswap_core::trial::{Outcome, Trial};
use barswap_protocol::{Access, DieIndex};
use log::warn;

use super::{check_dma, describe, open_module, prepare_bind};
use crate::backend::hardware::Look;
use crate::backend::settings::Settings;
use crate::backend::{Session, StartAgain, Started, binding};
use crate::linux::drivers::start::{Failure, Purpose, Start};
use crate::linux::drivers::{Binding, Detach};
use crate::linux::guard;
use crate::linux::helper::{Report, Task};

/// How long a driver may take over one batch of dies.
const BIND_LIMIT: Duration = Duration::from_secs(120);

/// Returns why no driver can be bound to a die, as far as that shows beforehand.
pub fn obstacle(has_module: bool, layout: &Layout, die: DieIndex) -> Option<anyhow::Error> {
    let lacks_module = !has_module && layout.needs_module(die);
    let module_error = lacks_module.then(open_module).and_then(Result::err);
    module_error.or_else(|| check_dma(layout, [die].into_iter()).err())
}

/// Gives each resident die its driver. A die that cannot have it keeps it from no other.
pub fn bind(session: &mut Session, engine: &Engine) -> Result<()> {
    let layout = engine.layout();
    if session.hardware.settings.is_helper_at_work() {
        bail!("the driver has not finished with an earlier start");
    }
    release_grown(session, engine)?;
    let mut dies = binding::of_residents(session.host(), layout);
    dies.retain(|die| !session.hardware.grown.contains_key(&die.address));
    let has_module = session.host().has_module();
    let obstacles = dies
        .iter()
        .filter_map(|die| Some((die.index, obstacle(has_module, layout, die.index)?)));
    session.unbound = obstacles
        .map(|(die, error)| (die, format!("{error:#}")))
        .collect();
    dies.retain(|die| !session.unbound.contains_key(&die.index));

    if dies.iter().any(|die| !die.functions.is_empty()) {
        // A die that fell asleep while it was being placed wakes with its old BARs.
        session.hardware.repair(engine)?;
    }
    let is_told = prepare_bind(&mut session.hardware, engine, &dies)?;
    // The kernel should know a shrunk die's size even while it has no driver.
    if !is_told && has_module && !session.found.shrinking.controls.is_empty() && !session.is_told {
        describe(&mut session.hardware, engine, &[])?;
    }
    if dies.is_empty() {
        return Ok(());
    }
    let bound: Vec<_> = dies.iter().map(|die| die.index).collect();
    let purpose = Purpose::Service {
        was_muted: session.has_tried_driver,
    };
    let failures = run(session, Start { dies, purpose })?;
    for (die, failure) in failures {
        let is_bound = session
            .host()
            .driver(layout.inventory().die(die).address)
            .is_some();
        let problems = if is_bound {
            &mut session.unready
        } else {
            &mut session.unbound
        };
        problems.insert(die, failure.reason);
    }
    // A driver may resize a BAR as it binds.
    session
        .hardware
        .check_sizes(engine, bound.into_iter(), Look::AtStraps)
}

/// Unbinds the resident dies. Fails, and leaves them as they are, if one is in use.
pub fn unbind(session: &Session) -> Result<()> {
    release(
        session,
        binding::bound_residents(session.host(), &session.layout()),
    )
}

/// Has the driver start the GPU of each trial. Resident dies keep it, and the others do not.
pub fn try_driver(session: &mut Session, layout: &Layout, trials: &[Trial]) -> Result<Started> {
    if !session.found.is_trying_driver {
        session.found.is_trying_driver = true;
        session.journal.save_found(&session.found)?;
        shut_others_out(layout)?;
    }
    session.has_tried_driver = true;
    let of_trial =
        |trial: &Trial| binding::binding(session.host(), layout, trial.seat.die, Access::Driver);
    let dies: Vec<_> = trials.iter().filter_map(of_trial).collect();
    // The first description covers every die that never moves.
    let has_moved =
        |trial: &Trial| layout.is_moved(trial.seat.die) && !(trial.is_permanent && session.is_told);
    if trials.iter().any(has_moved) {
        session.backend().describe_all(session, layout)?;
        session.is_told = true;
    }
    let mut failures = match run(
        session,
        Start {
            dies,
            purpose: Purpose::Trial,
        },
    ) {
        Err(error) if error.is::<StartAgain>() => return Ok(Started::Hung),
        failures => failures?,
    };
    // udev's rules for the driver may have let a die or a bridge fall asleep.
    Settings::hold_all_but(session.host(), layout, &BTreeSet::new())?;
    if let Some(failure) = failures.values().find(|failure| failure.has_no_driver) {
        return Ok(Started::NoDriver(failure.reason.clone()));
    }
    let outcome = |trial: &Trial| match failures.remove(&trial.seat.die) {
        Some(failure) => Outcome::Fails(failure.reason),
        None => Outcome::Works,
    };
    Ok(Started::Each(trials.iter().map(outcome).collect()))
}

/// Takes the driver from every die that a trial may have left with one.
pub fn undo_trials(session: &Session) -> Result<()> {
    let layout = session.layout();
    let bound = layout.managed_dies().filter_map(|die| {
        let driver = session.host().driver(die.address)?;
        let functions = die.functions.clone();
        Some(Binding {
            functions,
            ..Binding::found(die.index, die.address, &driver)
        })
    });
    release(session, bound.collect())?;
    if guard::is_possible() {
        guard::set(&[])
    } else {
        Ok(())
    }
}

/// A die that is leased holds its last user's data, so nobody else may open it during a trial.
fn shut_others_out(layout: &Layout) -> Result<()> {
    let leased = || {
        layout
            .managed_dies()
            .filter(|die| layout.is_bound_by_lease(die.index))
    };
    let addresses: Vec<_> = leased().map(|die| die.address).collect();
    let mut drivers: Vec<_> = leased()
        .filter_map(|die| layout.driver_for(die.index))
        .collect();
    drivers.dedup();
    let rules: Vec<_> = drivers
        .iter()
        .flat_map(|driver| guard::shut_new_nodes(driver, &addresses))
        .collect();
    if rules.is_empty() || !guard::is_possible() {
        Ok(())
    } else {
        guard::set(&rules)
    }
}

fn run(session: &Session, start: Start) -> Result<BTreeMap<DieIndex, Failure>> {
    match session.wait_for(
        Task::Start(start),
        BIND_LIMIT,
        "the driver has not finished",
    )? {
        Report::Started(failures) => Ok(failures.into_iter().collect()),
        _ => bail!("the helper gave no account of the dies"),
    }
}

fn release(session: &Session, dies: Vec<Binding>) -> Result<()> {
    if session.hardware.settings.is_helper_at_work() {
        bail!(HUNG);
    }
    let task = Task::Detach(Detach {
        dies,
        only_if_idle: true,
        ..Detach::default()
    });
    session
        .wait_for(task, BIND_LIMIT, "the driver has not let go")
        .map(drop)
}

/// Takes the driver from each idle resident die whose BAR has grown, so that it can be shrunk
/// again.
fn release_grown(session: &mut Session, engine: &Engine) -> Result<()> {
    let mut dies = binding::bound_residents(session.host(), engine.layout());
    let is_leased = |die| {
        engine
            .leases()
            .flat_map(Lease::dies)
            .any(|leased| leased == die)
    };
    dies.retain(|die| session.hardware.grown.contains_key(&die.address) && !is_leased(die.index));
    for die in dies {
        let index = die.index;
        match release(session, vec![die]) {
            Ok(()) => session.hardware.repair(engine)?,
            Err(error) if error.is::<StartAgain>() => return Err(error),
            Err(error) => warn!("die {index} stays switched off: {error:#}"),
        }
    }
    Ok(())
}

/// Returns what keeps each resident die that should have a driver from being an ordinary GPU.
pub fn problems(session: &Session, layout: &Layout) -> BTreeMap<DieIndex, String> {
    const CURE: &str = "Mend that, and restart barswapd";
    let mut dies = layout
        .resident_dies()
        .filter(|die| layout.driver_for(die.index).is_some())
        .peekable();
    let is_hung = dies.peek().is_some() && session.hardware.settings.is_helper_at_work();
    let problem = |index, address| {
        if is_hung {
            return Some(HUNG.to_owned());
        }
        if let Some(reason) = session.unbound.get(&index) {
            return Some(format!("its driver is not bound: {reason}. {CURE}"));
        }
        if let Some(reason) = session.unready.get(&index) {
            return Some(format!("{reason}. {CURE}"));
        }
        if let Some(reason) = session.found.never_started.get(&address) {
            return Some(format!(
                "its driver cannot start it, and the addresses are not to blame: {reason}. \
                 `sudo barswap doctor` may know the cause; mend that, and reboot"
            ));
        }
        let is_unbound = session.host().driver(address).is_none();
        is_unbound.then(|| "its driver is not bound; restart barswapd".to_owned())
    };
    dies.filter_map(|die| Some((die.index, problem(die.index, die.address)?)))
        .collect()
}

pub const HUNG: &str =
    "the driver has hung while it took or left the resident dies; see `dmesg`, and reboot";
