//! What a lease is, and where it is in its life.

use std::time::Duration;

use super::Caller;
use crate::ClientId;
use crate::schedule::{Lease, Request, Stage, Tenure};

/// What ends a lease, apart from a release or its time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The end of its connection.
    Tied,
    /// Nothing does.
    Reserved,
    /// The end of its connection, or a recall. Its client may put it down.
    Kept,
    /// The end of its job's last process.
    Job,
    /// The same. It takes turns on its slots.
    SharedJob,
}

impl Kind {
    pub fn of(lease: &Lease) -> Self {
        match lease.tenure {
            _ if lease.mode.shared => Self::SharedJob,
            Tenure::Job => Self::Job,
            Tenure::Reserved => Self::Reserved,
            Tenure::Connection(_) if lease.kept => Self::Kept,
            Tenure::Connection(_) => Self::Tied,
        }
    }
}

pub(super) enum State {
    /// Nothing has been done for it. A shared lease waits here for its first turn.
    Granted { client: ClientId },
    /// It is being journalled and routed.
    Routing,
    /// Its drivers are being bound.
    Attaching { client: ClientId, until: Duration },
    /// In use, and not shared. A kept lease that is recalled ends at that time, in use or not.
    Held { recalled_until: Option<Duration> },
    /// Shared, but with no process yet that could be frozen, so it cannot be parked.
    Unjoined { until: Duration },
    /// It has its turn. It is looked at only while its slots are wanted.
    Running { since: Duration, look_at: Option<Duration> },
    /// Its job has been told to freeze.
    Freezing { exit: TurnExit, look_at: Duration, is_secured: bool },
    /// Its keeper is duplicating the frozen job's descriptors.
    Securing { exit: TurnExit },
    /// Frozen, with its slots free for others.
    Parked(Rest),
    /// Frozen, with dies that can be neither routed nor parked.
    Stuck { retry_at: Duration },
    /// Routed, with a job that may be frozen still.
    Thawing { retry_at: Duration },
    /// It is over, but its holder may still have a way to its dies.
    Ending { step: EndStep, releasers: Vec<Releaser> },
}

/// A turn that is being ended.
#[derive(Clone, Copy)]
pub(super) struct TurnExit {
    /// When to give up, and let the job run on.
    pub until: Duration,
    pub is_asleep: bool,
}

/// Whether a parked job wants a turn.
#[derive(Clone, Copy)]
pub(super) enum Rest {
    Waiting,
    /// It was frozen in its sleep. Setting its alarm waits until the next job runs.
    Dozing,
    /// Until it is woken, or until its time-out or a look.
    Asleep {
        until: Duration,
        is_look: bool,
    },
    /// Its dies would not route.
    Failed {
        until: Duration,
    },
}

#[derive(Clone, Copy)]
pub(super) enum EndStep {
    /// The bind that was under way must finish first.
    Attaching {
        until: Duration,
    },
    /// Its driver cleans up through its addresses, so it needs one more turn.
    Parked,
    Routing {
        at: Duration,
        failures: u8,
    },
    /// It is in quarantine from `until` on.
    Killing {
        at: Duration,
        until: Duration,
    },
    Revoking {
        at: Duration,
    },
    /// With no deadline once it is in quarantine.
    Detaching {
        until: Option<Duration>,
    },
}

/// A client that waits for a lease to end, and what it asks for then.
pub(super) struct Releaser {
    pub caller: Caller,
    pub next: Option<Request>,
}

impl State {
    pub fn stage(&self) -> Stage {
        match self {
            Self::Granted { .. } => Stage::Granted,
            Self::Routing | Self::Attaching { .. } => Stage::Starting,
            Self::Ending { .. } => Stage::Ending,
            _ => Stage::Active,
        }
    }

    pub fn is_routed(&self) -> bool {
        use State::*;
        !matches!(self, Granted { .. } | Routing | Parked { .. } | Stuck { .. } | Ending { .. })
    }

    pub fn is_resting(&self) -> bool {
        matches!(self, Self::Parked(rest) if !matches!(rest, Rest::Waiting))
    }

    pub fn deadline(&self) -> Option<Duration> {
        match *self {
            Self::Granted { .. } | Self::Routing | Self::Parked(Rest::Waiting | Rest::Dozing) => {
                None
            }
            Self::Attaching { until: time, .. }
            | Self::Unjoined { until: time }
            | Self::Freezing { look_at: time, .. }
            | Self::Securing { exit: TurnExit { until: time, .. } }
            | Self::Parked(Rest::Asleep { until: time, .. } | Rest::Failed { until: time })
            | Self::Stuck { retry_at: time }
            | Self::Thawing { retry_at: time } => Some(time),
            Self::Held { recalled_until: time } | Self::Running { look_at: time, .. } => time,
            Self::Ending { step, .. } => match step {
                EndStep::Parked => None,
                EndStep::Attaching { until: at }
                | EndStep::Routing { at, .. }
                | EndStep::Killing { at, .. }
                | EndStep::Revoking { at } => Some(at),
                EndStep::Detaching { until } => until,
            },
        }
    }
}
