//! The parameters of each call. An unknown one is an error, so that a typo never passes as a
//! default.

use serde::{Deserialize, Serialize};

use crate::{CardIndex, DieIndex, LeaseId, SlotIndex};

/// How much of a job's command is kept.
const MAX_COMMAND_CHARS: usize = 200;

/// How a lease's holder reaches its dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// The holder uses the big BAR alone, with no driver.
    Raw,
    /// The holder uses the board's driver. A die whose board has none is raw.
    #[default]
    Driver,
    /// The holder uses a VFIO device descriptor.
    Vfio,
}

/// The parameters of `Acquire`. Without `spill`, exactly one of `card`, `dies` and `count` is
/// given.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acquire {
    /// The card whose dies are all wanted.
    pub card: Option<CardIndex>,
    /// The dies that are wanted.
    pub dies: Option<Vec<DieIndex>>,
    /// How many dies are wanted, on as few cards as possible.
    pub count: Option<usize>,
    /// Whether the lease outlives the connection.
    pub reserve: Option<bool>,
    /// How long the lease lasts at most, from its grant.
    pub limit_ms: Option<u64>,
    /// How long to wait in the queue. A negative time means for as long as it takes.
    pub wait_ms: Option<i64>,
    /// How the holder will reach the dies.
    pub access: Option<Access>,
    /// This changes nothing: where dies are paged, every lease shares the slots.
    pub share: Option<bool>,
    /// The slot at which the dies must start.
    pub slot: Option<SlotIndex>,
    /// A lease to end first.
    pub release: Option<LeaseId>,
    /// The dies that will be wanted after these, as in `Prefetch`.
    pub next: Option<Vec<DieIndex>>,
    /// Whether the client may put the lease down, for the daemon to recall.
    pub keep: Option<bool>,
    /// Whether the dies stay routed after the lease, until their slots are needed.
    pub linger: Option<bool>,
    /// The lease that this one spills from. `dies` then names dies of its card, or is left out.
    pub spill: Option<LeaseId>,
    /// Whether to send the dies' window descriptors with the reply.
    pub windows: Option<bool>,
}

/// The parameters of `Prefetch`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prefetch {
    /// The dies that will be wanted next, soonest first.
    pub dies: Vec<DieIndex>,
}

/// The parameters of `Route`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DiePair {
    /// The die that has the data.
    pub from: DieIndex,
    /// The die that is to get it.
    pub to: DieIndex,
}

/// The parameters of `OpenWindow`, `OpenDevice` and `ReadStraps`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeasedDie {
    /// A lease of the caller's.
    pub lease: LeaseId,
    /// One of its dies.
    pub die: DieIndex,
}

/// What the process that begins a job asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobOptions {
    /// Whether the job lies beneath its holder's cgroup, and is killed if the holder dies.
    pub tied: bool,
    /// Whether the process goes into a child of the job's cgroup, so that it can make others there.
    pub leaf: bool,
    /// What `status` calls the job.
    pub command: Option<String>,
}

/// The parameters of `Join`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Join {
    /// The lease whose job the caller joins.
    pub lease: LeaseId,
    tied: Option<bool>,
    leaf: Option<bool>,
    command: Option<String>,
}

impl Join {
    /// Makes the call. A long command is cut short.
    pub fn new(lease: LeaseId, options: JobOptions) -> Self {
        Self {
            lease,
            tied: Some(options.tied),
            leaf: Some(options.leaf),
            command: options.command.map(shortened),
        }
    }

    /// Returns what the call asks for.
    pub fn options(self) -> JobOptions {
        JobOptions {
            tied: self.tied == Some(true),
            leaf: self.leaf == Some(true),
            command: self.command.map(shortened),
        }
    }
}

fn shortened(command: String) -> String {
    command.chars().take(MAX_COMMAND_CHARS).collect()
}

/// The parameters of `Release`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    /// The lease to end.
    pub lease: LeaseId,
    /// Whether to kill its job first.
    pub force: Option<bool>,
}

/// The parameters of `Reserve`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reserve {
    /// The lease that is to outlive its connection.
    pub lease: LeaseId,
    /// A new time limit, from now. Without one, the lease keeps the limit that it has.
    pub limit_ms: Option<u64>,
}

/// The parameters of `Read` and `Write`, which copy to and from the start of the buffer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    /// A raw lease of the caller's.
    pub lease: LeaseId,
    /// One of its dies.
    pub die: DieIndex,
    /// Where the bytes begin in the die's window.
    pub offset: u64,
    /// How many bytes to copy.
    pub length: u64,
}
