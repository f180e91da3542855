//! The release binaries on Debian's kernels, with emulated cards. `tests/run` runs these.

mod access;
mod boot;
mod doctor;
mod engines;
mod exclusive;
mod guest;
mod jobs;
mod llama;
mod module;
mod package;
mod quotas;
mod recovery;
mod rescan;
mod selftest;
mod sharing;
mod soak;
mod swapping;
mod topologies;
mod vfio;
mod waking;
