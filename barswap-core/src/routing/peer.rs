//! Whether two dies can reach each other by DMA.

use barswap_protocol::{DieIndex, Route, RouteKind};

use crate::layout::{Layout, Seat};
use crate::routing::bus::{Bus, BusError};

/// Returns how data can go between two dies. `seat` gives the place of a die that the caller holds,
/// and that is routed.
///
/// # Errors
/// If the registers cannot be read.
pub fn route(
    bus: &mut dyn Bus,
    layout: &Layout,
    dies: [DieIndex; 2],
    seat: impl Fn(DieIndex) -> Option<Seat>,
) -> Result<Route, BusError> {
    let relay = |reason: String| {
        Ok(Route {
            kind: RouteKind::Relay,
            reason,
        })
    };
    let [from, to] = dies.map(|die| layout.inventory().card_of(die));
    if from.index != to.index {
        return relay(format!(
            "the dies are on cards {} and {}, and only a card's own switch is trusted to carry \
             traffic between dies",
            from.index, to.index
        ));
    }
    if layout.forbids_peers() && dies[0] != dies[1] {
        return relay("peer-to-peer is off while any die is paged".to_owned());
    }
    let machine = layout.machine();
    for die in dies {
        let address = layout.inventory().die(die).address;
        let mut inner = machine
            .ancestors(address)
            .take_while(|bridge| Some(bridge.address) != from.switch);
        if let Some(port) = inner.find(|port| port.acs_redirect && dies[0] != dies[1]) {
            return relay(format!(
                "ACS on {} sends die {die}'s traffic up to the CPU; see pci=disable_acs_redir",
                port.address
            ));
        }
    }
    for die in dies {
        let Some((bar, window)) = seat(die).and_then(|seat| layout.window(&seat)) else {
            return relay(format!(
                "die {die} is not routed for you; lease both dies for a peer route"
            ));
        };
        if layout.is_paged(die) {
            return relay(format!(
                "die {die} is paged, and no DMA reaches a paged die"
            ));
        }
        let header = bus.header(bar.device)?;
        if !header.decodes() || header.bar_address(bar.index) != window.start() {
            return relay(format!(
                "die {die} does not answer at {window}; see `dmesg`"
            ));
        }
        for bridge in machine.ancestors(bar.device) {
            let header = bus.header(bridge.address)?;
            if !header.decodes() || !header.open_windows().any(|open| open.covers(window)) {
                return relay(format!(
                    "bridge {} does not forward {window}",
                    bridge.address
                ));
            }
        }
    }
    Ok(Route {
        kind: RouteKind::Peer,
        reason: format!("both are routed, on card {}", from.index),
    })
}
