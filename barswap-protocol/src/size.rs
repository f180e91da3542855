//! Sizes as people write them. Every unit is binary, because a "16G" BAR is 16 GiB.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

use crate::ParseError;
use crate::text::decimal;

/// The bytes in a kibibyte.
pub const KIB: u64 = 1 << 10;
/// The bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// The bytes in a gibibyte.
pub const GIB: u64 = 1 << 30;

const UNITS: [(&str, u64); 4] = [("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)];

/// A number of bytes. It reads `4096`, `0x1000`, `4K`, `4 KiB` and `4kb` alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let lower = text.trim().to_ascii_lowercase();
        let bytes = match lower.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => {
                let digits = lower.trim_end_matches(|c: char| !c.is_ascii_digit());
                let unit = match lower[digits.len()..].trim() {
                    "" | "b" => Some(1),
                    "k" | "kb" | "kib" => Some(KIB),
                    "m" | "mb" | "mib" => Some(MIB),
                    "g" | "gb" | "gib" => Some(GIB),
                    "t" | "tb" | "tib" => Some(1 << 40),
                    _ => None,
                };
                digits
                    .parse::<u64>()
                    .ok()
                    .zip(unit)
                    .and_then(|(n, unit)| n.checked_mul(unit))
            }
        };
        bytes.map(Self).ok_or_else(|| {
            ParseError::new(
                text,
                "a size; write a whole number such as 4096, 0x1000 or 16GiB",
            )
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|(_, unit)| self.0 >= *unit) {
            None => write!(f, "{} B", self.0),
            Some((name, unit)) => write!(f, "{} {name}", decimal(self.0 as f64 / *unit as f64)),
        }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a size, such as \"16GiB\"")]
        enum Written {
            Bytes(u64),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Bytes(bytes) => Ok(Self(bytes)),
            Written::Text(text) => text.parse().map_err(serde::de::Error::custom),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_binary() {
        for text in [
            "16G",
            "16GiB",
            " 16 gb ",
            "16384M",
            "0x400000000",
            "17179869184",
        ] {
            assert_eq!(text.parse(), Ok(Size(16 * GIB)), "{text}");
        }
    }

    #[test]
    fn nonsense_and_overflow_are_refused() {
        for text in ["", "G", "1.5G", "-1", "16X", "0x", "99999999999T", "é"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_unit() {
        let printed = [256, 10 * GIB, 1536 * MIB].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["256 B", "10 GiB", "1.5 GiB"]);
    }
}
