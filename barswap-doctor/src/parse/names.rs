//! From the names that lspci prints back to the numbers behind them.

use std::collections::HashMap;
use std::sync::LazyLock;

use barswap_core::machine::boards::Boards;
use barswap_core::machine::lines::fields::hex;
use barswap_protocol::PciId;
use pci_ids::{Classes, Vendors};

/// The ids of each product name. Some products have several ids under one name.
static PRODUCTS: LazyLock<HashMap<String, Vec<PciId>>> = LazyLock::new(|| {
    let mut products: HashMap<_, Vec<_>> = HashMap::new();
    for vendor in Vendors::iter() {
        for device in vendor.devices() {
            let id = PciId {
                vendor: vendor.id(),
                device: device.id(),
            };
            products
                .entry(format!("{} {}", vendor.name(), device.name()))
                .or_default()
                .push(id);
        }
    }
    products
});

/// The number of each vendor name. If several share a name, it is the one with the most products.
static VENDORS: LazyLock<HashMap<&str, u16>> = LazyLock::new(|| {
    let mut vendors: Vec<_> = Vendors::iter().collect();
    vendors.sort_by_key(|vendor| (vendor.devices().count(), vendor.id()));
    vendors
        .into_iter()
        .map(|vendor| (vendor.name(), vendor.id()))
        .collect()
});

static CLASSES: LazyLock<HashMap<&str, u32>> = LazyLock::new(|| {
    let code = |class: u8, subclass: u8| u32::from(class) << 16 | u32::from(subclass) << 8;
    let classes = Classes::iter().map(|class| (class.name(), code(class.id(), 0)));
    let subclasses = Classes::iter().flat_map(|class| {
        class
            .subclasses()
            .map(|sub| (sub.name(), code(class.id(), sub.id())))
    });
    classes.chain(subclasses).collect()
});

/// Returns a product's id, or `None` if the name is unknown, or fits several ids of which none is
/// in the board table.
pub fn id(name: &str, boards: &Boards) -> Option<PciId> {
    match PRODUCTS.get(name).map(Vec::as_slice) {
        Some(&[only]) => Some(only),
        Some(several) => several
            .iter()
            .copied()
            .filter(|&id| boards.get(id).is_some())
            .min(),
        None => {
            // lspci prints `VENDOR Device 1234` for a product that is newer than its list.
            let (vendor, device) = name.rsplit_once(" Device ").filter(|(_, d)| d.len() == 4)?;
            Some(PciId {
                vendor: *VENDORS.get(vendor)?,
                device: hex(device)?,
            })
        }
    }
}

pub fn class(name: &str) -> Option<u32> {
    CLASSES.get(name).copied()
}
