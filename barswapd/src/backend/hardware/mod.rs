//! The one path that config writes take: counted, logged and, on request, checked.

mod drift;
mod growth;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::Result;
use barswap_core::layout::Seat;
use barswap_core::lease::Engine;
use barswap_core::pci::{BarId, Header, PrefetchWindow};
use barswap_core::routing;
use barswap_core::routing::bus::{Bus, BusError, Controls, Register};
use barswap_core::routing::cache::PlanCache;
use barswap_core::routing::check::Checked;
use barswap_core::routing::plan::{Plan, PlanError};
use barswap_core::shrink::Control;
use barswap_protocol::PciAddress;
use log::{debug, error};
use nix::errno::Errno;
use nix::sys::signal::{Signal, raise};

pub(super) use self::drift::Drift;
pub(super) use self::growth::Look;
use self::growth::Without;
use crate::backend::host::{ConfigSpace, Host};
use crate::backend::settings::Settings;
use crate::journal::Found;
use crate::linux::notices::Notices;
use crate::options::FaultOptions;

/// The exit status when `--check-writes` finds a rule broken: EX_SOFTWARE.
const BROKEN_RULE: i32 = 70;

pub struct Hardware {
    pub host: Rc<dyn Host>,
    /// What others do to the hardware. There is none on the simulator, nor until the hardware has
    /// been taken over.
    pub notices: Option<Notices>,
    pub settings: Settings,
    /// The controls of the shrunk dies.
    pub(super) controls: Vec<Control>,
    /// The shrunk dies that are switched off because their BAR has grown, and what to do about
    /// each.
    pub grown: BTreeMap<PciAddress, String>,
    space: ConfigSpace,
    checker: Option<Checked<ConfigSpace>>,
    faults: FaultOptions,
    pub(super) writes: u64,
    pub(super) drift: Drift,
    pub(super) repairs: u64,
    plans: PlanCache,
}

impl Hardware {
    pub fn new(host: Rc<dyn Host>, settings: Settings, faults: FaultOptions) -> Self {
        Self {
            space: ConfigSpace::new(host.clone()),
            host,
            notices: None,
            settings,
            controls: Vec::new(),
            grown: BTreeMap::new(),
            checker: None,
            faults,
            writes: 0,
            drift: Drift::default(),
            repairs: 0,
            plans: PlanCache::default(),
        }
    }

    /// Tells the checker what the writes from now on start from.
    pub fn start_from(&mut self, found: &Found) -> Result<(), BusError> {
        self.plans = PlanCache::default();
        self.drift = Drift::watching(&found.registers);
        self.space.hide_gates_of(found.page_table.as_ref());
        if self.faults.check_writes && super::of(found).writes_registers() {
            let space = self.space.clone();
            self.checker = Some(Checked::new(
                space,
                found.machine.clone(),
                &found.registers,
            )?);
        }
        self.controls.clone_from(&found.shrinking.controls);
        self.grown.clear();
        for control in &found.shrinking.controls {
            self.note_size(control.bar, control.size);
        }
        Ok(())
    }

    /// Tells the checker which dies must be routed now, and stay so until further notice.
    pub fn promise(&mut self, engine: &Engine) {
        if let Some(checker) = &mut self.checker {
            let mut leased = engine.promised();
            leased.retain(|(bar, _)| !self.grown.contains_key(&bar.device));
            stop_if_broken(checker.promise(leased));
        }
    }

    /// Tells the checker that some dies need no longer answer.
    pub(super) fn release_promises(&mut self, is_released: impl Fn(PciAddress) -> bool) {
        if let Some(checker) = &mut self.checker {
            checker.leased.retain(|(bar, _)| !is_released(bar.device));
        }
    }

    /// Routes or parks `seats`, as the engine has them. If a bridge has been changed behind
    /// barswap's back, others may have been too, so every register is put right first.
    pub fn change(&mut self, engine: &Engine, seats: &[Seat]) -> Result<()> {
        let layout = engine.layout();
        let seating = engine.seating();
        // A function that has fallen asleep would take the writes, and undo them when it wakes.
        if self
            .notices
            .as_mut()
            .is_some_and(Notices::has_written_attribute)
            || self.settings.is_due()
        {
            self.hold_again(engine);
        }
        let dies = || seats.iter().map(|seat| seat.die);
        self.check_sizes(engine, dies(), Look::AtHeaders)?;
        let mut plans = std::mem::take(&mut self.plans);
        let plan = plans.plan_change(self, layout, seating, seats);
        self.plans = plans;
        if self.drift.take_drift() {
            let counted = self.repairs + 1;
            let repaired = self.repair(engine);
            self.repairs = counted;
            repaired?;
            self.carry_out(|bus| routing::plan_change(bus, layout, seating, seats))?;
        } else {
            self.carry_out(|_| plan)?;
        }
        self.check_sizes(engine, dies(), Look::AtStraps)
    }

