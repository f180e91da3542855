//! Holds back Ctrl-C and its like, so that the test can put back what it wrote before it stops.

use std::cell::Cell;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub struct Interrupt {
    signals: SignalFd,
    has_come: Cell<bool>,
}

impl Interrupt {
    pub fn catch() -> Result<Self> {
        let held =
            SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT]);
        held.thread_block()?;
        let signals = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { signals, has_come: Cell::new(false) })
    }

    pub fn has_come(&self) -> bool {
        self.has_come.set(self.has_come.get() || !matches!(self.signals.read_signal(), Ok(None)));
        self.has_come.get()
    }
}
