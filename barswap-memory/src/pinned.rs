//! Host memory that is never paged out.

use std::io;

use derive_more::{Deref, DerefMut};
use memmap2::{Advice, MmapMut};

/// Zeroed, page-aligned and page-locked memory. For a GPU to reach it by DMA, register it with the
/// driver, as by `cuMemHostRegister`.
#[derive(Debug, Deref, DerefMut)]
#[deref(forward)]
#[deref_mut(forward)]
pub struct PinnedBuffer(MmapMut);

impl PinnedBuffer {
    /// Allocates and locks `bytes` of memory.
    ///
    /// # Errors
    /// Fails if that much memory cannot be had, or is more than the process may lock.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let map = MmapMut::map_anon(bytes)?;
        // After a fork, the first write would move a page from under the device.
        map.advise(Advice::DontFork)?;
        map.lock()?;
        Ok(Self(map))
    }
}
