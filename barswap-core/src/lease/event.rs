//! What the engine hears, and what it says.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Denial, Failure, Kind, Outcome, Task};
use crate::schedule::{DeviceNode, Holder, JobTerms, Patience};
use crate::seating::need::{Access, Want};
use crate::{ClientId, DieIndex, LeaseId, Range, SlotIndex};

/// Each call of a client's gets one [`Action::Answer`], then or later.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    Acquire(Caller, Ask),
    /// Makes a tied lease a reserved one.
    Reserve(Caller, LeaseId),
    /// Puts the caller's process into the lease's job.
    Join(Caller, LeaseId, JobTerms),
    Release(Caller, LeaseId),
    /// The same, but a job is killed.
    ForceRelease(Caller, LeaseId),
    /// The holder of a tied job has died.
    Orphaned(LeaseId),
    Prefetch(ClientId, Vec<DieIndex>),
    Disconnected(ClientId),
    /// The grant never reached its client, so nobody would release the lease.
    Unclaimed(LeaseId),
    /// The engine's deadline has come. A tick makes one grant or one prefetch at most, and no other
    /// event makes any, so clients are served between searches.
    Tick,
    /// A job may have lost its last process.
    JobChanged(LeaseId),
    /// Something other than barswap may have written registers, as the kernel does in a rescan.
    Disturbed,
    /// A lease's dies were found not to answer while they were in use.
    CutOff(LeaseId),
    /// The outcome of the task that is out.
    Done(Result<Outcome, Failure>),
    // These follow a task whose outcome was `Underway`.
    /// An attach is getting on, and so is given more time.
    Progressed(LeaseId),
    Attached(LeaseId, Result<Attachment, Failure>),
    /// Why a detach is waiting.
    Blocked(LeaseId, String),
    Detached(LeaseId, Result<(), Failure>),
}

#[derive(Debug)]
pub enum Action {
    Answer(ClientId, Result<Answer, Denial>),
    Perform(Task),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Granted(LeaseId),
    Done,
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub client: ClientId,
    pub holder: Holder,
    /// Whether it may act on any lease, and has no quota.
    pub is_privileged: bool,
    /// Its cgroup.
    pub origin: Option<String>,
}

/// A call for a lease, not yet checked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ask {
    pub wish: Wish,
    /// The slot at which the dies must start.
    pub slot: Option<SlotIndex>,
    /// A lease that is asked for as a `Job` is `Tied` until it is joined.
    pub kind: Kind,
    pub patience: Patience,
    /// How long the lease lasts at most, from its grant.
    pub limit: Option<Duration>,
    /// Whether its dies stay routed after it, until their slots are needed.
    pub lingers: bool,
    /// A lease to end first.
    pub release: Option<LeaseId>,
    /// The dies that will be wanted after these.
    pub next: Option<Vec<DieIndex>>,
}

#[derive(Clone, Debug)]
pub enum Wish {
    Dies(Want, Access),
    /// An overflow tier of a lease: these dies of its card, or else the first that it lacks.
    Spill(LeaseId, Option<Vec<DieIndex>>),
}

impl Ask {
    /// One that does not wait.
    pub fn new(wish: Wish, kind: Kind) -> Self {
        let patience = Patience::For(Duration::ZERO);
        Self {
            wish,
            slot: None,
            kind,
            patience,
            limit: None,
            lingers: false,
            release: None,
            next: None,
        }
    }
}

/// What binding a lease's drivers has brought.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Attachment {
    pub nodes: Vec<DeviceNode>,
    /// Where a rescan put the big BARs.
    pub windows: Vec<(DieIndex, Range)>,
}
