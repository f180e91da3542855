//! What barswap could make of a machine, by the daemon's own layout code.

use barswap_core::config::Config;
use barswap_core::layout::Layout;
use barswap_core::machine::boards::Board;
use barswap_core::machine::report::{Missing, Report};
use barswap_core::machine::{Bar, Machine};
use barswap_core::seating::capacity_of;
use barswap_core::shrink;
use barswap_protocol::PciId;

use super::demand::is_big;
use crate::gpus::Gpu;

/// The id for a GPU whose own the report does not give. No vendor has this one.
const UNIDENTIFIED: PciId = PciId {
    vendor: 0xffff,
    device: 0,
};

/// How many big-BAR dies can be routed at once.
#[derive(Clone, Copy)]
pub struct Fit {
    /// The count with their big BARs alone.
    pub raw: usize,
    /// The count with their companions.
    pub live: usize,
    /// The same once the K80s are shrunk, or `None` if the report gives no K80's id.
    pub shrunk: Option<usize>,
}

pub struct Potential {
    /// The layout with undeclared space allowed, and no driver.
    pub widest: Layout,
    /// What fits within the root windows that firmware declares.
    pub declared: Fit,
    pub undeclared: Fit,
    /// The most live dies, or `None` if what the report lacks could raise that.
    pub max_live_dies: Option<usize>,
}

impl Potential {
    /// Lays the machine out, or returns `None` if the report lacks what a layout takes.
    pub fn of(report: &Report, config: &Config, gpus: &[Gpu]) -> Option<Self> {
        let essentials = [Missing::AddressBits, Missing::Ram, Missing::Tree];
        let is_known = |gpu: &Gpu| match gpu.assigned {
            None => !gpu.in_board_table,
            Some(assigned) => assigned || gpu.big_bar.is_some(),
        };
        if !essentials.iter().all(|&part| report.knows(part)) || !gpus.iter().all(is_known) {
            return None;
        }

        let mut machine = report.machine.clone();
        let mut boards = config.boards.clone();
        for board in &mut boards {
            board.driver = None;
        }
        for gpu in gpus {
            let id = prepare(&mut machine, gpu);
            if is_big(gpu) && !gpu.in_board_table && boards.iter().all(|board| board.id != id) {
                boards.push(Board::new(id));
            }
        }
        let config = |undeclared: bool, has_driver: bool| {
            let mut config = Config::default();
            config.boards.clone_from(&boards);
            config.allow_undeclared_space = undeclared;
            config.driver = has_driver.then(|| "any".to_owned());
            config.shrink = Some(true);
            config
        };
        let layout =
            |undeclared, has_driver| Layout::new(machine.clone(), &config(undeclared, has_driver));
        let big_dies = |layout: &Layout| {
            // A die with a small BAR that stays where it is counts as live, but not as big.
            let is_small = |address| {
                gpus.iter()
                    .any(|gpu| gpu.address == address && !is_big(gpu))
            };
            let dies = layout.inventory().dies.iter();
            let small =
                dies.filter(|die| layout.hindrance(die.index).is_none() && is_small(die.address));
            capacity_of(layout).live_dies.saturating_sub(small.count())
        };
        let widest = layout(true, false);
        let fit = |raw: &Layout, undeclared| {
            let config = config(undeclared, true);
            let shrunk = shrink::predict(machine.clone(), &config, &[]);
            Fit {
                raw: big_dies(raw),
                live: big_dies(&layout(undeclared, true)),
                shrunk: (shrunk != machine).then(|| big_dies(&Layout::new(shrunk, &config))),
            }
        };
        let declared = fit(&layout(false, false), false);
        let undeclared = fit(&widest, true);

        // Companions go below 4 GiB only if their sizes and the room there are known.
        let is_exact = undeclared.live == undeclared.raw
            || report.knows(Missing::RootWindows)
                && gpus
                    .iter()
                    .flat_map(|gpu| &gpu.bars)
                    .all(|bar| bar.size.is_some());
        Some(Self {
            widest,
            declared,
            undeclared,
            max_live_dies: is_exact.then_some(undeclared.live),
        })
    }
}

/// Makes a GPU what the daemon would find: free of drivers, thanks to the udev rule, and with the
/// big BAR that its board is known to have. Returns its id.
fn prepare(machine: &mut Machine, gpu: &Gpu) -> PciId {
    let id = if gpu.id.vendor == 0 && is_big(gpu) {
        UNIDENTIFIED
    } else {
        gpu.id
    };
    for device in machine
        .devices
        .iter_mut()
        .filter(|d| d.address.same_device(gpu.address))
    {
        device.driver = None;
        if device.address == gpu.address {
            device.id = id;
            add_big_bar(&mut device.bars, gpu);
        }
    }
    id
}

/// Adds a GPU's big BAR if the report has no line for it, and sizes it if the report does not.
fn add_big_bar(bars: &mut Vec<Bar>, gpu: &Gpu) {
    if gpu.assigned == Some(false) && !bars.iter().any(|bar| bar.prefetchable && !bar.assigned) {
        let overlaps =
            |bar: &Bar, index| bar.index <= index + 1 && index <= bar.index + u8::from(bar.wide);
        let index = (0..5)
            .find(|&index| !bars.iter().any(|bar| overlaps(bar, index)))
            .unwrap_or(4);
        bars.push(Bar {
            index,
            size: None,
            wide: true,
            prefetchable: true,
            address: 0,
            assigned: false,
        });
    }
    let is_sized = bars
        .iter()
        .any(|bar| bar.goes_high() && bar.size == gpu.big_bar);
    let unknown = bars
        .iter_mut()
        .find(|bar| bar.goes_high() && bar.size.is_none());
    if !is_sized && let Some(big) = unknown {
        big.size = gpu.big_bar;
    }
}
