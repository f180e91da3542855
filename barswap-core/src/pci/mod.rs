//! PCI names and registers.

mod address;
pub mod extended;
mod header;
mod link;
mod window;

pub use address::{PciAddress, PciId, RootBus};
pub use header::{BarId, Header, Registers, reg};
pub use link::Link;
pub use window::{MemoryWindow, PrefetchWindow};
