//! Leases. A handle outlasts its lease, so that a late or racing call is an error and not a crash.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use barswap_client::{Lease, LeaseId, Session};

use crate::arguments::{give, hand_out, required};
use crate::fork::ProcessLocal;
use crate::request::{self, barswap_request};
use crate::session::{barswap_session, session_of};
use crate::status::barswap_status::BARSWAP_LEASE_ENDED;
use crate::status::{Failure, barswap_status, report};

/// The `sibling` that lets barswap_spill() choose the die.
pub const BARSWAP_ANY_SIBLING: isize = -1;

/// Dies that are routed for the caller. Threads may share one.
pub struct barswap_lease(ProcessLocal<Holder>);

struct Holder {
    session: Session,
    /// Each call in progress has a clone, which keeps the windows mapped.
    lease: Mutex<Option<Arc<Lease>>>,
}

impl barswap_lease {
    fn new(session: &Session, lease: Lease) -> Self {
        let lease = Mutex::new(Some(Arc::new(lease)));
        Self(ProcessLocal::new(Holder {
            session: session.clone(),
            lease,
        }))
    }
}

impl Holder {
    fn lease(&self) -> MutexGuard<'_, Option<Arc<Lease>>> {
        self.lease.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn lease_of(handle: Option<&barswap_lease>) -> Result<Arc<Lease>, Failure> {
    holder_of(handle)?.lease().clone().ok_or_else(released)
}

fn holder_of(handle: Option<&barswap_lease>) -> Result<&Holder, Failure> {
    required("lease", handle)?.0.get()
}

fn released() -> Failure {
    BARSWAP_LEASE_ENDED.with_message("this lease has been released; take a new one")
}

/// Returns the lease, or `None` if a call is still using it. That call then releases it, and fences
/// only its own thread.
fn unshared(lease: Arc<Lease>) -> Option<Lease> {
    barswap_memory::fence();
    Arc::into_inner(lease)
}

/// Takes a lease. A signal handler without SA_RESTART cuts a wait short.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_acquire(
    session: Option<&barswap_session>,
    request: *const barswap_request,
    lease: Option<&mut MaybeUninit<*mut barswap_lease>>,
) -> barswap_status {
    hand_out("lease", lease, || {
        let session = session_of(session)?;
        // SAFETY: the caller promises a request that is as long as it says.
        let request = unsafe { request::read(request) }?;
        Ok(barswap_lease::new(session, session.lease(&request)?))
    })
}

/// Takes a lease and makes this process its job, as `barswap run` does with a command. The job can
/// open no other GPU, and has the dies until this process and all that it starts have ended.
/// Releasing or freeing the handle leaves the lease as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_join(
    session: Option<&barswap_session>,
    request: *const barswap_request,
    lease: Option<&mut MaybeUninit<*mut barswap_lease>>,
) -> barswap_status {
    hand_out("lease", lease, || {
        let session = session_of(session)?;
        // SAFETY: as in `barswap_acquire`.
        let request = unsafe { request::read(request) }?;
        Ok(barswap_lease::new(session, session.join(&request)?))
    })
}

/// Borrows a lease that something else holds, such as `barswap run`, which puts its number in
/// $BARSWAP_LEASE. Releasing or freeing the handle leaves that lease as it is.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_borrow(
    session: Option<&barswap_session>,
    id: u64,
    lease: Option<&mut MaybeUninit<*mut barswap_lease>>,
) -> barswap_status {
    hand_out("lease", lease, || {
        let session = session_of(session)?;
        Ok(barswap_lease::new(session, session.borrow(LeaseId(id))?))
    })
}

/// Takes another die of the same card as a spill, which ends with `lease` at the latest.
/// A die on another card is BARSWAP_NEVER_FITS.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_spill(
    lease: Option<&barswap_lease>,
    sibling: isize,
    overflow: Option<&mut MaybeUninit<*mut barswap_lease>>,
) -> barswap_status {
    hand_out("overflow", overflow, || {
        let sibling = (sibling != BARSWAP_ANY_SIBLING).then_some(sibling.cast_unsigned());
        Ok(barswap_lease::new(
            &holder_of(lease)?.session,
            lease_of(lease)?.spill(sibling)?,
        ))
    })
}

/// Releases the lease and takes the next into the same handle, in one call to the daemon. If the
/// daemon refuses the next, the handle is left released, and can be advanced again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn barswap_advance(
    lease: Option<&barswap_lease>,
    request: *const barswap_request,
) -> barswap_status {
    report(|| {
        let holder = holder_of(lease)?;
        // SAFETY: as in `barswap_acquire`.
        let request = unsafe { request::read(request) }?;
        let last = holder.lease().take();
        let next = match last.and_then(unshared) {
            Some(last) => last.advance(&request),
            None => holder.session.lease(&request),
        }?;
        *holder.lease() = Some(Arc::new(next));
        Ok(())
    })
}

/// Fences this thread's stores and ends the lease, or has it end when another thread's call on it
/// returns. It fails if the lease was lost before. The handle must still be freed. Releasing it
/// again, or in a forked child, does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_release(lease: Option<&barswap_lease>) -> barswap_status {
    report(|| {
        if !required("lease", lease)?.0.is_ours() {
            return Ok(());
        }
        let last = holder_of(lease)?.lease().take();
        if let Some(lease) = last.and_then(unshared) {
            lease.release()?;
        }
        Ok(())
    })
}

/// Releases the lease if need be, and frees the handle, which no call may be using. NULL is
/// allowed.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_lease_free(lease: Option<Box<barswap_lease>>) {
    report(|| {
        drop(lease);
        Ok(())
    });
}

/// Gives the lease's number, as `barswap status` shows it.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_lease_id(
    lease: Option<&barswap_lease>,
    id: Option<&mut MaybeUninit<u64>>,
) -> barswap_status {
    give("id", id, || Ok(lease_of(lease)?.id().0))
}

/// Asks the daemon whether the lease still holds.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_check(lease: Option<&barswap_lease>) -> barswap_status {
    report(|| Ok(lease_of(lease)?.check()?))
}

/// Finds whether the daemon wants a BARSWAP_KEEP lease back, with no system call. If so, release it
/// within the config's `recall_ms`, or its windows are revoked.
#[unsafe(no_mangle)]
pub extern "C" fn barswap_is_recalled(
    lease: Option<&barswap_lease>,
    recalled: Option<&mut MaybeUninit<bool>>,
) -> barswap_status {
    give("recalled", recalled, || Ok(lease_of(lease)?.is_recalled()))
}
