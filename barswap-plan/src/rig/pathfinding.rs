//! Finds the route between two dies.
//!
//! ```text
//! die -- card's switch -- bridges -- CPU socket -- NIC -- network -- another host
//!  |                                     |
//! NVLink or NVSwitch                another socket
//! ```

use barswap_core::machine::report::Missing;
use barswap_core::rig::{Nic, Protocol, Rate, Seconds};
use barswap_protocol::{DieIndex, Link};
use itertools::Itertools;

use super::pcie::{self, Attachment, narrower};
use super::{Rig, Route, RouteKind};

const PCIE_LATENCY: f64 = 2e-6;
/// The share of a PCIe link that packet headers and flow control leave for data.
const PCIE_EFFICIENCY: f64 = 0.8;
const SOCKET_RATE: Rate = Rate(20e9);
const SOCKET_LATENCY: f64 = 0.2e-6;
const RDMA_LATENCY: Seconds = Seconds(2e-6);
const TCP_LATENCY: Seconds = Seconds(100e-6);

fn over_pcie(kind: RouteKind, link: Link) -> Route {
    let ceiling = link.bandwidth() as f64;
    Route {
        latency: PCIE_LATENCY,
        bandwidth: ceiling * PCIE_EFFICIENCY,
        ceiling,
        kind,
    }
}

/// Each of these methods panics if a die is not one of the rig's.
impl Rig {
    /// Returns the route between two dies: NVLink if that joins them, else their card's switch,
    /// else the host, else the network.
    pub fn route(&self, a: DieIndex, b: DieIndex) -> Route {
        self.as_measured(self.default_route(a, b))
    }

    /// Returns the route between a die and its host's RAM.
    pub fn host_route(&self, die: DieIndex) -> Route {
        let link = self.attachment(die).uplink;
        self.as_measured(over_pcie(RouteKind::Host(link), link))
    }

    /// Returns the route between a die and the RAM of the first host, where llama-server runs.
    pub(crate) fn client_route(&self, die: DieIndex) -> Route {
        if self.die(die).host == 0 {
            return self.host_route(die);
        }
        let nics = self.description.interconnect.nics.iter();
        let routes = nics.map(|nic| self.route_to_network(die, nic).then(half_the_wire(nic)));
        let best = routes.reduce(faster);
        self.as_measured(best.expect("a rig of several hosts has a NIC"))
    }

    /// Returns the route out of one NIC and into another, even within a host, or `None` if there
    /// are no NICs.
    pub fn network_route(&self, a: DieIndex, b: DieIndex) -> Option<Route> {
        self.over_network(a, b).map(|route| self.as_measured(route))
    }

    /// Returns whether PCIe's access control services (ACS) send upstream what would stay below a
    /// switch that both dies share. Returns `None` if that is not known.
    pub fn acs_redirects(&self, a: DieIndex, b: DieIndex) -> Option<bool> {
        let report = &self.description.report;
        if self.die(a).host != self.die(b).host {
            Some(false)
        } else if self.attachment(a).is_redirected(self.attachment(b)) {
            Some(true)
        } else {
            (report.knows(Missing::Acs) && report.knows(Missing::Tree)).then_some(false)
        }
    }

    /// Returns whether both dies reach their host through one root port.
    pub(crate) fn share_an_uplink(&self, a: DieIndex, b: DieIndex) -> bool {
        let port = |die| Some((self.die(die).host, self.attachment(die).bridges.first()?.0));
        a == b || port(a).is_some() && port(a) == port(b)
    }

    fn attachment(&self, die: DieIndex) -> &Attachment {
        self.within_host(die)
            .map_or(&pcie::UNKNOWN, |own| &self.attachments[own.0])
    }

    fn default_route(&self, a: DieIndex, b: DieIndex) -> Route {
        let one = self.die(a);
        let other = self.die(b);
        if a == b {
            return Route::new(RouteKind::SameDie, 0.0, one.gpu.peak_bandwidth);
        }
        if one.host != other.host {
            return self
                .over_network(a, b)
                .expect("a rig of several hosts has a NIC");
        }
        if !self.pages()
            && let Some((a, b)) = self.within_host(a).zip(self.within_host(b))
            && let Some(route) = self.nvlinks.route(a.0, b.0)
        {
            return route;
        }
        let from = self.attachment(a);
        let to = self.attachment(b);
        let allows_peers = self.measured().peer_to_peer != Some(false) && !self.pages();
        if one.card == other.card && allows_peers && !from.is_redirected(to) {
            let link = narrower(from.own, to.own);
            return over_pcie(RouteKind::CardSwitch(link), link);
        }
        // Even cards under one switch go through the host: few boards let them do otherwise.
        let crosses_sockets = from.socket.zip(to.socket).is_some_and(|(a, b)| a != b);
        let kind = RouteKind::HostRelay {
            link: narrower(from.uplink, to.uplink),
            crosses_sockets,
        };
        let route = over_pcie(kind, from.uplink).then(over_pcie(kind, to.uplink));
        if crosses_sockets {
            route.then(self.between_sockets(kind))
        } else {
            route
        }
    }

    fn between_sockets(&self, kind: RouteKind) -> Route {
        let stated = self.description.interconnect.socket_rate;
        Route::new(kind, SOCKET_LATENCY, stated.unwrap_or(SOCKET_RATE).0)
    }

    fn over_network(&self, a: DieIndex, b: DieIndex) -> Option<Route> {
        let nics = &self.description.interconnect.nics;
        let both_ends = |nic: &Nic| {
            // Each die takes its nearest NIC of the same kind.
            let alike = || nics.iter().filter(|other| other.protocol == nic.protocol);
            let end = |die| {
                alike()
                    .map(|nic| self.route_to_network(die, nic))
                    .reduce(faster)
            };
            Some(end(a)?.then(end(b)?))
        };
        nics.iter()
            .unique_by(|nic| nic.protocol)
            .filter_map(both_ends)
            .reduce(faster)
    }

    /// Returns the route from a die to the middle of the network. One stream takes one port.
    fn route_to_network(&self, die: DieIndex, nic: &Nic) -> Route {
        let kind = RouteKind::Network(nic.protocol);
        let from = self.attachment(die);
        let link = narrower(from.uplink, nic.link.unwrap_or(from.uplink));
        let route = over_pcie(kind, link).then(half_the_wire(nic));
        let is_far = from.socket.is_some_and(|socket| socket != nic.socket);
        if is_far {
            route.then(self.between_sockets(kind))
        } else {
            route
        }
    }
}

fn half_the_wire(nic: &Nic) -> Route {
    let usual = match nic.protocol {
        Protocol::Ethernet => TCP_LATENCY,
        _ => RDMA_LATENCY,
    };
    let latency = nic.latency.unwrap_or(usual).0 / 2.0;
    Route::new(RouteKind::Network(nic.protocol), latency, nic.rate.0)
}

fn faster(a: Route, b: Route) -> Route {
    if (b.bandwidth, -b.latency) > (a.bandwidth, -a.latency) {
        b
    } else {
        a
    }
}
