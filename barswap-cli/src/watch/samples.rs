//! Asking the daemon again and again, through its restarts.

use std::path::{Path, PathBuf};
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use barswap_client::Client;
use barswap_protocol::Status;

use super::Event;
use crate::status::UNANSWERED;

pub struct Sample {
    pub time: SystemTime,
    /// The status, or why there is none.
    pub status: Result<Status>,
    /// The rate since the sample before, if the same daemon gave that.
    pub swaps_per_second: Option<f64>,
    pub restarts: u64,
}

impl Sample {
    pub fn unanswered(restarts: u64) -> Self {
        let status = Err(anyhow!(UNANSWERED));
        Self {
            time: SystemTime::now(),
            status,
            swaps_per_second: None,
            restarts,
        }
    }
}

pub fn spawn(socket: PathBuf, interval: Duration, events: SyncSender<Event>) {
    thread::spawn(move || {
        let mut sampler = Sampler::default();
        while events
            .send(Event::Sample(Box::new(sampler.sample(&socket))))
            .is_ok()
        {
            thread::sleep(interval);
        }
    });
}

/// A sampler, which keeps one connection. The end of that shows a restart even where the counters
/// would not.
#[derive(Default)]
struct Sampler {
    last: Option<Answer>,
    daemons_seen: u64,
}

struct Answer {
    client: Client,
    time: Instant,
    swaps: u64,
}

impl Sampler {
    fn sample(&mut self, socket: &Path) -> Sample {
        let (status, swaps_per_second) = match self.ask_again() {
            Some((status, rate)) => (Ok(status), Some(rate)),
            None => (self.ask_afresh(socket), None),
        };
        let restarts = self.daemons_seen.saturating_sub(1);
        Sample {
            time: SystemTime::now(),
            status,
            swaps_per_second,
            restarts,
        }
    }

    fn ask_again(&mut self) -> Option<(Status, f64)> {
        let last = self.last.take()?;
        let status = self.ask(last.client).ok()?;
        let swaps = status.counters.swaps.saturating_sub(last.swaps);
        Some((status, swaps as f64 / last.time.elapsed().as_secs_f64()))
    }

    fn ask_afresh(&mut self, socket: &Path) -> Result<Status> {
        let status = self.ask(Client::connect(socket)?)?;
        self.daemons_seen += 1;
        Ok(status)
    }

    fn ask(&mut self, mut client: Client) -> Result<Status> {
        let status = client.status()?;
        self.last = Some(Answer {
            client,
            time: Instant::now(),
            swaps: status.counters.swaps,
        });
        Ok(status)
    }
}
