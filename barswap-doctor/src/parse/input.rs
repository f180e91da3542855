//! From a file's bytes to text.

use std::io::Read;

use flate2::read::MultiGzDecoder;

use super::{MAX_REPORT_BYTES, ParseError};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const OVER_THE_LIMIT: u64 = MAX_REPORT_BYTES as u64 + 1;

/// Returns the text in `source`, which may be compressed with gzip. A cut-off file gives what it
/// holds.
pub fn read(source: impl Read) -> Result<String, ParseError> {
    let mut bytes = Vec::new();
    source.take(OVER_THE_LIMIT).read_to_end(&mut bytes)?;
    if bytes.starts_with(&GZIP_MAGIC) && bytes.len() <= MAX_REPORT_BYTES {
        let packed = std::mem::take(&mut bytes);
        let mut unpacked = MultiGzDecoder::new(packed.as_slice()).take(OVER_THE_LIMIT);
        // After an error, `bytes` holds what came before the damage.
        if unpacked.read_to_end(&mut bytes).is_err() && bytes.is_empty() {
            return Err(ParseError::DamagedGzip);
        }
    }
    if bytes.len() > MAX_REPORT_BYTES {
        return Err(ParseError::TooLarge);
    }
    if is_utf16(&bytes) {
        return Err(ParseError::Utf16);
    }
    // A one-byte stand-in keeps the text within the limit, which U+FFFD would not.
    Ok(String::from_utf8(bytes).unwrap_or_else(|error| {
        let chunks = error.as_bytes().utf8_chunks();
        chunks
            .flat_map(|chunk| [chunk.valid(), stand_in(chunk.invalid())])
            .collect()
    }))
}

fn stand_in(invalid: &[u8]) -> &'static str {
    match invalid {
        [] => "",
        // Latin-1 writes a no-break space as this byte.
        [0xa0] => " ",
        _ => "?",
    }
}

/// Recognises UTF-16 by its byte order mark, or by the zero that goes with each ASCII character.
fn is_utf16(bytes: &[u8]) -> bool {
    let is_ascii_unit = |unit: &[u8]| matches!(unit, [0, 1..=0x7f] | [1..=0x7f, 0]);
    matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
        || bytes
            .get(..32)
            .is_some_and(|start| start.chunks(2).all(is_ascii_unit))
}
