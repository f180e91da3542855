//! What lies where in the physical address space, as lanes of labelled blocks.

use std::collections::BTreeMap;

use barswap_core::config::Config;
use barswap_core::layout::Layout;
use barswap_core::machine::Machine;
use barswap_core::machine::report::{Missing, Report};
use barswap_protocol::size::{GIB, MIB, Size};
use barswap_protocol::text::counted;
use barswap_protocol::{Backend, Range};

use super::Topology;
use crate::Gap;
use crate::gpus::bars::LEAST_BIG_BAR;
use crate::gpus::gpus;

/// The most blocks in a lane.
const MAX_BLOCKS: usize = 256;
/// Slots past this many are drawn as runs.
const SINGLE_SLOTS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Ram,
    RootWindow,
    GpuBar,
    OtherBars,
    Slot,
    UndeclaredSlot,
}

pub(super) struct Block {
    pub range: Range,
    pub content: Content,
    pub label: String,
}

pub(super) struct AddressMap {
    pub lanes: [(&'static str, Vec<Block>); 4],
    /// The first address that the CPU cannot reach.
    pub limit: Option<u64>,
    pub notes: Vec<String>,
}

impl AddressMap {
    pub fn of(report: &Report, config: &Config, topology: &Topology) -> Self {
        let machine = &report.machine;
        let parts = [Missing::AddressBits, Missing::Ram, Missing::RootWindows];
        let unknown = parts.into_iter().filter(|&part| !report.knows(part));
        let mut notes: Vec<_> = unknown.map(|part| Gap::from(part).sentence()).collect();
        let lacking = gpus(report, config)
            .iter()
            .filter(|gpu| gpu.lacks_a_bar())
            .count();
        if lacking > 0 {
            notes.push(format!(
                "The kernel left {} without a BAR.",
                counted(lacking, "die")
            ));
        }
        let slots = slots(report, config, topology).unwrap_or_else(|why| {
            notes.push(why);
            Vec::new()
        });
        if slots
            .iter()
            .any(|slot| slot.content == Content::UndeclaredSlot)
        {
            notes.push(
                "Dashed slots lie in no known root window: they take `allow_undeclared_space`."
                    .into(),
            );
        }
        let mut lanes = [
            ("RAM", ram(machine)),
            ("Root windows", root_windows(machine)),
            ("Placed BARs", placed_bars(machine, topology)),
            ("Slots", slots),
        ];
        for (name, blocks) in lanes
            .iter_mut()
            .filter(|(_, blocks)| blocks.len() > MAX_BLOCKS)
        {
            notes.push(format!(
                "{name}: only {MAX_BLOCKS} of {} are shown.",
                blocks.len()
            ));
            blocks.truncate(MAX_BLOCKS);
        }
        let limit = report
            .knows(Missing::AddressBits)
            .then(|| machine.address_limit());
        Self {
            lanes,
            limit,
            notes,
        }
    }
}

impl Block {
    fn sized(range: Range, content: Content, name: &str) -> Self {
        Self {
            range,
            content,
            label: format!("{name} {}", Size(range.size())),
        }
    }
}

fn is_high(range: Range) -> bool {
    range.start() >= 4 * GIB
}

/// Returns one block on each side of 4 GiB, since firmware's small holes say nothing about BARs.
fn ram(machine: &Machine) -> Vec<Block> {
    let side = |high| Range::hull(machine.ram.iter().copied().filter(|&r| is_high(r) == high));
    let block = |range: Range| Block {
        range,
        content: Content::Ram,
        label: format!("to {}", Size(range.end())),
    };
    [false, true]
        .into_iter()
        .filter_map(side)
        .map(block)
        .collect()
}

fn root_windows(machine: &Machine) -> Vec<Block> {
    (machine
        .root_windows
        .iter()
        .filter(|window| window.range.size() >= MIB))
    .map(|w| {
        Block::sized(
            w.range,
            Content::RootWindow,
            &format!("bus {:02x},", w.bus.bus),
        )
    })
    .collect()
}

/// Returns the big BAR of each die, and one block for each run of other BARs.
fn placed_bars(machine: &Machine, topology: &Topology) -> Vec<Block> {
    let dies: BTreeMap<_, _> = topology
        .dies
        .iter()
        .map(|die| (die.address, die.index))
        .collect();
    let mut bars = Vec::new();
    for device in &machine.devices {
        let die = dies.get(&device.address);
        let largest = device.bars.iter().filter_map(|bar| bar.size).max();
        let placed = device.bars.iter().filter_map(|bar| {
            let is_big = bar.size == largest && largest >= Some(LEAST_BIG_BAR);
            let owner = die.filter(|_| is_big).map(|&die| (die, bar.index));
            Some((bar.assigned_range()?, owner))
        });
        bars.extend(placed);
    }
    bars.sort_unstable();
    let is_near = |a: Range, b: Range| is_high(a) == is_high(b) && b.start() - a.start() < 4 * GIB;
    (bars.chunk_by(|a, b| a.1.is_none() && b.1.is_none() && is_near(a.0, b.0)))
        .filter_map(|run| {
            let range = Range::hull(run.iter().map(|bar| bar.0))?;
            Some(match run[0].1 {
                Some((die, bar)) => {
                    Block::sized(range, Content::GpuBar, &format!("die {die} BAR{bar},"))
                }
                None => Block {
                    range,
                    content: Content::OtherBars,
                    label: counted(run.len(), "other BAR"),
                },
            })
        })
        .collect()
}

/// Returns the daemon's slots with undeclared space allowed, or a note on why there are none.
fn slots(report: &Report, config: &Config, topology: &Topology) -> Result<Vec<Block>, String> {
    let needed = [
        Missing::AddressBits,
        Missing::Ram,
        Missing::Devices,
        Missing::Tree,
    ];
    if let Some(part) = needed.into_iter().find(|&part| !report.knows(part)) {
        return Err(format!(
            "Slots cannot be worked out without {}.",
            part.explain().0
        ));
    }
    if topology.omitted_dies > 0 {
        return Err("Slots are not worked out for this many dies.".into());
    }
    let mut config = config.clone();
    config.backend = Backend::Direct;
    config.allow_undeclared_space = true;
    let layout = Layout::new(report.machine.clone(), &config);
    if layout.slots().is_empty() {
        return Err("There are no slots; `barswap doctor` says whether any are needed.".into());
    }
    let windows = report
        .machine
        .root_windows
        .iter()
        .map(|window| window.range);
    let content = |slot: Range| {
        if slot.without(windows.clone()).is_empty() {
            Content::Slot
        } else {
            Content::UndeclaredSlot
        }
    };
    let slots: Vec<_> = layout
        .slots()
        .iter()
        .map(|&s| (s, content(s)))
        .enumerate()
        .collect();
    let runs = slots.chunk_by(|(index, a), (_, b)| {
        *index >= SINGLE_SLOTS && a.0.end() == b.0.start() && (a.0.size(), a.1) == (b.0.size(), b.1)
    });
    let block = |run: &[(usize, (Range, Content))]| {
        let &(first, (slot, content)) = run.first()?;
        let &(last, (end, _)) = run.last()?;
        let name = if first == last {
            format!("slot {first},")
        } else {
            format!("slots {first}-{last}, each")
        };
        Some(Block {
            range: slot.join(end),
            ..Block::sized(slot, content, &name)
        })
    };
    Ok(runs.filter_map(block).collect())
}
