//! The invariant checker. It looks at registers alone, and never at the layout that chose them.
//!
//! 1. No address reaches two BARs, sibling windows do not overlap, and no open window covers RAM
//!    or another's range.
//! 2. Each die that a lease holds is routed.
//! 3. Unmanaged devices keep their registers and stay reachable.
//! 4. A write that resizes a BAR reaches that BAR's own die, while the BAR has no address.

use std::collections::{BTreeMap, BTreeSet};

pub use super::violation::Violation;
use barswap_protocol::{PciAddress, Range};

use crate::machine::{Device, Machine};
use crate::pci::{BarId, Header, Registers};
use crate::routing::bus::{Bus, BusError, Controls, Register, read_headers};
use crate::routing::decode::{Reach, reachable};

/// A bus that checks the rules after every write.
pub struct Checked<B> {
    /// The bus that the writes go to.
    pub bus: B,
    machine: Machine,
    managed: BTreeSet<PciAddress>,
    /// The BARs that must go on answering where the kernel put them.
    neighbours: Vec<(BarId, Range)>,
    /// The BARs that leases hold, and where. The caller keeps this up to date.
    pub leased: Vec<(BarId, Range)>,
    /// What was wrong before barswap's first write, and so is not its doing.
    inherited: Vec<Violation>,
}

impl<B: Bus> Checked<B> {
    /// Begins to check. `original` holds every function that may be written, as it was before the
    /// first write.
    ///
    /// # Errors
    /// If the registers cannot be read.
    pub fn new(bus: B, machine: Machine, original: &Registers) -> Result<Self, BusError> {
        let managed: BTreeSet<_> = original.keys().copied().collect();
        let neighbours = (machine.devices.iter())
            .filter(|device| !machine.may_move(device, |other| managed.contains(&other)))
            .flat_map(Device::named_bars)
            .filter_map(|(id, bar)| Some((id, bar.assigned_range()?)))
            .collect();
        let leased = Vec::new();
        let inherited = Vec::new();
        let mut checked = Self {
            bus,
            machine,
            managed,
            neighbours,
            leased,
            inherited,
        };
        let mut found = checked.registers()?;
        found.extend(original);
        checked.inherited = checked.violations(&found);
        Ok(checked)
    }

    /// Returns the rules that were already broken in the original registers.
    pub fn inherited(&self) -> &[Violation] {
        &self.inherited
    }

    /// Sets the BARs that leases hold, and checks them if any is new.
    ///
    /// # Errors
    /// As [`Checked::check`].
    pub fn promise(&mut self, leased: Vec<(BarId, Range)>) -> Result<(), BusError> {
        let has_new = leased.iter().any(|bar| !self.leased.contains(bar));
        self.leased = leased;
        if has_new { self.check() } else { Ok(()) }
    }

    /// Fails with the first rule that the registers break now.
    pub fn check(&mut self) -> Result<(), BusError> {
        let registers = self.registers()?;
        let new = self
            .violations(&registers)
            .into_iter()
            .find(|v| !self.inherited.contains(v));
        new.map_or(Ok(()), |violation| Err(violation.into()))
    }

    fn registers(&mut self) -> Result<Registers, BusError> {
        let devices = self.machine.devices.iter().map(|device| device.address);
        let mut registers = read_headers(&mut self.bus, devices)?;
        registers.retain(|_, header| *header != Header::ABSENT);
        Ok(registers)
    }

