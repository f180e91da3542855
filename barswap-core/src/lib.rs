//! The logic of barswap: which dies a machine has, where their big BARs can go, who gets them, and
//! the config writes that swap one for another.
//!
//! Data flows one way, and everything from [`machine`] to [`plan`] is free of I/O and clocks:
//!
//! ```text
//! live | sim  ->  machine  ->  layout  ->  scheduler  ->  plan  ->  bus
//! ```
//!
//! ```
//! use std::time::Duration;
//!
//! use barswap_core::schedule::{Action, Holder, Request, Scheduler};
//! use barswap_core::sim::{Fabric, Rig};
//! use barswap_core::{CardIndex, ClientId, LeaseId, config::Config, layout::Layout, routing};
//! use barswap_core::seating::need::Want;
//!
//! let config = Config::default();
//! let machine = Rig::load("k80x8".as_ref(), &config.board_table())?;
//! let mut bus = Fabric::new(machine.clone());
//! let mut scheduler = Scheduler::new(Layout::new(machine, &config), LeaseId(1));
//! routing::plan_all(&mut bus, scheduler.layout(), scheduler.seating())?.apply(&mut bus)?;
//!
//! let request = Request::new(ClientId(0), Holder::default(), Want::Card(CardIndex(3)));
//! scheduler.request(request, Duration::ZERO)?;
//! assert_eq!(scheduler.next_action(Duration::ZERO), Some(Action::Grant(ClientId(0), LeaseId(1))));
//!
//! let seating = scheduler.seating();
//! let plan = routing::plan_change(&mut bus, scheduler.layout(), seating, seating.routed())?;
//! assert_eq!(plan.to_string().trim(), "0000:00:03.0 2c.l=0000000b  window 0x400000000-0xbffffffff");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

pub mod config;
pub mod file;
mod ids;
pub mod layout;
pub mod machine;
pub mod pci;
pub mod protocol;
mod range;
mod released;
pub mod routing;
pub mod schedule;
pub mod seating;
pub mod sim;
pub mod size;
pub mod text;

pub use ids::{CardIndex, ClientId, DieIndex, LeaseId, SlotIndex};
pub use range::Range;
#[doc(hidden)]
pub use released::*;
