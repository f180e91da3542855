//! The logic of barswap: which dies a machine has, where their big BARs can go, who gets them, and
//! the config writes that swap one for another.
//!
//! Data flows one way. Each folder uses only those before it, and everything from [`layout`] to
//! [`protocol`] is free of I/O and clocks:
//!
//! ```text
//! pci -> machine -> config -> layout -> seating -> routing -> shrink -> trial -> schedule -> lease -> protocol -> sim
//! ```
//!
//! ```
//! use barswap_core::lease::{Answer, Ask, Caller, Engine, Event, Kind, Wish};
//! use barswap_core::seating::need::{Access, Want};
//! use barswap_core::sim::{BusExecutor, Rig};
//! use barswap_core::{CardIndex, ClientId, LeaseId, config::Config, layout::Layout};
//!
//! let config = Config::default();
//! let machine = Rig::load("k80x8".as_ref(), &config.board_table())?;
//! let mut engine = Engine::new(Layout::new(machine, &config), LeaseId(1), Default::default());
//! let mut executor = BusExecutor::start(&engine)?;
//! executor.written.writes.clear();
//!
//! let caller = Caller { client: ClientId(0), holder: Default::default(), is_privileged: true, origin: None };
//! let ask = Ask::new(Wish::Dies(Want::Card(CardIndex(3)), Access::Raw), Kind::Tied);
//! executor.settle(&mut engine, Event::Acquire(caller, ask));
//!
//! assert_eq!(executor.answers, [(ClientId(0), Ok(Answer::Granted(LeaseId(1))))]);
//! let write = "0000:00:03.0 2c.l=0000000b  window 0x400000000-0xbffffffff";
//! assert_eq!(executor.written.to_string().trim(), write);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

pub mod config;
pub mod file;
mod ids;
pub mod layout;
pub mod lease;
pub mod machine;
pub mod pci;
pub mod protocol;
mod range;
mod released;
pub mod routing;
pub mod schedule;
pub mod seating;
pub mod shrink;
pub mod sim;
pub mod size;
pub mod text;
pub mod trial;

pub use ids::{CardIndex, ClientId, DieIndex, LeaseId, SlotIndex};
pub use range::Range;
#[doc(hidden)]
pub use released::*;
