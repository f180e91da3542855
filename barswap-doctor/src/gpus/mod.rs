//! The GPUs in a report: those in the board table, and any other device of their kind.

pub(crate) mod bars;
mod kind;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use barswap_core::config::Config;
use barswap_core::machine::Device;
use barswap_core::machine::boards::{Board, Boards};
use barswap_core::machine::history::Complaint;
use barswap_core::machine::inventory::{Die, Inventory};
use barswap_core::machine::report::Report;
use barswap_core::pci::BarId;
use barswap_core::shrink::{SMALL_BAR, strap};
use barswap_protocol::size::MIB;
use barswap_protocol::{CardIndex, DieIndex, PciAddress, PciId};
use serde::Serialize;

use self::bars::{LEAST_BIG_BAR, has_lost_big_bar};
pub use self::kind::Kind;

/// AMD's GPUs have a prefetchable BAR of this size or less beside their big one.
const AMD_DOORBELLS: u64 = 8 * MIB;

/// A GPU, and what a report shows of its BARs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Gpu {
    /// Its place on the bus.
    pub address: PciAddress,
    /// Its vendor and device numbers, or zeros if the report does not give them.
    pub id: PciId,
    /// Its product name.
    pub name: String,
    /// The kind of device that it is.
    pub kind: Kind,
    /// Its die's number, as the daemon counts them. A GPU that is not in the board table comes
    /// after those that are, and one that is built in comes last.
    pub die: DieIndex,
    /// Its card's number, counted likewise.
    pub card: CardIndex,
    /// Whether the board table lists it, so that barswapd would manage it.
    pub in_board_table: bool,
    /// The size of its big BAR.
    pub big_bar: Option<u64>,
    /// Whether the kernel placed that BAR. `None` if the report does not say.
    pub assigned: Option<bool>,
    /// Whether that BAR has been made smaller than it is at power-on.
    pub shrunk: bool,
    /// The memory BARs of all its functions.
    pub bars: Vec<GpuBar>,
}

/// One memory BAR of a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GpuBar {
    /// The function that has it, and its number there.
    #[serde(flatten)]
    pub id: BarId,
    /// Its size in bytes, if the report gives it.
    pub size: Option<u64>,
    /// Where the kernel placed it.
    pub base: Option<u64>,
    /// Whether it can lie above 4 GiB.
    pub goes_high: bool,
}

impl Gpu {
    /// Whether the report shows a BAR that the kernel did not place.
    pub fn lacks_a_bar(&self) -> bool {
        self.assigned == Some(false) || self.bars.iter().any(|bar| bar.base.is_none())
    }
}

/// Returns the GPUs in a report, in PCI order.
pub fn gpus(report: &Report, config: &Config) -> Vec<Gpu> {
    let machine = &report.machine;
    let table = config.board_table();
    let listed = Inventory::of(machine, &table);
    let kinds = machine
        .devices
        .iter()
        .filter(|device| Kind::of(device, report).is_some());
    let ids = BTreeSet::from_iter(kinds.map(|device| device.id));
    let unlisted = ids.into_iter().filter(|&id| table.get(id).is_none());
    let all = Inventory::of(
        machine,
        &Boards::with(&Vec::from_iter(unlisted.map(Board::new))),
    );
    let is_listed = |die: &Die| {
        listed
            .dies
            .binary_search_by_key(&die.functions[0], |d| d.functions[0])
            .is_ok()
    };
    let kind_of = |die: &Die| {
        die.devices(machine)
            .find_map(|device| Kind::of(device, report))
    };
    let others = all.dies.iter().filter(|die| !is_listed(die));
    // An unknown id is shared by whatever else the report does not identify.
    let mut others: Vec<_> = others
        .filter_map(|die| Some((die, kind_of(die)?)))
        .collect();
    others.sort_by_key(|(_, kind)| *kind == Kind::BuiltIn);

    let mut gpus: Vec<_> = (listed.dies.iter())
        .map(|die| describe(report, die, &listed.card_of(die.index).board, None))
        .collect();
    for (place, (die, kind)) in others.into_iter().enumerate() {
        let gpu = describe(report, die, &all.card_of(die.index).board, Some(kind));
        let die = DieIndex(listed.dies.len() + place);
        let card = CardIndex(listed.cards.len() + place);
        gpus.push(Gpu { die, card, ..gpu });
    }
    gpus.sort_by_key(|gpu| gpu.address);
    gpus
}

