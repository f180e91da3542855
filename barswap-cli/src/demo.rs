//! `demo`: the daemon's lease engine, on a simulated rig inside this process.

use anyhow::{Context, Result, bail, ensure};
use barswap_core::config::Config;
use barswap_core::layout::Layout;
use barswap_core::lease::{Answer, Ask, Caller, Engine, Event, Kind, Wish};
use barswap_core::protocol::status::Status;
use barswap_core::protocol::{Grant, Window};
use barswap_core::routing::plan::Plan;
use barswap_core::schedule::Holder;
use barswap_core::seating::capacity::Capacity;
use barswap_core::seating::need::{Access, Want};
use barswap_core::sim::{BusExecutor, Rig, SparseMemory};
use barswap_core::size::Size;
use barswap_core::text::{counted, named};
use barswap_core::{CardIndex, ClientId, LeaseId};
use serde_json::json;

use crate::output::Output;
use crate::status::slot_map;

const PATTERN_BYTES: u64 = 4096;

pub fn run(output: Output) -> Result<()> {
    let mut rig = DemoRig::start()?;
    let layout = rig.engine.layout().clone();
    let cards: Vec<_> = layout.inventory().cards.iter().map(|card| card.index).collect();
    let mut memory = SparseMemory::default();

    for &card in &cards {
        let (grant, _) = rig.acquire(Want::Card(card))?;
        for (address, pattern) in grant.dies.iter().flat_map(patterns) {
            memory.write(&rig.executor.bus.bus, address, &pattern)?;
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
                memory.read(&rig.executor.bus.bus, address, &mut found)?;
                ensure!(found == pattern, "die {} gave back the wrong data", window.index);
            }
            verified += 1;
        }
        closing = rig.release(grant.lease)?;
    }

    let (card, _) = rig.acquire(Want::Card(CardIndex(3)))?;
    rig.acquire(Want::Count(1))?;
    let mut status = Status::of_engine(&rig.engine, Capacity::of(&layout), rig.executor.now);
    status.simulated = true;
    status.counters.config_writes = rig.executor.written.writes.len() as u64;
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
            writes = status.counters.config_writes,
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
    engine: Engine,
    executor: BusExecutor,
}

impl DemoRig {
    fn start() -> Result<Self> {
        let config = Config::default();
        let machine = Rig::load("k80x8".as_ref(), &config.board_table())?;
        let engine = Engine::new(Layout::new(machine, &config), LeaseId(1), Holder::default());
        Ok(Self { executor: BusExecutor::start(&engine)?, engine })
    }

    fn acquire(&mut self, want: Want) -> Result<(Grant, Plan)> {
        let ask = Ask::new(Wish::Dies(want, Access::Raw), Kind::Tied);
        match self.call(|caller| Event::Acquire(caller, ask))? {
            (Answer::Granted(id), plan) => {
                Ok((Grant::of(self.engine.layout(), self.engine.lease(id)), plan))
            }
            (other, _) => bail!("the engine answered {other:?}"),
        }
    }

    fn release(&mut self, id: LeaseId) -> Result<Plan> {
        Ok(self.call(|caller| Event::Release(caller, id))?.1)
    }

    /// The answer, and the writes that it took.
    fn call(&mut self, call: impl FnOnce(Caller) -> Event) -> Result<(Answer, Plan)> {
        let caller = Caller {
            client: ClientId(0),
            holder: Holder::default(),
            is_privileged: true,
            origin: None,
        };
        let (before, mut plan) = (self.executor.written.writes.len(), Plan::default());
        self.executor.settle(&mut self.engine, call(caller));
        plan.writes = self.executor.written.writes[before..].to_vec();
        Ok((self.executor.answers.pop_front().context("the engine gave no answer")?.1?, plan))
    }
}
