//! Opens a model's file, or all the parts of a split one: NAME-00001-of-00003.gguf and so on.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::parse::{MAX_TENSORS, at_most, parse};
use super::{GgufError, Header, MAX_DATA_BYTES, Problem};

const MAX_PARTS: u64 = u16::MAX as u64;

/// Returns the file to give llama.cpp, and its header with the tensors of every part.
pub fn read(path: &Path) -> Result<(PathBuf, Header), GgufError> {
    let invalid = |problem: Problem| problem.at(path);
    let given = read_file(path).map_err(invalid)?;
    let (part, parts) = numbering(&given);
    if parts <= 1 {
        check_tensors(&given).map_err(invalid)?;
        return Ok((path.to_owned(), given));
    }
    at_most("the number of parts", parts.max(part), MAX_PARTS).map_err(invalid)?;
    let stem = path
        .as_os_str()
        .as_bytes()
        .strip_suffix(ending(part, parts).as_bytes());
    let stem = stem.ok_or_else(|| invalid(Problem::RenamedPart { part, parts }))?;
    let path_of = |part| {
        let mut path = OsStr::from_bytes(stem).to_owned();
        path.push(ending(part, parts));
        PathBuf::from(path)
    };

    let mut whole = if part == 1 {
        given
    } else {
        read_part(path_of(1), 1, parts)?
    };
    for part in 2..=parts {
        let header = read_part(path_of(part), part, parts)?;
        whole.tensors.extend(header.tensors);
        let count = whole.tensors.len() as u64;
        at_most("the number of tensors", count, MAX_TENSORS).map_err(invalid)?;
    }
    let found = whole.tensors.len() as u64;
    if let Some(listed) = whole.number("split.tensors.count")
        && listed != found
    {
        let how = format!("they have {found} tensors, and the first part expects {listed}");
        return Err(invalid(Problem::MismatchedParts(how)));
    }
    check_tensors(&whole).map_err(invalid)?;
    Ok((path_of(1), whole))
}

/// Returns which part this is, counting from 1, and how many parts there are.
fn numbering(header: &Header) -> (u64, u64) {
    let index = header.number("split.no").unwrap_or(0);
    (
        index.saturating_add(1),
        header.number("split.count").unwrap_or(1),
    )
}

fn ending(part: u64, parts: u64) -> String {
    format!("-{part:05}-of-{parts:05}.gguf")
}

fn read_part(path: PathBuf, part: u64, parts: u64) -> Result<Header, GgufError> {
    match read_file(&path) {
        Ok(header) if numbering(&header) == (part, parts) => Ok(header),
        Ok(header) => {
            let (part, parts) = numbering(&header);
            let how = format!("this one says that it is part {part} of {parts}");
            Err(Problem::MismatchedParts(how).at(path))
        }
        Err(Problem::Io(error)) if error.kind() == ErrorKind::NotFound => {
            Err(GgufError::MissingPart { path, part, parts })
        }
        Err(error) => Err(error.at(path)),
    }
}

fn read_file(path: &Path) -> Result<Header, Problem> {
    // The type is checked first, since opening a pipe would wait for a writer.
    let metadata = fs::metadata(path)?;
    let (what, remedy) = if metadata.is_file() {
        return parse(File::open(path)?, metadata.len());
    } else if metadata.is_dir() {
        (
            "a folder",
            "name a .gguf file in it, or make one with llama.cpp's convert_hf_to_gguf.py",
        )
    } else {
        ("a pipe or a device", "name a file on disk")
    };
    Err(Problem::OtherFormat { what, remedy })
}

fn check_tensors(header: &Header) -> Result<(), Problem> {
    let sizes = header.tensors.iter().map(|tensor| tensor.bytes);
    let bytes = sizes.fold(0, u64::saturating_add);
    at_most("the size of the tensors", bytes, MAX_DATA_BYTES)?;
    let names = header.tensors.iter().map(|tensor| &tensor.name);
    match names.duplicates().next() {
        Some(name) => Err(Problem::Damaged(format!("tensor {name} appears twice"))),
        None => Ok(()),
    }
}
