//! What the end-to-end tests share: the programs under test, and a QEMU machine to run them in.

mod binaries;
pub mod vm;

pub use binaries::{binary, release_binary};
