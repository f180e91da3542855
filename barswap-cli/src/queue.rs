//! Waiting for dies, through a restart of the daemon.

use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use barswap_client::{Client, Error};
use barswap_protocol::{Acquire, Clearing, DieIndex, Grant};

/// How long a daemon that has gone may take to come back.
const RESTART_LIMIT: Duration = Duration::from_secs(60);
const RECONNECT_POLL: Duration = Duration::from_millis(50);

/// Makes `attempt` with the time that is left of `patience`, and again whenever the daemon goes
/// away meanwhile. [`Duration::MAX`] is for as long as it takes.
pub fn persist<T>(
    socket: &Path,
    patience: Duration,
    mut attempt: impl FnMut(Duration) -> Result<T, Error>,
) -> Result<T, Error> {
    barswap_client::watch_clearing(show_clearing);
    let began = Instant::now();
    let left = || {
        if patience == Duration::MAX {
            patience
        } else {
            patience.saturating_sub(began.elapsed())
        }
    };
    // An attempt may connect more than once, and so find the daemon gone without being cut off.
    let was_running = socket.exists();
    let has_gone = |error: &Error| match error {
        Error::NotRunning(_) => was_running,
        other => matches!(other, Error::Disconnected),
    };
    loop {
        match attempt(left()) {
            Err(error) if has_gone(&error) && !left().is_zero() => {
                eprintln!("barswap: barswapd closed the connection; joining the queue again");
                reconnect(socket, left())?;
            }
            outcome => return outcome,
        }
    }
}

/// Prints a line at the start of each die, and at each further tenth.
fn show_clearing(clearing: Clearing) {
    static SHOWN: Mutex<Option<(DieIndex, u64)>> = Mutex::new(None);
    let step = (clearing.die, clearing.percent() / 10);
    let mut shown = SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if shown.replace(step) != Some(step) {
        eprintln!("barswap: {clearing}");
    }
}

/// Waits for a daemon that has yet to listen.
pub fn connect(socket: &Path, patience: Duration) -> Result<Client, Error> {
    match Client::connect(socket) {
        Err(Error::NotRunning(_)) if !patience.is_zero() => {
            eprintln!("barswap: waiting for barswapd to start");
            reconnect(socket, patience)
        }
        connected => connected,
    }
}

pub fn reconnect(socket: &Path, patience: Duration) -> Result<Client, Error> {
    let limit = Instant::now() + patience.min(RESTART_LIMIT);
    loop {
        std::thread::sleep(RECONNECT_POLL);
        // A daemon that is stopping or starting takes connections that it may never serve.
        match Client::connect(socket).and_then(|mut client| client.prefetch(&[]).map(|()| client)) {
            Err(Error::NotRunning(_) | Error::NoPermission(_) | Error::Disconnected)
                if Instant::now() < limit => {}
            outcome => return outcome,
        }
    }
}

/// Takes a lease, after waiting for up to `patience`.
pub fn acquire(client: &mut Client, request: &Acquire, patience: Duration) -> Result<Grant, Error> {
    let wait_ms = match patience {
        Duration::ZERO => None,
        Duration::MAX => Some(-1),
        time => Some(milliseconds(time)),
    };
    client.acquire(&Acquire {
        wait_ms,
        ..request.clone()
    })
}

/// Returns the time that `--wait[=LIMIT]` allows.
pub fn patience(wait: Option<Option<Duration>>) -> Duration {
    wait.map_or(Duration::ZERO, |limit| limit.unwrap_or(Duration::MAX))
}

pub fn milliseconds(time: Duration) -> i64 {
    time.as_nanos()
        .div_ceil(1_000_000)
        .try_into()
        .unwrap_or(i64::MAX)
}
