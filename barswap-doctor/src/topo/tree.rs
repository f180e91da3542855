//! The part of the PCI tree that leads to GPUs, with each switch as one node.

use barswap_core::machine::report::{Missing, Report};
use barswap_protocol::PciAddress;
use barswap_protocol::text::joined;
use serde::Serialize;

use super::{Card, DiePosition};

/// The most bridges shown above a card. Real trees have fewer than ten. Those nearest the root are
/// kept.
const MAX_BRIDGES_SHOWN: usize = 16;

/// What a node of the tree stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A host bridge's bus.
    RootBus,
    /// A port on a root bus.
    RootPort,
    /// A switch's upstream port, with the downstream port below it.
    Switch,
    /// Any other bridge.
    Bridge,
    /// A board.
    Card,
    /// A GPU.
    Die,
}

/// One line of the tree, and those below it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Node {
    /// What it stands for.
    pub kind: Kind,
    /// Its name and address.
    pub label: String,
    /// Its link, NUMA node and the like. This may be empty.
    pub detail: String,
    /// Whether it is a die that cannot work as it is.
    #[serde(skip)]
    pub is_faulty: bool,
    /// The nodes below it.
    pub children: Vec<Node>,
}

impl Node {
    fn new(kind: Kind, label: String, details: impl IntoIterator<Item = Option<String>>) -> Self {
        let detail = joined(details.into_iter().flatten(), ", ");
        Self {
            kind,
            label,
            detail,
            is_faulty: false,
            children: Vec::new(),
        }
    }
}

pub(super) fn roots(report: &Report, cards: &[Card], dies: &[DiePosition]) -> Vec<Node> {
    let mut roots = Vec::new();
    for card in cards {
        for die in dies.iter().filter(|die| die.card == card.index) {
            let knows_tree = report.knows(Missing::Tree);
            let mut path = if knows_tree {
                above_card(report, card, die)
            } else {
                Vec::new()
            };
            path.extend(card_and_die(report, card, die));
            insert(&mut roots, path);
        }
    }
    roots
}

/// Adds the nodes of a path from the root, except those that the tree has already.
fn insert(mut siblings: &mut Vec<Node>, path: Vec<Node>) {
    for node in path {
        let known = siblings
            .iter()
            .position(|sibling| sibling.label == node.label);
        let place = known.unwrap_or(siblings.len());
        if known.is_none() {
            siblings.push(node);
        }
        siblings = &mut siblings[place].children;
    }
}

fn above_card(report: &Report, card: &Card, die: &DiePosition) -> Vec<Node> {
    let machine = &report.machine;
    let bus = machine.root_bus(die.address);
    let label = format!("root bus {:04x}:{:02x}", bus.domain, bus.bus);
    let numa_node = die.numa_node.map(|node| format!("NUMA node {node}"));
    let mut nodes = vec![Node::new(Kind::RootBus, label, [numa_node])];

    let bridges = bridges_above(card, die);
    let link = |address| Some(machine.device(address)?.link?.to_string());
    let Some((&port, below)) = bridges.split_first() else {
        return nodes;
    };
    nodes.push(Node::new(
        Kind::RootPort,
        format!("root port {port}"),
        [link(port)],
    ));
    // A switch is an upstream port and then a downstream port.
    let mut port_above = None;
    for ports in below[..below.len().min(MAX_BRIDGES_SHOWN)].chunks(2) {
        let (kind, noun) = if ports.len() == 2 {
            (Kind::Switch, "switch")
        } else {
            (Kind::Bridge, "bridge")
        };
        let details = [link(ports[0]), redirect(report, port_above)];
        nodes.push(Node::new(kind, format!("{noun} {}", ports[0]), details));
        port_above = ports.get(1);
    }
    nodes
}

fn card_and_die(report: &Report, card: &Card, die: &DiePosition) -> [Node; 2] {
    let link = card.link.map_or("link unknown".to_owned(), |link| {
        format!("narrowest link {link}")
    });
    // What passes a root port reaches the CPU anyway.
    let port_above = bridges_above(card, die).iter().skip(1).next_back();
    let own_port = if card.switch.is_some() {
        die.bridges.last()
    } else {
        None
    };
    let is_lost = report.facts.lost.contains(&die.address);
    let served = report.facts.served.as_ref();
    let is_served = served.is_some_and(|dies| dies.contains(&die.address));
    let bar = if is_served {
        "barswap places its BAR"
    } else {
        "no BAR"
    };
    let mut die_node = Node::new(
        Kind::Die,
        format!("die {}: {}", die.index, die.address),
        [
            die.shrunk.then(|| "shrunk".to_owned()),
            die.lacks_bar.then(|| bar.to_owned()),
            redirect(report, own_port),
            is_lost.then(|| "fallen off the bus".to_owned()),
        ],
    );
    die_node.is_faulty = is_lost || die.lacks_bar && !is_served;
    let card_node = Node::new(
        Kind::Card,
        format!("card {}: {}", card.index, card.name),
        [Some(link), redirect(report, port_above)],
    );
    [card_node, die_node]
}

/// Returns the bridges above a die, without those on the card itself.
fn bridges_above<'a>(card: &Card, die: &'a DiePosition) -> &'a [PciAddress] {
    die.bridges
        .split(|&bridge| Some(bridge) == card.switch)
        .next()
        .unwrap_or_default()
}

fn redirect(report: &Report, port: Option<&PciAddress>) -> Option<String> {
    let port = report.machine.device(*port?)?;
    port.acs_redirect
        .then(|| format!("ACS redirect at {}", port.address))
}