/// Returns what the report calls a function, or else what the list of PCI ids calls it.
pub(crate) fn lspci_name<'a>(device: &Device, report: &'a Report) -> &'a str {
    let listed = pci_ids::Device::from_vid_pid(device.id.vendor, device.id.device);
    let named = report.facts.names.get(&device.address).map(String::as_str);
    named.or(listed.map(pci_ids::Device::name)).unwrap_or("")
}

/// Describes one die. `kind` is `None` for a die of the board table.
fn describe(report: &Report, die: &Die, board: &Board, kind: Option<Kind>) -> Gpu {
    let machine = &report.machine;
    let facts = &report.facts;
    let complaint = facts.history.complaints.get(&die.address);
    let is_said_to_lack = complaint == Some(&Complaint::BarIsMissing);
    // Once the driver has given up, a BAR that had no place has got none.
    let is_open = |id: BarId| {
        facts.history.unsettled.contains(&id)
            && (complaint.is_none() || machine.bar(id).is_none_or(|bar| bar.assigned))
    };
    let bars: Vec<_> = (die.bars(machine).filter(|(id, _)| !is_open(*id)))
        .map(|(id, bar)| GpuBar {
            id,
            size: bar.size,
            base: bar.assigned.then_some(bar.address),
            goes_high: bar.goes_high(),
        })
        .collect();
    let name = match facts.names.get(&die.address).or(board.name.as_ref()) {
        Some(name) => name.clone(),
        None if board.id.vendor == 0 => "unknown device".to_owned(),
        None => barswap_core::pci::product_name(board.id),
    };

    let is_nvidia = board.id.vendor == PciId::NVIDIA || name.to_uppercase().starts_with("NVIDIA");
    let is_amd = board.id.vendor == PciId::AMD && kind != Some(Kind::BuiltIn);
    let own = machine
        .device(die.address)
        .map_or(&[][..], |device| &device.bars);
    let has_open_bar = (0..6).any(|index| {
        is_open(BarId {
            device: die.address,
            index,
        })
    });
    let is_unlisted = facts.unlisted_bars.contains(&die.address) || has_open_bar;
    // A hypervisor may hide that the big BAR is prefetchable. One of unknown size failed to fit.
    let largest = die
        .bars(machine)
        .filter(|(_, bar)| bar.prefetchable || bar.size >= Some(LEAST_BIG_BAR))
        .min_by_key(|(_, bar)| Reverse(bar.size.unwrap_or(u64::MAX)));
    let is_small =
        |limit| largest.is_some_and(|(_, bar)| bar.size.is_some_and(|size| size <= limit));
    let is_companion = is_nvidia && has_lost_big_bar(own)
        || is_amd && is_small(AMD_DOORBELLS)
        || (is_unlisted || is_said_to_lack) && is_small(LEAST_BIG_BAR - 1);
    let big = if is_companion { None } else { largest };
    let assigned = match big {
        Some((id, bar)) => (!is_open(id)).then_some(bar.assigned),
        None if is_said_to_lack && bars.iter().all(|bar| bar.base.is_some()) => Some(false),
        None if is_unlisted => None,
        // Some lspci versions print no line for a BAR that has no address. Every board in the table
        // has a prefetchable BAR, and so has every GPU of NVIDIA's and AMD's.
        None => Some(!(kind.is_none() || is_nvidia || is_amd) || facts.lost.contains(&die.address)),
    };
    // No K80 is made with a small BAR, so something has written its strap.
    let is_small_k80 =
        strap::is_proven(board.id) && big.is_some_and(|(_, bar)| bar.size == Some(SMALL_BAR));
    let shrunk =
        is_small_k80 || facts.shrunk.contains(&die.address) || die.shrunk_from(machine).is_some();
    Gpu {
        address: die.address,
        id: board.id,
        name,
        kind: kind.unwrap_or(Kind::Gpu),
        die: die.index,
        card: die.card,
        in_board_table: kind.is_none(),
        big_bar: big
            .and_then(|(_, bar)| bar.size)
            .or(board.big_bar.map(|size| size.0)),
        assigned,
        shrunk,
        bars,
    }
}
