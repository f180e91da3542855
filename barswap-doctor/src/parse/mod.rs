//! Reading what owners paste.

use barswap_core::report::Report;

pub const MAX_REPORT_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("this is not the output of lspci, dmesg, /proc/iomem, lscpu or lstopo")]
    NotAReport,
}

pub fn read(source: impl std::io::Read) -> Result<String, ParseError> {
    Ok(std::io::read_to_string(source)?)
}

pub fn report(_texts: &[String]) -> Result<Report, ParseError> {
    Err(ParseError::NotAReport)
}
