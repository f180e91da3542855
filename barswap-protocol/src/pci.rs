//! Where a function sits, and what it is.

use std::path::Path;
use std::str::FromStr;

use derive_more::{Debug, Display};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::ParseError;

/// A function's place on the bus, written `0000:0f:00.0`. The order is PCI order.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Debug,
    Display,
    SerializeDisplay,
    DeserializeFromStr,
)]
#[display("{domain:04x}:{bus:02x}:{device:02x}.{function}")]
#[debug("{self}")]
pub struct PciAddress {
    /// The segment, which is 0 on most machines.
    pub domain: u32,
    /// The bus within the segment.
    pub bus: u8,
    /// The device on the bus, from 0 to 31.
    pub device: u8,
    /// The function of the device, from 0 to 7.
    pub function: u8,
}

impl PciAddress {
    /// Returns the device and function as one byte, as the kernel has them.
    pub fn devfn(self) -> u8 {
        self.device << 3 | self.function
    }

    /// Returns the function that a sysfs path ends in.
    pub fn from_path(path: &Path) -> Option<Self> {
        path.file_name()?.to_str()?.parse().ok()
    }

    /// Whether both are functions of one device.
    pub fn same_device(self, other: Self) -> bool {
        Self {
            function: other.function,
            ..self
        } == other
    }
}

/// Vendor and device numbers, written `10de:102d`.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Debug,
    Display,
    SerializeDisplay,
    DeserializeFromStr,
)]
#[display("{vendor:04x}:{device:04x}")]
#[debug("{self}")]
pub struct PciId {
    /// The maker's number.
    pub vendor: u16,
    /// The maker's number for the chip.
    pub device: u16,
}

impl PciId {
    /// NVIDIA's vendor number.
    pub const NVIDIA: u16 = 0x10de;
    /// AMD's vendor number.
    pub const AMD: u16 = 0x1002;

    /// Returns the value of the first config register.
    pub fn register(self) -> u32 {
        u32::from(self.device) << 16 | u32::from(self.vendor)
    }
}

/// Reads a hexadecimal field that has one of these numbers of digits.
fn hex_field<T: TryFrom<u32>>(text: &str, digits: std::ops::RangeInclusive<usize>) -> Option<T> {
    let well_formed = digits.contains(&text.len()) && text.bytes().all(|b| b.is_ascii_hexdigit());
    if well_formed {
        u32::from_str_radix(text, 16).ok()?.try_into().ok()
    } else {
        None
    }
}

impl FromStr for PciAddress {
    type Err = ParseError;

    /// The domain may be left out, as lspci does.
    fn from_str(text: &str) -> Result<Self, ParseError> {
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
        parse().ok_or_else(|| ParseError::new(text, "a PCI address such as 0000:0f:00.0"))
    }
}

impl FromStr for PciId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = || {
            let (vendor, device) = text.trim().split_once(':')?;
            Some(Self {
                vendor: hex_field(vendor, 4..=4)?,
                device: hex_field(device, 4..=4)?,
            })
        };
        parse().ok_or_else(|| {
            ParseError::new(
                text,
                "a PCI id such as \"10de:102d\"; `lspci -nn` shows each card's",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_with_or_without_a_domain() {
        for text in ["0000:0f:00.1", "0F:00.1"] {
            assert_eq!(
                text.parse::<PciAddress>().unwrap().to_string(),
                "0000:0f:00.1"
            );
        }
        for text in ["", "0f:00", "0f:20.0", "0f:00.8", "+f:00.0", "12:34:56.7"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
