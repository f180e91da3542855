//! The line that begins a function's entry.
//!
//! ```text
//! 03:00.0 3D controller: NVIDIA Corporation GK210GL [Tesla K80] (rev a1)
//! 0000:03:00.0 3D controller [0302]: NVIDIA Corporation GK210GL [Tesla K80] [10de:102d] (rev a1)
//! 03:00.0 0302: 10de:102d (rev a1)
//! ```

use barswap_core::machine::lines::fields::{address, between, hex};
use barswap_protocol::PciAddress;

use crate::parse::function::Function;
use crate::parse::names;

const MAX_NAME_CHARS: usize = 200;

pub fn read(line: &str) -> Option<(PciAddress, Function)> {
    let (path, rest) = line.split_once(' ')?;
    // `lspci -PP` puts the bridges above it first.
    let address = address(path.rsplit('/').next()?)?;
    let (class_name, description) = rest.split_once(": ")?;
    let mut function = product(description);
    let interface = between(description, "(prog-if ", ')').and_then(|text| text.get(..2));
    let interface = interface.and_then(hex::<u8>).unwrap_or(0);
    function.class = class(class_name).map(|class| class | u32::from(interface));
    // A function that does not answer reads as all ones.
    function.is_lost = description.contains("(rev ff)");
    let is_heading = function.class.is_some() || class_name.starts_with(char::is_uppercase);
    is_heading.then_some((address, function))
}

/// Returns a function with the id in `description`, or else with that as its name.
pub fn product(description: &str) -> Function {
    let name = [" (rev ", " (prog-if "]
        .iter()
        .fold(description, |text, mark| {
            text.split_once(mark).map_or(text, |(name, _)| name)
        });
    let id = last_word(name).parse().ok();
    let name = id
        .is_none()
        .then(|| name.chars().take(MAX_NAME_CHARS).collect());
    Function {
        id,
        name,
        ..Function::default()
    }
}

fn class(name: &str) -> Option<u32> {
    let digits = last_word(name);
    match hex::<u32>(digits) {
        Some(number) if digits.len() == 4 => Some(number << 8),
        _ => names::class(name),
    }
}

/// Returns the last word without its brackets, which is where `lspci -nn` puts a number.
fn last_word(text: &str) -> &str {
    text.rsplit(' ')
        .next()
        .unwrap_or(text)
        .trim_matches(['[', ']'])
}
