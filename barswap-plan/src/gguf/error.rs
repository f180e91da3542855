use std::io;
use std::path::PathBuf;

use barswap_protocol::size::Size;

#[derive(Debug, thiserror::Error)]
pub enum GgufError {
    #[error("cannot read {}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}: {problem}", path.display())]
    Invalid { path: PathBuf, problem: Problem },
    #[error(
        "part {part} of {parts} is missing: {}; download every part into the same folder",
        path.display()
    )]
    MissingPart {
        path: PathBuf,
        part: u64,
        parts: u64,
    },
}

/// What is wrong with one file.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("this is {what}, not a GGUF model; {remedy}")]
    OtherFormat {
        what: &'static str,
        remedy: &'static str,
    },
    #[error("this is GGUF version {0}, and only 2 and 3 can be read; convert the model again")]
    Version(u32),
    #[error("this GGUF file is big-endian; download or convert a little-endian one")]
    BigEndian,
    #[error("the file ends inside its header, after {}; download it again", Size(*length))]
    TruncatedHeader { length: u64 },
    #[error(
        "the file is truncated: it has {} and lacks the last {}; finish the download",
        Size(*length),
        Size(*missing)
    )]
    TruncatedData { length: u64, missing: u64 },
    #[error("the header is damaged: {0}; download it again")]
    Damaged(String),
    #[error(
        "tensor {tensor} has type {number}, which is retired or belongs to a newer llama.cpp, \
         Ollama or a fork; choose another quantisation"
    )]
    UnknownType { tensor: String, number: u32 },
    #[error(
        "this is part {part} of {parts}, but its name does not end in -{part:05}-of-{parts:05}\
         .gguf, which llama.cpp needs to find the others; give the parts their names back"
    )]
    RenamedPart { part: u64, parts: u64 },
    #[error("the parts do not belong together: {0}; download them all again from one source")]
    MismatchedParts(String),
}

impl Problem {
    /// Returns the error for the file that has this problem.
    pub(super) fn at(self, path: impl Into<PathBuf>) -> GgufError {
        let path = path.into();
        match self {
            Self::Io(source) => GgufError::Unreadable { path, source },
            problem => GgufError::Invalid { path, problem },
        }
    }
}
