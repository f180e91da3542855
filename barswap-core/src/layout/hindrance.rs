//! Why a die cannot be swapped.

use barswap_protocol::size::Size;
use barswap_protocol::text::{counted, joined};
use barswap_protocol::{DieIndex, PciAddress, Range};

use super::{MIN_SLOT, Tree};
use crate::machine::Machine;
use crate::machine::inventory::Die;
use crate::pci::BarId;

/// Why a die cannot be leased.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum Hindrance {
    #[error("it is the boot display, which barswap never touches")]
    BootDisplay,
    #[error(
        "the {0} driver was bound to it before barswapd started; unbind it and restart barswapd, \
         or install barswap's udev rule and reboot"
    )]
    ForeignDriver(String),
    #[error("it has no big BAR that needs a slot")]
    NeedsNoSlot,
    #[error(
        "the size of {0} is unknown: the kernel could not place it, and its log no longer tells; \
         set `big_bar` in this board's [[board]] entry"
    )]
    SizeUnknown(BarId),
    #[error("it has no bridge of its own, so there is no window to close to park it")]
    NoBridge,
    #[error(
        "bridge {0} above it has no 64-bit prefetchable window; move the card to another \
         PCIe socket or riser"
    )]
    NarrowBridge(PciAddress),
    #[error(
        "RAM ends at {ram_top} and the CPU's addresses at {limit}, which leaves no aligned place \
         for its {size} BAR; take out RAM until it ends below {highest}"
    )]
    RamInTheWay {
        size: Size,
        ram_top: Size,
        limit: Size,
        highest: Size,
    },
    #[error("its {size} BAR cannot fit in the {limit} that this CPU can address")]
    CpuTooNarrow { size: Size, limit: Size },
    #[error(
        "firmware declares no window above 4 GiB that holds its {0} BAR; `sudo barswap doctor` \
         says whether `allow_undeclared_space = true` in the config would do on this board"
    )]
    Undeclared(Size),
    #[error(
        "firmware declares no window above 4 GiB that holds its {0} BAR, and the rescan backend \
         needs one; turn on Above 4G Decoding, boot with pci=nocrs if `sudo barswap doctor` offers \
         it, or use the direct backend"
    )]
    NoRootWindow(Size),
    #[error(
        "bridge {bridge} above it must keep forwarding {pinned} to another device, and one window \
         cannot reach both that and a slot; move one of the two to another root port"
    )]
    Neighbour { bridge: PciAddress, pinned: Range },
    #[error("every aligned place for its {0} BAR is partly taken; /proc/iomem shows by what")]
    SpaceTaken(Size),
    #[error(
        "{0} has no address, as there is no room for it below 4 GiB; lower Max TOLUD in the \
         firmware's settings, turn off devices that you do not use, or take out a card"
    )]
    NoLowSpace(BarId),
    #[error(
        "its companion BARs have no room below 4 GiB or beside a slot; lower Max TOLUD in the \
         firmware's settings"
    )]
    NoCompanionSpace,
    #[error(
        "its BAR has been shrunk to {0}, but firmware declares no room for it; `sudo barswap \
         doctor` says whether `allow_undeclared_space = true` in the config would do on this board"
    )]
    ShrunkButUndeclared(Size),
    #[error(
        "it cannot be paged: its companion BARs have no room, or it shares a bridge with a device \
         that is not paged. Lower Max TOLUD in the firmware's settings, or move the card"
    )]
    NoHome,
    #[error("the resident dies leave no slot for it; make fewer dies resident")]
    ResidentsInTheWay,
    #[error(
        "every place for its big BAR is dead or avoided ({}); `sudo barswap doctor` says why, and \
         `sudo barswap setup --forget-ranges` has the dead ones tried again",
        joined(.0, ", ")
    )]
    Avoided(Vec<Range>),
    #[error(
        "its big BAR reads as all ones wherever it was tried, though other dies answer; check the \
         card's power and riser, and reboot"
    )]
    Silent,
}

impl Hindrance {
    /// Whether the die is someone else's, as opposed to immovable.
    pub(super) fn is_ownership(&self) -> bool {
        matches!(self, Self::BootDisplay | Self::ForeignDriver(_))
    }
}

