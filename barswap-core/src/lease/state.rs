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
}

impl Kind {
    pub fn of(lease: &Lease) -> Self {
        match lease.tenure {
            Tenure::Job => Self::Job,
            Tenure::Reserved => Self::Reserved,
            Tenure::Connection(_) if lease.kept => Self::Kept,
            Tenure::Connection(_) => Self::Tied,
        }
    }
}

pub(super) enum State {
    /// Nothing has been done for it.
    Granted { client: ClientId },
    /// It comes from the journal, and another lease has its slots. It can end only once it has them.
    Unseated { is_over: bool },
    /// It is being journalled and routed.
    Routing,
    /// Its drivers are being bound.
    Attaching { client: ClientId, until: Duration },
    /// In use. A kept lease that is recalled ends at that time, in use or not.
    Held { recalled_until: Option<Duration> },
    /// It is over, but its holder may still have a way to its dies.
    Ending { step: EndStep, releasers: Vec<Releaser> },
}

#[derive(Clone, Copy)]
pub(super) enum EndStep {
    /// The bind that was under way must finish first.
    Attaching {
        until: Duration,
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
            Self::Ending { .. } | Self::Unseated { is_over: true } => Stage::Ending,
            Self::Held { .. } | Self::Unseated { is_over: false } => Stage::Active,
        }
    }

    pub fn is_routed(&self) -> bool {
        matches!(self, Self::Attaching { .. } | Self::Held { .. })
    }

    pub fn deadline(&self) -> Option<Duration> {
        match *self {
            Self::Granted { .. } | Self::Unseated { .. } | Self::Routing => None,
            Self::Attaching { until, .. } => Some(until),
            Self::Held { recalled_until } => recalled_until,
            Self::Ending { step, .. } => match step {
                EndStep::Attaching { until: at }
                | EndStep::Killing { at, .. }
                | EndStep::Revoking { at } => Some(at),
                EndStep::Detaching { until } => until,
            },
        }
    }
}
