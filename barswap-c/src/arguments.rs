//! What callers pass in, and the places where they want results.

#![allow(unsafe_code)]

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::Duration;
use std::{ptr, slice};

use crate::status::barswap_status::BARSWAP_INVALID;
use crate::status::{Failure, barswap_status, report};

pub fn required<T>(name: &str, argument: Option<T>) -> Result<T, Failure> {
    argument.ok_or_else(|| BARSWAP_INVALID.with_message(format!("`{name}` must not be NULL")))
}

/// Stores a new handle, or NULL if it cannot be made.
pub fn hand_out<T>(
    name: &str,
    place: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T, Failure>,
) -> barswap_status {
    report(|| {
        let place = required(name, place)?.write(ptr::null_mut());
        *place = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// Stores a result, or nothing if it cannot be made.
pub fn give<T>(
    name: &str,
    place: Option<&mut MaybeUninit<T>>,
    make: impl FnOnce() -> Result<T, Failure>,
) -> barswap_status {
    report(|| {
        required(name, place)?.write(make()?);
        Ok(())
    })
}

/// Borrows a C array.
///
/// # Safety
/// `start` is NULL, or points at `count` items that nothing changes during `'a`.
pub unsafe fn array<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T], Failure> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(name, start, count)?;
    // SAFETY: it is not NULL or too long, and the caller promises the rest.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// Borrows a C buffer for writing.
///
/// # Safety
/// `start` is NULL, or points at `count` bytes that nothing else uses during `'a`.
pub unsafe fn bytes_mut<'a>(
    name: &str,
    start: *mut u8,
    count: usize,
) -> Result<&'a mut [u8], Failure> {
    if count == 0 {
        return Ok(&mut []);
    }
    check_array(name, start, count)?;
    // SAFETY: as in `array`.
    Ok(unsafe { slice::from_raw_parts_mut(start, count) })
}

fn check_array<T>(name: &str, start: *const T, count: usize) -> Result<(), Failure> {
    required(name, ptr::NonNull::new(start.cast_mut()))?;
    std::alloc::Layout::array::<T>(count)
        .map(drop)
        .map_err(|_| {
            BARSWAP_INVALID.with_message(format!(
                "`{name}` cannot be {count} long; is its length negative?"
            ))
        })
}

/// Converts a wait from C, where a negative one is without end.
pub fn wait(milliseconds: i64) -> Duration {
    milliseconds
        .try_into()
        .map_or(Duration::MAX, Duration::from_millis)
}

/// Copies `text` into a C array. It is cut short if need be, and always terminated.
pub fn fixed_string<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text[..text.floor_char_boundary(N - 1)].bytes();
    std::array::from_fn(|_| c_char::from_ne_bytes([bytes.next().unwrap_or(0)]))
}
