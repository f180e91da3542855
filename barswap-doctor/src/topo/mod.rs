//! How the GPUs hang together: the tree of cards, and the path between each two dies.

mod address_map;
mod relation;
mod svg;
mod text;
mod tree;

use std::collections::BTreeMap;

use barswap_core::config::Config;
use barswap_core::machine::inventory::Inventory;
use barswap_core::machine::report::{Missing, Report};
use barswap_protocol::text::printable;
use barswap_protocol::{CardIndex, DieIndex, Link, PciAddress};
use serde::Serialize;

pub use relation::Relation;
pub use svg::svg;
pub use tree::{Kind, Node};

use crate::Gap;
use crate::gpus::{self, Gpu, gpus};

/// The most dies shown. The matrix grows with the square of it.
pub const MAX_DIES: usize = 64;
const MAX_NAME_CHARS: usize = 48;

/// A machine's cards and dies, and what lies between them. `Display` gives the text for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Topology {
    /// The cards, in order.
    pub cards: Vec<Card>,
    /// The dies, in order.
    pub dies: Vec<DiePosition>,
    /// The root buses. Cards whose place is unknown stand beside them.
    pub tree: Vec<Node>,
    /// What lies between each two dies. Rows and columns are in the order of `dies`.
    pub matrix: Vec<Vec<Relation>>,
    /// The pairs of dies below one switch whose traffic ACS sends up to the CPU.
    pub redirected: Vec<[DieIndex; 2]>,
    /// How many dies there are beyond [`MAX_DIES`].
    pub omitted_dies: usize,
    /// What the report leaves out.
    pub missing: Vec<Gap>,
}

/// One board.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Card {
    /// Its number.
    pub index: CardIndex,
    /// Its product name, cut short if it is long.
    pub name: String,
    /// Its dies, in order.
    pub dies: Vec<DieIndex>,
    /// The upstream port of the switch on a card of several dies.
    pub switch: Option<PciAddress>,
    /// The narrowest link between the card and the CPU.
    pub link: Option<Link>,
}

/// Where a die sits in the PCI tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DiePosition {
    /// The die's number.
    pub index: DieIndex,
    /// Its card's number.
    pub card: CardIndex,
    /// Its place on the bus.
    pub address: PciAddress,
    /// Its NUMA node, if the report gives one.
    pub numa_node: Option<u32>,
    /// Whether its big BAR has been made smaller than it is at power-on.
    pub shrunk: bool,
    /// Whether the kernel left one of its BARs without an address.
    pub lacks_bar: bool,
    /// The bridges above it, root port first.
    pub bridges: Vec<PciAddress>,
}

impl Topology {
    /// Works out the topology of a report's GPUs, leaving out those that are built in.
    pub fn of(report: &Report, config: &Config) -> Self {
        let mut gpus = gpus(report, config);
        gpus.retain(|gpu| gpu.kind != gpus::Kind::BuiltIn);
        gpus.sort_by_key(|gpu| gpu.die);
        let omitted_dies = gpus.len().saturating_sub(MAX_DIES);
        gpus.truncate(MAX_DIES);

        let cards = cards(report, config, &gpus);
        let dies: Vec<_> = gpus
            .iter()
            .map(|gpu| DiePosition::of(report, gpu))
            .collect();
        let row = |a| {
            dies.iter()
                .map(|b| Relation::between(report, a, b))
                .collect()
        };
        let pairs = dies.iter().flat_map(|a| dies.iter().map(move |b| (a, b)));
        Self {
            tree: tree::roots(report, &cards, &dies),
            matrix: dies.iter().map(row).collect(),
            redirected: pairs
                .filter(|(a, b)| a.index < b.index && relation::is_redirected(report, a, b))
                .map(|(a, b)| [a.index, b.index])
                .collect(),
            missing: gaps(report, &cards),
            omitted_dies,
            cards,
            dies,
        }
    }
}

impl DiePosition {
    fn of(report: &Report, gpu: &Gpu) -> Self {
        let mut bridges: Vec<_> = report
            .machine
            .ancestors(gpu.address)
            .map(|d| d.address)
            .collect();
        let mut path = std::iter::once(&gpu.address).chain(&bridges);
        let numa_node = path
            .find_map(|address| report.facts.numa_nodes.get(address))
            .copied();
        bridges.reverse();
        Self {
            index: gpu.die,
            card: gpu.card,
            address: gpu.address,
            numa_node,
            shrunk: gpu.shrunk,
            lacks_bar: gpu.lacks_a_bar(),
            bridges,
        }
    }
}

fn cards(report: &Report, config: &Config, gpus: &[Gpu]) -> Vec<Card> {
    let machine = &report.machine;
    let inventory = Inventory::of(machine, &config.board_table());
    let card = |gpu: &Gpu| {
        let listed = inventory
            .cards
            .get(gpu.card.0)
            .filter(|_| gpu.in_board_table);
        let switch = listed.and_then(|card| card.switch);
        // A die's own link is only the hop to its card's switch.
        let edge = switch.unwrap_or(gpu.address);
        let path = machine
            .device(edge)
            .into_iter()
            .chain(machine.ancestors(edge));
        let narrowest = path
            .filter_map(|d| d.link)
            .min_by_key(|link| link.bandwidth());
        Card {
            index: gpu.card,
            name: shortened(&gpu.name),
            dies: Vec::new(),
            switch,
            // A bridge that the report leaves out may have a narrower one.
            link: narrowest.filter(|_| report.knows(Missing::Tree)),
        }
    };
    let mut cards = BTreeMap::new();
    for gpu in gpus {
        cards
            .entry(gpu.card)
            .or_insert_with(|| card(gpu))
            .dies
            .push(gpu.die);
    }
    cards.into_values().collect()
}

fn shortened(name: &str) -> String {
    match name.char_indices().nth(MAX_NAME_CHARS) {
        Some((end, _)) => printable(&name[..end]) + "...",
        None => printable(name),
    }
}

fn gaps(report: &Report, cards: &[Card]) -> Vec<Gap> {
    let parts: &[_] = if cards.is_empty() {
        &[Missing::Devices]
    } else {
        &[Missing::Tree, Missing::Acs]
    };
    let unknown = parts.iter().filter(|&&part| !report.knows(part));
    let mut gaps: Vec<_> = unknown.map(|&part| Gap::from(part)).collect();
    if cards.iter().any(|card| card.link.is_none()) {
        gaps.push(Gap {
            what: "link speeds",
            command: Missing::Tree.explain().1,
        });
    }
    gaps
}
