//! What the test found. It is meant for a public bug, so it names no host, user or GPU UUID.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use barswap_protocol::text::joined;
use barswap_protocol::{
    Backend, Capacity, CardStatus, DieIndex, SlotIndex, SlotStatus, Status, Straps,
};
use derive_more::Display;
use serde::Serialize;

/// The report's format, which goes up when a field is removed or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    barswap: &'static str,
    kernel: String,
    pub simulated: bool,
    backend: Backend,
    module: bool,
    capacity: Capacity,
    slots: Vec<SlotStatus>,
    cards: Vec<CardStatus>,
    pub write: bool,
    /// This is false if the test was interrupted, or the machine stopped during it.
    pub finished: bool,
    pub checks: Vec<Check>,
    pub ranges: Vec<RangeVerdict>,
    /// The straps of each NVIDIA die that could be read.
    pub straps: Vec<DieStraps>,
    pub swap_time: Option<SwapTime>,
    /// The CUDA version, as the driver gives it: 11040 is 11.4.
    pub cuda_version: Option<i32>,
    pub exclusive_mode: Safety,
    /// Whether paging is safe.
    pub shared_mode: Safety,
    pub verdict: String,
}

#[derive(Serialize)]
pub struct RangeVerdict {
    pub base: u64,
    pub size: u64,
    /// The slot, or `None` for a range that barswapd has found dead, and keeps off.
    pub slot: Option<SlotIndex>,
    pub verdict: Health,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Good,
    Dead,
    Unknown,
}

#[derive(Serialize)]
pub struct DieStraps {
    pub die: DieIndex,
    #[serde(flatten)]
    pub straps: Straps,
}

#[derive(Serialize)]
pub struct Check {
    pub check: Kind,
    pub dies: Vec<DieIndex>,
    pub slot: Option<SlotIndex>,
    pub outcome: Outcome,
    pub detail: String,
}

#[derive(Clone, Copy, Display, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[display("routing")]
    Route,
    #[display("reading")]
    Read,
    #[display("own pattern")]
    Pattern,
    #[display("old bytes put back")]
    Restore,
    #[display("CUDA in exclusive mode")]
    CudaExclusive,
    /// CUDA on all the paged dies at once.
    #[display("CUDA while paged")]
    CudaShared,
}

#[derive(Clone, Copy, Display, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    #[display("FAILED")]
    Failed,
    #[display("Not tested")]
    NotTested,
}

/// Why a check did not pass.
#[derive(Clone, Debug)]
pub enum CheckError {
    Failed(String),
    NotTested(String),
}

/// The time of a grant and its release, as a client sees them.
#[derive(Serialize)]
pub struct SwapTime {
    pub swaps: usize,
    pub median_us: u128,
    pub worst_us: u128,
    pub simulated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Safety {
    Safe,
    Unsafe,
    Unknown,
}

impl CheckError {
    pub fn busy() -> Self {
        Self::NotTested("the dies or their slots are in use; see `barswap status`".to_owned())
    }

    /// Takes the socket's path, which may name the user, out of a failure's text.
    pub fn without_path(self, socket: &Path) -> Self {
        match self {
            Self::Failed(why) => {
                Self::Failed(why.replace(&*socket.to_string_lossy(), "its socket"))
            }
            other => other,
        }
    }
}

impl Report {
    pub fn new(status: &Status, write: bool) -> Self {
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        Self {
            version: VERSION,
            barswap: env!("CARGO_PKG_VERSION"),
            kernel: kernel.trim().to_owned(),
            simulated: status.simulated,
            backend: status.backend,
            module: status.module,
            capacity: status.capacity.clone(),
            slots: status.slots.clone(),
            cards: status.cards.clone(),
            write,
            finished: false,
            checks: Vec::new(),
            ranges: Vec::new(),
            straps: Vec::new(),
            swap_time: None,
            cuda_version: None,
            exclusive_mode: Safety::Unknown,
            shared_mode: Safety::Unknown,
            verdict: "The test did not finish.".to_owned(),
        }
    }

