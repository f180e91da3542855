//! Why a call was not granted.

use super::Failure;
use crate::LeaseId;
use crate::schedule::Refusal;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Denial {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("lease {0} does not exist; `barswap status` lists them")]
    Unknown(LeaseId),
    #[error("lease {0} has not begun")]
    NotBegun(LeaseId),
    #[error("lease {0} is over")]
    Over(LeaseId),
    #[error("lease {0} has ended; `barswap status` lists them")]
    Ended(LeaseId),
    #[error("lease {0} ended before it began")]
    EndedEarly(LeaseId),
    #[error("lease {lease} belongs to {owner}; only that user or root may use it")]
    NotOwner { lease: LeaseId, owner: String },
    #[error(
        "{user} would pass max_{what}_per_user, which is {most}; end one of that user's own, or \
         have root raise the limit in the config"
    )]
    OverQuota { user: String, what: &'static str, most: usize, holders: Vec<LeaseId> },
    #[error(
        "lease {lease} lasts as long as its job; stop {processes} to end it, or release it with --force"
    )]
    JobRunning { lease: LeaseId, processes: String },
    #[error(
        "the slots of lease {lease} are in quarantine, since {reason}{}",
        if *will_pass { "; they come free when that ends" } else { "" }
    )]
    Quarantined { lease: LeaseId, reason: String, will_pass: bool },
    #[error("{denial}. Lease {lease} has been released all the same")]
    AfterRelease { lease: LeaseId, denial: Box<Self> },
    #[error(transparent)]
    Failed(#[from] Failure),
}

pub(super) fn invalid<T>(message: impl Into<String>) -> Result<T, Denial> {
    Err(Refusal::Invalid(message.into()).into())
}