    /// Wakes every managed function, makes its registers follow the engine, and shrinks again each
    /// BAR that has grown.
    pub fn repair(&mut self, engine: &Engine) -> Result<()> {
        self.hold_again(engine);
        let mut repair = || {
            self.switch_off_grown(engine, Look::AtHeaders)?;
            self.follow(engine)?;
            self.switch_off_grown(engine, Look::AtStraps)?;
            if self.shrink_again(engine)? {
                self.follow(engine)
            } else {
                Ok(())
            }
        };
        let repaired = repair();
        self.repairs += u64::from(self.drift.take_drift());
        repaired
    }

    /// Gives the engine's registers to every managed function that is not switched off.
    fn follow(&mut self, engine: &Engine) -> Result<()> {
        let layout = engine.layout();
        let seating = engine.seating();
        let hidden: BTreeSet<_> = self.grown.keys().copied().collect();
        Ok(self.carry_out(|bus| routing::plan_all(&mut Without { bus, hidden }, layout, seating))?)
    }

    fn hold_again(&mut self, engine: &Engine) {
        self.settings
            .hold_again(&*self.host, engine)
            .unwrap_or_else(|error| error!("{error:#}"));
    }

    /// Makes a plan from the registers as they are, and carries it out.
    pub fn carry_out(
        &mut self,
        make_plan: impl FnOnce(&mut dyn Bus) -> Result<Plan, PlanError>,
    ) -> Result<(), PlanError> {
        Ok(make_plan(self)?.apply(self)?)
    }

    /// Counts a write, and applies any fault that a test has asked for.
    fn count_write(
        &mut self,
        device: PciAddress,
        write: impl FnOnce(&mut dyn Controls) -> Result<(), BusError>,
    ) -> Result<(), BusError> {
        self.writes += 1;
        if let Some(latency) = self.faults.write_latency {
            std::thread::sleep(latency);
        }
        let FaultOptions {
            fail_write,
            fail_writes_from,
            ..
        } = self.faults;
        if fail_write == Some(self.writes) || fail_writes_from.is_some_and(|n| n <= self.writes) {
            return Err(BusError::Io {
                device,
                error: Errno::EIO.into(),
            });
        }
        if self.faults.drop_write != Some(self.writes) {
            match &mut self.checker {
                Some(checker) => match write(checker) {
                    broken @ Err(BusError::Unsafe(_)) => stop_if_broken(broken),
                    other => other?,
                },
                None => write(&mut self.space)?,
            }
        }
        if self.faults.kill_after_writes == Some(self.writes) {
            raise(Signal::SIGKILL).map_err(|errno| BusError::Io {
                device,
                error: errno.into(),
            })?;
        }
        Ok(())
    }
}

fn stop_if_broken(result: Result<(), BusError>) {
    if let Err(broken @ BusError::Unsafe(_)) = result {
        // Anything more that the daemon did, a rollback included, would hide the evidence.
        error!("{broken}");
        std::process::exit(BROKEN_RULE);
    }
}

impl Bus for Hardware {
    fn header(&mut self, device: PciAddress) -> Result<Header, BusError> {
        let header = self.space.header(device)?;
        self.drift.see(device, &header);
        Ok(header)
    }

    fn read(&mut self, device: PciAddress, offset: u8) -> Result<u32, BusError> {
        let value = self.space.read(device, offset)?;
        self.drift.read_back(device, offset, value);
        Ok(value)
    }

    fn prefetch_window(&mut self, bridge: PciAddress) -> Result<PrefetchWindow, BusError> {
        let window = self.space.prefetch_window(bridge)?;
        if self.drift.expects_other_than(bridge, window) {
            self.header(bridge)?;
        }
        Ok(window)
    }

    fn write(&mut self, device: PciAddress, offset: u8, value: u32) -> Result<(), BusError> {
        self.count_write(device, |bus| bus.write(device, offset, value))
    }
}

impl Controls for Hardware {
    fn read_register(&mut self, device: PciAddress, register: Register) -> Result<u32, BusError> {
        self.space.read_register(device, register)
    }

    fn write_register(
        &mut self,
        bar: BarId,
        register: Register,
        value: u32,
    ) -> Result<(), BusError> {
        debug!(
            "{} {register:x?}={value:08x}  the size of BAR{}",
            bar.device, bar.index
        );
        self.count_write(bar.device, |bus| bus.write_register(bar, register, value))
    }

    fn note_size(&mut self, bar: BarId, size: u64) {
        if let Some(checker) = &mut self.checker {
            checker.note_size(bar, size);
        }
    }
}
