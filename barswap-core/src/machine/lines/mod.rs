//! What one line of the kernel's text says, be it read from this machine or pasted by an owner.

pub mod cpu;
pub mod fields;
pub mod iomem;
pub mod log;
