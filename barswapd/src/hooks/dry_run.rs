//! `--dry-run`: the layout and the writes, worked out on a copy of the registers.

use std::io::{self, Write};
use std::rc::Rc;

use anyhow::Result;
use barswap_core::config::{Backend, Config};
use barswap_core::layout::Layout;
use barswap_core::machine::Machine;
use barswap_core::routing;
use barswap_core::routing::bus::read_headers;
use barswap_core::routing::plan::Plan;
use barswap_core::seating::Seating;
use barswap_core::seating::need::Want;
use barswap_core::sim::Fabric;
use barswap_core::size::Size;
use barswap_core::text::{counted, printable};
use log::warn;

use crate::backend::host::{ConfigSpace, Host, Live};
use crate::linux::drivers::rescan;

pub fn print(rig: Option<Machine>, config: &Config) -> Result<()> {
    let subject = if rig.is_some() { "a simulated machine" } else { "this machine" };
    let mut fabric = match rig {
        Some(rig) => Fabric::new(rig),
        None => copy_of_this_machine(config)?,
    };
    let layout = Layout::new(fabric.machine().clone(), config);
    layout.check_usable()?;
    let mut seating = Seating::new(&layout);

    let out = &mut io::stdout().lock();
    writeln!(out, "Dry run on {subject}: nothing is written.\n")?;
    print_layout(out, &layout, &seating)?;
    if layout.is_by_kernel() {
        rescan::check_neighbours(&layout)?;
        return Ok(writeln!(
            out,
            "\nThe rescan backend makes no config writes: the kernel places each card."
        )?);
    }
    let mut show = |title: String, plan: Plan, fabric: &mut Fabric| -> Result<()> {
        write!(out, "\n{title}: {}\n{plan}", counted(plan.writes.len(), "config write"))?;
        Ok(plan.apply(fabric)?)
    };
    show("Start-up".to_owned(), routing::plan_start(&mut fabric, &layout, &seating)?, &mut fabric)?;

    let mut previous = None;
    for card in &layout.inventory().cards {
        if card.dies.iter().all(|&die| layout.is_resident(die)) {
            continue;
        }
        let mut next = seating.clone();
        next.park(seating.routed());
        let chosen = next.choose(&layout, &Want::Card(card.index).into(), |_| true);
        let Some(seats) = chosen.filter(|seats| next.route(&layout, seats)) else { continue };
        let changed = [seating.routed(), &seats].concat();
        let title = match previous.replace(card.index) {
            None => format!("Route card {}", card.index),
            Some(previous) => format!("Swap card {previous} for card {}", card.index),
        };
        show(title, routing::plan_change(&mut fabric, &layout, &next, &changed)?, &mut fabric)?;
        seating = next;
    }
    Ok(())
}

fn copy_of_this_machine(config: &Config) -> Result<Fabric> {
    let live = Live::default();
    if let (Backend::Direct, Err(error)) = (config.backend, live.check_writable()) {
        warn!("{error:#}");
    }
    let mut machine = live.machine()?;
    live.system.recall_bar_sizes(&mut machine, &config.board_table());
    machine.assume_bar_sizes(&config.board_table()).inspect(|warning| warn!("{warning}"));
    // A switch's own BAR whose size is unknown stays as it is, which any size allows.
    let managed = Layout::new(machine.clone(), config).managed();
    let devices = machine.devices.iter_mut().filter(|device| managed.contains(&device.address));
    devices.flat_map(|device| &mut device.bars).for_each(|bar| bar.size = bar.size.or(Some(4096)));

    let addresses: Vec<_> = machine.devices.iter().map(|device| device.address).collect();
    let mut fabric = Fabric::new(machine);
    fabric.registers = read_headers(&mut ConfigSpace(Rc::new(live)), addresses)?;
    Ok(fabric)
}

fn print_layout(out: &mut impl Write, layout: &Layout, seating: &Seating) -> io::Result<()> {
    writeln!(out, "{}.", layout.slot_limit())?;
    for (index, slot) in layout.slots().iter().enumerate() {
        writeln!(out, "  slot {index}  {slot}  {}", Size(slot.size()))?;
    }
    for card in &layout.inventory().cards {
        let link = card.link.map(|link| format!(", {link}")).unwrap_or_default();
        writeln!(out, "card {}  {}{link}", card.index, printable(&card.name))?;
        for &die in &card.dies {
            let place = match (layout.hindrance(die), seating.home(die)) {
                (Some(hindrance), _) => format!("cannot be leased: {hindrance}"),
                (None, Some(home)) if layout.is_resident(die) => {
                    format!("resident in slot {}", layout.slot_of(home))
                }
                (None, Some(home)) => format!("home slot {}", layout.slot_of(home)),
                (None, None) => "stays where the kernel put it".to_owned(),
            };
            writeln!(out, "  die {die}  {}  {place}", layout.inventory().die(die).address)?;
        }
    }
    Ok(())
}
