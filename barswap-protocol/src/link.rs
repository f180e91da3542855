//! PCI Express link speeds.

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// Transfers a second, in tenths of a GT/s, for generations 1 to 6.
const RATES: [u16; 6] = [25, 50, 80, 160, 320, 640];

/// A link's generation and number of lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display("Gen{generation} x{width}")]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// The generation of PCI Express, from 1.
    pub generation: u8,
    /// The number of lanes.
    pub width: u8,
}

impl Link {
    /// Reads a rate such as `2.5` or `8.0`, in GT/s. Returns `None` for a link that is down.
    pub fn from_rate(rate: &str, width: u8) -> Option<Self> {
        let tenths = rate.parse::<f32>().ok()? * 10.0;
        let (generation, _) = (1..)
            .zip(RATES)
            .find(|&(_, known)| f32::from(known) == tenths)?;
        (width > 0).then_some(Self { generation, width })
    }

    /// Whether its generation is a known one, and it has lanes.
    pub fn is_possible(self) -> bool {
        (1..=RATES.len()).contains(&self.generation.into()) && self.width > 0
    }

    /// Returns the bytes a second in one direction, after line coding.
    pub fn bandwidth(self) -> u64 {
        let rate = RATES
            .get(usize::from(self.generation).wrapping_sub(1))
            .copied()
            .unwrap_or(0);
        let raw = u64::from(rate) * 100_000_000 / 8 * u64::from(self.width);
        if self.generation <= 2 {
            raw * 8 / 10
        } else {
            raw * 128 / 130
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidth_allows_for_line_coding() {
        assert_eq!(Link::from_rate("5.0", 1).unwrap().bandwidth(), 500_000_000);
        assert_eq!(
            Link::from_rate("8", 16).unwrap().bandwidth() / 10_000_000,
            1575
        );
        assert_eq!(Link::from_rate("Unknown", 1), None);
    }
}
