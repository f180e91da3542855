//! A model of all that the engine's tasks act on: hardware, disk, drivers, jobs and flags.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use barswap_core::layout::{Access, Layout, Seat};
use barswap_core::lease::{
    Answer, Attachment, Denial, Engine, Event, Executor, Failure, Outcome, Task,
};
use barswap_core::pci::{BarId, Registers};
use barswap_core::routing::bus::{BusError, read_headers};
use barswap_core::routing::check::Checked;
use barswap_core::routing::plan::{Plan, PlanError};
use barswap_core::schedule::{DeviceNode, Lease};
use barswap_core::sim::{Fabric, SparseMemory};
use barswap_core::{ClientId, DieIndex, LeaseId, Range, routing};

use crate::wire::{Countdown, Wire};

pub struct World {
    pub layout: Layout,
    pub wire: Wire,
    pub now: Duration,
    pub trouble: Trouble,
    /// The daemon is dead: it does and says nothing until it is started again.
    pub is_killed: bool,
    pub journal: (LeaseId, Vec<Lease>),
    /// The leases whose jobs have a process.
    pub jobs: BTreeSet<LeaseId>,
    /// The kept leases that are not in use, and those that have been recalled.
    pub put_down: BTreeSet<LeaseId>,
    pub recalled: BTreeSet<LeaseId>,
    /// What helpers have yet to report.
    pub reports: VecDeque<Event>,
    pub answers: VecDeque<(ClientId, Result<Answer, Denial>)>,
    /// Each task that was done, with the leases of that moment if it was a grant's first.
    pub done: Vec<(Task, Vec<Lease>)>,
    /// Whoever has a way to some dies: a client that has been told, or a driver.
    pub users: BTreeMap<LeaseId, User>,
    /// Dies that were removed, and that no plan has set up since. Nothing is promised of them.
    pub(super) upset: BTreeSet<DieIndex>,
    /// From the end of the first start until a stop begins.
    pub(super) has_residents: bool,
    pub(super) plans: routing::PlanCache,
    pub(super) original: Registers,
    pub(super) memory: SparseMemory,
    /// The last lease to have written to each die.
    pub(super) stamps: BTreeMap<DieIndex, LeaseId>,
}

#[derive(Clone, Debug, Default)]
pub struct Trouble {
    pub failing_tasks: Countdown,
    /// Whether a write or task that fails is the daemon's death.
    pub kills: bool,
    /// Whether helpers keep their reports for later.
    pub is_slow: bool,
}

pub struct User {
    pub lease: Lease,
    /// Its BARs when it was first routed, as a driver would remember them.
    pub(super) bars: Vec<(BarId, Range)>,
}

impl World {
    /// A machine that has booted, before barswap's first write.
    pub fn booted(layout: Layout) -> Self {
        let mut fabric = Fabric::new(layout.machine().clone());
        let original = read_headers(&mut fabric, layout.managed()).unwrap();
        let checked = Checked::new(fabric, layout.machine().clone(), &original).unwrap();
        assert_eq!(checked.inherited(), [], "the simulated firmware broke a rule");
        Self {
            layout,
            wire: Wire { checked, writes: 0, failing: Countdown::default() },
            now: Duration::ZERO,
            trouble: Trouble::default(),
            is_killed: false,
            journal: (LeaseId(1), Vec::new()),
            jobs: BTreeSet::new(),
            put_down: BTreeSet::new(),
            recalled: BTreeSet::new(),
            reports: VecDeque::new(),
            answers: VecDeque::new(),
            done: Vec::new(),
            users: BTreeMap::new(),
            upset: BTreeSet::new(),
            has_residents: false,
            plans: Default::default(),
            original,
            memory: SparseMemory::default(),
            stamps: BTreeMap::new(),
        }
    }

    pub fn fabric(&self) -> &Fabric {
        &self.wire.checked.bus
    }

    pub fn job_state(&self, id: LeaseId) -> Outcome {
        if self.jobs.contains(&id) { Outcome::Running } else { Outcome::Empty }
    }

    /// Carries out a plan for these dies. False if a write fails.
    pub(super) fn apply(&mut self, plan: &Plan, dies: impl IntoIterator<Item = DieIndex>) -> bool {
        let applied = plan.apply(&mut self.wire);
        match &applied {
            Ok(()) => {
                for die in dies {
                    if self
                        .fabric()
                        .registers
                        .contains_key(&self.layout.inventory().die(die).address)
                    {
                        self.upset.remove(&die);
                    }
                }
            }
            Err(BusError::Io { .. }) => self.is_killed |= self.trouble.kills,
            Err(error) => panic!("{error}, in the plan\n{plan}"),
        }
        self.promise();
        self.check_users();
        applied.is_ok()
    }

    /// Passes on a report, as it reaches the engine.
    pub(super) fn next_report(&mut self) -> Option<Event> {
        let report = self.reports.pop_front()?;
        if let Event::Detached(id, Ok(())) = report {
            self.cut_off(id);
        }
        Some(report)
    }

