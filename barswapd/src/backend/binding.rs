//! Which drivers a lease's dies get, and what would stop that.

use anyhow::{Result, bail, ensure};
use barswap_core::layout::Layout;
use barswap_core::lease::Lease;
use barswap_protocol::text::named;
use barswap_protocol::{Access, DieIndex};

use super::host::Host;
use crate::linux::drivers::rescan::Card;
use crate::linux::drivers::{self, Attach, Binding, Detach, VFIO_DRIVER};

pub fn check(host: &dyn Host, layout: &Layout, lease: &Lease) -> Result<()> {
    let functions = |die| layout.inventory().die(die).functions.iter().copied();
    for function in lease
        .dies()
        .filter(|&die| layout.is_bound_by_lease(die))
        .flat_map(functions)
    {
        if let Some(driver) = host.driver(function) {
            bail!("the {driver} driver has been bound to {function}; unbind it");
        }
    }
    if lease.access == Access::Vfio {
        check_isolation(host, layout, lease)
    } else {
        Ok(())
    }
}

pub fn attach(
    host: &dyn Host,
    layout: &Layout,
    lease: &Lease,
    rescan: Option<Card>,
) -> Option<Attach> {
    let dies = bindings(host, layout, lease);
    (rescan.is_some() || !dies.is_empty()).then_some(Attach {
        rescan,
        dies,
        ..Attach::default()
    })
}

pub fn detach(
    host: &dyn Host,
    layout: &Layout,
    lease: &Lease,
    remove: Option<Card>,
) -> Option<Detach> {
    let mut dies = bindings(host, layout, lease);
    dies.retain(|die| layout.is_bound_by_lease(die.index));
    let nodes = lease
        .nodes
        .iter()
        .filter(|node| layout.is_bound_by_lease(node.die))
        .cloned()
        .collect();
    (remove.is_some() || !dies.is_empty()).then(|| Detach {
        dies,
        nodes,
        remove: Vec::from_iter(remove),
        ..Detach::default()
    })
}

/// Returns the bindings of the resident dies that have, or are to have, a driver.
pub fn of_residents(host: &dyn Host, layout: &Layout) -> Vec<Binding> {
    layout
        .resident_dies()
        .filter_map(|die| binding(host, layout, die.index, Access::Driver))
        .collect()
}

/// Returns the bindings of the resident dies that have a driver, with all their functions.
pub fn bound_residents(host: &dyn Host, layout: &Layout) -> Vec<Binding> {
    let bound = of_residents(host, layout)
        .into_iter()
        .filter(|die| die.functions.is_empty());
    let whole = |die: Binding| Binding {
        functions: layout.inventory().die(die.index).functions.clone(),
        ..die
    };
    bound.map(whole).collect()
}

fn bindings(host: &dyn Host, layout: &Layout, lease: &Lease) -> Vec<Binding> {
    lease
        .dies()
        .filter_map(|die| binding(host, layout, die, lease.access))
        .collect()
}

/// Returns the binding of a die that has, or is to have, a driver.
pub fn binding(
    host: &dyn Host,
    layout: &Layout,
    index: DieIndex,
    access: Access,
) -> Option<Binding> {
    let die = layout.inventory().die(index);
    let board = layout.inventory().card_of(index).board.id;
    let is_resident = layout.is_resident(index);
    let (driver, functions) = match access {
        _ if is_resident && let Some(driver) = host.driver(die.address) => (driver, vec![]),
        // A die that barswap does not manage may have a driver, but not from barswap.
        _ if !layout.is_managed(index) => (host.driver(die.address)?, vec![]),
        Access::Raw => return None,
        Access::Vfio => (VFIO_DRIVER.to_owned(), vec![die.address]),
        Access::Driver => {
            let offered = die
                .devices(layout.machine())
                .filter(|device| device.id == board);
            (
                layout.driver_for(index)?.to_owned(),
                offered.map(|device| device.address).collect(),
            )
        }
    };
    let forbids_peers = layout.forbids_peers();
    let after_bind = if driver == VFIO_DRIVER {
        None
    } else {
        layout.config().after_bind.clone()
    };
    Some(Binding {
        index,
        address: die.address,
        functions,
        driver,
        is_resident,
        forbids_peers,
        after_bind,
    })
}

/// A device can reach the others of its IOMMU group, so VFIO takes the group's dies or none.
fn check_isolation(host: &dyn Host, layout: &Layout, lease: &Lease) -> Result<()> {
    for die in lease.dies() {
        ensure!(
            layout.is_managed(die),
            "die {die} has its BARs and barswap leaves it alone; bind vfio-pci to it yourself"
        );
        ensure!(
            host.has_iommu(),
            "VFIO needs an IOMMU, and this machine has none in use; turn on VT-d in the \
             firmware's settings, and boot with intel_iommu=on"
        );
        // Under the rescan backend no other card is there, and this one is not yet.
        let Some((group, members)) = drivers::iommu_group(layout.inventory().die(die).address)
        else {
            continue;
        };
        let dies = layout
            .inventory()
            .dies
            .iter()
            .filter(|die| members.contains(&die.address));
        let others: Vec<_> = dies
            .map(|die| die.index)
            .filter(|&d| !lease.dies().any(|own| own == d))
            .collect();
        ensure!(
            others.is_empty(),
            "die {die} shares IOMMU group {group} with {}; lease them together",
            named("die", others)
        );
    }
    Ok(())
}
