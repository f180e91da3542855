//! The release binaries on Debian's kernels, with emulated cards. `tests/run` runs these.

mod access;
mod boot;
mod disturbances;
mod doctor;
mod engines;
mod exclusive;
mod guest;
mod installation;
mod jobs;
mod llama;
mod module;
mod nvidia;
mod package;
mod quotas;
mod recovery;
mod rescan;
mod resident;
mod selftest;
mod sharing;
mod soak;
mod swapping;
mod topologies;
mod vfio;
mod waking;
