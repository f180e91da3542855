//! What suits a machine: the config, and the kernel's arguments. It reads and writes nothing.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use barswap_core::layout::{Layout, LayoutError};
use barswap_core::machine::Machine;
use barswap_core::machine::host_bridge::Host;
use barswap_core::machine::inventory::Die;
use barswap_core::machine::report::Report;
use barswap_core::seating::capacity_of;
use barswap_core::shrink::{ports_to_rescan, predict};
use barswap_doctor::gpus::gpus;
use barswap_protocol::text::{counted, named, printable};
use barswap_protocol::{Backend, DieIndex, PciId};

use super::config_text::ConfigText;
use super::secure_boot::Lockdown;
use super::shrinking::{self, Shrink};

pub struct Rig {
    pub report: Report,
    pub lockdown: Lockdown,
}

pub struct Choice {
    pub config_text: String,
    pub layout: Layout,
    pub kernel_arguments: Vec<&'static str>,
    pub notes: Vec<String>,
    /// Whether the module must be signed. Under lockdown the module makes barswap's writes.
    pub needs_signed_module: bool,
}

impl Choice {
    /// Returns the dies to which barswap binds NVIDIA's driver.
    fn dies_of_nvidia(&self) -> impl Iterator<Item = DieIndex> {
        let dies = self.layout.managed_dies().map(|die| die.index);
        dies.filter(|&die| self.layout.driver_for(die) == Some("nvidia"))
    }

    pub fn boards_of_nvidia(&self) -> impl Iterator<Item = PciId> {
        self.dies_of_nvidia()
            .map(|die| self.layout.inventory().card_of(die).board.id)
    }

    pub fn has_resident_nvidia(&self) -> bool {
        self.dies_of_nvidia()
            .any(|die| self.layout.is_resident(die))
    }

    pub fn shrinks_nvidia(&self) -> bool {
        let inventory = self.layout.inventory();
        self.shrunk_dies()
            .any(|die| inventory.card_of(die).board.id.vendor == PciId::NVIDIA)
    }

    fn shrunk_dies(&self) -> impl Iterator<Item = DieIndex> {
        self.layout
            .managed_dies()
            .map(|die| die.index)
            .filter(|&die| self.layout.is_shrunk(die))
    }

    pub fn has_leased_dies(&self) -> bool {
        self.layout
            .managed_dies()
            .any(|die| self.layout.is_bound_by_lease(die.index))
    }

    /// Returns whether a container could want barswap to choose its dies.
    pub fn has_dies_to_share_out(&self) -> bool {
        self.has_leased_dies() || self.shrunk_dies().count() > 1
    }

    /// Returns whether NVIDIA's driver also serves a GPU that barswap leaves alone, such as the
    /// display.
    pub fn has_other_nvidia_gpu(&self) -> bool {
        let managed = self.layout.managed();
        let devices = &self.layout.machine().devices;
        devices.iter().any(|device| {
            device.id.vendor == PciId::NVIDIA
                && device.class >> 16 == 3
                && !managed.contains(&device.address)
        })
    }

    /// Returns whether the kernel module is needed. Without it, barswapd has the kernel place the
    /// shrunk dies wherever that can be done.
    pub fn needs_module(&self) -> bool {
        let layout = &self.layout;
        let machine = self.layout.machine();
        let ports = ports_to_rescan(machine);
        let is_rescanned = |die: &Die| {
            ports
                .iter()
                .any(|&port| machine.is_below(die.address, port))
        };
        self.needs_signed_module
            || layout
                .managed_dies()
                .any(|die| layout.needs_module(die.index) && !is_rescanned(die))
    }

