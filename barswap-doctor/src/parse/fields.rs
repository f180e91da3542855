//! Numbers and names that several formats share.

use barswap_core::Range;
use barswap_core::pci::{PciAddress, RootBus};

/// With or without `0x`.
pub fn hex<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let digits = text.strip_prefix("0x").unwrap_or(text);
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))?.try_into().ok()
}

/// `e0000000-efffffff`. `None` for a closed window, whose start is above its end.
pub fn range(text: &str) -> Option<Range> {
    let (start, last) = text.split_once('-')?;
    Range::new(hex(start)?, hex(last)?)
}

/// A power of two written `128`, `16M` or `16MB`.
pub fn size(text: &str) -> Option<u64> {
    let text = text.strip_suffix('B').unwrap_or(text);
    let (number, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let power = ["", "K", "M", "G", "T", "P", "E"].iter().position(|&known| known == unit)?;
    number.parse::<u64>().ok()?.checked_mul(1 << (10 * power)).filter(|n| n.is_power_of_two())
}

/// The text after the first `open`, up to the next `close`. A cut-off field gives `None`.
pub fn between<'a>(text: &'a str, open: &str, close: char) -> Option<&'a str> {
    Some(after(text, open)?.split_once(close)?.0)
}

/// The text after the first `marker`.
pub fn after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    // Most lines lack the marker, and `contains` finds that out several times faster.
    text.contains(marker).then(|| text.split_once(marker)).flatten().map(|(_, rest)| rest)
}

pub fn first_word(text: &str) -> &str {
    text.split(' ').next().unwrap_or(text)
}

pub fn address(text: &str) -> Option<PciAddress> {
    // A failed parse builds a message, which is too slow for every word of a report.
    let has_shape =
        text.len() <= 16 && matches!(text.as_bytes(), [.., _, _, b':', _, _, b'.', b'0'..=b'7']);
    has_shape.then(|| text.parse().ok()).flatten()
}

/// `0000:80`.
pub fn bus(text: &str) -> Option<RootBus> {
    let (domain, bus) = text.split_once(':').filter(|(d, b)| d.len() >= 4 && b.len() == 2)?;
    Some(RootBus { domain: hex(domain)?, bus: hex(bus)? })
}