    /// Adds a check's result. A pass may come with a remark.
    pub fn record(
        &mut self,
        check: Kind,
        dies: &[DieIndex],
        slot: Option<SlotIndex>,
        result: Result<String, CheckError>,
    ) {
        let (outcome, detail) = match result {
            Ok(remark) => (Outcome::Passed, remark),
            Err(CheckError::Failed(why)) => (Outcome::Failed, why),
            Err(CheckError::NotTested(why)) => (Outcome::NotTested, why),
        };
        let detail = anonymise(&detail);
        self.checks.push(Check {
            check,
            dies: dies.to_vec(),
            slot,
            outcome,
            detail,
        });
    }

    pub fn has(&self, kind: Kind, outcome: Outcome) -> bool {
        self.find(kind, outcome).is_some()
    }

    fn find(&self, kind: Kind, outcome: Outcome) -> Option<&Check> {
        self.checks
            .iter()
            .find(|check| check.check == kind && check.outcome == outcome)
    }

    pub fn conclude(&mut self, finished: bool) {
        self.finished = finished;
        if self.simulated {
            self.verdict = "No verdict on modes: the simulator parks no real GPU.".to_owned();
            return;
        }
        let (exclusive, first) = self.verdict(Kind::CudaExclusive, "Exclusive mode");
        let (shared, second) = self.verdict(Kind::CudaShared, "Paging");
        self.exclusive_mode = exclusive;
        self.shared_mode = shared;
        self.verdict = format!("{first} {second}");
        if shared == Safety::Safe {
            self.verdict += " A short test cannot rule out rare faults.";
        }
    }

    fn verdict(&self, kind: Kind, mode: &str) -> (Safety, String) {
        let misroutes =
            self.has(Kind::Route, Outcome::Failed) || self.has(Kind::Read, Outcome::Failed);
        let has_dead_slot = self
            .ranges
            .iter()
            .any(|range| range.slot.is_some() && range.verdict == Health::Dead);
        if has_dead_slot {
            let text = format!("{mode} cannot be judged while a dead slot is in use.");
            return (Safety::Unknown, text);
        }
        if let Some(failure) = self.find(kind, Outcome::Failed) {
            return (
                Safety::Unsafe,
                format!("{mode} is not safe here: {}.", failure.detail),
            );
        }
        if !self.has(kind, Outcome::Passed) {
            let why = self
                .find(kind, Outcome::NotTested)
                .map_or("", |check| &check.detail);
            return (Safety::Unknown, format!("{mode} was not tested: {why}."));
        }
        if misroutes || !self.finished {
            let why = if misroutes {
                "some dies cannot be reached"
            } else {
                "it was interrupted"
            };
            return (
                Safety::Unknown,
                format!("{mode} worked as far as the test went, but {why}."),
            );
        }
        (
            Safety::Safe,
            format!("{mode} is safe on the dies that were tested."),
        )
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let save = || -> Result<()> {
            let mut file = File::create(path)?;
            writeln!(file, "{}", serde_json::to_string_pretty(self)?)?;
            // A pipe or a device cannot be synced.
            if file.metadata()?.is_file() {
                file.sync_all()?;
            }
            Ok(())
        };
        save().with_context(|| format!("cannot save {}; choose another --report", path.display()))
    }
}

/// Returns the daemon's words without GPU UUIDs, or holders, which it names as `user (command, pid
/// 1)`.
fn anonymise(text: &str) -> String {
    let mut text = text.to_owned();
    while let Some((before, after)) = text.split_once(", pid ") {
        let up_to_user = before.rsplit_once(" (").map_or(before, |(start, _)| start);
        let start = up_to_user.rfind(' ').map_or(0, |space| space + 1);
        let rest = after.split_once(')').map_or("", |(_, rest)| rest);
        text = format!("{}someone{rest}", &before[..start]);
    }
    joined(
        text.split(' ')
            .map(|word| if word.contains("GPU-") { "GPU" } else { word }),
        " ",
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn holders_and_uuids_are_left_out() {
        let text = "lease 1 of ann (llama cli, pid 71) on GPU-12ab-34 and bo (sh, pid 9) wait";
        assert_eq!(
            super::anonymise(text),
            "lease 1 of someone on GPU and someone wait"
        );
    }
}
