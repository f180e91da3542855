//! What the program does, other than serve: each runs once and exits.

pub mod dry_run;
pub mod hold;
pub mod manuals;
pub mod mute;
pub mod sleep;
