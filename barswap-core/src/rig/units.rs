//! Rates and times as people write them. Rates are decimal, unlike sizes.

use std::str::FromStr;

use barswap_protocol::text::decimal;
use derive_more::Display;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// Bytes a second, one way. It reads `0.4GB/s`, `985 MB/s`, `200Gb/s` and `200 Gbps`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Display)]
#[display("{}", scaled(*_0, [("TB/s", 1e12), ("GB/s", 1e9), ("MB/s", 1e6), ("kB/s", 1e3)]))]
pub struct Rate(pub f64);

/// A time. It reads `0.8ms`, `2 us` and `500ns`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Display)]
#[display("{}", scaled(*_0, [("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)]))]
pub struct Seconds(pub f64);

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    Some((number.trim().parse().ok()?, unit.trim()))
}

/// Returns a value in the largest unit that it reaches.
fn scaled(value: f64, units: [(&str, f64); 4]) -> String {
    let (name, unit) = units
        .into_iter()
        .find(|&(_, unit)| value >= unit)
        .unwrap_or(units[3]);
    format!("{} {name}", decimal(value / unit))
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let not_a_rate =
            || format!("{text:?} is not a rate; write one such as \"0.4GB/s\" or \"200Gb/s\"");
        let (number, unit) = number_and_unit(text).ok_or_else(not_a_rate)?;
        let lower = unit.to_ascii_lowercase();
        let (prefix, rest) = lower.split_at_checked(1).ok_or_else(not_a_rate)?;
        let scale = match prefix {
            "k" => 1e3,
            "m" => 1e6,
            "g" => 1e9,
            "t" => 1e12,
            _ => return Err(not_a_rate()),
        };
        let is_bits = match rest {
            "bit/s" => true,
            "b/s" if unit == lower => {
                let start = format!("{number}{}", prefix.to_ascii_uppercase());
                return Err(format!(
                    "{text:?} could be bits or bytes; write {start}b/s for bits or {start}B/s for \
                     bytes"
                ));
            }
            "b/s" | "bps" => unit.contains('b'),
            _ => return Err(not_a_rate()),
        };
        let bytes = number * scale / if is_bits { 8.0 } else { 1.0 };
        if !(1e6..=1e14).contains(&bytes) {
            return Err(format!(
                "{text:?} is out of range; a rate is 1MB/s to 100TB/s"
            ));
        }
        Ok(Self(bytes))
    }
}

impl FromStr for Seconds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let seconds = number_and_unit(text).and_then(|(number, unit)| {
            let in_a_second = match unit.to_lowercase().as_str() {
                "s" => 1.0,
                "ms" => 1e3,
                "us" | "\u{b5}s" | "\u{3bc}s" => 1e6,
                "ns" => 1e9,
                _ => return None,
            };
            Some(number / in_a_second)
        });
        seconds
            .filter(|seconds| (0.0..=60.0).contains(seconds))
            .map(Self)
            .ok_or_else(|| {
                format!(
                    "{text:?} is not a time of 0s to 60s; write one such as \"0.8ms\" or \"500ns\""
                )
            })
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(
            deserializer,
            "expected a rate with its unit, in quotes, such as \"0.4GB/s\"",
        )
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(
            deserializer,
            "expected a time with its unit, in quotes, such as \"0.8ms\"",
        )
    }
}

fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
    if_not_text: &str,
) -> Result<T, D::Error> {
    let text = String::deserialize(deserializer).map_err(|_| D::Error::custom(if_not_text))?;
    text.parse().map_err(D::Error::custom)
}
