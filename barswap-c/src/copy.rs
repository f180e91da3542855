//! Routes and copies between dies.

#![allow(unsafe_code, reason = "exports")]

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;

use barswap_client::{Place, Route, RouteKind};

use crate::arguments::{fixed_string, give, wait};
use crate::lease::{barswap_lease, lease_of};
use crate::session::{barswap_session, session_of};
use crate::status::{barswap_status, report};

/// How data can go from one die to another.
#[repr(C)]
pub struct barswap_route {
    /// Whether the dies can reach each other by their own DMA, for as long as both are leased.
    /// Otherwise data must be relayed through host memory.
    pub is_peer: bool,
    /// Why the route is what it is, as a C string.
    pub reason: [c_char; 511],
}

impl From<Route> for barswap_route {
    fn from(route: Route) -> Self {
        Self {
            is_peer: route.kind == RouteKind::Peer,
            reason: fixed_string(&route.reason),
        }
    }
}

/// One end of a copy.
#[repr(C)]
pub struct barswap_place<'a> {
    /// The die's number.
    pub die: usize,
    /// The distance from the start of its window, in bytes.
    pub offset: u64,
    /// The lease that holds the die. With NULL, the copy takes its own.
    pub lease: Option<&'a barswap_lease>,
}

/// How far a copy has got.
#[repr(C)]
pub struct barswap_progress {
    /// The bytes that have been copied.
    pub done: u64,
    /// The bytes of the whole copy.
    pub length: u64,
    /// The pointer that was given to barswap_copy().
    pub context: *mut c_void,
}

/// Runs on the copying thread, and returns false to stop the copy. It must not throw or longjmp.
pub type barswap_progress_fn = Option<extern "C" fn(progress: &barswap_progress) -> bool>;

/// How a copy was made.
#[repr(C)]
pub struct barswap_copied {
    /// What an engine with its own DMA could have used.
    pub route: barswap_route,
    /// Whether the two dies took turns on one slot.
    pub took_turns: bool,
}

/// Finds how data can go from one die to another just now.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_find_route(
    session: Option<&barswap_session>,
    from: usize,
    to: usize,
    route: Option<&mut MaybeUninit<barswap_route>>,
) -> barswap_status {
    give("route", route, || {
        Ok(session_of(session)?.route(from, to)?.into())
    })
}

/// Has the CPU copy `length` bytes through a page-locked buffer, which works even with one slot. It
/// waits up to `wait_ms` for each lease that it takes. `progress` and `copied` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_copy(
    session: Option<&barswap_session>,
    from: barswap_place,
    to: barswap_place,
    length: u64,
    wait_ms: i64,
    progress: barswap_progress_fn,
    context: *mut c_void,
    copied: Option<&mut MaybeUninit<barswap_copied>>,
) -> barswap_status {
    report(|| {
        let hold = |end: &barswap_place| end.lease.map(|lease| lease_of(Some(lease))).transpose();
        let source = hold(&from)?;
        let target = hold(&to)?;
        let from = Place {
            die: from.die,
            offset: from.offset,
            lease: source.as_deref(),
        };
        let to = Place {
            die: to.die,
            offset: to.offset,
            lease: target.as_deref(),
        };
        let outcome = session_of(session)?.copy(from, to, length, wait(wait_ms), |done| {
            let goes_on = progress.is_none_or(|callback| {
                callback(&barswap_progress {
                    done,
                    length,
                    context,
                })
            });
            if goes_on {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        if let Some(copied) = copied {
            let route = outcome.route.into();
            let took_turns = outcome.took_turns;
            copied.write(barswap_copied { route, took_turns });
        }
        Ok(())
    })
}
