//! The life of every lease, as a pure machine: events go in, and actions come out.
//!
//! ```text
//!  Granted --> Routing --> Attaching --> Held --> Ending --> gone
//! ```
//!
//! Any state can lead to `Ending`. A task that fails never frees a slot: the lease is put in
//! quarantine, and the task is tried again. One task is out at a time, and the engine goes on only
//! when it has heard the outcome, so it never believes in a route that the hardware refused.

mod asking;
mod denial;
mod ending;
mod event;
mod jobs;
mod journal;
mod recall;
mod routes;
mod starting;
mod state;
mod task;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use denial::Denial;
pub use event::{Action, Answer, Ask, Attachment, Caller, Event, Wish};
pub use journal::{Misfit, outlives_the_daemon};
pub use state::Kind;
pub use task::{Executor, Failure, Outcome, Task};

use self::state::State;
use crate::layout::{Layout, Seat};
use crate::pci::BarId;
use crate::schedule::{Holder, Lease, Request, Scheduler};
use crate::{ClientId, LeaseId, Range};

/// How soon a task that failed is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// What to do with the outcome of the task that is out.
type Sequel = Box<dyn FnOnce(&mut Engine, Result<Outcome, Failure>) + Send>;

/// The searches that the present event may still make. Only a tick makes any.
#[derive(Clone, Copy)]
enum Searches {
    RecallsAndGrant,
    Grant,
    None,
}

pub struct Engine {
    scheduler: Scheduler,
    states: BTreeMap<LeaseId, State>,
    /// Who holds the slots of an idle die that will not park.
    own: Holder,
    now: Duration,
    /// When the last event came that was not an outcome. What falls due later waits for a tick.
    began: Duration,
    searches: Searches,
    actions: Vec<Action>,
    sequel: Option<Sequel>,
    /// Requests that have been checked, on their way into the queue.
    arrivals: VecDeque<(Caller, Request)>,
    /// The lease that each client's call in hand has ended, which a refusal must own up to.
    released: BTreeMap<ClientId, LeaseId>,
    /// Seats that are no longer idle, and that the hardware may still have routed.
    displaced: Vec<Seat>,
    /// Those of them that would not park, and whose slots a lease has. It keeps others away.
    stranded: Vec<Seat>,
    /// Whether a plan has been cut short since every register was last put right.
    needs_repair: bool,
    /// When to try the journal again, if it is behind.
    save_at: Option<Duration>,
    should_review_recalls: bool,
    swaps: u64,
    grants: u64,
}

impl Engine {
    /// With no leases. Before the first event, the caller makes the hardware follow the
    /// [scheduler's](Engine::scheduler) seating.
    pub fn new(layout: Layout, next_lease: LeaseId, own: Holder) -> Self {
        Self {
            scheduler: Scheduler::new(layout, next_lease),
            states: BTreeMap::new(),
            own,
            now: Duration::ZERO,
            began: Duration::ZERO,
            searches: Searches::None,
            actions: Vec::new(),
            sequel: None,
            arrivals: VecDeque::new(),
            released: BTreeMap::new(),
            displaced: Vec::new(),
            stranded: Vec::new(),
            needs_repair: false,
            save_at: None,
            should_review_recalls: false,
            swaps: 0,
            grants: 0,
        }
    }

