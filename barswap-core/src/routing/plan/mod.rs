//! The ordered writes that take the registers from one safe state to another.
//!
//! ```text
//! 1. narrow   each window shrinks to what both states share, root first
//! 2. move     BARs take their new addresses, unseen by the CPU
//! 3. widen    each window grows to its new range, leaf first
//! ```
//!
//! Throughout step 1 every window lies within its old range, and throughout step 3 within its new
//! one. Siblings that are apart in both states therefore stay apart after every write, and a plan
//! that is cut short leaves a state from which a new plan can start.

mod window;

use std::collections::BTreeMap;
use std::fmt;

pub use super::write::{Effect, Write};

use barswap_protocol::{PciAddress, Range};

use crate::machine::Machine;
use crate::pci::{Header, MemoryWindow, PrefetchWindow, Registers, reg};
use crate::routing::bus::{Bus, BusError, write_verified};

/// Why no plan could be made or carried out.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum PlanError {
    #[error(transparent)]
    Bus(#[from] BusError),
    #[error(
        "{0} no longer answers: it was removed, reset or has fallen off the bus; see `dmesg`, \
         and check the card's power and riser"
    )]
    Gone(PciAddress),
    #[error("bridge {bridge} now forwards {window}, which barswap needs; restart barswapd")]
    SpaceTaken { bridge: PciAddress, window: Range },
    #[error("no order of writes moves the window of {0} without cutting off a device in use")]
    NoSafeOrder(PciAddress),
}

/// Config writes in a safe order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The writes, first to last.
    pub writes: Vec<Write>,
}

/// Where a window may be on its way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Steps {
    /// It stays within its old range or its new one.
    Within,
    /// It may also lie where nothing is, which takes the registers of the bridges beside it to
    /// know.
    AlsoOutside,
}

impl Plan {
    /// Plans the way from `from` to `to`, which holds the functions that may be written.
    /// Each range in `reachable` that reaches its function now does so throughout.
    ///
    /// # Errors
    /// If a window cannot be moved safely.
    pub fn between(
        machine: &Machine,
        from: &Registers,
        to: &Registers,
        reachable: &[(PciAddress, Range)],
    ) -> Result<Self, PlanError> {
        Self::search(machine, from, to, reachable, Steps::AlsoOutside)
    }

    pub(crate) fn search(
        machine: &Machine,
        from: &Registers,
        to: &Registers,
        reachable: &[(PciAddress, Range)],
        steps: Steps,
    ) -> Result<Self, PlanError> {
        let mut changed: Vec<_> = (to.iter().map(|(&device, &target)| (device, target)))
            .filter(|(device, target)| from.get(device).is_some_and(|now| now != target))
            .collect();
        changed.sort_by_cached_key(|&(device, _)| machine.ancestors(device).count());
        let bridges = || changed.iter().filter(|(_, target)| target.is_bridge());

        let mut planner = Planner {
            machine,
            reachable,
            steps,
            now: from.clone(),
            plan: Self::default(),
        };
        for (bridge, target) in bridges() {
            planner.narrow(*bridge, target)?;
        }
        planner.move_bars(&changed);
        for (bridge, target) in bridges().rev() {
            planner.widen(*bridge, target)?;
        }
        Ok(planner.plan)
    }

    /// Makes each write in turn, and reads it back.
    ///
    /// # Errors
    /// At the first write that fails. Those before it stand.
    pub fn apply(&self, bus: &mut dyn Bus) -> Result<(), BusError> {
        self.writes.iter().try_for_each(|write| {
            log::debug!("{write}");
            write_verified(bus, write.device, write.offset, write.value)
        })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.writes
            .iter()
            .try_for_each(|write| writeln!(f, "  {write}"))
    }
}

struct Planner<'a> {
    machine: &'a Machine,
    reachable: &'a [(PciAddress, Range)],
    steps: Steps,
    /// The registers after the writes planned so far.
    now: Registers,
    plan: Plan,
}

