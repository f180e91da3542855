//! The parameters of `Acquire`, and what they ask of the engine.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Fault, FaultKind};
use crate::lease::{Ask, Kind, Wish};
use crate::schedule::Patience;
use crate::seating::need::{Access, Want};
use crate::{CardIndex, DieIndex, LeaseId, SlotIndex};

/// Without `spill`, exactly one of `card`, `dies` and `count` is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Acquire {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card: Option<CardIndex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dies: Option<Vec<DieIndex>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
    /// Whether the lease outlives the connection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserve: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_ms: Option<u64>,
    /// How long to wait in the queue. Negative means for as long as it takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    /// It changes nothing: where dies are paged, every lease shares the slots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<bool>,
    /// The slot at which the dies must start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<SlotIndex>,
    /// A lease to end first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<LeaseId>,
    /// The dies that will be wanted after these, as in `Prefetch`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Vec<DieIndex>>,
    /// Whether the client may put the lease down, for the daemon to recall.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<bool>,
    /// Whether the dies stay routed after the lease, until their slots are needed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub linger: Option<bool>,
    /// The lease whose overflow tier this one is. `dies` then names siblings, or is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spill: Option<LeaseId>,
    /// Whether to send the dies' window descriptors with the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub windows: Option<bool>,
}

impl TryFrom<Acquire> for Ask {
    type Error = Fault;

    fn try_from(call: Acquire) -> Result<Self, Fault> {
        let invalid = |message| Err(FaultKind::InvalidRequest.saying(message));
        let kind = match [call.reserve, call.keep].map(|flag| flag == Some(true)) {
            [false, false] => Kind::Tied,
            [true, false] => Kind::Reserved,
            [false, true] => Kind::Kept,
            [true, true] => {
                return invalid("a kept lease lasts until it is recalled, so it takes no reserve");
            }
        };
        let access = call.access.unwrap_or_default();
        let wish = match (call.spill, call.card, call.dies, call.count) {
            (None, Some(card), None, None) => Wish::Dies(Want::Card(card), access),
            (None, None, Some(dies), None) => Wish::Dies(Want::Dies(dies), access),
            (None, None, None, Some(count)) => Wish::Dies(Want::Count(count), access),
            (None, ..) => return invalid("give exactly one of card, dies and count"),
            (Some(lease), None, dies, None) if call.access.is_none() => Wish::Spill(lease, dies),
            (Some(_), ..) => return invalid("spill takes no card, count or access"),
        };
        let goes_on = kind == Kind::Kept || call.next.is_some() || call.release.is_some();
        Ok(Self {
            wish,
            slot: call.slot,
            kind,
            patience: u64::try_from(call.wait_ms.unwrap_or(0))
                .map_or(Patience::Forever, |wait| Patience::For(Duration::from_millis(wait))),
            limit: call.limit_ms.map(Duration::from_millis),
            lingers: call.linger.unwrap_or(goes_on),
            release: call.release,
            next: call.next,
        })
    }
}
