//! What suits a machine: the config, and the kernel's arguments. It reads and writes nothing.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail};
use barswap_core::config::{Backend, Config};
use barswap_core::layout::{Layout, LayoutError};
use barswap_core::machine::Machine;
use barswap_core::machine::report::Report;
use barswap_core::pci::PciId;
use barswap_core::seating::capacity::Capacity;
use barswap_core::size::GIB;
use barswap_core::text::{counted, named, printable};
use barswap_doctor::gpus::gpus;

use super::config_text::ConfigText;

pub struct Rig {
    pub report: Report,
    pub is_locked_down: bool,
    pub has_iommu: bool,
}

pub struct Choice {
    pub config_text: String,
    pub layout: Layout,
    pub kernel_arguments: Vec<&'static str>,
    pub notes: Vec<String>,
}

impl Choice {
    /// Those to which barswap binds NVIDIA's driver.
    pub fn boards_of_nvidia(&self) -> impl Iterator<Item = PciId> {
        let layout = &self.layout;
        let dies =
            layout.swapped_dies().filter(|die| layout.driver_for(die.index) == Some("nvidia"));
        dies.map(|die| layout.inventory().card_of(die.index).board.id)
    }

    pub fn has_leased_dies(&self) -> bool {
        self.layout.swapped_dies().any(|die| !self.layout.is_resident(die.index))
    }

    /// Whether NVIDIA's driver also serves a GPU that barswap leaves alone, such as the display.
    pub fn has_other_nvidia_gpu(&self) -> bool {
        let (managed, devices) = (self.layout.managed(), &self.layout.machine().devices);
        devices.iter().any(|it| {
            it.id.vendor == PciId::NVIDIA && it.class >> 16 == 3 && !managed.contains(&it.address)
        })
    }

    pub fn needs_module(&self) -> bool {
        let layout = &self.layout;
        !layout.is_by_kernel()
            && layout.swapped_dies().any(|die| layout.driver_for(die.index).is_some())
    }

    pub fn summary(&self) -> String {
        let (layout, inventory) = (&self.layout, self.layout.inventory());
        let names = BTreeSet::from_iter(inventory.cards.iter().map(|card| printable(&card.name)));
        let found = format!(
            "Found {} on {} ({}).",
            counted(inventory.dies.len(), "die"),
            counted(inventory.cards.len(), "card"),
            Vec::from_iter(names).join(", ")
        );
        let live = counted(Capacity::of(layout).live_dies, "die");
        let leased =
            format!("a program gets them with `barswap run` or `barswap serve`, {live} at a time");
        match (layout.residents(), self.has_leased_dies()) {
            ([], _) => format!("{found}\nThey will be leased: {leased}."),
            (_, false) => format!("{found}\nEach will be resident: an ordinary GPU from boot on."),
            (residents, true) => {
                let residents = named("die", residents.iter().map(|seat| seat.die));
                format!("{found}\nResident: {residents}. The rest will be leased: {leased}.")
            }
        }
    }
}