    pub fn summary(&self) -> String {
        let layout = &self.layout;
        let inventory = self.layout.inventory();
        let names = BTreeSet::from_iter(inventory.cards.iter().map(|card| printable(&card.name)));
        let mut found = format!(
            "Found {} on {} ({}).",
            counted(inventory.dies.len(), "die"),
            counted(inventory.cards.len(), "card"),
            Vec::from_iter(names).join(", ")
        );
        let shrunk: Vec<_> = self.shrunk_dies().collect();
        if shrunk.len() == inventory.dies.len() {
            found += "\nEach die's big BAR will be shrunk at boot.";
        } else if !shrunk.is_empty() {
            found += &format!(
                "\nThe big BARs of {} will be shrunk at boot.",
                named("die", shrunk)
            );
        }
        let live = counted(capacity_of(layout).live_dies, "die");
        let leased =
            format!("a program gets them with `barswap run` or `barswap serve`, {live} at a time");
        let residents: Vec<_> = layout.resident_dies().map(|die| die.index).collect();
        match (&residents[..], self.has_leased_dies()) {
            ([], _) => format!("{found}\nThey will be leased: {leased}."),
            (_, false) => format!("{found}\nEach will be resident: an ordinary GPU from boot on."),
            (residents, true) => {
                let residents = named("die", residents);
                format!("{found}\nResident: {residents}. The rest will be leased: {leased}.")
            }
        }
    }
}

/// Chooses the config, or returns `None` if no GPU needs barswap. This only adds keys to the user's
/// config, unless a flag asks for more.
pub fn choose(
    rig: &Rig,
    config_text: &str,
    resident: Option<bool>,
    shrink: Shrink,
) -> Result<Option<Choice>> {
    let mut text = ConfigText::parse(config_text)?;
    let found = gpus(&rig.report, &text.config()?);
    if !found.iter().any(|gpu| gpu.lacks_a_bar()) {
        return Ok(None);
    }
    let unlisted = found
        .iter()
        .filter(|gpu| gpu.lacks_a_bar() && !gpu.in_board_table);
    for id in BTreeSet::from_iter(unlisted.map(|gpu| gpu.id)) {
        text.add_board(id, None)?;
    }

    // After the reboot the udev rule keeps every driver off.
    let mut machine = rig.report.machine.clone();
    for device in machine
        .devices
        .iter_mut()
        .filter(|device| device.bridge.is_none())
    {
        device.driver = None;
    }
    let mut notes = Vec::from_iter(machine.assume_bar_sizes(&text.config()?.board_table()));
    notes.extend(add_drivers(&mut text, &machine)?);
    if let Some(resident) = resident {
        text.set("resident", resident);
    }
    let mut kernel_arguments = Vec::new();
    let host = Host::of(&rig.report);
    if rig.lockdown == Lockdown::WithoutModule {
        text.add("backend", "rescan");
        ensure!(
            text.config()
                .is_ok_and(|config| config.backend == Backend::Rescan),
            "the kernel is in lockdown with no way to enrol a key for barswap's module, so only \
             the rescan backend can work. Take `backend`, `shrink`, `resident` and `avoid` out of \
             the config, or boot without lockdown"
        );
    }
    // A remedy is offered where firmware declares too little, and the host may not forward the
    // rest.
    let mut remedy = None;
    if text.config()?.backend == Backend::Rescan {
        ensure!(
            shrink != Shrink::EveryBoard,
            "the rescan backend cannot shrink a BAR; take `backend` out of the config and boot \
             without lockdown, or leave out --try-shrink"
        );
        if Layout::new(machine.clone(), &text.config()?)
            .check_room_for_rescan()
            .is_err()
        {
            remedy = host.remedy();
            if host.forwards() {
                kernel_arguments.extend(widen_root_windows(&mut machine));
            }
        }
        if rig.lockdown != Lockdown::WithoutModule {
            notes.push(
                "the config's rescan backend maps one card at a time. This machine does not \
                 need it, so take that line out to use more"
                    .to_owned(),
            );
        }
    } else {
        let resizable = &rig.report.facts.resizable;
        notes.extend(shrinking::add_keys(&mut text, &machine, resizable, shrink)?);
        machine = predict(machine, &text.config()?, resizable);
        if add_placing(&mut text, &machine, host)? {
            remedy = host.remedy();
        }
    }

    let layout = Layout::new(machine, &text.config()?);
    let mut usable = layout.check_usable();
    if usable.is_ok() && layout.config().backend == Backend::Rescan {
        usable = layout.check_room_for_rescan();
    }
    usable.map_err(|error| match (error, remedy) {
        (error @ LayoutError::Resident(_), _) => {
            anyhow!("{error}: setup does that if you add --leased")
        }
        (LayoutError::NoSlots(..) | LayoutError::NoRoomForRescan { .. }, Some(remedy)) => {
            anyhow!("firmware declares too little room above 4 GiB for these cards, so {remedy}")
        }
        (error, _) => anyhow!(
            "barswap cannot help this machine as it is: {error}. `sudo barswap doctor` has more"
        ),
    })?;
    notes.extend(remedy.map(|remedy| format!("for more dies at once, {remedy}")));
    let has_iommu = rig.report.facts.iommu == Some(true);
    if has_iommu && layout.abilities().chooses_slots && layout.uses_undeclared_space() {
        kernel_arguments.push("iommu=pt");
    }
    for die in &layout.inventory().dies {
        if let Some(why) = layout.hindrance(die.index) {
            notes.push(format!("die {} cannot be used: {why}", die.index));
        }
    }
    let needs_signed_module = rig.lockdown != Lockdown::Off && layout.abilities().chooses_slots;
    let config_text = text.to_string();
    Ok(Some(Choice {
        config_text,
        layout,
        kernel_arguments,
        notes,
        needs_signed_module,
    }))
}

