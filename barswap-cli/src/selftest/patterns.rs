//! `--write`: proof that each die has memory of its own, and the same in every slot.
//!
//! Every die is marked before any is checked, so a write that reaches another die spoils that
//! one's pattern. The old bytes go back in reverse order, which undoes such a write too.

use barswap_protocol::{DieIndex, GrantedDie};

use super::interrupt::Interrupt;
use super::report::{CheckError, Kind, Report};
use super::tour::{Ends, Stop, Tour, Visit, answered};

/// How long to wait for a die that someone has taken since it was marked.
const RESTORE_WAIT_MS: i64 = 10_000;
const NOT_KEPT: &str = "the window does not keep what is written";

struct Mark {
    die: DieIndex,
    /// The lease under which the pattern was written.
    stop: Stop,
    old: Ends,
    pattern: Ends,
    is_kept: bool,
}

pub fn check(tour: &mut Tour, interrupt: &Interrupt, report: &mut Report) {
    let stops = tour.stops();
    let mut marks = Vec::new();
    let mut errors = Vec::new();
    for stop in &stops {
        // A die whose pattern did not stay in one slot is tried in the next.
        let is_wanted = !stop.dies.iter().all(|&die| is_marked(&marks, die));
        errors.push(if is_wanted && !interrupt.is_raised() {
            mark(tour, stop, &mut marks).err()
        } else {
            None
        });
    }

    for (stop, error) in stops.iter().zip(errors) {
        let keeps_it_somewhere = stop.dies.iter().all(|&die| is_marked(&marks, die));
        let result = match error {
            Some(CheckError::Failed(why)) if why == NOT_KEPT && !keeps_it_somewhere => {
                let cause =
                    "nor does it in any slot, so the board may need a driver to set up its memory";
                Err(CheckError::Failed(format!("{why}, and {cause}")))
            }
            Some(failed @ CheckError::Failed(_)) => Err(failed),
            _ if interrupt.is_raised() => interrupt.check(),
            Some(not_tested) if !keeps_it_somewhere => Err(not_tested),
            _ => verify(tour, stop, &marks),
        };
        report.record(
            Kind::Pattern,
            &stop.dies,
            stop.slot,
            result.map(|()| String::new()),
        );
    }

    for mark in marks.iter().rev() {
        let restored = restore(tour, mark).map_err(|error| {
            let (CheckError::Failed(why) | CheckError::NotTested(why)) = error;
            CheckError::Failed(format!(
                "the test's pattern may be left at the window's ends: {why}"
            ))
        });
        report.record(Kind::Restore, &[mark.die], mark.stop.slot, restored);
    }
}

fn is_marked(marks: &[Mark], die: DieIndex) -> bool {
    marks.iter().any(|mark| mark.die == die && mark.is_kept)
}

fn mark(tour: &mut Tour, stop: &Stop, marks: &mut Vec<Mark>) -> Result<(), CheckError> {
    let mut visit = tour.visit(stop, 0)?;
    for window in visit.grant.dies.clone() {
        // Nothing is written to addresses that have not answered.
        let old = answered(visit.read_ends(&window)?)?;
        let pattern = random_ends();
        let written = visit
            .write_ends(&window, &pattern)
            .and_then(|()| visit.read_ends(&window));
        let is_kept = written.as_ref().is_ok_and(|found| *found == pattern);
        // Even a write that has failed may have changed one end, so the mark is kept.
        marks.push(Mark {
            die: window.index,
            stop: stop.clone(),
            old,
            pattern,
            is_kept,
        });
        written?;
        if !is_kept {
            return Err(CheckError::Failed(NOT_KEPT.to_owned()));
        }
    }
    visit.leave().map(drop)
}

fn verify(tour: &mut Tour, stop: &Stop, marks: &[Mark]) -> Result<(), CheckError> {
    let mut visit = tour.visit(stop, 0)?;
    for window in visit.grant.dies.clone() {
        let found = answered(visit.read_ends(&window)?)?;
        let why = match marks.iter().find(|mark| mark.pattern == found) {
            Some(mark) if mark.die == window.index => continue,
            Some(mark) => format!("die {} shows the pattern of die {}", window.index, mark.die),
            None if tour.had_company => "the pattern has changed, perhaps under another's lease; \
                                         try again on an idle machine"
                .to_owned(),
            None => "the pattern has changed".to_owned(),
        };
        return Err(CheckError::Failed(why));
    }
    visit.leave().map(drop)
}

fn restore(tour: &mut Tour, mark: &Mark) -> Result<String, CheckError> {
    let mut visit = tour.visit(&mark.stop, RESTORE_WAIT_MS)?;
    let mut remark = String::new();
    for window in visit
        .grant
        .dies
        .clone()
        .iter()
        .filter(|window| window.index == mark.die)
    {
        if !put_back(&mut visit, window, mark, tour.had_company)? {
            "what another's lease has written since was left alone".clone_into(&mut remark);
        }
    }
    visit.leave().map(|_| remark)
}

/// Returns whether both ends have their old bytes.
fn put_back(
    visit: &mut Visit,
    window: &GrantedDie,
    mark: &Mark,
    had_company: bool,
) -> Result<bool, CheckError> {
    let found = visit.read_ends(window)?;
    let is_anothers = |end: usize| had_company && found[end] != mark.pattern[end];
    let wanted = [0, 1].map(|end| {
        if is_anothers(end) {
            found[end]
        } else {
            mark.old[end]
        }
    });
    visit.write_ends(window, &wanted)?;
    if visit.read_ends(window)? != wanted {
        return Err(CheckError::Failed(
            "the old bytes do not read back".to_owned(),
        ));
    }
    Ok(wanted == mark.old)
}

/// Returns a random pattern, so that what an earlier test left behind cannot pass for it.
fn random_ends() -> Ends {
    std::array::from_fn(|_| std::array::from_fn(|_| fastrand::u8(..)))
}
