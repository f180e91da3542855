//! Joining the lines that mail and terminals break.

use std::borrow::Cow;

use barswap_core::machine::lines::log::device_message;

use super::has_any;

/// Quoted-printable breaks a line at 76 characters, or a few sooner.
const SHORTEST_SOFT_LINE: usize = 60;
const ESCAPES: [(&str, &str); 5] = [
    ("=20\n", "\n"),
    ("=20\r", "\r"),
    ("=09", "\t"),
    ("=C2=A0", " "),
    ("=3D", "="),
];

/// The longest line that a parser reads.
const LONGEST_LINE: usize = 512;

/// Words that mark a line which a parser reads. A line with one is never a continuation.
const MARKS: [&str; 9] = [
    "NVRM:",
    "pci_bus ",
    "BIOS-e820:",
    "probe of ",
    "hv_pci ",
    "ommand line:",
    "Region ",
    "Memory at ",
    "behind bridge:",
];

/// The words of those lines, but for numbers. Anything else is prose, or another message.
const WORDS: &str = "0M 32-bit 64-bit 64bit @ BAR BAR0 BAR1 BAR2 BAR3 Downstream Endpoint I/O \
     Legacy MMIO Need NVIDIA PCI PCIe Port ROM Root Switch Upstream VF VFs VM Consider address \
     assign assigned at base bridge bus can't claim class compatible conflict contains device \
     disabled driver error failed for high ignored invalid io is low mem mmio no non-prefetchable \
     of pref prefetchable probe quiet reconfiguring reg region released releasing reserved \
     resource ro root size space splash the to type unassigned usable virtual window with your";

/// Undoes quoted-printable, where the text shows its signs.
pub fn unquoted(text: &str) -> Cow<'_, str> {
    let is_broken = |line: &str| {
        let line = line.trim_end_matches(['\r', '\n']);
        line.ends_with('=') && !line.ends_with("==") && line.len() >= SHORTEST_SOFT_LINE
    };
    if !text.contains("=3D") && !text.lines().any(is_broken) {
        return text.into();
    }
    let mut whole = String::with_capacity(text.len());
    let mut is_continued = false;
    for line in text
        .split_inclusive('\n')
        .filter(|line| !line.trim().is_empty())
    {
        // grep may have taken the second half away, so a new message is no continuation.
        if is_continued && device_message(line).is_some() {
            whole += "=\n";
        }
        // A reply quotes both halves, and the second quote mark is no part of the line.
        let rest = if is_continued {
            line.strip_prefix("> ").unwrap_or(line)
        } else {
            line
        };
        is_continued = is_broken(line);
        whole += if is_continued {
            rest.trim_end().trim_end_matches('=')
        } else {
            rest
        };
    }
    ESCAPES
        .iter()
        .fold(whole, |text, (escape, plain)| text.replace(escape, plain))
        .into()
}

/// Adds `next` to `line`, if that is where it was broken off. Both are clean.
pub fn join(line: &mut String, next: &str) -> bool {
    let first = next.split(' ').next().unwrap_or(next);
    // Most lines begin with a label or a time, and fail this first test.
    let has_time = next.starts_with('[')
        && next[1..]
            .trim_start()
            .starts_with(|c: char| c.is_ascii_digit())
        && first != "[32-bit]"
        && first != "[64-bit]"
        && !is_id(first);
    if has_time || line.len() + next.len() > LONGEST_LINE || line.is_empty() || next == "--" {
        return false;
    }
    let last = line.rsplit(' ').next().unwrap_or(line);
    let is_open = line.rfind('[') > line.rfind(']');
    let is_one_word = is_one_word(last, first);
    let goes_on = is_open && next.contains(']') && !next.contains(": ")
        || is_id(first)
        || next.split(' ').skip(is_one_word.into()).all(is_known);
    let is_heading = || (is_open || is_id(first)) && line.contains("]: ") | line.contains("r: ");
    // grep may have left the second half of another line.
    let is_whole = line.ends_with("]: assigned")
        || line.ends_with(']') && line.contains(": BAR ") && !next.starts_with(':');
    if !goes_on || is_whole || matters(next) || !matters(line) && !is_heading() {
        return false;
    }
    if !is_one_word {
        line.push(' ');
    }
    line.push_str(next);
    true
}

fn matters(line: &str) -> bool {
    has_any(line, &MARKS) || device_message(&format!("{line} ")).is_some()
}

/// Whether a word is an id such as `[10de:102d]`.
fn is_id(word: &str) -> bool {
    matches!(word.as_bytes(), [b'[', _, _, _, _, b':', _, _, _, _, b']'])
}

fn bare(word: &str) -> &str {
    word.trim_matches(['[', ']', '(', ')', ':', ';', ',', '.'])
}

fn is_word(word: &str) -> bool {
    WORDS.split(' ').any(|known| known == bare(word))
}

/// Whether a word is an address or a range of them, in the kernel's way or in lspci's.
fn is_address(word: &str) -> bool {
    let is_hex = |part: &str| part.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
    bare(word)
        .split('-')
        .all(|part| is_hex(part.strip_prefix("0x").unwrap_or(part)))
}

fn is_known(word: &str) -> bool {
    let word = word.trim_matches(['<', '>']);
    is_word(word) || is_address(word) || word.contains('=') || word.starts_with("(PCI:")
}

/// Whether a break fell within a word. A terminal breaks a line anywhere, and mail only at a space.
fn is_one_word(last: &str, first: &str) -> bool {
    let whole = format!("{last}{first}");
    let is_closed = last.ends_with([']', ')', ':', ';', ',']);
    // No message has two numbers in a row.
    let is_digit = |c: char| c.is_ascii_hexdigit() || c == ':';
    let is_number = last.ends_with(is_digit) && first.starts_with(is_digit) && !is_word(first);
    first.starts_with([']', ')', ':', ';', ','])
        || is_number && !is_word(last) && (!is_closed || last.starts_with('['))
        || last.ends_with(['[', '('])
        || last.contains("(P") && !last.contains(')')
        || last.starts_with("[s") && !last.contains(']')
        || !is_closed && whole.ends_with("#012NVRM:")
        || last.starts_with('<') && !last.contains('>')
        || !is_closed && is_word(&whole) && !(is_word(last) && is_word(first))
        || !is_closed && bare(&whole).starts_with("0x") && is_address(&whole) && !is_word(first)
}
