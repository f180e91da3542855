//! What the end-to-end tests share: the programs under test, and a QEMU machine to run them in.

mod binaries;
pub mod excerpts;
pub mod host;
mod libcuda;
pub mod package;
pub mod sim;
pub mod traces;
pub mod vm;

pub use binaries::{binary, release_binary};
pub use libcuda::stand_in_libcuda;
