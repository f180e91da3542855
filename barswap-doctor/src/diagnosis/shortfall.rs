//! Bridge windows that are open, and smaller than what lies below them needs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use barswap_core::machine::Device;
use barswap_core::machine::report::Report;
use barswap_protocol::size::{GIB, MIB, Size};
use barswap_protocol::{PciAddress, Range};

use super::demand::total;
use crate::gpus::Gpu;
use crate::gpus::bars::LEAST_BIG_BAR;

pub struct Shortfall {
    pub gpu: PciAddress,
    pub bridge: PciAddress,
    pub is_prefetch: bool,
    pub window: Range,
    pub needed: u64,
    /// Whether it holds the plain sum of several big things, which their alignment does not allow.
    pub is_misaligned: bool,
}

/// A size in full, where two decimals would hide what matters.
pub struct Exact(pub u64);

#[derive(Clone, Copy)]
struct Requirement {
    size: u64,
    alignment: u64,
}

struct Tree<'a> {
    report: &'a Report,
    lacking: &'a [&'a Gpu],
    children: BTreeMap<Option<PciAddress>, Vec<&'a Device>>,
}

/// Finds the windows that are too small for the GPUs below them, each one once.
pub fn find(report: &Report, lacking: &[&Gpu]) -> Vec<Shortfall> {
    let mut tree = Tree {
        report,
        lacking,
        children: BTreeMap::new(),
    };
    for device in &report.machine.devices {
        tree.children.entry(device.parent).or_default().push(device);
    }
    let mut found = BTreeMap::new();
    for (gpu, is_prefetch) in lacking.iter().flat_map(|gpu| [(gpu, true), (gpu, false)]) {
        let is_lacking = gpu
            .bars
            .iter()
            .any(|bar| bar.base.is_none() && bar.goes_high == is_prefetch)
            || is_prefetch && gpu.assigned == Some(false);
        if !is_lacking {
            continue;
        }
        let mut above = report.machine.ancestors(gpu.address);
        let open = above.find_map(|bridge| Some((bridge.address, window(bridge, is_prefetch)?)));
        let Some((bridge, window)) = open else {
            continue;
        };
        found.entry((bridge, !is_prefetch)).or_insert_with(|| {
            let needs = tree.needs_below(bridge, is_prefetch);
            let sum = total(needs.iter().map(|need| need.size));
            let needed = packed(&needs).size;
            let big = needs
                .iter()
                .filter(|need| need.alignment >= LEAST_BIG_BAR)
                .count();
            // An empty window may be firmware's, and the excerpt may lack the kernel's refusal.
            let mut placed = report
                .machine
                .devices
                .iter()
                .flat_map(Device::assigned_ranges);
            let is_used = placed.any(|range| window.overlaps(range));
            let is_misaligned = big > 1 && sum <= window.size() && is_used;
            Shortfall {
                gpu: gpu.address,
                bridge,
                is_prefetch,
                window,
                needed,
                is_misaligned,
            }
        });
    }
    found
        .into_values()
        .filter(|short| short.window.size() < short.needed)
        .collect()
}

fn window(device: &Device, is_prefetch: bool) -> Option<Range> {
    device.bridge.and_then(|bridge| {
        if is_prefetch {
            bridge.prefetch
        } else {
            bridge.memory
        }
    })
}

/// Packs BARs and windows as the kernel does: each at its alignment, the strictest first.
fn packed(needs: &[Requirement]) -> Requirement {
    let mut needs = needs.to_vec();
    needs.sort_by_key(|need| Reverse(need.alignment));
    let round = |size: u64, unit| size.checked_next_multiple_of(unit).unwrap_or(u64::MAX);
    let end = needs.iter().fold(0, |end, need| {
        round(end, need.alignment).saturating_add(need.size)
    });
    Requirement {
        size: round(end, MIB),
        alignment: needs.first().map_or(0, |need| need.alignment).max(MIB),
    }
}

impl Tree<'_> {
    fn needs_below(&self, bridge: PciAddress, is_prefetch: bool) -> Vec<Requirement> {
        let history = &self.report.facts.history;
        let refused = if is_prefetch {
            &history.refused_prefetch
        } else {
            &history.refused_memory
        };
        let mut needs = Vec::new();
        for &device in self.children.get(&Some(bridge)).into_iter().flatten() {
            let bars = device
                .bars
                .iter()
                .filter(|bar| bar.goes_high() == is_prefetch);
            let mut sizes: Vec<_> = bars.filter_map(|bar| bar.size).collect();
            // The board table may know what lspci leaves out.
            let gpu = self
                .lacking
                .iter()
                .find(|gpu| is_prefetch && gpu.address == device.address);
            sizes.extend(
                gpu.and_then(|gpu| gpu.big_bar)
                    .filter(|big| !sizes.contains(big)),
            );
            needs.extend(sizes.into_iter().map(|size| Requirement {
                size,
                alignment: size,
            }));
            if device.bridge.is_some() {
                let below = packed(&self.needs_below(device.address, is_prefetch));
                let asked = refused.get(&device.address).copied();
                let own = window(device, is_prefetch).map(Range::size).or(asked);
                // An empty port's reservation is not needed.
                if below.size > 0 {
                    needs.push(Requirement {
                        size: below.size.max(own.unwrap_or(0)),
                        ..below
                    });
                }
            }
        }
        needs
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bridge = self.bridge;
        let kind = if self.is_prefetch {
            "prefetchable"
        } else {
            "memory"
        };
        let size = Exact(self.window.size());
        let needed = Exact(self.needed);
        write!(
            f,
            "the {kind} window of bridge {bridge} has {size}, where {needed} is needed"
        )
    }
}

impl fmt::Display for Exact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 % GIB {
            rest if self.0 > GIB && (1..GIB / 8).contains(&rest) => {
                write!(f, "{} + {}", Size(self.0 - rest), Size(rest))
            }
            _ => Size(self.0).fmt(f),
        }
    }
}