/// It only adds keys to the user's config, unless `resident` is given. `None` if no GPU needs barswap.
pub fn choose(rig: &Rig, config_text: &str, resident: Option<bool>) -> Result<Option<Choice>> {
    let mut text = ConfigText::parse(config_text)?;
    let found = gpus(&rig.report, &text.config()?);
    if !found.iter().any(|gpu| gpu.lacks_a_bar()) {
        return Ok(None);
    }
    let unlisted = found.iter().filter(|gpu| gpu.lacks_a_bar() && !gpu.in_board_table);
    BTreeSet::from_iter(unlisted.map(|gpu| gpu.id))
        .into_iter()
        .try_for_each(|id| text.add_board(id, None))?;

    // After the reboot the udev rule keeps every driver off.
    let mut machine = rig.report.machine.clone();
    machine.devices.iter_mut().filter(|it| it.bridge.is_none()).for_each(|it| it.driver = None);
    let mut notes = Vec::from_iter(machine.assume_bar_sizes(&text.config()?.board_table()));
    notes.extend(add_drivers(&mut text, &machine)?);
    if let Some(resident) = resident {
        text.set("resident", resident);
    }
    let mut kernel_arguments = Vec::new();
    if rig.is_locked_down {
        text.add("backend", "rescan");
        if text.config()?.backend != Backend::Rescan {
            bail!(
                "the kernel is in lockdown, where the config's backend cannot work; take out that line, or turn off Secure Boot"
            );
        }
    }
    if text.config()?.backend == Backend::Rescan {
        kernel_arguments.extend(widen_root_windows(&mut machine, &text.config()?));
    } else {
        add_placing(&mut text, &machine)?;
    }

    let layout = Layout::new(machine, &text.config()?);
    layout.check_usable().map_err(|error| match error {
        LayoutError::Resident(_) => anyhow!("{error}: `sudo barswap setup --leased` does that"),
        _ => anyhow!(
            "barswap cannot help this machine as it is: {error}. `sudo barswap doctor` has more"
        ),
    })?;
    if rig.has_iommu && !layout.is_by_kernel() && layout.uses_undeclared_space() {
        kernel_arguments.push("iommu=pt");
    }
    let hindered = |die| Some(format!("die {die} cannot be used: {}", layout.hindrance(die)?));
    notes.extend(layout.inventory().dies.iter().filter_map(|die| hindered(die.index)));
    Ok(Some(Choice { config_text: text.to_string(), layout, kernel_arguments, notes }))
}

/// Returns a note for each board that is left with no driver, or perhaps with another maker's.
fn add_drivers(text: &mut ConfigText, machine: &Machine) -> Result<Vec<String>> {
    let config = text.config()?;
    let cards = Layout::new(machine.clone(), &config).inventory().cards.clone();
    let without =
        cards.iter().filter(|card| card.board.driver.is_none() && config.driver.is_none());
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
        match usual(&id).filter(|_| config.boards.iter().all(|board| board.id != id)) {
            Some(driver) => text.add_board(id, Some(driver))?,
            None => {
                notes.push(format!("board {id} gets no driver until you give its [[board]] one"))
            }
        }
    }
    Ok(notes)
}

/// Undeclared space only where it gains a die, and resident dies if they all fit.
fn add_placing(text: &mut ConfigText, machine: &Machine) -> Result<()> {
    let worth = |text: &ConfigText| -> Result<_> {
        let layout = Layout::new(machine.clone(), &text.config()?);
        let dies = &layout.inventory().dies;
        let usable = dies.iter().filter(|die| layout.hindrance(die.index).is_none()).count();
        Ok((layout.check_usable().is_ok(), usable, Capacity::of(&layout).live_dies))
    };
    let mut wider = text.clone();
    wider.add("allow_undeclared_space", true);
    if worth(&wider)? > worth(text)? {
        *text = wider;
    }
    let mut resident = text.clone();
    resident.add("resident", true);
    if worth(&resident)?.0 {
        *text = resident;
    }
    text.config().map(drop).context("the config would not be valid")
}

/// The rescan backend needs a root window half as large again as a card's big BARs. If there is
/// none, makes the machine what it will be with the argument that is returned.
fn widen_root_windows(machine: &mut Machine, config: &Config) -> Option<&'static str> {
    let inventory = Layout::new(machine.clone(), config).inventory().clone();
    let size = |&die: &_| inventory.die(die).big_bar(machine).and_then(|(_, bar)| bar.size);
    let most: u64 =
        inventory.cards.iter().map(|card| card.dies.iter().filter_map(size).sum()).max()?;
    let is_enough = |size: u64| size >= most.saturating_add(most / 2).max(4 * GIB);
    if machine.root_windows.iter().any(|window| is_enough(window.range.size())) {
        return None;
    }
    let mut window = *machine.root_windows.first()?;
    window.range = machine.high_space()?;
    machine.root_windows.retain(|own| !own.range.overlaps(window.range));
    machine.root_windows.push(window);
    Some("pci=nocrs")
}

#[cfg(test)]
mod tests {
    use super::*;

    const K80: &str = "[[card]]\nid = '10de:102d'\n";
    const M40: &str = "[[card]]\nid = '10de:17fd'\nbig_bar = '32G'\n";