    fn violations(&self, registers: &Registers) -> Vec<Violation> {
        let mut reaches = reachable(&self.machine, registers);
        reaches.sort_by_key(|reach| reach.addresses);
        let mut found = Vec::new();
        for (position, a) in reaches.iter().enumerate() {
            let overlaps = |b: &Reach| Some((b.bar, a.addresses.intersection(b.addresses)?));
            for (second, addresses) in reaches[position + 1..].iter().map_while(overlaps) {
                found.push(Violation::TwoDevices {
                    addresses,
                    first: a.bar,
                    second,
                });
            }
        }
        self.check_windows(registers, &mut found);

        let is_lost = |&&(bar, window): &&(BarId, Range)| {
            registers.contains_key(&bar.device)
                && !reaches.contains(&Reach {
                    bar,
                    addresses: window,
                    bar_start: window.start(),
                })
        };
        for &(bar, window) in self.leased.iter().filter(is_lost) {
            found.push(Violation::NotRouted { bar, window });
        }
        // A function that was found switched off owns its ranges, but never answered there.
        let was_on = |bar: BarId| self.machine.device(bar.device).is_some_and(|d| d.decodes);
        for &(bar, window) in self.neighbours.iter().filter(|n| was_on(n.0) && is_lost(n)) {
            found.push(Violation::NeighbourLost { bar, window });
        }
        found
    }

    fn check_windows(&self, registers: &Registers, found: &mut Vec<Violation>) {
        let machine = &self.machine;
        let mut on_bus: BTreeMap<_, Vec<(PciAddress, Range)>> = BTreeMap::new();
        // A reset leaves a bridge's windows at address 0, and it forwards nothing until it decodes.
        for (&bridge, header) in registers
            .iter()
            .filter(|(_, header)| header.is_bridge() && header.decodes())
        {
            let siblings = on_bus
                .entry(machine.device(bridge).map(|d| d.parent))
                .or_default();
            for window in header.open_windows() {
                for &(first, other) in siblings.iter() {
                    found.extend(window.intersection(other).map(|addresses| {
                        Violation::SiblingsOverlap {
                            addresses,
                            first,
                            second: bridge,
                        }
                    }));
                }
                siblings.push((bridge, window));

                let mut covers = |range: Range, owner: String| {
                    found.push(Violation::Covers {
                        bridge,
                        window,
                        range,
                        owner,
                    });
                };
                for (ranges, owner) in [(&machine.ram, "RAM"), (&machine.reserved, "reserved")] {
                    for &range in ranges.iter().filter(|range| range.overlaps(window)) {
                        covers(range, owner.to_owned());
                    }
                }
                for &(bar, range) in &self.neighbours {
                    if range.overlaps(window) && !machine.is_below(bar.device, bridge) {
                        covers(range, bar.to_string());
                    }
                }
            }
        }
    }
}

impl<B: Bus> Bus for Checked<B> {
    fn header(&mut self, device: PciAddress) -> Result<Header, BusError> {
        self.bus.header(device)
    }

    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError> {
        if !self.managed.contains(&device) {
            return Err(Violation::NeighbourWritten(device).into());
        }
        self.bus.write(device, offset, value)?;
        self.check()
    }
}

impl<B: Controls> Controls for Checked<B> {
    fn read_register(&mut self, device: PciAddress, register: Register) -> Result<u32, BusError> {
        self.bus.read_register(device, register)
    }

    fn write_register(
        &mut self,
        bar: BarId,
        register: Register,
        value: u32,
    ) -> Result<(), BusError> {
        let device = bar.device;
        if !self.managed.contains(&device) {
            return Err(Violation::NeighbourWritten(device).into());
        }
        if let Register::Memory(address) = register {
            let registers = self.registers()?;
            let mut reaches = reachable(&self.machine, &registers);
            reaches.retain(|reach| reach.addresses.has(address));
            if !matches!(reaches[..], [only] if only.bar == BarId { device, index: 0 }) {
                return Err(Violation::StrayWrite { device, address }.into());
            }
        }
        let header = self.bus.header(device)?;
        let has_address =
            (1..self.machine.address_limit()).contains(&header.bar_address(bar.index));
        if header.decodes() && (has_address || matches!(register, Register::Extended(_))) {
            return Err(Violation::ResizedLive(bar).into());
        }
        self.bus.write_register(bar, register, value)?;
        self.check()
    }

    fn note_size(&mut self, bar: BarId, size: u64) {
        self.machine.set_bar_size(bar, size);
    }
}
