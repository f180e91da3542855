//! Where a function sits, and what it is.

use std::fmt;
use std::str::FromStr;

use pci_ids::FromId;
use serde::{Deserialize, Serialize};

/// A function's place on the bus, written `0000:0f:00.0`. The order is PCI order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// Whether both are functions of one device.
    pub fn same_device(self, other: Self) -> bool {
        Self { function: other.function, ..self } == other
    }
}

/// A bus directly below a host bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RootBus {
    pub domain: u32,
    pub bus: u8,
}

impl From<PciAddress> for RootBus {
    fn from(address: PciAddress) -> Self {
        Self { domain: address.domain, bus: address.bus }
    }
}

/// Vendor and device numbers, written `10de:102d`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciId {
    pub vendor: u16,
    pub device: u16,
}

impl PciId {
    pub const NVIDIA: u16 = 0x10de;
    pub const AMD: u16 = 0x1002;

    /// The product's name in the PCI ID Repository: "Tesla K80" out of "GK210GL [Tesla K80]".
    pub fn name(self) -> String {
        let Some(device) = pci_ids::Device::from_vid_pid(self.vendor, self.device) else {
            let vendor = pci_ids::Vendor::from_id(self.vendor).map_or("Device", |v| v.name());
            return format!("{vendor} {self}");
        };
        let product = device.name().strip_suffix(']').and_then(|name| name.split_once('['));
        product.map_or(device.name(), |(_, product)| product).to_owned()
    }

    /// The value of the first config register.
    pub fn register(self) -> u32 {
        u32::from(self.device) << 16 | u32::from(self.vendor)
    }
}

/// A field of exactly `digits` hexadecimal digits.
fn hex_field<T: TryFrom<u32>>(text: &str, digits: std::ops::RangeInclusive<usize>) -> Option<T> {
    let well_formed = digits.contains(&text.len()) && text.bytes().all(|b| b.is_ascii_hexdigit());
    if well_formed { u32::from_str_radix(text, 16).ok()?.try_into().ok() } else { None }
}

impl FromStr for PciAddress {
    type Err = String;

    /// The domain may be left out, as lspci does.
    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (rest, function) = text.split_once('.')?;
            let (rest, device) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0000", rest));
            Some(Self {
                domain: hex_field(domain, 4..=8)?,
                bus: hex_field(bus, 2..=2)?,
                device: hex_field(device, 2..=2).filter(|&device| device < 32)?,
                function: hex_field(function, 1..=1).filter(|&function| function < 8)?,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not a PCI address such as 0000:0f:00.0"))
    }
}

impl FromStr for PciId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (vendor, device) = text.trim().split_once(':')?;
            Some(Self { vendor: hex_field(vendor, 4..=4)?, device: hex_field(device, 4..=4)? })
        };
        parse().ok_or_else(|| {
            format!("{text:?} is not a PCI id such as \"10de:102d\"; `lspci -nn` shows each card's")
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

macro_rules! stored_as_text {
    ($($name:ident),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}

stored_as_text!(PciAddress, PciId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_with_or_without_a_domain() {
        for text in ["0000:0f:00.1", "0F:00.1"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:0f:00.1");
        }
        for text in ["", "0f:00", "0f:20.0", "0f:00.8", "+f:00.0", "12:34:56.7"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn names_come_from_the_id_repository() {
        assert_eq!("10DE:102D".parse::<PciId>().unwrap().name(), "Tesla K80");
    }
}
