//! The kernel's interfaces, and the processes that wait on them for the daemon.

pub mod bpf;
pub mod channel;
pub mod clearing;
pub mod clock;
pub mod drivers;
pub mod guard;
pub mod helper;
pub mod job;
pub mod lock;
pub mod memfd;
pub mod module;
pub mod notices;
pub mod paging;
pub mod processes;
pub mod setting;
pub mod syscalls;
pub mod tools;