impl Planner<'_> {
    /// Plans a write for each register that `change` alters, lowest offset first.
    fn edit(&mut self, device: PciAddress, change: impl FnOnce(&mut Header)) {
        let Some(header) = self.now.get_mut(&device) else {
            return;
        };
        let mut wanted = *header;
        change(&mut wanted);
        for offset in (0..64).step_by(4) {
            if header.get(offset) != wanted.get(offset) {
                header.set(offset, wanted.get(offset));
                self.plan
                    .writes
                    .push(Write::leading_to(device, offset, header));
            }
        }
    }

    fn narrow(&mut self, bridge: PciAddress, target: &Header) -> Result<(), PlanError> {
        let now = self.now[&bridge];
        if let Some(old) = now.memory_window().range() {
            let common = target
                .memory_window()
                .range()
                .and_then(|new| new.intersection(old));
            self.edit(bridge, |header| {
                header.set_memory_window(MemoryWindow::new(common))
            });
        }
        let Some(old) = now.prefetch_window().range() else {
            return Ok(());
        };
        let target = target.prefetch_window();
        match target.range().and_then(|new| new.intersection(old)) {
            Some(common) => {
                let common = PrefetchWindow::open(common);
                self.move_window(bridge, common, Some(old), |window| window == common)
            }
            None => self.move_window(bridge, target, Some(old), |window| window.range().is_none()),
        }
    }

    fn widen(&mut self, bridge: PciAddress, target: &Header) -> Result<(), PlanError> {
        self.edit(bridge, |header| {
            header.set_memory_window(target.memory_window())
        });
        let target = target.prefetch_window();
        self.move_window(bridge, target, target.range(), |window| window == target)
    }

    /// Moves a prefetchable window towards `target` until it has `arrived`, staying in `bounds`.
    fn move_window(
        &mut self,
        bridge: PciAddress,
        target: PrefetchWindow,
        bounds: Option<Range>,
        arrived: impl Fn(PrefetchWindow) -> bool,
    ) -> Result<(), PlanError> {
        let from = self.now[&bridge].prefetch_window();
        let in_use = Range::hull(self.reachable.iter().filter_map(|&(device, range)| {
            let forwarded = from.range().is_some_and(|window| window.covers(range));
            let is_below = self.machine.is_below(device, bridge);
            (forwarded && is_below && self.reaches(bridge, range)).then_some(range)
        }));
        let find = |allowed: &dyn Fn(Range) -> bool| {
            window::shortest_path(from, target, &arrived, |step| match step.range() {
                None => in_use.is_none(),
                Some(window) => allowed(window) && in_use.is_none_or(|used| window.covers(used)),
            })
        };
        // A plan that was cut short can leave an edge where it must step outwards to get on.
        let steps = find(&|window| bounds.is_some_and(|bounds| bounds.covers(window)))
            .or_else(|| {
                find(&|window| {
                    self.steps == Steps::AlsoOutside && self.is_clear(bridge, window, bounds)
                })
            })
            .ok_or(PlanError::NoSafeOrder(bridge))?;
        for step in steps {
            self.edit(bridge, |header| header.set_prefetch_window(step));
        }
        Ok(())
    }

    /// A plan that was cut short can leave windows open behind a closed gate, where they serve
    /// nobody.
    fn reaches(&self, bridge: PciAddress, range: Range) -> bool {
        let mut above = self
            .machine
            .ancestors(bridge)
            .filter_map(|bridge| self.now.get(&bridge.address));
        above.all(|header| header.open_windows().any(|window| window.overlaps(range)))
    }

    /// Whether the part of `window` outside `bounds` belongs to nobody.
    fn is_clear(&self, bridge: PciAddress, window: Range, bounds: Option<Range>) -> bool {
        let machine = self.machine;
        let parent = machine.device(bridge).and_then(|device| device.parent);
        let mut taken = machine.reserved.clone();
        for device in machine
            .devices
            .iter()
            .filter(|d| !machine.is_below(d.address, bridge))
        {
            let header = self.now.get(&device.address);
            if device.parent == parent && device.address != bridge {
                match header {
                    Some(header) => taken.extend(header.prefetch_window().range()),
                    None => taken.extend(device.claims()),
                }
            }
            taken.extend(
                self.reachable
                    .iter()
                    .filter(|k| k.0 == device.address)
                    .map(|k| k.1),
            );
        }
        window.without(bounds).into_iter().all(|extra| {
            machine
                .high_space()
                .is_some_and(|space| space.covers(extra))
                && !taken.iter().any(|range| range.overlaps(extra))
        })
    }

    fn move_bars(&mut self, changed: &[(PciAddress, Header)]) {
        let bars = |header: &Header| (0..if header.is_bridge() { 2 } else { 6 }).map(reg::bar);
        let bus_of = |device| self.machine.device(device).and_then(|device| device.parent);
        let moves = |device: PciAddress, target: &Header| {
            bars(target)
                .filter(|&bar| self.now[&device].get(bar) != target.get(bar))
                .count()
        };
        let mut moves_on_bus = BTreeMap::new();
        for (device, target) in changed {
            *moves_on_bus.entry(bus_of(*device)).or_insert(0) += moves(*device, target);
        }
        // A lone write is atomic. Between several, a BAR may lie on top of another on its bus.
        let silenced: Vec<_> = (changed.iter())
            .filter(|(device, target)| {
                !target.decodes()
                    || moves(*device, target) > 0 && moves_on_bus[&bus_of(*device)] > 1
            })
            .collect();
        for (device, _) in silenced {
            self.edit(*device, |header| header.set_decodes(false));
        }
        for (device, target) in changed {
            self.edit(*device, |now| {
                bars(target).for_each(|bar| now.set(bar, target.get(bar)))
            });
        }
        for (device, target) in changed {
            self.edit(*device, |header| header.set_decodes(target.decodes()));
        }
    }
}
