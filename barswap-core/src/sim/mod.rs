//! A simulated machine: a PCI fabric at the level of registers, and memory on its dies.

mod chip;
mod executor;
mod fabric;
mod faults;
mod firmware;
mod memory;
mod rig;

pub use chip::ChipState;
pub use executor::BusExecutor;
pub use fabric::{AccessError, Fabric};
pub use faults::{Fate, Faults};
pub use memory::SparseMemory;
pub use rig::{
    Description, Figures, GpuFigures, Interconnect, Measured, Nic, NvLink, NvSwitch, Protocol,
    Rate, Rig, RigError, Seconds,
};
