//! Undoing what terminals, forums and mail do to a line.

const ESCAPE: char = '\x1b';
const BELL: char = '\x07';

/// Returns the line with single spaces, and without indentation, colours, quote marks or fences.
pub fn line<'a>(raw: &str, buffer: &'a mut String) -> &'a str {
    buffer.clear();
    let mut chars = raw.chars();
    while let Some(c) = chars.next() {
        match c {
            '!'..='~' => buffer.push(c),
            ESCAPE => skip_escape(&mut chars),
            '\u{feff}' | '\u{200b}' => {}
            _ if c.is_whitespace() && buffer.ends_with(' ') => {}
            _ if c.is_whitespace() => buffer.push(' '),
            _ if c.is_control() => {}
            _ => buffer.push(c),
        }
    }
    let line = buffer.trim_start_matches([' ', '>']);
    if line
        .strip_prefix("```")
        .is_some_and(|language| language.chars().all(char::is_alphabetic))
    {
        return "";
    }
    let line = line.trim_matches([' ', '`']);
    let line = line
        .trim_start_matches("[code]")
        .trim_start_matches("[CODE]");
    line.trim_end_matches("[/code]")
        .trim_end_matches("[/CODE]")
        .trim()
}

fn skip_escape(chars: &mut std::str::Chars<'_>) {
    match chars.next() {
        Some('[') => chars.find(|c| ('@'..='~').contains(c)),
        // Prompts set the window's title with this sequence.
        Some(']') => chars.find(|&c| c == BELL || c == '\\'),
        // `tput sgr0` resets the character set with this one.
        Some('(') => chars.next(),
        _ => None,
    };
}
