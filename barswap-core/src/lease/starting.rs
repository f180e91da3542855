//! From a grant to a lease that is in use: check, journal, route, attach, hand over, tell.

use std::time::Duration;

use log::{Level, error, log};

use super::state::{EndStep, State};
use super::{Answer, Attachment, Engine, Failure, Kind, Outcome, Task};
use crate::schedule::{Lease, Stage};
use crate::seating::need::Access;
use crate::text::named;
use crate::{ClientId, LeaseId};

/// How long a driver may take to load and bind.
const ATTACH_LIMIT: Duration = Duration::from_secs(120);

impl Engine {
    pub(super) fn on_granted(&mut self, client: ClientId, id: LeaseId) {
        self.enter(id, State::Granted { client });
        if self.has_lost_its_base(id) {
            let cause = Failure("the lease that it was to extend has ended".into());
            return self.fail_start(client, id, &cause);
        }
        self.perform(Task::Check(id), move |engine, checked| match checked {
            Err(cause) => engine.fail_start(client, id, &cause),
            Ok(_) => engine.start(client, id),
        });
    }

    fn start(&mut self, client: ClientId, id: LeaseId) {
        self.enter(id, State::Routing);
        self.save(move |engine, saved| match saved {
            Err(cause) => engine.fail_start(client, id, &cause),
            Ok(()) => engine.route(id, move |engine, routed| {
                engine.scheduler.report_health(id, routed.is_ok());
                match routed {
                    Ok(()) => engine.attach(client, id),
                    Err(cause) => engine.fail_start(client, id, &cause),
                }
            }),
        });
    }

    fn attach(&mut self, client: ClientId, id: LeaseId) {
        self.enter(id, State::Attaching { client, until: self.now + ATTACH_LIMIT });
        self.perform(Task::Attach(id), move |engine, outcome| match outcome {
            Ok(Outcome::Underway) => {}
            Ok(_) => engine.hand_over(client, id),
            Err(cause) => engine.fail_start(client, id, &cause),
        });
    }

    pub(super) fn on_attached(&mut self, id: LeaseId, attachment: Result<Attachment, Failure>) {
        match (self.states.get(&id), attachment) {
            (Some(State::Ending { step: EndStep::Attaching { .. }, .. }), _) => {
                self.enter_end_step(id, EndStep::Revoking { at: Duration::ZERO });
            }
            (Some(&State::Attaching { client, .. }), Ok(Attachment { nodes, windows })) => {
                if self.scheduler.reseat(id, &windows) {
                    self.scheduler.update(id, |lease| lease.nodes = nodes);
                    self.hand_over(client, id);
                } else {
                    self.fail_start(
                        client,
                        id,
                        &Failure("the kernel's placing is not usable".into()),
                    );
                }
            }
            (Some(&State::Attaching { client, .. }), Err(cause)) => {
                self.scheduler.report_health(id, false);
                self.fail_start(client, id, &cause);
            }
            // It came too late.
            _ => {}
        }
    }

    pub(super) fn on_progressed(&mut self, id: LeaseId) {
        match self.states.get(&id) {
            Some(&State::Attaching { client, .. }) => {
                self.enter(id, State::Attaching { client, until: self.now + ATTACH_LIMIT });
            }
            // Nobody is waiting for it any longer, so the detach is to stop it.
            Some(State::Ending { step: EndStep::Attaching { .. }, .. }) => {
                self.enter_end_step(id, EndStep::Revoking { at: Duration::ZERO });
            }
            _ => {}
        }
    }

    pub(super) fn on_attach_overdue(&mut self, id: LeaseId) {
        let cause = format!("the driver has not finished after {} s", ATTACH_LIMIT.as_secs());
        self.on_attached(id, Err(Failure(cause)));
    }

    fn hand_over(&mut self, client: ClientId, id: LeaseId) {
        self.perform(Task::HandOver(id), move |engine, handed| {
            if let Err(cause) = handed {
                return engine.fail_start(client, id, &cause);
            }
            engine.enter(id, State::Held { recalled_until: None });
            engine.save(move |engine, saved| match saved {
                Ok(()) => engine.announce(client, id),
                Err(cause) => engine.fail_start(client, id, &cause),
            });
        });
    }

    fn announce(&mut self, client: ClientId, id: LeaseId) {
        let lease = self.lease(id);
        log!(log_level(lease), "granted {lease}");
        self.should_review_recalls |= lease.kept;
        self.grants += 1;
        self.answer(client, Ok(Answer::Granted(id)));
    }

    fn fail_start(&mut self, client: ClientId, id: LeaseId, cause: &Failure) {
        let failure = cause.within(format!("cannot route {}", named("die", self.lease(id).dies())));
        error!("{failure}");
        self.answer(client, Err(failure.into()));
        self.scheduler.update(id, |lease| lease.lingers = false);
        match self.states[&id] {
            State::Granted { .. } => self.drop_unused(id),
            _ => self.enter_end_step(id, EndStep::Revoking { at: Duration::ZERO }),
        }
    }

    /// Whether it is an overflow tier of a lease that is over.
    pub(super) fn has_lost_its_base(&self, id: LeaseId) -> bool {
        let is_over = |base| self.scheduler.lease(base).is_none_or(|it| it.stage == Stage::Ending);
        self.lease(id).spill_of.is_some_and(is_over)
    }
}

/// A program may take thousands of raw leases a second, which would flood the log.
pub(super) fn log_level(lease: &Lease) -> Level {
    let is_brief =
        lease.access == Access::Raw && matches!(Kind::of(lease), Kind::Tied | Kind::Kept);
    if is_brief { Level::Debug } else { Level::Info }
}
