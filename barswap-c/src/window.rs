//! A lease's dies and their memory. A window has no handle, so none can outlive its lease.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::arguments::{array, bytes_mut, fixed_string, give, required};
use crate::lease::{barswap_lease, lease_of};
use crate::status::barswap_status::BARSWAP_INVALID;
use crate::status::{Failure, barswap_status, report};

/// One die of a lease.
#[repr(C)]
pub struct barswap_die {
    /// The number that names it in other calls.
    pub index: usize,
    /// Its window's CPU physical address.
    pub base: u64,
    /// Its window's size in bytes.
    pub size: u64,
    /// Its place on the bus, such as "0000:05:00.0".
    pub pci_address: [c_char; 24],
    /// Its name for CUDA_VISIBLE_DEVICES, or empty if it has no driver that gives one.
    pub uuid: [c_char; 64],
    /// Room for later fields, filled with zeros.
    pub reserved: [u64; 8],
}

/// A device node of a die's driver.
#[repr(C)]
pub struct barswap_node {
    /// Its path, such as "/dev/nvidia0".
    pub path: [c_char; 256],
}

/// Gives the number of the lease's dies.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_lease_die_count(
    lease: Option<&barswap_lease>,
    count: Option<&mut MaybeUninit<usize>>,
) -> barswap_status {
    give("count", count, || Ok(lease_of(lease)?.dies().len()))
}

fn at<'a, T>(name: &str, place: usize, items: &'a [T]) -> Result<&'a T, Failure> {
    let count = items.len();
    items.get(place).ok_or_else(|| {
        BARSWAP_INVALID.with_message(format!("`{name}` must be below {count}, not {place}"))
    })
}

/// Gives the number of device nodes that the driver has for the die at `position`.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_lease_node_count(
    lease: Option<&barswap_lease>,
    position: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> barswap_status {
    give("count", count, || {
        Ok(at("position", position, lease_of(lease)?.dies())?
            .nodes
            .len())
    })
}

/// Gives one of those nodes, from `number` 0.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_lease_node(
    lease: Option<&barswap_lease>,
    position: usize,
    number: usize,
    node: Option<&mut MaybeUninit<barswap_node>>,
) -> barswap_status {
    give("node", node, || {
        let lease = lease_of(lease)?;
        let path = at(
            "number",
            number,
            &at("position", position, lease.dies())?.nodes,
        )?;
        Ok(barswap_node {
            path: fixed_string(&path.to_string_lossy()),
        })
    })
}

/// Gives one of the lease's dies, which are in die order from `position` 0.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_lease_die(
    lease: Option<&barswap_lease>,
    position: usize,
    die: Option<&mut MaybeUninit<barswap_die>>,
) -> barswap_status {
    give("die", die, || {
        let lease = lease_of(lease)?;
        let found = at("position", position, lease.dies())?;
        Ok(barswap_die {
            index: found.index.0,
            base: found.base,
            size: found.size,
            pci_address: fixed_string(&found.address.to_string()),
            uuid: fixed_string(found.uuid.as_deref().unwrap_or_default()),
            reserved: [0; 8],
        })
    })
}

/// Fills `data` from a raw die's window. A lease that ends, even in mid-copy, is an error and not a
/// signal: the first read or write installs a SIGBUS handler, which passes on what is not its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_read(
    lease: Option<&barswap_lease>,
    die: usize,
    offset: u64,
    data: *mut c_void,
    length: usize,
) -> barswap_status {
    report(|| {
        // SAFETY: the caller promises `length` bytes that are the call's alone.
        let data = unsafe { bytes_mut("data", data.cast(), length) }?;
        Ok(lease_of(lease)?.window(die)?.read(offset, data)?)
    })
}

/// Copies `data` to a raw die's window, and returns once the die has it all. If the lease ends
/// meanwhile, the start may have been written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_write(
    lease: Option<&barswap_lease>,
    die: usize,
    offset: u64,
    data: *const c_void,
    length: usize,
) -> barswap_status {
    report(|| {
        // SAFETY: the caller promises `length` bytes that do not change during the call.
        let data = unsafe { array("data", data.cast(), length) }?;
        Ok(lease_of(lease)?.window(die)?.write(offset, data)?)
    })
}

/// Gives the address at which a raw die's window is mapped, until the lease is released or
/// advanced. It gives NULL if the daemon makes the copies, as it does without the kernel module. An
/// access through the pointer is not guarded: if the lease is revoked, it may get SIGBUS.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_pointer(
    lease: Option<&barswap_lease>,
    die: usize,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> barswap_status {
    report(|| {
        let pointer = required("pointer", pointer)?.write(ptr::null_mut());
        *pointer = lease_of(lease)?
            .window(die)?
            .as_ptr()
            .unwrap_or_default()
            .cast();
        Ok(())
    })
}
