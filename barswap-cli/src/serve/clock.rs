//! Measuring how long an engine has stood still, without the time that it waited for its turn.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use barswap_client::Client;
use barswap_core::DieIndex;
use barswap_plan::plan::Instance;
use tokio::task;

/// How long something has stayed the same.
pub struct Stall<T> {
    mark: Option<T>,
    time: Duration,
}

impl<T> Default for Stall<T> {
    fn default() -> Self {
        Self { mark: None, time: Duration::ZERO }
    }
}

impl<T: PartialEq> Stall<T> {
    pub fn note(&mut self, mark: T, passed: Duration) -> Duration {
        let is_same = self.mark.as_ref() == Some(&mark);
        self.time = if is_same { self.time + passed } else { Duration::ZERO };
        self.mark = Some(mark);
        self.time
    }
}

/// Counts the time in which an engine was free to run.
#[derive(Clone)]
pub struct Clock {
    daemon: PathBuf,
    /// Those of its dies that take turns.
    shared_dies: Vec<DieIndex>,
    pub interval: Duration,
    last_tick: Instant,
    last_turns: Turns,
}

/// Summed over an instance's leases.
#[derive(Clone, Default)]
struct Turns {
    count: u64,
    waited: Duration,
    is_parked: bool,
}

impl Clock {
    pub fn new(daemon: &Path, instance: &Instance, interval: Duration) -> Self {
        let shared = instance.dies.iter().filter(|die| instance.shared && die.host == 0);
        Self {
            daemon: daemon.to_owned(),
            shared_dies: shared.map(|die| die.index).collect(),
            interval,
            last_tick: Instant::now(),
            last_turns: Turns::default(),
        }
    }

    pub fn is_due(&self) -> bool {
        self.last_tick.elapsed() >= self.interval
    }

    /// One interval at most, since `serve` may have been suspended along with its engine.
    pub async fn tick(&mut self) -> Duration {
        self.last_tick = Instant::now();
        if self.shared_dies.is_empty() {
            return self.interval;
        }
        let (daemon, dies) = (self.daemon.clone(), self.shared_dies.clone());
        // While barswapd is away, nobody gives a parked engine its turn.
        let Ok(Ok(now)) = task::spawn_blocking(move || turns(&daemon, &dies)).await else {
            return Duration::ZERO;
        };
        let before = &self.last_turns;
        let time = if now.is_parked && now.count == before.count {
            Duration::ZERO
        } else {
            self.interval.saturating_sub(now.waited.saturating_sub(before.waited))
        };
        self.last_turns = now;
        time
    }
}

fn turns(daemon: &Path, dies: &[DieIndex]) -> Result<Turns> {
    let mut sum = Turns::default();
    for lease in Client::connect(daemon)?.status()?.leases {
        if let Some(turns) = lease.turns
            && lease.dies.iter().any(|die| dies.contains(&die.index))
        {
            sum.count += turns.count;
            sum.waited += Duration::from_micros(turns.waited_us);
            sum.is_parked |= lease.parked;
        }
    }
    Ok(sum)
}
