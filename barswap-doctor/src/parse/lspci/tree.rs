//! `lspci -t`. Its `+-` and `\-` marks give the nesting, so indentation is not needed.
//!
//! ```text
//! -[0000:00]-+-00.0  Intel Corporation Device 0150
//!            \-01.0-[01-04]----00.0-[02-04]--+-08.0-[03]----00.0
//!                                            \-10.0-[04]----00.0
//! ```

use std::collections::BTreeSet;

use barswap_core::machine::lines::fields::{bus, hex};
use barswap_core::pci::RootBus;
use barswap_protocol::PciAddress;

use super::heading::product;
use crate::parse::function::Functions;

/// The longest drawing that is read, which is the size of lspci's own line buffer.
const MAX_DRAWING_BYTES: usize = 1024;

#[derive(Default)]
pub struct Tree {
    pub functions: Functions,
    pub root_buses: BTreeSet<RootBus>,
    /// The buses that have more functions to come, innermost last.
    open: Vec<RootBus>,
}

impl Tree {
    pub fn take(&mut self, line: &str) -> bool {
        let line = line.trim_start_matches(['|', ' ']);
        if !["-[", "-+-[", "+-", "\\-"]
            .iter()
            .any(|start| line.starts_with(start))
        {
            return false;
        }
        let (drawing, description) = line.split_once(' ').unwrap_or((line, ""));
        if drawing.len() <= MAX_DRAWING_BYTES
            && let Some(address) = self.follow(drawing)
            && !description.is_empty()
        {
            self.functions
                .entry(address)
                .or_default()
                .fill_from(product(description));
        }
        true
    }

    /// Notes the buses and functions in a drawing, and returns the last function.
    fn follow(&mut self, mut drawing: &str) -> Option<PciAddress> {
        // A function lies on the bus that this line has just named, if there is one.
        let mut entered: Option<RootBus> = None;
        let mut last: Option<PciAddress> = None;
        loop {
            let rest = drawing.trim_start_matches(['-', '+', '\\']);
            let marks = &drawing[..drawing.len() - rest.len()];
            if rest.is_empty() {
                return last;
            }
            if let Some(rest) = rest.strip_prefix('[') {
                let (buses, rest) = rest.split_once(']')?;
                entered = Some(self.enter(buses.split('-').next()?, last)?);
                drawing = rest;
                continue;
            }
            let (slot, rest) = rest.split_at_checked("00.0".len())?;
            let (device, function) = slot.split_once('.')?;
            let device = hex(device).filter(|&device| device < 32)?;
            let function = hex(function).filter(|&function| function < 8)?;
            let RootBus { domain, bus } = match entered.take() {
                Some(bus) => {
                    if marks.contains('+') {
                        self.open.push(bus);
                    }
                    bus
                }
                None if marks.contains('\\') => self.open.pop()?,
                None => *self.open.last()?,
            };
            let address = PciAddress {
                domain,
                bus,
                device,
                function,
            };
            self.functions.entry(address).or_default();
            last = Some(address);
            drawing = rest;
        }
    }

    /// Notes the bus below `bridge`, or a root bus.
    fn enter(&mut self, number: &str, bridge: Option<PciAddress>) -> Option<RootBus> {
        let Some(bridge) = bridge else {
            let root = bus(number)?;
            self.open.clear();
            self.root_buses.insert(root);
            return Some(root);
        };
        let bus = hex(number.rsplit(':').next()?)?;
        self.functions.entry(bridge).or_default().secondary_bus = Some(bus);
        Some(RootBus {
            domain: bridge.domain,
            bus,
        })
    }
}