/// Why a machine cannot be used at all.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum LayoutError {
    #[error(
        "no GPU here is in the board table; to add one, put its id from `lspci -nn` in a [[board]] \
         entry of the config"
    )]
    NoDies,
    #[error("no slots: no die can be routed. Die 0 ({0}): {1}")]
    NoSlots(PciAddress, Hindrance),
    #[error(
        "the rescan backend would cut off {device} ({name}): to make room for a card, the kernel \
         takes away the prefetchable window of root port {port}. Disable that device in the \
         firmware's settings, or use the direct backend"
    )]
    WouldCutOff {
        device: PciAddress,
        name: String,
        port: PciAddress,
    },
    #[error(
        "the rescan backend needs a root window of {needed} above 4 GiB for a card, and the \
         largest has {largest}. Take out RAM, turn on Above 4G Decoding, or use the direct \
         backend, which needs less"
    )]
    NoRoomForRescan { needed: Size, largest: Size },
    #[error(transparent)]
    Resident(#[from] ResidentError),
}

/// Whether a die is free for barswap to write to, behind a bridge that is its alone.
pub(crate) fn can_be_moved(machine: &Machine, die: &Die) -> bool {
    die.is_unowned(machine) && has_own_bridge(machine, die)
}

fn has_own_bridge(machine: &Machine, die: &Die) -> bool {
    let parent = machine
        .ancestors(die.address)
        .next()
        .map(|bridge| bridge.address);
    parent.is_some() && machine.children(parent).count() == die.functions.len()
}

/// Returns the nearest bridge above a die that cannot forward an address above 4 GiB.
pub(super) fn narrow_bridge(machine: &Machine, die: &Die) -> Option<PciAddress> {
    let mut above = machine.ancestors(die.address);
    let narrow = above.find(|above| !above.bridge.is_some_and(|bridge| bridge.wide_prefetch))?;
    Some(narrow.address)
}

/// Returns what stops barswap from managing a die, however much space there is.
pub(super) fn of_die(machine: &Machine, die: &Die, all_placed: bool) -> Option<Hindrance> {
    if all_placed {
        return Some(Hindrance::NeedsNoSlot);
    }
    if die.is_boot_display(machine) {
        return Some(Hindrance::BootDisplay);
    }
    if let Some(driver) = die.driver(machine) {
        return Some(Hindrance::ForeignDriver(driver.to_owned()));
    }
    // It may fit below 4 GiB, and is managed even where the kernel has placed it since.
    if die.shrunk_from(machine).is_some() && has_own_bridge(machine, die) {
        return None;
    }
    let Some((id, bar)) = die.big_bar(machine).filter(|(_, bar)| bar.wide) else {
        return Some(Hindrance::NeedsNoSlot);
    };
    let Some(size) = bar.size else {
        return Some(Hindrance::SizeUnknown(id));
    };
    if size < MIN_SLOT && die.has_its_bars(machine) {
        return Some(Hindrance::NeedsNoSlot);
    }
    if !has_own_bridge(machine, die) {
        return Some(Hindrance::NoBridge);
    }
    narrow_bridge(machine, die).map(Hindrance::NarrowBridge)
}

/// Returns why the address space has no seat for a die.
pub(super) fn of_space(
    machine: &Machine,
    tree: &Tree,
    die: &Die,
    fits_undeclared: bool,
) -> Hindrance {
    let size = Size(
        die.big_bar(machine)
            .and_then(|(_, bar)| bar.size)
            .unwrap_or(0),
    );
    if let Some(bridge) = narrow_bridge(machine, die) {
        return Hindrance::NarrowBridge(bridge);
    }
    if fits_undeclared && die.shrunk_from(machine).is_some() {
        return Hindrance::ShrunkButUndeclared(size);
    }
    let slot = size.0.max(MIN_SLOT);
    let limit = Size(machine.address_limit());
    if slot >= limit.0 {
        return Hindrance::CpuTooNarrow { size, limit };
    }
    if machine
        .high_space()
        .and_then(|space| space.aligned_blocks(slot).next())
        .is_none()
    {
        let ram_top = Size(machine.ram_top());
        let highest = Size(limit.0 - slot);
        return Hindrance::RamInTheWay {
            size,
            ram_top,
            limit,
            highest,
        };
    }
    if fits_undeclared {
        return Hindrance::Undeclared(size);
    }
    let mut path = tree.path(machine, die).into_iter().map(|i| &tree.nodes[i]);
    path.find_map(|node| {
        Some(Hindrance::Neighbour {
            bridge: node.address,
            pinned: node.pinned?,
        })
    })
    .unwrap_or(Hindrance::SpaceTaken(size))
}

/// Why the config's `resident` cannot be followed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum ResidentError {
    #[error("`resident` names die {0}, but this machine has {dies}", dies = counted(*.1, "die"))]
    NoSuchDie(DieIndex, usize),
    #[error("die {0} cannot be resident: {1}")]
    Hindered(DieIndex, Hindrance),
    #[error(
        "the dies that `resident` asks for do not all fit at once. `resident = [{}]` would, or \
         leave it out and lease the dies",
        joined(.0, ", ")
    )]
    TooMany(Vec<DieIndex>),
}
