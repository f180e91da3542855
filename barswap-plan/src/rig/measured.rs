//! The owner's measured rates, held to what the links can carry.

use barswap_core::rig::Rate;
use barswap_protocol::DieIndex;

use super::{Rig, Route, RouteKind};

impl Rig {
    pub(super) fn as_measured(&self, mut route: Route) -> Route {
        let mut rates = self.measured_rates().into_iter();
        if let Some((_, Some(rate))) = rates.find(|&(key, _)| Some(key) == key_of(route.kind)) {
            route.bandwidth = rate.0.min(route.ceiling);
        }
        route
    }

    /// Returns a warning for each measured rate that no route of its kind can carry.
    pub(super) fn measurement_warnings(&self) -> Vec<String> {
        // Hosts are alike, so the first host and one die of the next have every kind of route.
        let count = self.dies.len().min(self.attachments.len() + 1);
        let dies = || (0..count).map(DieIndex);
        let routes = || {
            let pairs = dies().flat_map(|a| dies().take(a.0).map(move |b| self.route(a, b)));
            pairs.chain(dies().map(|die| self.host_route(die)))
        };
        let warning = |(key, rate): (&str, Option<Rate>)| {
            let rate = rate?;
            let alike = routes().filter(|route| key_of(route.kind) == Some(key));
            match alike.max_by(|a, b| a.ceiling.total_cmp(&b.ceiling)) {
                None => Some(format!(
                    "measured {key} is not used, as this rig has no such route"
                )),
                Some(best) if rate.0 > best.ceiling => Some(format!(
                    "measured {key} of {rate} is more than {} can carry, so estimates use {}; \
                     check that the copy really crossed that link",
                    best.kind,
                    Rate(best.ceiling),
                )),
                Some(_) => None,
            }
        };
        self.measured_rates()
            .into_iter()
            .filter_map(warning)
            .collect()
    }

    fn measured_rates(&self) -> [(&'static str, Option<Rate>); 5] {
        let measured = self.measured();
        [
            ("same_card", measured.same_card),
            ("cross_card", measured.cross_card),
            ("host_to_die", measured.host_to_die),
            ("nvlink", measured.nvlink),
            ("network", measured.network),
        ]
    }
}

/// Returns the key of `[measured]` that governs a kind of route.
fn key_of(kind: RouteKind) -> Option<&'static str> {
    match kind {
        RouteKind::SameDie => None,
        RouteKind::CardSwitch(_) => Some("same_card"),
        RouteKind::HostRelay { .. } => Some("cross_card"),
        RouteKind::Host(_) => Some("host_to_die"),
        RouteKind::NvLink { .. } | RouteKind::NvSwitch => Some("nvlink"),
        RouteKind::Network(_) => Some("network"),
    }
}
