//! Requests, and the leases that they become.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::layout::Seat;
use crate::seating::need::{Access, Need};
use crate::text::named;
use crate::{ClientId, DieIndex, LeaseId};

/// Who asked, by the kernel's account of the connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub uid: u32,
    pub pid: i32,
    /// The user's name, or their number if they have none.
    pub user: String,
    /// The name of the process.
    pub command: String,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, pid {})", self.user, self.command, self.pid)
    }
}

/// How long a request may stay in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    For(Duration),
    Forever,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub client: ClientId,
    pub holder: Holder,
    pub need: Need,
    pub patience: Patience,
    /// Whether the lease outlives the connection.
    pub reserved: bool,
    /// How long the lease lasts at most, from its grant.
    pub limit: Option<Duration>,
    /// Whether the client has picked up one of its kept leases, which the scheduler cannot see.
    pub is_using_kept: bool,
    /// As in [`Lease`].
    pub lingers: bool,
    pub kept: bool,
    pub spill_of: Option<LeaseId>,
    /// The client's hint from the grant on. A request that is refused leaves none.
    pub next: Option<Vec<DieIndex>>,
    /// As in [`Lease`].
    pub origin: Option<String>,
}

impl Request {
    /// A request that does not wait, for a lease that ends with its connection.
    pub fn new(client: ClientId, holder: Holder, need: impl Into<Need>) -> Self {
        let patience = Patience::For(Duration::ZERO);
        Self {
            client,
            holder,
            need: need.into(),
            patience,
            reserved: false,
            limit: None,
            is_using_kept: false,
            lingers: false,
            kept: false,
            spill_of: None,
            next: None,
            origin: None,
        }
    }
}

/// What ends a lease, apart from a release or its time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tenure {
    Connection(ClientId),
    /// Nothing does.
    Reserved,
    /// The end of the last process that joined it, or that descends from one.
    Job,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Nothing has been done for it yet.
    Granted,
    /// Its drivers are being bound.
    Starting,
    Active,
    /// It is over, but its holder may still have a way to its dies.
    Ending,
}

/// A device node through which a driver offers a die.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNode {
    pub die: DieIndex,
    pub path: PathBuf,
    pub major: u32,
    pub minor: u32,
    /// The die's name for CUDA_VISIBLE_DEVICES, if the driver gives one.
    pub uuid: Option<String>,
}

/// A lease as the journal and `status` have it. In the engine, its `stage` follows from its state
/// and its flags from its kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lease {
    pub id: LeaseId,
    pub holder: Holder,
    /// In die order.
    pub seats: Vec<Seat>,
    #[serde(rename = "mode", with = "stored_access")]
    pub access: Access,
    pub stage: Stage,
    pub nodes: Vec<DeviceNode>,
    pub tenure: Tenure,
    pub expires: Option<Duration>,
    /// Why it keeps its slots, though it is over.
    pub quarantine: Option<String>,
    /// Whether its dies stay routed after it, until their slots are needed.
    #[serde(default)]
    pub lingers: bool,
    /// Whether its client may put it down, and so whether it can be recalled.
    #[serde(default)]
    pub kept: bool,
    /// The lease whose overflow tier it is, and with which it ends.
    pub spill_of: Option<LeaseId>,
    /// When it was granted. The first release did not record that.
    pub began: Option<Duration>,
    /// The cgroup that its holder asked from, such as a unit's or a Slurm step's.
    pub origin: Option<String>,
    #[serde(default)]
    pub job: JobTerms,
    /// Whether its job is to be killed.
    #[serde(default)]
    pub is_doomed: bool,
}

/// What the process that began a job asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct JobTerms {
    /// The job lies beneath its lease's origin, and is killed if the holder dies.
    pub tied: bool,
    /// The process goes into a child of the job's cgroup, so that it can make others beside that.
    pub leaf: bool,
    /// What `status` calls the job.
    pub command: Option<String>,
}

impl Lease {
    pub(super) fn new(
        id: LeaseId,
        holder: Holder,
        seats: Vec<Seat>,
        access: Access,
        tenure: Tenure,
    ) -> Self {
        let (stage, nodes) = (Stage::Granted, Vec::new());
        let (expires, quarantine, spill_of, lingers, kept) = (None, None, None, false, false);
        Self {
            id,
            holder,
            seats,
            access,
            stage,
            nodes,
            tenure,
            expires,
            quarantine,
            lingers,
            kept,
            spill_of,
            began: None,
            origin: None,
            job: JobTerms::default(),
            is_doomed: false,
        }
    }

    /// Whether it is over, and nothing is known to hold up its end.
    pub(super) fn is_leaving(&self) -> bool {
        self.stage == Stage::Ending && self.quarantine.is_none()
    }

    /// Whether it is that lease, or an overflow tier of it.
    pub fn is_or_spills(&self, id: LeaseId) -> bool {
        self.id == id || self.spill_of == Some(id)
    }

    pub fn dies(&self) -> impl Iterator<Item = DieIndex> {
        self.seats.iter().map(|seat| seat.die)
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lease {} of {} on {}", self.id, self.holder, named("die", self.dies()))
    }
}

/// The journal has it in an object of its own.
mod stored_access {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Access;

    #[derive(Serialize, Deserialize)]
    struct Mode {
        access: Access,
    }

    pub fn serialize<S: Serializer>(&access: &Access, serializer: S) -> Result<S::Ok, S::Error> {
        Mode { access }.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Access, D::Error> {
        Ok(Mode::deserialize(from)?.access)
    }
}
