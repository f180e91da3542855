//! Noticing that a shrunk BAR has grown, as after a reset, and shrinking it again.
//!
//! Such a die answers at the wrong offsets with no error, so it is switched off at once. Its
//! registers are its driver's while it has one, so it stays off until that is unbound.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use barswap_core::lease::Engine;
use barswap_core::pci::Header;
use barswap_core::routing;
use barswap_core::routing::bus::{Bus, BusError, set_decoding};
use barswap_core::shrink::Control;
use barswap_protocol::{DieIndex, PciAddress};
use log::{error, info, warn};

use super::Hardware;

const BOUND: &str = "its BAR has grown, as after a reset, so it is switched off until its driver \
                     has let go. End what uses it, and restart barswapd if it is resident";

/// How closely a size is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    AtHeaders,
    /// The straps are read too. That reads from BAR0, so the bridges must be known to be right.
    AtStraps,
}

impl Hardware {
    /// Fails if one of these dies is routed and has grown, and cannot be shrunk again.
    pub fn check_sizes(
        &mut self,
        engine: &Engine,
        dies: impl Iterator<Item = DieIndex>,
        look: Look,
    ) -> Result<()> {
        let layout = engine.layout();
        let seating = engine.seating();
        for die in dies.filter(|&die| layout.is_shrunk(die)) {
            let Some(control) = self.control_of(engine, die) else {
                continue;
            };
            let device = control.bar.device;
            if self.grown.contains_key(&device) || self.has_grown(engine, die, &control, look)? {
                self.repair(engine)?;
            }
            let is_wanted = layout.is_resident(die) || seating.routed_seat(die).is_some();
            if is_wanted && let Some(problem) = self.grown.get(&device) {
                bail!("die {die} is unavailable: {problem}");
            }
        }
        Ok(())
    }

    pub(super) fn switch_off_grown(&mut self, engine: &Engine, look: Look) -> Result<()> {
        for (die, control) in self.shrunk_dies(engine) {
            let device = control.bar.device;
            if !self.grown.contains_key(&device) && self.has_grown(engine, die, &control, look)? {
                warn!(
                    "the BAR of die {die} ({device}) may have grown, as after a reset; see `dmesg`"
                );
                self.grown.insert(device, BOUND.to_owned());
                self.release_promises(|die| die == device);
            }
        }
        // Several may have been reset together, and a driver may have switched one on again.
        for device in Vec::from_iter(self.grown.keys().copied()) {
            if self.header(device)? != Header::ABSENT {
                set_decoding(self, device, false)?;
            }
        }
        Ok(())
    }

    /// Shrinks each die that is switched off and has no driver. Returns whether one now needs its
    /// addresses.
    pub(super) fn shrink_again(&mut self, engine: &Engine) -> Result<bool> {
        let layout = engine.layout();
        let seating = engine.seating();
        let mut has_shrunk = false;
        for (die, control) in self.shrunk_dies(engine) {
            let device = control.bar.device;
            if !self.grown.contains_key(&device)
                || self.may_have_driver(engine, device)
                || self.header(device)? == Header::ABSENT
            {
                continue;
            }
            self.carry_out(|bus| routing::plan_registers(bus, layout, seating, die))?;
            match control.shrink(self) {
                Ok(()) => {
                    info!("shrank the BAR of die {die} again");
                    self.grown.remove(&device);
                    has_shrunk = true;
                }
                Err(cause) => {
                    let problem =
                        format!("its BAR has grown, and will not shrink again: {cause}. Reboot");
                    error!("die {die} is switched off: {problem}");
                    self.grown.insert(device, problem);
                    set_decoding(self, device, false)?;
                }
            }
        }
        Ok(has_shrunk)
    }

    /// A die that does not answer at all is left to the plans, which say that it has gone.
    fn has_grown(
        &mut self,
        engine: &Engine,
        die: DieIndex,
        control: &Control,
        look: Look,
    ) -> Result<bool, BusError> {
        let device = control.bar.device;
        let Some(seat) = engine.seating().place(engine.layout(), die) else {
            return Ok(false);
        };
        let may_read_strap = look == Look::AtStraps && !self.may_have_driver(engine, device);
        Ok(self.header(device)? != Header::ABSENT
            && !control.holds(self, seat.slots.start(), may_read_strap)?)
    }

    fn may_have_driver(&self, engine: &Engine, device: PciAddress) -> bool {
        self.host.driver(device).is_some() || self.settings.locked(engine).contains(&device)
    }

    fn shrunk_dies(&self, engine: &Engine) -> Vec<(DieIndex, Control)> {
        let dies = engine.layout().managed_dies().map(|die| die.index);
        dies.filter_map(|die| Some((die, self.control_of(engine, die)?)))
            .collect()
    }

    /// Returns a shrunk die's control, unless the die can never be used and so is off anyway.
    fn control_of(&self, engine: &Engine, die: DieIndex) -> Option<Control> {
        let layout = engine.layout();
        let functions = &layout.inventory().die(die).functions;
        let control = self
            .controls
            .iter()
            .find(|control| functions.contains(&control.bar.device))?;
        layout.hindrance(die).is_none().then(|| control.clone())
    }
}

/// A bus on which some functions seem not to be there, so that a plan leaves them alone.
pub struct Without<'a> {
    pub bus: &'a mut dyn Bus,
    pub hidden: BTreeSet<PciAddress>,
}

impl Bus for Without<'_> {
    fn header(&mut self, device: PciAddress) -> Result<Header, BusError> {
        if self.hidden.contains(&device) {
            Ok(Header::ABSENT)
        } else {
            self.bus.header(device)
        }
    }

    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError> {
        self.bus.write(device, offset, value)
    }
}
