//! A report saved as one JSON file, so that another machine can diagnose or simulate this one.

use barswap_protocol::Link;
use serde::{Deserialize, Serialize};

use crate::file::FormatError;

use crate::file::MAX_SNAPSHOT_BYTES;
pub use crate::file::is_snapshot;
use barswap_protocol::size::Size;
use barswap_protocol::text::printable;

use crate::file::{SNAPSHOT_FORMAT, require, snapshot_json};
use crate::machine::report::{Missing, Report};
use crate::machine::{Device, Machine, Shrinking};

const VERSION: u64 = 1;

/// The most functions in a snapshot, and the most entries in any other list of it.
pub(crate) const MAX_DEVICES: usize = 4096;
/// The most bridges above one function.
pub(crate) const MAX_DEPTH: usize = 32;
/// No CPU has more address bits than this.
const MAX_BAR: u64 = 1 << 57;

/// Why a snapshot cannot be read or written.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum SnapshotError {
    #[error("not a snapshot; `barswap snapshot` makes one")]
    NotASnapshot,
    #[error("a snapshot has at most {}", Size(MAX_SNAPSHOT_BYTES))]
    TooLarge,
    #[error("the snapshot is version {0}, but this barswap reads only version 1; update barswap")]
    Newer(u64),
    #[error("the snapshot is damaged: {0}")]
    Damaged(String),
    #[error("this machine does not fit in a snapshot: {0}")]
    Unfit(FormatError),
}

/// Returns the text of a snapshot.
///
/// # Errors
/// If [`parse`] would refuse the result.
pub fn to_json(report: &Report) -> Result<String, SnapshotError> {
    #[derive(Serialize)]
    struct Snapshot<'a> {
        format: &'a str,
        version: u64,
        #[serde(flatten)]
        report: &'a Report,
    }
    validate(report).map_err(SnapshotError::Unfit)?;
    serde_json::to_string_pretty(&Snapshot {
        format: SNAPSHOT_FORMAT,
        version: VERSION,
        report,
    })
    .map_err(|error| SnapshotError::Unfit(error.to_string().into()))
}

/// Reads a snapshot.
///
/// # Errors
/// If the text is not a snapshot of this version, or describes a machine that cannot exist.
pub fn parse(text: &str) -> Result<Report, SnapshotError> {
    // The version comes first: a newer file would otherwise be blamed for its newer fields.
    #[derive(Deserialize)]
    struct Label {
        format: String,
        version: u64,
    }
    if text.len() as u64 > MAX_SNAPSHOT_BYTES {
        return Err(SnapshotError::TooLarge);
    }
    let json = snapshot_json(text).ok_or(SnapshotError::NotASnapshot)?;
    let damaged = |error: serde_json::Error| SnapshotError::Damaged(printable(&error.to_string()));
    let reader = || serde_json::Deserializer::from_str(json);
    let label = Label::deserialize(&mut reader()).map_err(damaged)?;
    match label.version {
        _ if label.format != SNAPSHOT_FORMAT => return Err(SnapshotError::NotASnapshot),
        0 => return Err(SnapshotError::Damaged("there is no version 0".to_owned())),
        VERSION => {}
        newer => return Err(SnapshotError::Newer(newer)),
    }
    let mut report = Report::deserialize(&mut reader()).map_err(damaged)?;
    validate(&report).map_err(|rule| SnapshotError::Damaged(rule.to_string()))?;
    make_printable(&mut report);
    Ok(report)
}

fn make_printable(report: &mut Report) {
    let facts = &mut report.facts;
    let drivers = report
        .machine
        .devices
        .iter_mut()
        .flat_map(|device| &mut device.driver);
    let options = facts.pci_options.iter_mut().flatten();
    let named = facts
        .names
        .values_mut()
        .chain(facts.unavailable.values_mut());
    for text in drivers
        .chain(options)
        .chain(&mut facts.lockdown)
        .chain(named)
        .chain(&mut report.machine.paging_obstacle)
    {
        *text = printable(text);
    }
    for shrinking in report.machine.shrinking.values_mut() {
        if let Shrinking::Failed { reason } = shrinking {
            *reason = printable(reason);
        }
    }
    if let Some(watchers) = &mut facts.watchers {
        *watchers = watchers.iter().map(|name| printable(name)).collect();
    }
}

fn is_bar_size(size: u64) -> bool {
    size.is_power_of_two() && size <= MAX_BAR
}

fn validate(report: &Report) -> Result<(), FormatError> {
    let Report { machine, facts, .. } = report;
    let bits = if report.knows(Missing::AddressBits) {
        32..=64
    } else {
        0..=0
    };
    require(
        bits.contains(&machine.address_bits),
        "address_bits must be 32 to 64, or 0 if missing",
    )?;
    for (list, length) in [
        ("devices", machine.devices.len()),
        ("ram", machine.ram.len()),
        ("reserved", machine.reserved.len()),
        ("root_windows", machine.root_windows.len()),
        ("dead", machine.findings.dead.len()),
        ("resizable", facts.resizable.len()),
    ] {
        require(
            length <= MAX_DEVICES,
            &format!("{list} has more than {MAX_DEVICES} entries"),
        )?;
    }
    require(
        machine.devices.is_sorted_by(|a, b| a.address < b.address),
        "devices must be in PCI order, each once",
    )?;
    for device in &machine.devices {
        validate_device(machine, device).map_err(|rule| format!("{}: {rule}", device.address))?;
    }
    for shrinking in machine.shrinking.values() {
        if let Shrinking::Shrunk { from, .. } = shrinking {
            require(
                is_bar_size(*from),
                "a shrunk BAR's old size must be a power of two, to 2^57",
            )?;
        }
    }
    for resizable in &facts.resizable {
        let sizes = &resizable.sizes;
        require(
            resizable.bar.index < 6
                && sizes.is_sorted_by(|a, b| a < b)
                && sizes.iter().all(|size| size.is_power_of_two()),
            "a resizable BAR needs an index of 0 to 5, and rising powers of two as sizes",
        )?;
    }
    Ok(())
}

fn validate_device(machine: &Machine, device: &Device) -> Result<(), FormatError> {
    let is_bridge = |address| machine.device(address).is_some_and(|d| d.bridge.is_some());
    require(
        device.parent.is_none_or(is_bridge),
        "its parent must be a bridge in the snapshot",
    )?;
    require(
        machine.ancestors(device.address).nth(MAX_DEPTH).is_none(),
        &format!("the bridges above it form a loop, or number more than {MAX_DEPTH}"),
    )?;
    require(device.class >> 24 == 0, "a class has 24 bits")?;
    require(
        device.link.is_none_or(Link::is_possible),
        "a link needs a generation of 1 to 6 and a width",
    )?;
    let mut registers = 0u8;
    for bar in &device.bars {
        require(
            bar.index < 6 - u8::from(bar.wide),
            "a BAR must lie in registers 0 to 5",
        )?;
        let taken = if bar.wide { 0b11 } else { 0b1 } << bar.index;
        require(registers & taken == 0, "two BARs share a register")?;
        registers |= taken;
        require(
            bar.size.is_none_or(is_bar_size),
            "a BAR's size must be a power of two, to 2^57",
        )?;
    }
    Ok(())
}
