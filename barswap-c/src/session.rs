//! Connections.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use barswap_client::Session;

use crate::arguments::{array, hand_out, required};
use crate::fork::ProcessLocal;
use crate::status::{Failure, barswap_status, report};

/// A connection to barswapd. Calls take turns on it, so give each thread that waits its own.
pub struct barswap_session(ProcessLocal<Session>);

pub fn session_of(handle: Option<&barswap_session>) -> Result<&Session, Failure> {
    required("session", handle)?.0.get()
}

/// Connects to `socket`, or if that is NULL to $BARSWAP_SOCKET or else the default one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_connect(
    socket: *const c_char,
    session: Option<&mut MaybeUninit<*mut barswap_session>>,
) -> barswap_status {
    // SAFETY: a path that is not NULL is a C string.
    let socket = (!socket.is_null()).then(|| unsafe { CStr::from_ptr(socket) }.to_bytes());
    let connect = || match socket {
        Some(socket) => Session::connect(OsStr::from_bytes(socket).as_ref()),
        None => Session::open(),
    };
    hand_out("session", session, || {
        Ok(barswap_session(ProcessLocal::new(connect()?)))
    })
}

/// Frees the handle. The connection closes once its leases are freed too. NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_session_free(session: Option<Box<barswap_session>>) {
    report(|| {
        drop(session);
        Ok(())
    });
}

/// Names the dies that will be wanted next, soonest first, in place of any named before. The daemon
/// routes as many as there are free slots for. It reserves nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_prefetch(
    session: Option<&barswap_session>,
    dies: *const usize,
    count: usize,
) -> barswap_status {
    report(|| {
        // SAFETY: the caller promises the array's length.
        let dies = unsafe { array("dies", dies, count) }?;
        Ok(session_of(session)?.prefetch(dies.iter().copied())?)
    })
}
