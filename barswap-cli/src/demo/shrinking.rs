//! The daemon's shrinking, on the simulated twin of the real rig.

use anyhow::{Context, Result, anyhow};
use barswap_core::config::Config;
use barswap_core::layout::Layout;
use barswap_core::routing::bus::read_headers;
use barswap_core::routing::check::Checked;
use barswap_core::seating::Seating;
use barswap_core::sim::Fabric;
use barswap_core::{routing, shrink};
use barswap_protocol::Range;
use barswap_protocol::size::Size;

use super::Patterns;

pub struct Shrunk {
    pub verified: usize,
    pub text: String,
}

pub fn run() -> Result<Shrunk> {
    let mut config = Config::parse("shrink = true").map_err(|problem| anyhow!(problem))?;
    let mut fabric = Fabric::load("btc-s37".as_ref(), &mut config)?;
    let machine = fabric.machine().clone();
    let original = read_headers(
        &mut fabric,
        Layout::of_registers(&machine, &config).managed(),
    )?;
    let mut bus = Checked::new(fabric, machine.clone(), &original)?;

    let record = shrink::rehearse(&mut bus, &machine, &config)?;
    let layout = Layout::new(record.apply(machine), &config);
    routing::plan_start(&mut bus, &layout, &Seating::new(&layout))?.apply(&mut bus)?;

    let seats: Vec<_> = layout.fixed_seats().collect();
    let mut patterns = Patterns::default();
    for seat in &seats {
        patterns.write(&bus.bus, seat.die, seat.slots)?;
    }
    for seat in &seats {
        patterns.check(&bus.bus, seat.die, seat.slots)?;
    }

    let span = Range::hull(seats.iter().map(|seat| seat.slots)).context("no die has shrunk")?;
    let verified = seats.len();
    let dies = layout.inventory().dies.len();
    let text = format!(
        "Set a register in each die that makes its BAR {size}, and sized the BAR to be sure.\n\
         Gave all of them addresses at once, between {start} and {end}.\n\
         Wrote different data to both ends of each and read it back: {verified} of {dies} dies \
         intact.\nChecked the safety rules after each write. No die is ever swapped.",
        size = Size(seats[0].slots.size()),
        start = Size(span.start()),
        end = Size(span.end()),
    );
    Ok(Shrunk { verified, text })
}
