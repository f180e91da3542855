//! hwloc's XML, versions 1 and 2. It has the tree, ids and NUMA nodes, but no BARs.

use std::collections::BTreeSet;

use barswap_core::machine::lines::fields::{address, between, first_word, hex};
use barswap_core::pci::RootBus;
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use super::MAX_FUNCTIONS;
use super::function::Functions;

#[derive(Default)]
pub struct Topology {
    pub functions: Functions,
    pub root_buses: BTreeSet<RootBus>,
    /// For each open object, its NUMA node if it has just one.
    open_nodes: Vec<Option<u32>>,
}

impl Topology {
    /// Reads a line, and returns whether it was hwloc's. hwloc never breaks a tag, so each line is
    /// read alone and a damaged one costs only itself.
    pub fn take(&mut self, line: &str) -> bool {
        if !line.starts_with('<') || !line.contains("object") {
            return false;
        }
        let mut reader = Reader::from_str(line);
        reader.config_mut().check_end_names = false;
        reader.config_mut().allow_unmatched_ends = true;
        while self.functions.len() <= MAX_FUNCTIONS {
            match reader.read_event() {
                Ok(Event::Start(tag)) if tag.name().as_ref() == b"object" => {
                    let node = self.add_object(&tag);
                    self.open_nodes.push(node);
                }
                Ok(Event::Empty(tag)) if tag.name().as_ref() == b"object" => {
                    self.add_object(&tag);
                }
                Ok(Event::End(tag)) if tag.name().as_ref() == b"object" => {
                    self.open_nodes.pop();
                }
                Ok(Event::Eof) | Err(_) => break,
                Ok(_) => {}
            }
        }
        true
    }

    /// Notes an object's function or root bus, and returns its NUMA node.
    fn add_object(&mut self, tag: &BytesStart<'_>) -> Option<u32> {
        let attribute = |name: &str| {
            // The check for repeated names is off, since it takes quadratic time.
            let mut attributes = tag.attributes();
            let mut all = attributes.with_checks(false).map_while(Result::ok);
            let found = all.find(|attribute| attribute.key.as_ref() == name.as_bytes())?;
            String::from_utf8(found.value.into_owned()).ok()
        };
        let inherited = self.open_nodes.last().copied().flatten();
        let node = attribute("nodeset").map_or(inherited, |set| only_node(&set));
        let below = attribute("bridge_pci").and_then(|buses| first_bus(&buses));
        let Some(address) = attribute("pci_busid").and_then(|text| address(&text)) else {
            self.root_buses.extend(below);
            return node;
        };
        // The class and the id begin this attribute, as in `0302 [10de:102d] [10de:106c] a1`.
        let kind = attribute("pci_type").unwrap_or_default();
        let function = self.functions.entry(address).or_default();
        function.class = hex::<u16>(first_word(&kind)).map(|class| u32::from(class) << 8);
        function.id = between(&kind, "[", ']').and_then(|id| id.parse().ok());
        function.secondary_bus = below.map(|below| below.bus);
        function.numa_node = node;
        node
    }
}

/// Reads `0000:[06-07]`.
fn first_bus(buses: &str) -> Option<RootBus> {
    Some(RootBus {
        domain: hex(buses.split_once(':')?.0)?,
        bus: hex(between(buses, "[", '-')?)?,
    })
}

fn only_node(set: &str) -> Option<u32> {
    hex::<u32>(set)
        .filter(|bits| bits.is_power_of_two())
        .map(u32::trailing_zeros)
}
