//! The GPUs in a report: those in the board table, and any other display device.

use barswap_core::config::Config;
use barswap_core::machine::boards::{Board, Boards};
use barswap_core::machine::inventory::{Die, Inventory};
use barswap_core::machine::report::Report;
use barswap_core::pci::{BarId, PciAddress, PciId};
use barswap_core::{CardIndex, DieIndex};
use serde::Serialize;

pub(crate) const DISPLAY_CLASS: u32 = 0x03;
const NVIDIA: u16 = 0x10de;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Gpu {
    pub address: PciAddress,
    pub id: PciId,
    pub name: String,
    /// The daemon's numbers. A GPU that is not in the board table comes after those that are.
    pub die: DieIndex,
    pub card: CardIndex,
    pub in_board_table: bool,
    /// The size of its big BAR.
    pub big_bar: Option<u64>,
    /// Whether the kernel placed that BAR. `None` if the report does not say.
    pub assigned: Option<bool>,
    pub bars: Vec<GpuBar>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuBar {
    #[serde(flatten)]
    pub id: BarId,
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

/// In PCI order.
pub fn gpus(report: &Report, config: &Config) -> Vec<Gpu> {
    let machine = &report.machine;
    let table = config.board_table();
    let listed = Inventory::of(machine, &table);
    let displays = machine.devices.iter().filter(|device| device.class >> 16 == DISPLAY_CLASS);
    let mut ids: Vec<_> = displays.map(|d| d.id).filter(|&id| table.get(id).is_none()).collect();
    ids.sort_unstable();
    ids.dedup();
    let all =
        Inventory::of(machine, &Boards::with(&ids.into_iter().map(Board::new).collect::<Vec<_>>()));
    // An unknown id is shared by whatever else the report does not identify.
    let others = all.dies.iter().filter(|die| {
        let is_listed = listed.dies.binary_search_by_key(&die.functions[0], |d| d.functions[0]);
        is_listed.is_err() && die.devices(machine).any(|device| device.class >> 16 == DISPLAY_CLASS)
    });

    let describe = |die: &Die, board: &Board, index, card, in_board_table| {
        let bars: Vec<_> = (die.bars(machine))
            .map(|(id, bar)| GpuBar {
                id,
                size: bar.size,
                base: bar.assigned.then_some(bar.address),
                goes_high: bar.goes_high(),
            })
            .collect();
        let big = die.big_bar(machine).map(|(_, bar)| bar);
        let is_unlisted = report.facts.unlisted_bars.contains(&die.address);
        let usual = board.big_bar.map(|size| size.0);
        // Some lspci versions print no line for a BAR that has no address. Every board in
        // the table has a prefetchable BAR, and so has every GPU of NVIDIA's.
        let is_absent = (in_board_table || board.id.vendor == NVIDIA)
            && !is_unlisted
            && !report.facts.lost.contains(&die.address);
        let named = report.facts.names.get(&die.address).or(board.name.as_ref());
        Gpu {
            address: die.address,
            id: board.id,
            name: named.cloned().unwrap_or_else(|| board.id.name()),
            die: index,
            card,
            in_board_table,
            big_bar: big.and_then(|bar| bar.size).or(usual),
            assigned: big.map(|bar| bar.assigned).or((!is_unlisted).then_some(!is_absent)),
            bars,
        }
    };
    let mut gpus: Vec<_> = (listed.dies.iter())
        .map(|die| describe(die, &listed.card_of(die.index).board, die.index, die.card, true))
        .collect();
    for (place, die) in others.enumerate() {
        let (index, card) =
            (DieIndex(listed.dies.len() + place), CardIndex(listed.cards.len() + place));
        gpus.push(describe(die, &all.card_of(die.index).board, index, card, false));
    }
    gpus.sort_by_key(|gpu| gpu.address);
    gpus
}
