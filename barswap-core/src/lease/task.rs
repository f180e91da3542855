//! What the engine has others do for it.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Answer, Denial, Engine};
use crate::layout::Seat;
use crate::schedule::{Holder, Recalls};
use crate::{ClientId, LeaseId};

/// None of them waits. Unless it says otherwise, its outcome is `Done`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Fail if the lease would, as far as that shows before anything is written.
    Check(LeaseId),
    /// Put [`Engine::journalled`] and the next lease number on disk.
    Save,
    /// Route or park these seats, whichever the seating says.
    Route(Vec<Seat>),
    /// Make every register follow the seating.
    Repair,
    /// Fail unless the hardware hides these seats.
    ConfirmParked(Vec<Seat>),
    /// Clear what another user left in its dies, and bind its drivers. `Underway` if there is either to do.
    Attach(LeaseId),
    /// Give its holder its nodes, and its flag if it is kept.
    HandOver(LeaseId),
    /// Make its job, for this process to join.
    OpenJob(LeaseId, Holder),
    AddProcess(LeaseId, i32),
    /// `Empty` or `Running`.
    CheckJob(LeaseId),
    /// `Processes` or `Empty`.
    ListJob(LeaseId),
    /// Send each process SIGKILL. The outcome is that of `ListJob`.
    Kill(LeaseId),
    /// `Leases`: the kept ones that are put down.
    ReadFlags,
    /// Recall these kept leases and no others. `Leases`: those that now cannot be picked up.
    Recall(Recalls),
    /// Cut off its windows and its flag.
    Revoke(LeaseId),
    /// Unbind its drivers. `Underway` if it has any.
    Detach(LeaseId),
    /// Let go of what is left of a lease that the engine has forgotten.
    Forget(LeaseId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    Done,
    /// It has begun, and an event of its own will say how it ends.
    Underway,
    Empty,
    Running,
    /// Their names, for a message.
    Processes(String),
    Leases(BTreeSet<LeaseId>),
}

/// Why a task failed, in words for people. The engine acts alike whatever the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{0}")]
pub struct Failure(pub String);

impl Failure {
    pub(super) fn within(&self, context: impl std::fmt::Display) -> Self {
        Self(format!("{context}: {self}"))
    }
}

/// The world around an engine: the daemon's, or a simulated one.
pub trait Executor {
    /// The time since boot.
    fn now(&self) -> Duration;

    /// # Errors
    /// If the task could not be done, or was done only in part.
    fn perform(&mut self, engine: &Engine, task: Task) -> Result<Outcome, Failure>;

    fn answer(&mut self, engine: &Engine, client: ClientId, answer: Result<Answer, Denial>);
}
