//! The daemon's lease engine, swapping every die of a simulated rig through its slots.

use anyhow::{Context, Result, bail};
use barswap_core::config::Config;
use barswap_core::layout::Layout;
use barswap_core::lease::{Caller, Engine, Event, Reply, Request};
use barswap_core::rig::Rig;
use barswap_core::routing::plan::Plan;
use barswap_core::seating::{DieSelector, SeatRequest, capacity_of};
use barswap_core::sim::BusExecutor;
use barswap_protocol::size::Size;
use barswap_protocol::text::{counted, named};
use barswap_protocol::{Access, CardIndex, Grant, GrantedDie, Holder, LeaseId, Range, Status};

use super::Patterns;
use crate::status::{COLUMNS, slot_map};

pub struct Swapped {
    pub status: Status,
    pub verified: usize,
    pub writes_per_swap: usize,
    /// Why the dies do not fit as they are.
    pub problem: String,
    pub text: String,
}

pub fn run() -> Result<Swapped> {
    let mut rig = DemoRig::start()?;
    let layout = rig.engine.layout().clone();
    let cards: Vec<_> = layout
        .inventory()
        .cards
        .iter()
        .map(|card| card.index)
        .collect();
    let mut patterns = Patterns::default();

    for &card in &cards {
        let (grant, _) = rig.acquire(DieSelector::Card(card))?;
        for window in &grant.dies {
            patterns.write(&rig.executor.bus.bus, window.index, addresses(window)?)?;
        }
        rig.release(grant.lease)?;
    }

    let mut verified = 0;
    let mut swap = Plan::default();
    let mut closing = Plan::default();
    for &card in &cards {
        let (grant, opening) = rig.acquire(DieSelector::Card(card))?;
        swap.writes = [closing.writes, opening.writes].concat();
        for window in &grant.dies {
            patterns.check(&rig.executor.bus.bus, window.index, addresses(window)?)?;
            verified += 1;
        }
        closing = rig.release(grant.lease)?;
    }

    let (card, _) = rig.acquire(DieSelector::Card(CardIndex(3)))?;
    rig.acquire(DieSelector::Count(1))?;
    let mut status = rig.engine.status(capacity_of(&layout), rig.executor.now);
    status.simulated = true;
    status.counters.config_writes = rig.executor.written.writes.len() as u64;
    let dies = layout.inventory().dies.len();
    let problem = format!(
        "{count} {name} cards have {dies} BARs of {size}. A {bits}-bit CPU has room for {slots}.",
        count = cards.len(),
        name = layout.inventory().cards[0].name,
        size = Size(card.dies[0].size),
        bits = layout.machine().address_bits,
        slots = layout.slots().len(),
    );
    let text = format!(
        "Wrote different data to both ends of all {dies} dies, one card at a time.\n\
         Swapped each card in again and read it back: {verified} of {dies} dies intact.\n\
         Checked the safety rules after each of the {writes} config writes.\n\n\
         Swapping one card for another takes {per_swap}:\n{swap}\n\
         Now card 3 ({pair}) is leased, and one more die beside it:\n{map}",
        writes = status.counters.config_writes,
        per_swap = counted(swap.writes.len(), "config write"),
        pair = named("die", card.dies.iter().map(|die| die.index)),
        map = slot_map(&status, COLUMNS),
    );
    Ok(Swapped {
        status,
        verified,
        writes_per_swap: swap.writes.len(),
        problem,
        text,
    })
}

fn addresses(window: &GrantedDie) -> Result<Range> {
    Range::sized(window.base, window.size).context("the window is empty")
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
        Ok(Self {
            executor: BusExecutor::start(&engine)?,
            engine,
        })
    }

    fn acquire(&mut self, dies: DieSelector) -> Result<(Grant, Plan)> {
        let request = Request::new(Caller::default(), SeatRequest::new(dies, Access::Raw));
        match self.call(Event::Acquire(request))? {
            (Reply::Granted(id), plan) => {
                Ok((self.engine.lease(id).grant(self.engine.layout()), plan))
            }
            (other, _) => bail!("the engine replied {other:?}"),
        }
    }

    fn release(&mut self, id: LeaseId) -> Result<Plan> {
        Ok(self.call(Event::Release(Caller::default(), id))?.1)
    }

    /// Returns the reply, and the writes that it took.
    fn call(&mut self, event: Event) -> Result<(Reply, Plan)> {
        let before = self.executor.written.writes.len();
        self.executor.settle(&mut self.engine, event);
        let plan = Plan {
            writes: self.executor.written.writes[before..].to_vec(),
        };
        let (_, reply) = self
            .executor
            .replies
            .pop_front()
            .context("the engine gave no reply")?;
        Ok((reply?, plan))
    }
}