/// Returns a note for each board that is left with no driver, or perhaps with another maker's.
fn add_drivers(text: &mut ConfigText, machine: &Machine) -> Result<Vec<String>> {
    let config = text.config()?;
    let cards = Layout::new(machine.clone(), &config)
        .inventory()
        .cards
        .clone();
    let without = cards
        .iter()
        .filter(|card| card.board.driver.is_none() && config.driver.is_none());
    let ids = BTreeSet::from_iter(without.map(|card| card.board.id));
    let usual = |id: &PciId| match id.vendor {
        PciId::NVIDIA => Some("nvidia"),
        PciId::AMD => Some("amdgpu"),
        _ => None,
    };
    if let [Some(only)] = Vec::from_iter(BTreeSet::from_iter(ids.iter().map(usual)))[..] {
        text.add("driver", only);
        return Ok(Vec::new());
    }
    let mut notes = Vec::new();
    for id in ids {
        let is_listed = config.boards.iter().any(|board| board.id == id);
        match usual(&id) {
            Some(driver) if !is_listed => text.add_board(id, Some(driver))?,
            _ => notes.push(format!(
                "board {id} gets no driver until you give its [[board]] one"
            )),
        }
    }
    Ok(notes)
}

/// Allows undeclared space if that gains a die, and makes the dies resident if they all fit.
/// Returns true if undeclared space would gain a die, but the host is not known to forward it.
fn add_placing(text: &mut ConfigText, machine: &Machine, host: Host) -> Result<bool> {
    let worth = |text: &ConfigText| -> Result<_> {
        let layout = Layout::new(machine.clone(), &text.config()?);
        let dies = &layout.inventory().dies;
        let usable = dies
            .iter()
            .filter(|die| layout.hindrance(die.index).is_none())
            .count();
        Ok((
            layout.check_usable().is_ok(),
            usable,
            capacity_of(&layout).live_dies,
        ))
    };
    let mut wider = text.clone();
    wider.add("allow_undeclared_space", true);
    let would_gain = worth(&wider)? > worth(text)?;
    if would_gain && host.forwards() {
        *text = wider;
    }
    let mut resident = text.clone();
    resident.add("resident", true);
    if worth(&resident)?.0 {
        *text = resident;
    }
    text.config().context("the config would not be valid")?;
    Ok(would_gain && !host.forwards())
}

/// Makes the machine what it will be with the argument that is returned.
fn widen_root_windows(machine: &mut Machine) -> Option<&'static str> {
    let mut window = *machine.root_windows.first()?;
    window.range = machine.high_space()?;
    machine
        .root_windows
        .retain(|own| !own.range.overlaps(window.range));
    machine.root_windows.push(window);
    Some("pci=nocrs")
}

#[cfg(test)]
mod tests;
