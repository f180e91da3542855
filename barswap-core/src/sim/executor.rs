//! A lease engine on a simulated fabric, with no kernel around it: no drivers, no jobs and no disk.

use std::collections::VecDeque;
use std::time::Duration;

use super::Fabric;
use crate::ClientId;
use crate::lease::{Answer, Denial, Engine, Event, Executor, Failure, Outcome, Task};
use crate::routing::bus::read_headers;
use crate::routing::check::Checked;
use crate::routing::plan::{Plan, PlanError};
use crate::routing::{are_parked, plan_all, plan_change};

/// It checks the safety rules after every write.
pub struct BusExecutor {
    pub bus: Checked<Fabric>,
    /// Time passes only when its owner says so.
    pub now: Duration,
    pub answers: VecDeque<(ClientId, Result<Answer, Denial>)>,
    /// Every write so far.
    pub written: Plan,
}

impl BusExecutor {
    /// Boots a new engine's machine, and makes it follow the engine.
    ///
    /// # Errors
    /// If a write fails, or breaks a rule.
    pub fn start(engine: &Engine) -> Result<Self, PlanError> {
        let machine = engine.layout().machine();
        let mut fabric = Fabric::new(machine.clone());
        let original = read_headers(&mut fabric, engine.layout().managed())?;
        let bus = Checked::new(fabric, machine.clone(), &original)?;
        let (now, answers, written) = Default::default();
        let mut executor = Self { bus, now, answers, written };
        let plan = plan_all(&mut executor.bus, engine.layout(), engine.scheduler().seating())?;
        executor.apply(plan).map(|()| executor)
    }

    /// Runs an event, and then the ticks that are due.
    pub fn settle(&mut self, engine: &mut Engine, event: Event) {
        engine.run(event, self);
        while engine.deadline().is_some_and(|time| time <= self.now) {
            engine.run(Event::Tick, self);
        }
    }

    fn apply(&mut self, mut plan: Plan) -> Result<(), PlanError> {
        plan.apply(&mut self.bus)?;
        self.written.writes.append(&mut plan.writes);
        Ok(())
    }
}

impl Executor for BusExecutor {
    fn now(&self) -> Duration {
        self.now
    }

    fn perform(&mut self, engine: &Engine, task: Task) -> Result<Outcome, Failure> {
        self.bus.promise(engine.promised()).map_err(|broken| Failure(broken.to_string()))?;
        let (layout, seating) = (engine.layout(), engine.scheduler().seating());
        let plan = match task {
            Task::Route(seats) => plan_change(&mut self.bus, layout, seating, &seats),
            Task::Repair => plan_all(&mut self.bus, layout, seating),
            Task::ConfirmParked(seats) if !are_parked(&mut self.bus, layout, &seats) => {
                return Err(Failure("they can still be reached".into()));
            }
            Task::OpenJob(..) => return Err(Failure("there are no processes here".into())),
            _ => return Ok(Outcome::Done),
        };
        plan.and_then(|plan| self.apply(plan)).map_err(|error| Failure(error.to_string()))?;
        Ok(Outcome::Done)
    }

    fn answer(&mut self, _: &Engine, client: ClientId, answer: Result<Answer, Denial>) {
        self.answers.push_back((client, answer));
    }
}