    fn rig(machine: &str, cards: &str) -> Rig {
        let text = format!("address_bits = 36\n{}\n{cards}", machine.replace("; ", "\n"));
        let mut report = Report::default();
        report.machine =
            barswap_core::sim::Rig::machine(&text, &Config::default().board_table()).unwrap();
        Rig { report, is_locked_down: false, has_iommu: false }
    }

    fn chosen(rig: &Rig, config: &str) -> Choice {
        let choice = choose(rig, config, None).unwrap().unwrap();
        let again = choose(rig, &choice.config_text, None).unwrap().unwrap();
        assert_eq!(again.config_text, choice.config_text);
        choice
    }

    fn error(rig: &Rig, config: &str, resident: Option<bool>) -> String {
        choose(rig, config, resident).err().unwrap().to_string()
    }

    #[test]
    fn cards_that_fit_are_resident_and_undeclared_space_is_used_only_if_it_helps() {
        let (driver, undeclared) = ("driver = \"nvidia\"\n", "allow_undeclared_space = true\n");
        let (k80x8, mixed) = (
            format!("{K80}count = 8"),
            format!("{K80}[[card]]\nid = '1002:66a1'\nbig_bar = '16G'"),
        );
        let boards = "\n[[board]]\nid = \"1002:66a1\"\ndriver = \"amdgpu\"\n\n[[board]]\nid = \"10de:102d\"\ndriver = \"nvidia\"\n";
        for (machine, cards, config) in [
            (
                "ram = '16G'; high_window = false",
                M40,
                format!("{driver}{undeclared}resident = true\n"),
            ),
            ("ram = '8G'", K80, format!("{driver}resident = true\n")),
            ("ram = '8G'; high_window = false", &k80x8, format!("{driver}{undeclared}")),
            ("ram = '8G'", &mixed, format!("resident = true\n{boards}")),
        ] {
            assert_eq!(chosen(&rig(machine, cards), "").config_text, config, "{cards}");
        }
        assert!(
            choose(&rig("ram = '8G'", "[[card]]\nid = '10de:15f7'\nplaced = true"), "", None)
                .unwrap()
                .is_none()
        );
    }

    #[test]
    fn what_the_user_wrote_stands_even_where_it_is_in_the_way() {
        let one = rig("ram = '8G'; high_window = false", M40);
        let own = "# mine\nresident = false\n\n[[board]]\nid = '10de:17fd' # in the attic\ndriver = 'nouveau'\n";
        let added = own.replace("false\n", "false\nallow_undeclared_space = true\n");
        assert_eq!(chosen(&one, own).config_text, added);
        assert!(
            error(&one, "allow_undeclared_space = false", None)
                .contains("allow_undeclared_space = true")
        );
    }

    #[test]
    fn too_many_resident_dies_are_refused_with_those_that_would_fit() {
        let message = error(&rig("ram = '8G'", &format!("{K80}count = 2")), "", Some(true));
        assert!(
            message.contains("`resident = [0, 1, 2]` would") && message.contains("--leased"),
            "{message}"
        );
        assert!(error(&rig("ram = '32G'", M40), "", None).contains("take out RAM"));
    }

    #[test]
    fn an_unlisted_gpu_joins_the_table() {
        let mut rig = rig("ram = '8G'", M40);
        rig.report.machine.devices.last_mut().unwrap().id = "10de:2204".parse().unwrap();
        let choice = chosen(&rig, "");
        assert!(choice.config_text.ends_with("[[board]]\nid = \"10de:2204\"\n"));
        assert_eq!(choice.layout.residents().len(), 1);
    }

    #[test]
    fn an_iommu_or_lockdown_brings_its_kernel_argument_where_firmware_declares_no_window() {
        for (high_window, is_locked_down, arguments) in [
            (true, false, &[][..]),
            (false, false, &["iommu=pt"]),
            (true, true, &[]),
            (false, true, &["pci=nocrs"]),
        ] {
            let plain = rig(&format!("ram = '8G'; high_window = {high_window}"), K80);
            let choice = chosen(&Rig { is_locked_down, has_iommu: true, ..plain }, "");
            assert_eq!(choice.kernel_arguments, arguments);
            assert_eq!(choice.layout.is_by_kernel(), is_locked_down);
        }
    }
}
