//! The links of a rig that its PCI tree does not show. Only estimates use them.

use std::collections::BTreeSet;

use barswap_protocol::Link;
use barswap_protocol::text::counted;
use derive_more::Display;
use serde::Deserialize;

use super::units::{Rate, Seconds};
use super::{check_link, one, require};
use crate::file::FormatError;

pub(crate) const MAX_HOSTS: usize = 64;
pub(crate) const MAX_SOCKETS: u32 = 8;
const MAX_NVLINKS: usize = 32;
const MAX_NICS: usize = 32;
const MAX_NIC_PORTS: usize = 8;

/// The links between a rig's dies, sockets and hosts.
#[derive(Clone, Debug)]
pub struct Interconnect {
    /// How many copies of the machine there are.
    pub hosts: usize,
    /// The rate between two CPU sockets.
    pub socket_rate: Option<Rate>,
    /// The direct links between dies.
    pub nvlinks: Vec<NvLink>,
    /// The switch that joins all the dies of a host.
    pub nvswitch: Option<NvSwitch>,
    /// The network cards of each host.
    pub nics: Vec<Nic>,
}

/// Direct links between pairs of dies, the same in each host.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NvLink {
    /// The dies that are joined, by their numbers.
    pub pairs: Vec<Vec<usize>>,
    /// How many links join the dies of each pair.
    #[serde(default = "one")]
    pub links: usize,
    /// The rate of one link.
    pub rate: Option<Rate>,
    /// The time that a message takes.
    pub latency: Option<Seconds>,
}

/// A non-blocking crossbar that joins all the dies of a host.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NvSwitch {
    /// How many links go from each die.
    pub links: usize,
    /// The rate of one link.
    pub rate: Option<Rate>,
    /// The time that a message takes.
    pub latency: Option<Seconds>,
}

/// A network card.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nic {
    /// What it speaks.
    pub protocol: Protocol,
    /// The rate of one port.
    pub rate: Rate,
    /// How many ports it has.
    #[serde(default = "one")]
    pub ports: usize,
    /// The CPU socket that it belongs to.
    #[serde(default)]
    pub socket: u32,
    /// Its PCIe link, where that is slower than a port.
    pub link: Option<Link>,
    /// The time that a message takes.
    pub latency: Option<Seconds>,
}

/// What a network speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, Deserialize)]
#[serde(try_from = "String")]
pub enum Protocol {
    /// RDMA over Converged Ethernet.
    #[display("RoCE")]
    Roce,
    /// InfiniBand.
    InfiniBand,
    /// Plain Ethernet.
    Ethernet,
}

impl Nic {
    /// Returns an Ethernet card with one port, on the first CPU socket.
    pub fn ethernet(rate: Rate) -> Self {
        Self {
            protocol: Protocol::Ethernet,
            rate,
            ports: 1,
            socket: 0,
            link: None,
            latency: None,
        }
    }
}

impl Default for Interconnect {
    fn default() -> Self {
        Self {
            hosts: 1,
            socket_rate: None,
            nvlinks: Vec::new(),
            nvswitch: None,
            nics: Vec::new(),
        }
    }
}

impl Interconnect {
    pub(super) fn check(&self, dies: usize, sockets: u32) -> Result<(), FormatError> {
        require(
            (1..=MAX_HOSTS).contains(&self.hosts),
            "hosts must be 1 to 64",
        )?;
        require(
            self.hosts == 1 || !self.nics.is_empty(),
            "add a [[nic]] to join the hosts",
        )?;
        require(self.nics.len() <= MAX_NICS, "a host has at most 32 NICs")?;
        for nic in &self.nics {
            require(
                (1..=MAX_NIC_PORTS).contains(&nic.ports),
                "ports must be 1 to 8",
            )?;
            check_socket(nic.socket, sockets)?;
            check_link(nic.link)?;
        }
        require(
            self.nvswitch.is_none() || self.nvlinks.is_empty(),
            "[nvswitch] already joins every pair of dies; remove it or the [[nvlink]] entries",
        )?;
        let direct = self.nvlinks.iter().map(|nvlink| nvlink.links);
        let mut counts = direct.chain(self.nvswitch.iter().map(|switch| switch.links));
        require(
            counts.all(|links| (1..=MAX_NVLINKS).contains(&links)),
            "links must be 1 to 32",
        )?;
        let mut seen = BTreeSet::new();
        for pair in self.nvlinks.iter().flat_map(|nvlink| &nvlink.pairs) {
            let ends = match pair[..] {
                [a, b] if a != b && a.max(b) < dies => (a.min(b), a.max(b)),
                _ => {
                    let dies = counted(dies, "die");
                    return Err(format!(
                        "nvlink pair {pair:?} must be two of the host's {dies}, numbered from 0"
                    )
                    .into());
                }
            };
            if !seen.insert(ends) {
                return Err(format!(
                    "nvlink pair {pair:?} is listed twice; list it once, in an [[nvlink]] whose \
                     `links` counts them all"
                )
                .into());
            }
        }
        Ok(())
    }
}

pub(super) fn check_socket(socket: u32, sockets: u32) -> Result<(), FormatError> {
    let rule =
        format!("there is no socket {socket} with sockets = {sockets}; they are numbered from 0");
    require(socket < sockets, &rule)
}

impl TryFrom<String> for Protocol {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut known = [Self::Roce, Self::InfiniBand, Self::Ethernet].into_iter();
        known
            .find(|protocol| text.eq_ignore_ascii_case(&protocol.to_string()))
            .ok_or_else(|| format!("{text:?} is not \"ethernet\", \"roce\" or \"infiniband\""))
    }
}
