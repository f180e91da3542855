//! One report out of what each source tells.

mod devices;
mod history;
mod memory;
mod tree;

use std::collections::BTreeSet;

use barswap_core::machine::Device;
use barswap_core::machine::boards::Boards;
use barswap_core::machine::report::{Missing, Report};

use super::function::Functions;
use super::{MAX_FUNCTIONS, MAX_RANGES, ParseError, Sources};
use crate::gpus::Kind;

pub fn report(mut sources: Sources) -> Result<Report, ParseError> {
    let lists = [
        &sources.lspci.functions,
        &sources.tree.functions,
        &sources.hwloc.functions,
    ];
    let has_list = sources.log.enumerates || lists.iter().any(|functions| !functions.is_empty());
    let history = history::of(&sources);
    let mut functions = merged_functions(&mut sources);
    if functions.len() > MAX_FUNCTIONS {
        return Err(ParseError::TooManyFunctions);
    }
    let Sources {
        lspci,
        tree,
        log,
        iomem,
        hwloc,
        platform,
        address_bits,
    } = sources;
    let has_memory = !iomem.is_empty() || !log.memory.ram.is_empty();
    let has_roots = log.roots.buses().next().is_some();
    let has_bars =
        lspci.headless.is_seen || history.nameless_failures > 0 || history.has_nameless_complaint;
    let has_bars = has_bars || !history.statements.is_empty();
    if functions.is_empty() && !has_bars && !has_memory && !has_roots && address_bits.is_none() {
        let is_hidden = iomem.has_hidden_addresses;
        return Err(if is_hidden {
            ParseError::IomemNeedsRoot
        } else {
            ParseError::NotAReport
        });
    }

    let bridges = tree::bridges(&functions);
    let map = iomem.into_map(|bus| bridges.contains_key(&bus));
    let mut roots = &tree.root_buses | &hwloc.root_buses;
    roots.extend(log.roots.buses());
    roots.extend(map.root_windows.iter().map(|window| window.bus));
    devices::size_bars(&mut functions, &map.regions);

    let mut report = Report::default();
    report.facts.history = history;
    let boards = Boards::with(&[]);
    for (&address, function) in &functions {
        let mut device = devices::device(address, function, &boards, lspci.has_true_tags);
        device.parent = bridges.get(&address.into()).copied();
        device.boot_display = log.boot_display == Some(address);
        devices::add_facts(&mut report.facts, &device, function);
        history::add_logged(&mut report.facts.history, address, function);
        report.machine.devices.push(device);
    }
    report.facts.platform = platform.finish(&report.machine.devices);
    report
        .facts
        .pci_options
        .clone_from(&log.settings.pci_options);
    report.facts.lockdown = log.settings.lockdown.map(String::from);
    report.facts.iommu = lspci.shows_iommu.then_some(true).or(log.settings.iommu);
    report.machine.address_bits = address_bits.unwrap_or(0);

    let is_gpu = |d: &&Device| Kind::of(d, &report).is_some() || boards.get(d.id).is_some();
    let machine = &report.machine;
    let gpus: Vec<_> = machine
        .devices
        .iter()
        .filter(is_gpu)
        .map(|d| d.address)
        .collect();
    let reaches_root = |&gpu| tree::reaches_root(machine, gpu, &roots, &functions);
    let knows_tree = has_list && gpus.iter().all(reaches_root);
    let knows_acs = knows_tree && tree::shows_acs(machine, &gpus, &functions);
    let parts = [
        (Missing::AddressBits, address_bits.is_some()),
        (Missing::Devices, has_list),
        (Missing::Tree, knows_tree),
        (Missing::Acs, knows_acs),
    ];
    for (part, is_known) in parts {
        if !is_known {
            report.missing.insert(part);
        }
    }

    let gpu_roots = if knows_tree {
        gpus.iter().map(|&gpu| machine.root_bus(gpu)).collect()
    } else {
        BTreeSet::new()
    };
    memory::add(&mut report, &log, map, &gpu_roots);
    let machine = &report.machine;
    if machine.ram.len() + machine.reserved.len() + machine.root_windows.len() > MAX_RANGES {
        return Err(ParseError::TooManyRanges);
    }
    Ok(report)
}

/// Merges what each source tells of the functions. lspci comes first, since it shows how things
/// stand after all that the log tells.
fn merged_functions(sources: &mut Sources) -> Functions {
    for function in sources.log.functions.values_mut() {
        // The log lists a BAR even if it has no place, and every display has one.
        let is_bare =
            function.bars.is_empty() && function.class.is_some_and(|class| class >> 16 == 3);
        function.lists_bars &= sources.log.lists_bars && !is_bare;
    }
    let mut merged = std::mem::take(&mut sources.lspci.functions);
    let others = [
        &mut sources.log.functions,
        &mut sources.hwloc.functions,
        &mut sources.tree.functions,
    ];
    for (address, function) in others.into_iter().flat_map(std::mem::take) {
        merged.entry(address).or_default().fill_from(function);
    }
    merged
}
