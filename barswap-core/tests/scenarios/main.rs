//! The core on simulated machines: layout, scheduler and plans together, with the invariant
//! checker after every write.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod checker;
mod companions;
mod events;
mod fairness;
mod faults;
mod host;
mod idle;
mod layouts;
mod low_space;
mod measuring;
mod paging;
mod properties;
mod queue;
mod recalls;
mod resident;
mod rig_files;
mod rigs;
mod scenario;
mod shrinking;
mod swaps;
mod topology;
mod trials;
mod wire;
