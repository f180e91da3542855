//! What a copy crosses, and how long it takes.

use std::fmt;

use barswap_core::rig::{Protocol, Rate};
use barswap_protocol::Link;

/// The way that a copy takes, and its speed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    /// The seconds before the first byte arrives.
    pub latency: f64,
    /// The bytes a second to expect, one way. It is never above the ceiling.
    pub bandwidth: f64,
    /// The bytes a second that its slowest link can carry, one way.
    pub ceiling: f64,
    /// What it crosses.
    pub kind: RouteKind,
}

/// What a route crosses. Where a kind has a [`Link`], that is the narrowest on the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    /// It stays in one die's memory.
    SameDie,
    /// It crosses the PCIe switch of a card with several dies.
    CardSwitch(Link),
    /// It follows NVLinks from die to die.
    NvLink {
        /// How many links it follows.
        hops: u32,
    },
    /// It crosses an NVSwitch.
    NvSwitch,
    /// It runs between a die and its host's RAM.
    Host(Link),
    /// It goes up to the host's RAM, and down again.
    HostRelay {
        /// The narrower of the two dies' links.
        link: Link,
        /// Whether the dies are attached to different CPUs.
        crosses_sockets: bool,
    },
    /// It goes through the network.
    Network(Protocol),
}

impl Route {
    pub(super) fn new(kind: RouteKind, latency: f64, bandwidth: f64) -> Self {
        Self {
            latency,
            bandwidth,
            ceiling: bandwidth,
            kind,
        }
    }

    /// Returns the seconds that a copy takes.
    pub fn time(&self, bytes: u64) -> f64 {
        self.latency + bytes as f64 / self.bandwidth
    }

    /// Returns whether it stays clear of the host.
    pub fn is_peer(&self) -> bool {
        use RouteKind::{CardSwitch, NvLink, NvSwitch, SameDie};
        matches!(
            self.kind,
            SameDie | CardSwitch(_) | NvLink { .. } | NvSwitch
        )
    }

    /// Returns this route followed by `next`. Data streams through, so the slower one sets the
    /// pace.
    pub(super) fn then(self, next: Self) -> Self {
        Self {
            latency: self.latency + next.latency,
            bandwidth: self.bandwidth.min(next.bandwidth),
            ceiling: self.ceiling.min(next.ceiling),
            kind: self.kind,
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.kind, Rate(self.bandwidth))
    }
}

impl fmt::Display for RouteKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SameDie => write!(f, "the die's own memory"),
            Self::CardSwitch(link) => write!(f, "the card's switch ({link})"),
            Self::NvLink { hops: 1 } => write!(f, "NVLink"),
            Self::NvLink { hops } => write!(f, "NVLink ({hops} hops)"),
            Self::NvSwitch => write!(f, "NVSwitch"),
            Self::Host(link) => write!(f, "PCIe ({link})"),
            Self::HostRelay {
                link,
                crosses_sockets: false,
            } => write!(f, "the host ({link})"),
            Self::HostRelay { link, .. } => write!(f, "the host ({link}, across CPU sockets)"),
            Self::Network(protocol) => write!(f, "{protocol}"),
        }
    }
}
