//! Finding the dies in a machine, and grouping them into cards.

use barswap_protocol::{CardIndex, DieIndex, Link, PciAddress};

use crate::machine::boards::{Board, Boards};
use crate::machine::{Bar, Device, Machine, Shrinking};
use crate::pci::BarId;

/// One GPU: a PCI device with all its functions.
#[derive(Clone, Debug)]
pub struct Die {
    /// Its number.
    pub index: DieIndex,
    /// The card that it is on.
    pub card: CardIndex,
    /// The first function that is in the board table.
    pub address: PciAddress,
    /// All its functions, in PCI order.
    pub functions: Vec<PciAddress>,
}

/// One board.
#[derive(Clone, Debug)]
pub struct Card {
    /// Its number.
    pub index: CardIndex,
    /// What the board table says of it.
    pub board: Board,
    /// Its product name.
    pub name: String,
    /// Its dies, in order.
    pub dies: Vec<DieIndex>,
    /// The upstream port of the switch on a card of several dies.
    pub switch: Option<PciAddress>,
    /// The narrowest link between the card and the CPU.
    pub link: Option<Link>,
}

/// The dies and cards of a machine.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// The dies, in PCI order.
    pub dies: Vec<Die>,
    /// The cards, in the order of their first dies.
    pub cards: Vec<Card>,
}

impl Die {
    /// Returns its functions as the machine has them.
    pub fn devices<'a>(&'a self, machine: &'a Machine) -> impl Iterator<Item = &'a Device> {
        self.functions
            .iter()
            .filter_map(|&function| machine.device(function))
    }

    /// Returns the memory BARs of all its functions.
    pub fn bars<'a>(&'a self, machine: &'a Machine) -> impl Iterator<Item = (BarId, &'a Bar)> {
        self.devices(machine).flat_map(Device::named_bars)
    }

    /// Returns its largest prefetchable BAR. One of unknown size failed to fit, so it counts as
    /// larger.
    pub fn big_bar<'a>(&'a self, machine: &'a Machine) -> Option<(BarId, &'a Bar)> {
        self.bars(machine)
            .filter(|(_, bar)| bar.prefetchable)
            .min_by_key(|(_, bar)| std::cmp::Reverse(bar.size.unwrap_or(u64::MAX)))
    }

    /// Returns what came of trying to shrink its big BAR, if barswap has.
    pub fn shrinking<'a>(&self, machine: &'a Machine) -> Option<&'a Shrinking> {
        self.functions
            .iter()
            .find_map(|function| machine.shrinking.get(function))
    }

    /// Returns the size that its big BAR had before barswap shrank it.
    pub fn shrunk_from(&self, machine: &Machine) -> Option<u64> {
        match self.shrinking(machine)? {
            Shrinking::Shrunk { from, .. } => Some(*from),
            Shrinking::Failed { .. } => None,
        }
    }

    /// Whether the kernel placed every one of its BARs.
    pub fn has_its_bars(&self, machine: &Machine) -> bool {
        self.bars(machine).all(|(_, bar)| bar.assigned)
    }

    /// Returns the driver that is bound to any of its functions.
    pub fn driver<'a>(&'a self, machine: &'a Machine) -> Option<&'a str> {
        self.devices(machine)
            .find_map(|device| device.driver.as_deref())
    }

    /// Whether it has no driver and is not the boot display, so that barswap may write to it.
    pub fn is_unowned(&self, machine: &Machine) -> bool {
        self.driver(machine).is_none() && !self.is_boot_display(machine)
    }

    /// Whether firmware used it for the screen.
    pub fn is_boot_display(&self, machine: &Machine) -> bool {
        self.devices(machine).any(|device| device.boot_display)
    }
}

impl Inventory {
    /// Finds the dies of the boards that are in the table.
    pub fn of(machine: &Machine, boards: &Boards) -> Self {
        let mut inventory = Self::default();
        for functions in machine
            .devices
            .chunk_by(|a, b| a.address.same_device(b.address))
        {
            let mut endpoints = functions
                .iter()
                .filter(|function| function.bridge.is_none());
            let Some((address, board)) =
                endpoints.find_map(|function| Some((function.address, boards.get(function.id)?)))
            else {
                continue;
            };
            let index = DieIndex(inventory.dies.len());
            let card = inventory.card_with_room(machine, address, board);
            inventory.cards[card.0].dies.push(index);
            let functions = functions.iter().map(|function| function.address).collect();
            inventory.dies.push(Die {
                index,
                card,
                address,
                functions,
            });
        }
        inventory
    }

    /// Returns the card that a newly found die belongs to, which may be a new one.
    fn card_with_room(&mut self, machine: &Machine, die: PciAddress, board: &Board) -> CardIndex {
        // Above a die come its switch's downstream port, and then the upstream port.
        let switch = match machine.ancestors(die).nth(1) {
            Some(port) if board.dies() > 1 => Some(port.address),
            _ => None,
        };
        let unfilled = self.cards.iter().find(|card| {
            (card.switch, card.board.id) == (switch, board.id) && card.dies.len() < board.dies()
        });
        if switch.is_some()
            && let Some(card) = unfilled
        {
            return card.index;
        }
        // A die's own link is only the hop to its card's switch.
        let edge = switch.unwrap_or(die);
        let path = machine
            .device(edge)
            .into_iter()
            .chain(machine.ancestors(edge));
        let index = CardIndex(self.cards.len());
        self.cards.push(Card {
            index,
            name: board
                .name
                .clone()
                .unwrap_or_else(|| crate::pci::product_name(board.id)),
            board: board.clone(),
            dies: Vec::new(),
            switch,
            link: path
                .filter_map(|device| device.link)
                .min_by_key(|link| link.bandwidth()),
        });
        index
    }

    /// Returns a die that is known to be there.
    pub fn die(&self, index: DieIndex) -> &Die {
        &self.dies[index.0]
    }

    /// Returns the card that a die is on.
    pub fn card_of(&self, die: DieIndex) -> &Card {
        &self.cards[self.die(die).card.0]
    }
}
