//! Pieces of the sentences in messages.

use std::fmt::Display;

/// "1 die", "2 dies".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The items with `separator` between them.
pub fn joined<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// "die 6", "dies 6 and 7", "dies 1, 6 and 7".
pub fn named<T: Display>(noun: &str, items: impl IntoIterator<Item = T>) -> String {
    match items.into_iter().collect::<Vec<_>>().as_slice() {
        [] => format!("no {noun}s"),
        [only] => format!("{noun} {only}"),
        [most @ .., last] => format!("{noun}s {} and {last}", joined(most, ", ")),
    }
}

/// Someone else's text, without the control characters that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { '?' } else { c }).collect()
}
