//! Reading the small files that people hand over: the config, rig files and snapshots.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use barswap_protocol::size::{MIB, Size};

/// The largest config or rig file.
pub(crate) const MAX_FILE_BYTES: u64 = MIB;
pub(crate) const MAX_SNAPSHOT_BYTES: u64 = 16 * MIB;
pub(crate) const SNAPSHOT_FORMAT: &str = "barswap-snapshot";

/// The text of a file breaks a rule of its format.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, derive_more::From)]
#[error("{0}")]
#[from(String, &str)]
pub struct FormatError(String);

/// A file cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its case means")]
pub enum FileError {
    #[error("cannot read {}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}: {problem}", path.display())]
    Invalid { path: PathBuf, problem: FormatError },
}

/// Reads a text file and hands it to `parse`, naming the file in any error.
///
/// # Errors
/// If the file cannot be read, is too large or is not UTF-8, or if `parse` fails.
pub fn load<T>(
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, FormatError>,
) -> Result<T, FileError> {
    let invalid = |problem| FileError::Invalid {
        path: path.to_owned(),
        problem,
    };
    let unreadable = |source| FileError::Unreadable {
        path: path.to_owned(),
        source,
    };
    let file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    let mut limit = MAX_FILE_BYTES;
    (&file)
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .map_err(unreadable)?;
    if bytes.len() as u64 > limit && is_snapshot(&String::from_utf8_lossy(&bytes)) {
        limit = MAX_SNAPSHOT_BYTES;
        file.take(limit - MAX_FILE_BYTES)
            .read_to_end(&mut bytes)
            .map_err(unreadable)?;
    }
    if bytes.len() as u64 > limit {
        let limit = Size(limit);
        return Err(invalid(
            format!("larger than the limit of {limit}; is it the right file?").into(),
        ));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| invalid("not UTF-8 text; save it again as UTF-8".into()))?;
    parse(&text).map_err(invalid)
}

/// Does as [`load`] does, but gives the default where there is no such file.
pub(crate) fn load_or_default<T: Default>(
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, FormatError>,
) -> Result<T, FileError> {
    match load(path, parse) {
        Err(FileError::Unreadable { source, .. }) if source.kind() == ErrorKind::NotFound => {
            Ok(T::default())
        }
        loaded => loaded,
    }
}

/// Whether text is meant to be a snapshot, sound or not.
pub fn is_snapshot(text: &str) -> bool {
    snapshot_json(text).is_some()
}

/// Returns the text from the first line that opens an object, so that a prompt or a code fence does
/// no harm.
pub(crate) fn snapshot_json(text: &str) -> Option<&str> {
    let text = text.trim_start_matches('\u{feff}');
    let before = text
        .split_inclusive('\n')
        .take_while(|line| !line.trim_start().starts_with('{'));
    let json = &text[before.map(str::len).sum()..];
    json.contains(&format!("\"{SNAPSHOT_FORMAT}\""))
        .then_some(json)
}

/// Parses TOML whose `version` key, if it has one, must be 1.
///
/// # Errors
/// If the text is not TOML of that version and shape.
pub fn parse_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, FormatError> {
    // The version comes first: a newer file would otherwise be blamed for its newer keys.
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: Option<u32>,
    }
    let explain = |error: toml::de::Error| FormatError::from(error.to_string().trim_end());
    match toml::from_str::<Versioned>(text).map_err(explain)?.version {
        None | Some(1) => toml::from_str(text).map_err(explain),
        Some(other) => {
            Err(format!("version is {other}, but this barswap reads only version 1").into())
        }
    }
}

/// Fails with the rule that a file breaks.
pub(crate) fn require(holds: bool, rule: &str) -> Result<(), FormatError> {
    if holds { Ok(()) } else { Err(rule.into()) }
}
