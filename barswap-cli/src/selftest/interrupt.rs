//! Holds back Ctrl-C and its like, so that the test can put back what it wrote before it stops.

use std::cell::Cell;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::report::CheckError;

pub struct Interrupt {
    signals: SignalFd,
    is_raised: Cell<bool>,
}

impl Interrupt {
    pub fn catch() -> Result<Self> {
        let held = SigSet::from_iter([
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGHUP,
            Signal::SIGQUIT,
        ]);
        held.thread_block()?;
        let signals = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            signals,
            is_raised: Cell::new(false),
        })
    }

    pub fn is_raised(&self) -> bool {
        if !matches!(self.signals.read_signal(), Ok(None)) {
            self.is_raised.set(true);
        }
        self.is_raised.get()
    }

    /// Fails once a signal has come, so that the check in hand counts as not tested.
    pub fn check(&self) -> Result<(), CheckError> {
        if self.is_raised() {
            return Err(CheckError::NotTested("the test was interrupted".to_owned()));
        }
        Ok(())
    }
}
