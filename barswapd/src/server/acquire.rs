//! From the parameters of `Acquire` to a request in the queue.

use std::time::Duration;

use barswap_core::ClientId;
use barswap_core::protocol::{Acquire, Fault, FaultKind};
use barswap_core::schedule::{Holder, Patience, Request};
use barswap_core::seating::need::{Access, Mode, Need, Want};

use crate::manager::Manager;

pub fn submit(
    manager: &mut Manager,
    client: ClientId,
    peer: &Holder,
    call: Acquire,
) -> Result<(), Fault> {
    let invalid = |message| Err(FaultKind::InvalidRequest.saying(message));
    let [shared, reserved, kept] = [call.share, call.reserve, call.keep].map(|it| it == Some(true));
    if call.limit_ms == Some(0) {
        return invalid("a time limit of zero leaves no time; leave it out for no limit");
    }
    if shared && (reserved || call.limit_ms.is_some()) {
        return invalid(
            "a shared lease lasts as long as its job, so it takes no reserve or limit_ms",
        );
    }
    if kept && (shared || reserved || call.spill.is_some()) {
        return invalid(
            "a kept lease lasts until it is recalled, so it takes no share, reserve or spill",
        );
    }
    let mode = Mode { access: call.access.unwrap_or(Access::Driver), shared };
    let mut need = match (call.spill, call.card, call.dies, call.count) {
        (None, Some(card), None, None) => Need::new(Want::Card(card), mode),
        (None, None, Some(dies), None) => Need::new(Want::Dies(dies), mode),
        (None, None, None, Some(count)) => Need::new(Want::Count(count), mode),
        (None, ..) => return invalid("give exactly one of card, dies and count"),
        (Some(lease), None, dies, None) if !shared && call.access.is_none() => {
            manager.spill_need(peer, lease, dies)?
        }
        (Some(_), ..) => return invalid("spill takes no card, count, access or share"),
    };
    need.slot = call.slot;
    let mut request = Request::new(client, peer.clone(), need);
    (request.reserved, request.kept, request.spill_of) = (reserved, kept, call.spill);
    request.lingers = call.linger.unwrap_or(kept || call.next.is_some() || call.release.is_some());
    request.limit = call.limit_ms.map(Duration::from_millis);
    request.patience = u64::try_from(call.wait_ms.unwrap_or(0))
        .map_or(Patience::Forever, |wait| Patience::For(Duration::from_millis(wait)));
    call.next.map_or(Ok(()), |dies| manager.hint(client, dies))?;
    manager.acquire(request)
}
