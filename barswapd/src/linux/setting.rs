//! The sysfs attributes that barswap changes.

use barswap_core::pci::PciAddress;
use serde::{Deserialize, Serialize};

/// The `driver_override` of a swapped die. No driver has this name, so none binds.
pub const NO_DRIVER: &str = "barswap";

/// A function's sysfs attribute that barswap changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attribute {
    /// A bridge that suspends takes writes, and undoes them when it wakes.
    PowerControl,
    DriverOverride,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setting {
    pub device: PciAddress,
    pub attribute: Attribute,
    pub value: String,
}