    /// Takes an event. If the last action is a task, the next event must be its outcome.
    ///
    /// # Panics
    /// If it is not, or if an outcome comes with no task out.
    pub fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        self.now = now;
        let sequel = self.sequel.take();
        assert_eq!(sequel.is_some(), matches!(event, Event::Done(_)), "{event:?} is out of turn");
        if sequel.is_none() {
            (self.began, self.searches) = (now, Searches::None);
        }
        match event {
            Event::Done(outcome) => sequel.expect("a task is out")(self, outcome),
            Event::Tick => self.searches = Searches::RecallsAndGrant,
            Event::Acquire(caller, ask) => self.on_acquire(caller, ask),
            Event::Reserve(caller, id) => self.on_reserve(&caller, id),
            Event::Join(caller, id, terms) => self.on_join(caller, id, terms),
            Event::ForceRelease(caller, id) => self.force_release(caller, id),
            Event::Orphaned(id) => self.doom(id, "the process that it is tied to has died"),
            Event::Release(caller, id) => self.release(caller, id, None),
            Event::Prefetch(client, dies) => {
                let hinted = self.scheduler.hint(client, dies);
                self.answer(client, hinted.map(|()| Answer::Done).map_err(Denial::from));
            }
            Event::Disturbed => self.on_disturbed(),
            Event::Disconnected(client) => self.on_disconnected(client),
            Event::Unclaimed(id) => self.end(id),
            Event::JobChanged(id) => self.check_job(id),
            Event::CutOff(id) => self.on_cut_off(id),
            Event::Progressed(id) => self.on_progressed(id),
            Event::Attached(id, attachment) => self.on_attached(id, attachment),
            Event::Blocked(id, reason) => self.quarantine(id, reason, true),
            Event::Detached(id, outcome) => self.on_detached(id, outcome),
        }
        while self.sequel.is_none() && self.take_step() {}
        std::mem::take(&mut self.actions)
    }

    /// Takes an event, and has `executor` carry out all that follows from it.
    pub fn run(&mut self, event: Event, executor: &mut impl Executor) {
        let mut next = Some(event);
        while let Some(event) = next.take() {
            for action in self.handle(event, executor.now()) {
                match action {
                    Action::Answer(client, answer) => executor.answer(self, client, answer),
                    Action::Perform(task) => next = Some(Event::Done(executor.perform(self, task))),
                }
            }
        }
    }

    /// When [`Event::Tick`] is next due, if nothing happens first.
    pub fn deadline(&self) -> Option<Duration> {
        let scheduler = &self.scheduler;
        if scheduler.has_news() || scheduler.has_hints_to_try() || self.should_review_recalls {
            return Some(Duration::ZERO);
        }
        let deadlines = self.states.values().filter_map(State::deadline);
        deadlines.chain(scheduler.next_deadline()).chain(self.save_at).min()
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub fn layout(&self) -> &Layout {
        self.scheduler.layout()
    }

    /// # Panics
    /// If there is none. A task names only a lease that there is, but for [`Task::Forget`].
    pub fn lease(&self, id: LeaseId) -> &Lease {
        self.scheduler.lease(id).expect("the lease has not been forgotten")
    }

    /// The client who is waiting for a lease's dies to be made ready.
    pub fn awaiting(&self, id: LeaseId) -> Option<ClientId> {
        match self.states.get(&id)? {
            &State::Attaching { client, .. } => Some(client),
            _ => None,
        }
    }

    /// The leases whose holders may use their dies now.
    pub fn routed(&self) -> impl Iterator<Item = &Lease> {
        self.states.iter().filter(|(_, state)| state.is_routed()).map(|(&id, _)| self.lease(id))
    }

    /// Their BARs and where each must answer, for the checker.
    pub fn promised(&self) -> Vec<(BarId, Range)> {
        let layout = self.layout();
        let seats = self.routed().flat_map(|lease| &lease.seats).chain(layout.residents());
        let swapped = seats.filter(|seat| layout.is_swapped(seat.die));
        let windows = |seat| layout.window(seat).into_iter().chain(layout.companion_windows(seat));
        swapped.chain(layout.fixed_seats()).flat_map(windows).collect()
    }

    /// The times that dies were routed.
    pub fn swaps(&self) -> u64 {
        self.swaps
    }

    pub fn grants(&self) -> u64 {
        self.grants
    }

    /// Does the most urgent thing. False if there is none.
    fn take_step(&mut self) -> bool {
        let began = self.began;
        let is_due = |time: Option<Duration>| time.is_some_and(|time| time <= began);
        if let Some(seat) = self.next_displaced() {
            self.park_displaced(seat);
        } else if let Some(id) = self.scheduler.seat_next() {
            self.on_seated(id);
        } else if let Some(id) = self.scheduler.next_expiry(began) {
            self.end(id);
        } else if let Some((&id, _)) = self.states.iter().find(|(_, it)| is_due(it.deadline())) {
            self.on_deadline(id);
        } else if let Some((caller, request)) = self.arrivals.pop_front() {
            self.enqueue(&caller, request);
        } else if is_due(self.save_at) {
            self.save(|_, _| {});
        } else {
            return self.search();
        }
        true
    }

    fn search(&mut self) -> bool {
        match std::mem::replace(&mut self.searches, Searches::None) {
            Searches::RecallsAndGrant => {
                self.searches = Searches::Grant;
                self.review_recalls();
            }
            Searches::Grant => {
                let grant = self.scheduler.next_grant(self.now);
                if let Some((client, refusal)) = self.scheduler.next_refusal(self.now) {
                    self.answer(client, Err(refusal.into()));
                    // What was recalled for it is needed no longer.
                    self.should_review_recalls = true;
                }
                match grant {
                    Some((client, id)) => self.on_granted(client, id),
                    None => self.prefetch(),
                }
            }
            Searches::None => return false,
        }
        true
    }

    fn on_deadline(&mut self, id: LeaseId) {
        match self.states[&id] {
            State::Granted { .. } | State::Unseated { .. } | State::Routing => {
                unreachable!("it has no deadline")
            }
            State::Attaching { .. } => self.on_attach_overdue(id),
            State::Held { .. } => self.on_recall_overdue(id),
            State::Ending { step, .. } => self.go_on_ending(id, step),
        }
    }

    /// The one place where a lease's state changes, and its record with it.
    fn enter(&mut self, id: LeaseId, state: State) {
        self.scheduler.update(id, |lease| lease.stage = state.stage());
        self.states.insert(id, state);
    }

    fn perform(
        &mut self,
        task: Task,
        sequel: impl FnOnce(&mut Self, Result<Outcome, Failure>) + Send + 'static,
    ) {
        assert!(self.sequel.replace(Box::new(sequel)).is_none(), "one task is out at a time");
        self.actions.push(Action::Perform(task));
    }

    fn answer(&mut self, client: ClientId, answer: Result<Answer, Denial>) {
        let released = self.released.remove(&client);
        let answer = answer.map_err(|denial| match released {
            Some(lease) => Denial::AfterRelease { lease, denial: denial.into() },
            None => denial,
        });
        self.actions.push(Action::Answer(client, answer));
    }
}
