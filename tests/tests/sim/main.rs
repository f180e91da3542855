//! The real `barswapd` and `barswap` on the simulator. Needs no root.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod background;
mod commands;
mod copies;
mod daemon;
mod faults;
mod leases;
mod lifecycle;
mod run;
mod sandbox;
mod selftest;
mod sharing;
mod snapshot;
mod topo;
mod varlink;