    pub(super) fn cut_off(&mut self, id: LeaseId) {
        self.users.remove(&id);
        self.promise();
    }

    fn admit(&mut self, lease: &Lease) {
        let user = User { lease: lease.clone(), bars: self.usable_bars(lease) };
        self.users.entry(lease.id).or_insert(user).lease = lease.clone();
        self.promise();
        self.check_users();
    }

    /// A plan to route seats must be refused if, and only if, one of them has gone.
    fn route(&mut self, engine: &Engine, seats: &[Seat]) -> bool {
        let seating = engine.scheduler().seating();
        let is_routed = |seat: &Seat| seating.routed_seat(seat.die).is_some();
        let routed: Vec<_> = seats.iter().copied().filter(is_routed).collect();
        let plan = self.plans.plan_change(&mut self.wire, &self.layout, seating, seats);
        let fresh = routing::plan_change(&mut self.wire, &self.layout, seating, seats);
        assert_eq!(plan.as_ref().ok(), fresh.as_ref().ok(), "a plan from the cache is stale");
        match plan {
            Ok(plan) if !self.has_gone(&routed) => self.apply(&plan, seats.iter().map(|it| it.die)),
            Err(PlanError::Gone(_)) if self.has_gone(seats) => false,
            other => panic!("{other:?}, for {seats:?}"),
        }
    }

    fn do_task(&mut self, engine: &Engine, task: &Task, fails: bool) -> Option<Outcome> {
        let verdict = || if fails { Err(Failure("the helper failed".into())) } else { Ok(()) };
        match *task {
            Task::ReadFlags => return Some(Outcome::Leases(self.put_down.clone())),
            Task::Recall(ref recalls) => {
                self.recalled = recalls.firm.clone();
                return Some(Outcome::Leases(&(&recalls.firm | &recalls.if_idle) & &self.put_down));
            }
            Task::Attach(id) if engine.lease(id).access != Access::Raw => {
                self.admit(engine.lease(id));
                let node = |die| DeviceNode {
                    die,
                    path: "/dev/gpu".into(),
                    major: 1,
                    minor: 1,
                    uuid: None,
                };
                let nodes = engine.lease(id).dies().map(node).collect();
                let attachment = Attachment { nodes, windows: Vec::new() };
                self.reports.push_back(Event::Attached(id, verdict().map(|()| attachment)));
                return Some(Outcome::Underway);
            }
            Task::Detach(id) if engine.lease(id).access != Access::Raw => {
                self.reports.push_back(Event::Detached(id, verdict()));
                return Some(Outcome::Underway);
            }
            _ if fails => return None,
            Task::Save => {
                self.journal =
                    (engine.scheduler().next_lease(), engine.journalled().cloned().collect());
            }
            Task::Route(ref seats) => return self.route(engine, seats).then_some(Outcome::Done),
            Task::Repair => {
                let plan =
                    routing::plan_all(&mut self.wire, &self.layout, engine.scheduler().seating());
                return self.apply(&plan.unwrap(), self.upset.clone()).then_some(Outcome::Done);
            }
            Task::ConfirmParked(ref seats) => {
                return routing::are_parked(&mut self.wire, &self.layout, seats)
                    .then_some(Outcome::Done);
            }
            Task::AddProcess(id, _) => _ = self.jobs.insert(id),
            Task::CheckJob(id) => return Some(self.job_state(id)),
            Task::ListJob(id) if self.jobs.contains(&id) => {
                return Some(Outcome::Processes("sh".into()));
            }
            // It takes a moment, as a real process does.
            Task::Kill(id) if self.jobs.remove(&id) => {
                return Some(Outcome::Processes("sh".into()));
            }
            Task::Revoke(id) => {
                self.put_down.remove(&id);
                if engine.lease(id).access == Access::Raw {
                    self.cut_off(id);
                }
            }
            Task::Forget(id) => _ = self.jobs.remove(&id),
            _ => {}
        }
        self.promise();
        Some(Outcome::Done)
    }
}

impl Executor for World {
    fn now(&self) -> Duration {
        self.now
    }

    fn perform(&mut self, engine: &Engine, task: Task) -> Result<Outcome, Failure> {
        let fails = self.trouble.failing_tasks.fails();
        self.is_killed |= fails && self.trouble.kills;
        let outcome = if self.is_killed { None } else { self.do_task(engine, &task, fails) };
        match (&outcome, task) {
            (Some(_), task @ Task::Check(_)) => {
                self.done.push((task, engine.scheduler().leases().cloned().collect()));
            }
            (Some(_), task) => self.done.push((task, Vec::new())),
            (None, _) => {}
        }
        outcome.ok_or_else(|| Failure("it failed".into()))
    }

    fn answer(&mut self, engine: &Engine, client: ClientId, answer: Result<Answer, Denial>) {
        if self.is_killed {
            return;
        }
        if let Ok(Answer::Granted(id)) = answer {
            self.admit(engine.lease(id));
        }
        self.answers.push_back((client, answer));
    }
}
