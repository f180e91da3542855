//! The real `barswapd` and `barswap` on the simulator, in a temporary folder.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod background;
pub mod daemon;
pub mod sandbox;
pub mod serving;
