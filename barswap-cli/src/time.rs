//! Times on the command line, and waiting with a time limit.

use std::time::{Duration, Instant};

/// Reads a time with its unit, or a bare number of seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.ok_or_else(|| "give a time such as 90, 500ms or 2h".to_owned())
}

/// Reads how often to do something.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    parse_time(text)
        .ok()
        .filter(|time| (Duration::from_millis(10)..=Duration::from_hours(24)).contains(time))
        .ok_or_else(|| "give a time from 10ms to 24h, such as 2 or 500ms".to_owned())
}

/// Sleeps in steps of `interval` until `is_done` says so, or `limit` has passed.
pub fn poll(limit: Duration, interval: Duration, mut is_done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_done() && began.elapsed() < limit {
        std::thread::sleep(interval);
    }
}
