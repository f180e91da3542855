//! Pieces of the sentences in messages.

use std::fmt::Display;

/// A message keeps this many characters at each end of a line, and this many lines at each of its
/// own.
const KEPT_CHARACTERS: usize = 500;
const KEPT_LINES: usize = 20;

/// Returns "1 die" or "2 dies".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns a number with up to two decimals, and no zeros at its end.
pub fn decimal(number: f64) -> String {
    let exact = format!("{number:.2}");
    exact.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Returns the items with `separator` between them.
pub fn joined<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(separator)
}

/// Returns "die 6", "dies 6 and 7" or "dies 1, 6 and 7".
pub fn named<T: Display>(noun: &str, items: impl IntoIterator<Item = T>) -> String {
    match items.into_iter().collect::<Vec<_>>().as_slice() {
        [] => format!("no {noun}s"),
        [only] => format!("{noun} {only}"),
        [most @ .., last] => format!("{noun}s {} and {last}", joined(most, ", ")),
    }
}

/// Returns someone else's text without the control characters that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { '?' } else { c })
        .collect()
}

/// Returns an error or a note as a program may print it. It can quote any file, so it loses its
/// control characters, and the middle of whatever is far too long. Every program's errors go
/// through this.
pub fn presentable(message: impl Display) -> String {
    let message = format!("{message:#}");
    let line = |line: &str| {
        let characters: Vec<_> = printable(&line.replace('\t', " ")).chars().collect();
        String::from_iter(ends(&characters, KEPT_CHARACTERS, '…'))
    };
    let lines: Vec<_> = message.lines().collect();
    joined(ends(&lines, KEPT_LINES, "…").into_iter().map(line), "\n")
}

/// Returns the first and last `kept` items, with `gap` in place of any between them.
fn ends<T: Copy>(items: &[T], kept: usize, gap: T) -> Vec<T> {
    if items.len() <= 2 * kept {
        return items.to_vec();
    }
    [&items[..kept], &[gap], &items[items.len() - kept..]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_lines_and_both_ends_but_no_control_character() {
        assert_eq!(presentable("a\x1b[2J\u{9b}\r\n\tb\rc"), "a?[2J?\n b?c");
        let long = format!("start{}end\n", "é".repeat(5000)).repeat(100) + "do this next";
        let shown = presentable(long);
        assert!(shown.starts_with("starté") && shown.ends_with("éend\ndo this next"));
        assert_eq!(shown.lines().count(), 41);
        assert!(shown.lines().all(|line| line.chars().count() <= 1001));
    }
}
