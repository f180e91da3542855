//! The errors on the socket.

use serde::{Deserialize, Serialize};

use super::INTERFACE;
use crate::LeaseId;
use crate::lease::Denial;
use crate::schedule::Refusal;

/// A varlink error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{}", parameters.message.as_ref().unwrap_or(error))]
pub struct Fault {
    /// Its full name, such as `io.barswap.Manager.Busy`.
    pub error: String,
    #[serde(default)]
    pub parameters: FaultDetails,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FaultDetails {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Anything else, such as the `holders` of `Busy`.
    #[serde(flatten)]
    pub other: serde_json::Map<String, serde_json::Value>,
}

/// The errors of the interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    InvalidRequest,
    NeverFits,
    Busy,
    NoSuchLease,
    NotPermitted,
    OutOfRange,
    Failed,
}

impl FaultKind {
    fn name(self) -> String {
        format!("{INTERFACE}.{self:?}")
    }

    pub fn saying(self, message: impl Into<String>) -> Fault {
        let parameters = FaultDetails { message: Some(message.into()), ..FaultDetails::default() };
        Fault { error: self.name(), parameters }
    }
}

impl Fault {
    /// One of the errors that every varlink service has.
    pub fn standard(name: &str, message: impl Into<String>) -> Self {
        Self { error: format!("org.varlink.service.{name}"), ..FaultKind::Failed.saying(message) }
    }

    /// `holders` are the leases in the way.
    pub fn busy(message: impl Into<String>, holders: &[LeaseId]) -> Self {
        FaultKind::Busy
            .saying(message)
            .with("holders", Vec::from_iter(holders.iter().map(|it| it.0)))
    }

    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<serde_json::Value>) -> Self {
        self.parameters.other.insert(key.to_owned(), value.into());
        self
    }

    /// The answer to `OpenWindow` where only `Read` and `Write` can reach a die.
    pub fn for_want_of_the_module() -> Self {
        let message = "a window descriptor takes the barswap kernel module, which is not loaded; \
                       run `sudo modprobe barswap`, or use Read and Write";
        FaultKind::Failed.saying(message).with("no_module", true)
    }

    pub fn is_for_want_of_the_module(&self) -> bool {
        self.parameters.other.contains_key("no_module")
    }

    pub fn is(&self, kind: FaultKind) -> bool {
        self.error == kind.name()
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(message) => FaultKind::InvalidRequest.saying(message),
            Refusal::NeverFits(message) => FaultKind::NeverFits.saying(message),
            Refusal::Busy { message, holders } => Self::busy(message, &holders),
        }
    }
}

impl From<Denial> for Fault {
    fn from(denial: Denial) -> Self {
        use Denial::*;
        let message = denial.to_string();
        match denial {
            Refused(refusal) => refusal.into(),
            Unknown(_) | NotBegun(_) | Over(_) | Ended(_) | EndedEarly(_) => {
                FaultKind::NoSuchLease.saying(message)
            }
            AfterRelease { lease, denial } => {
                let mut fault = Self::from(*denial).with("released", lease.0);
                fault.parameters.message = Some(message);
                fault
            }
            NotOwner { .. } => FaultKind::NotPermitted.saying(message),
            OverQuota { holders, .. } => Self::busy(message, &holders),
            JobRunning { lease, .. } | Quarantined { lease, will_pass: true, .. } => {
                Self::busy(message, &[lease])
            }
            Quarantined { .. } | Failed(_) => FaultKind::Failed.saying(message),
        }
    }
}
