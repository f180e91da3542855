//! `demo`: the daemon's scheduler and routing, on a simulated rig inside this process.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::config::Config;
use barswap_core::layout::{Layout, Seat};
use barswap_core::protocol::status::{Counters, Status};
use barswap_core::protocol::{Grant, Window};
use barswap_core::routing::bus::read_headers;
use barswap_core::routing::check::Checked;
use barswap_core::routing::plan::Plan;
use barswap_core::schedule::{Action, Holder, Request, Scheduler};
use barswap_core::seating::capacity::Capacity;
use barswap_core::seating::need::Want;
use barswap_core::sim::{Fabric, Rig, SparseMemory};
use barswap_core::size::Size;
use barswap_core::text::{counted, named};
use barswap_core::{CardIndex, ClientId, LeaseId, routing};
use serde_json::json;

use crate::output::Output;
use crate::status::slot_map;

const PATTERN_BYTES: u64 = 4096;

pub fn run(output: Output) -> Result<()> {
    let mut rig = DemoRig::start()?;
    let layout = rig.scheduler.layout().clone();
    let cards: Vec<_> = layout.inventory().cards.iter().map(|card| card.index).collect();
    let mut memory = SparseMemory::default();

    for &card in &cards {
        let (grant, _) = rig.acquire(Want::Card(card))?;
        for (address, pattern) in grant.dies.iter().flat_map(patterns) {
            memory.write(&rig.bus.bus, address, &pattern)?;
        }
        rig.release(grant.lease)?;
    }

    let mut verified = 0;
    let mut swap = Plan::default();
    let mut closing = Plan::default();
    for &card in &cards {
        let (grant, opening) = rig.acquire(Want::Card(card))?;
        swap.writes = [closing.writes, opening.writes].concat();
        for window in &grant.dies {
            for (address, pattern) in patterns(window) {
                let mut found = vec![0; pattern.len()];
                memory.read(&rig.bus.bus, address, &mut found)?;
                ensure!(found == pattern, "die {} gave back the wrong data", window.index);
            }
            verified += 1;
        }
        closing = rig.release(grant.lease)?;
    }

    let (card, _) = rig.acquire(Want::Card(CardIndex(3)))?;
    rig.acquire(Want::Count(1))?;
    let mut status =
        Status::of(&rig.scheduler, Capacity::of(&layout), rig.counters, Duration::ZERO);
    status.simulated = true;
    let mut result = json!(status);
    result["verified_dies"] = verified.into();
    result["writes_per_card_swap"] = swap.writes.len().into();
    output.print(&result, || {
        let (dies, machine) = (layout.inventory().dies.len(), layout.machine());
        format!(
            "This is a simulation: no hardware is touched.\n\
             {count} {name} cards have {dies} BARs of {size}. A {bits}-bit CPU has room for {slots}.\n\n\
             Wrote different data to both ends of all {dies} dies, one card at a time.\n\
             Swapped each card in again and read it back: {verified} of {dies} dies intact.\n\
             Checked the safety rules after each of the {writes} config writes.\n\n\
             Swapping one card for another takes {per_swap}:\n{swap}\n\
             Now card 3 ({pair}) is leased, and one more die beside it:\n{map}",
            count = cards.len(),
            name = layout.inventory().cards[0].name,
            size = Size(card.dies[0].size),
            bits = machine.address_bits,
            slots = layout.slots().len(),
            writes = rig.counters.config_writes,
            per_swap = counted(swap.writes.len(), "config write"),
            pair = named("die", card.dies.iter().map(|die| die.index)),
            map = slot_map(&status),
        )
    })
}

/// Data for each end of a window that no other die or end has, with its CPU address.
fn patterns(window: &Window) -> [(u64, Vec<u8>); 2] {
    [0, window.size - PATTERN_BYTES].map(|offset| {
        let text = format!("die {} at offset {offset:#x}; ", window.index);
        let bytes = text.bytes().cycle().zip(0..PATTERN_BYTES).map(|(byte, _)| byte);
        (window.base + offset, bytes.collect())
    })
}

struct DemoRig {
    bus: Checked<Fabric>,
    scheduler: Scheduler,
    counters: Counters,
}

impl DemoRig {
    fn start() -> Result<Self> {
        let config = Config::default();
        let machine = Rig::load("k80x8".as_ref(), &config.board_table())?;
        let layout = Layout::new(machine.clone(), &config);
        let mut fabric = Fabric::new(machine.clone());
        let original = read_headers(&mut fabric, layout.managed())?;
        let mut bus = Checked::new(fabric, machine, &original)?;
        let scheduler = Scheduler::new(layout, LeaseId(1));
        let plan = routing::plan_all(&mut bus, scheduler.layout(), scheduler.seating())?;
        let mut rig = Self { bus, scheduler, counters: Counters::default() };
        rig.apply(&plan)?;
        Ok(rig)
    }

    fn acquire(&mut self, want: Want) -> Result<(Grant, Plan)> {
        let request = Request::new(ClientId(0), Holder::default(), want);
        self.scheduler.request(request, Duration::ZERO)?;
        let lease = match self.scheduler.next_action(Duration::ZERO) {
            Some(Action::Grant(_, id)) => self.scheduler.lease(id).context("no lease")?.clone(),
            other => bail!("the scheduler answered {other:?}"),
        };
        let plan = self.change(&lease.seats)?;
        let layout = self.scheduler.layout();
        self.bus.leased.extend(lease.seats.iter().filter_map(|seat| layout.window(seat)));
        self.bus.check()?;
        self.counters.swaps += 1;
        Ok((Grant::of(layout, &lease), plan))
    }

    fn release(&mut self, id: LeaseId) -> Result<Plan> {
        let lease = self.scheduler.end(id).context("no such lease")?;
        let (layout, routed) = (self.scheduler.layout(), self.scheduler.seating().routed());
        self.bus.leased = routed.iter().filter_map(|seat| layout.window(seat)).collect();
        self.change(&lease.seats)
    }

    fn change(&mut self, seats: &[Seat]) -> Result<Plan> {
        let (layout, seating) = (self.scheduler.layout(), self.scheduler.seating());
        let plan = routing::plan_change(&mut self.bus, layout, seating, seats)?;
        self.apply(&plan)?;
        Ok(plan)
    }

    fn apply(&mut self, plan: &Plan) -> Result<()> {
        self.counters.config_writes += plan.writes.len() as u64;
        Ok(plan.apply(&mut self.bus)?)
    }
}
