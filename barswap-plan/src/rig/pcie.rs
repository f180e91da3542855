//! Where each die hangs in its host's PCIe tree.

use barswap_core::machine::inventory::{Die, Inventory};
use barswap_core::rig::Description;
use barswap_protocol::text::named;
use barswap_protocol::{Link, PciAddress};

use super::Gpu;

/// The link that is assumed where none is reported. Its generation is also the most that an idle
/// link is trusted to reach, since a report does not tell what the socket can do.
const USUAL_LINK: Link = Link {
    generation: 3,
    width: 16,
};

#[derive(Clone, Debug)]
pub(super) struct Attachment {
    /// The die's own link, which on a card of several dies ends at the card's switch.
    pub own: Link,
    /// The narrowest link between the die and its CPU.
    pub uplink: Link,
    /// The bridges above it, root port first, each with whether it redirects peer-to-peer traffic.
    pub bridges: Vec<(PciAddress, bool)>,
    pub socket: Option<u32>,
}

/// The attachment that is assumed for a die of another host.
pub(super) static UNKNOWN: Attachment = Attachment {
    own: USUAL_LINK,
    uplink: USUAL_LINK,
    bridges: Vec::new(),
    socket: None,
};

pub(super) fn narrower(a: Link, b: Link) -> Link {
    if b.bandwidth() < a.bandwidth() { b } else { a }
}

/// Returns the attachment of each die, given each die's GPU.
pub(super) fn attachments(
    description: &Description,
    inventory: &Inventory,
    gpus: &[Gpu],
    warnings: &mut Vec<String>,
) -> Vec<Attachment> {
    let machine = &description.report.machine;
    let mut idle = Vec::new();
    let mut unreported = Vec::new();
    let attach = |(die, gpu): (&Die, &Gpu)| {
        let path = machine
            .device(die.address)
            .into_iter()
            .chain(machine.ancestors(die.address));
        let mut links = path.map(|device| device.link.filter(|link| link.bandwidth() > 0));
        // The die and the port above it report the same link.
        let reported = links.by_ref().take(2).flatten().reduce(narrower);
        let above = links.flatten().reduce(narrower);
        let has_switch = inventory.card_of(die.index).switch.is_some();
        let towards_host = if has_switch { above } else { reported };
        if towards_host.is_none() {
            unreported.push(die.index);
        }
        let mut own = reported.unwrap_or(USUAL_LINK);
        if own.generation == 1 && description.is_captured {
            own.generation = USUAL_LINK.generation;
            if !has_switch {
                idle.push(die.index);
            }
        }
        own.generation = own.generation.min(gpu.pcie_generation.unwrap_or(u8::MAX));
        let mut bridges: Vec<_> = machine
            .ancestors(die.address)
            .map(|port| (port.address, port.acs_redirect))
            .collect();
        bridges.reverse();
        let numa_nodes = &description.report.facts.numa_nodes;
        Attachment {
            own,
            uplink: narrower(own, above.unwrap_or(own)),
            bridges,
            socket: numa_nodes.get(&die.address).copied(),
        }
    };
    let attachments = inventory.dies.iter().zip(gpus).map(attach).collect();
    let measured = &description.figures.measured;
    if measured.host_to_die.is_some() && measured.cross_card.is_some() {
        return attachments;
    }
    let remedy = "give host_to_die and cross_card in --measured FILE";
    if !idle.is_empty() {
        warnings.push(format!(
            "the link of {} reads Gen1, as an idle GPU's does, so Gen3 is assumed; plan again \
             under load, or {remedy}",
            named("die", idle),
        ));
    }
    if !unreported.is_empty() {
        warnings.push(format!(
            "the link from the host to {} is not known, so up to {USUAL_LINK} is assumed; {remedy}",
            named("die", unreported),
        ));
    }
    attachments
}

impl Attachment {
    /// Returns whether a port sends upstream what would stay below a switch that both dies share.
    pub fn is_redirected(&self, other: &Self) -> bool {
        let pairs = self.bridges.iter().zip(&other.bridges);
        let shared = pairs.take_while(|(a, b)| a == b).count();
        let mut below_the_fork = self.bridges[shared..]
            .iter()
            .chain(&other.bridges[shared..]);
        shared > 0 && below_the_fork.any(|&(_, redirects)| redirects)
    }
}
