//! What lies between two dies, in the words of `nvidia-smi topo -m`.

use barswap_core::machine::report::{Missing, Report};
use barswap_protocol::PciAddress;
use serde::{Serialize, Serializer};

use super::DiePosition;

/// What lies between two dies, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relation {
    /// The two are the same die.
    Same,
    /// One PCIe switch.
    OneSwitch,
    /// Several PCIe switches, but no host bridge.
    Switches,
    /// One host bridge.
    HostBridge,
    /// Two host bridges of one NUMA node.
    NumaNode,
    /// The link between NUMA nodes.
    System,
    /// Two host bridges whose NUMA nodes are unknown.
    NodeOrSystem,
    /// The report does not show the tree.
    Unknown,
}

impl Relation {
    pub(super) fn between(report: &Report, a: &DiePosition, b: &DiePosition) -> Self {
        let root_bus = |die: &DiePosition| report.machine.root_bus(die.address);
        match (below_the_fork(a, b), a.numa_node.zip(b.numa_node)) {
            _ if a.index == b.index => Self::Same,
            (Some([[] | [_], [] | [_]]), _) => Self::OneSwitch,
            (Some(_), _) => Self::Switches,
            (None, Some((one, other))) if one != other => Self::System,
            _ if !report.knows(Missing::Tree) => Self::Unknown,
            _ if root_bus(a) == root_bus(b) => Self::HostBridge,
            (None, Some(_)) => Self::NumaNode,
            (None, None) => Self::NodeOrSystem,
        }
    }

    /// Returns the code that the matrix shows, such as `PIX`.
    pub fn code(self) -> &'static str {
        self.explain().0
    }

    /// Returns the code, and what it means.
    pub(super) fn explain(self) -> (&'static str, &'static str) {
        match self {
            Self::Same => ("X", "the die itself"),
            Self::OneSwitch => ("PIX", "through one PCIe switch"),
            Self::Switches => ("PXB", "through several PCIe switches, but no host bridge"),
            Self::HostBridge => ("PHB", "through a host bridge, which is usually the CPU"),
            Self::NumaNode => ("NODE", "between host bridges of one NUMA node"),
            Self::System => ("SYS", "between NUMA nodes"),
            Self::NodeOrSystem => (
                "SYS?",
                "between host bridges: NODE or SYS, as no NUMA node is given",
            ),
            Self::Unknown => ("?", "unknown"),
        }
    }
}

impl Serialize for Relation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.code())
    }
}

/// Whether a port sends upstream what would otherwise stay below the switch that they share.
pub(super) fn is_redirected(report: &Report, a: &DiePosition, b: &DiePosition) -> bool {
    let mut ports = below_the_fork(a, b).into_iter().flatten().flatten();
    ports.any(|&port| {
        report
            .machine
            .device(port)
            .is_some_and(|port| port.acs_redirect)
    })
}

/// Returns each die's bridges below the last one that they share, if they share any.
fn below_the_fork<'a>(a: &'a DiePosition, b: &'a DiePosition) -> Option<[&'a [PciAddress]; 2]> {
    let shared = a
        .bridges
        .iter()
        .zip(&b.bridges)
        .take_while(|(a, b)| a == b)
        .count();
    (shared > 0).then(|| [&a.bridges[shared..], &b.bridges[shared..]])
}
