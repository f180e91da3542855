//! Page-locked host memory.

#![allow(unsafe_code, reason = "exports")]

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use barswap_client::{PinnedBuffer, pinned_buffer};

use crate::arguments::{hand_out, required};
use crate::fork::ProcessLocal;
use crate::status::barswap_status;

/// Zeroed, page-aligned and page-locked host memory, which a forked child does not inherit.
pub struct barswap_pinned {
    _memory: ProcessLocal<PinnedBuffer>,
}

/// Allocates page-locked memory. `data` gets the memory's address. For a GPU to reach it by DMA,
/// register it with the driver, as by cuMemHostRegister().
#[unsafe(no_mangle)]
pub extern "C" fn barswap_pinned_new(
    size: usize,
    pinned: Option<&mut MaybeUninit<*mut barswap_pinned>>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> barswap_status {
    hand_out("pinned", pinned, || {
        let data = required("data", data)?.write(ptr::null_mut());
        let mut memory = pinned_buffer(size)?;
        *data = memory.as_mut_ptr().cast();
        Ok(barswap_pinned {
            _memory: ProcessLocal::new(memory),
        })
    })
}

/// Frees the memory. NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_pinned_free(pinned: Option<Box<barswap_pinned>>) {
    drop(pinned);
}
