//! Whether CUDA works on each card alone, and on all the paged dies together.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use barswap_client::Client;
use barswap_memory::cuda::Cuda;
use barswap_protocol::{DieIndex, Status};

use super::interrupt::Interrupt;
use super::job::{Job, POLL};
use super::report::{CheckError, Kind, Outcome, Report};

/// How many swaps the contexts must survive.
const SWAPS: u64 = 10;
const SWAP_LIMIT: Duration = Duration::from_secs(60);

pub struct Modes<'a> {
    pub socket: &'a Path,
    pub status: &'a Status,
    pub interrupt: &'a Interrupt,
}

impl Modes<'_> {
    pub fn check_exclusive(&self, report: &mut Report) {
        if let Some(why) = self.obstacle() {
            return report.record(
                Kind::CudaExclusive,
                &[],
                None,
                Err(CheckError::NotTested(why)),
            );
        }
        let mut pending = VecDeque::from(self.cards());
        while let Some(dies) = pending.pop_front() {
            let result = Job::start(self.socket, &dies, self.interrupt).and_then(|job| {
                report.cuda_version = Some(job.cuda_version);
                job.finish(self.interrupt)
            });
            match result {
                // A card that cannot be had whole may still be had a die at a time.
                Err(CheckError::NotTested(_)) if dies.len() > 1 => {
                    pending.extend(dies.iter().map(|&die| vec![die]));
                }
                _ => report.record(
                    Kind::CudaExclusive,
                    &dies,
                    None,
                    result.map(|()| String::new()),
                ),
            }
        }
    }

    pub fn check_paging(&self, report: &mut Report) {
        let paged = self
            .status
            .dies()
            .filter(|die| die.paged_in.is_some() && die.driver.is_some());
        let dies: Vec<_> = paged.map(|die| die.index).collect();
        let works = report.has(Kind::CudaExclusive, Outcome::Passed)
            && !report.has(Kind::CudaExclusive, Outcome::Failed);
        let result = if let Some(why) = self.obstacle() {
            Err(CheckError::NotTested(why))
        } else if dies.is_empty() {
            Err(CheckError::NotTested("no die is paged".to_owned()))
        } else if !works {
            Err(CheckError::NotTested(
                "CUDA must first work on each card alone".to_owned(),
            ))
        } else {
            self.use_together(&dies)
        };
        report.record(Kind::CudaShared, &dies, None, result);
    }

    /// Returns all that keeps CUDA from being tried.
    fn obstacle(&self) -> Option<String> {
        let mut found = Vec::new();
        if Cuda::load().is_none() {
            found.push("libcuda.so.1 is not installed, or does not load");
        }
        let need_module = self
            .status
            .dies()
            .all(|die| die.driver.is_none() || die.needs_module);
        if self.cards().is_empty() {
            found.push("no `driver` is configured for any die that barswap manages");
        } else if need_module && !self.status.module && !self.status.simulated {
            found.push("the barswap kernel module is not loaded");
        }
        (!found.is_empty()).then(|| found.join("; "))
    }

    /// Returns each card's dies that barswap binds a driver to.
    fn cards(&self) -> Vec<Vec<DieIndex>> {
        let cards = self.status.cards.iter().map(|card| {
            card.dies
                .iter()
                .filter(|die| die.driver.is_some())
                .map(|die| die.index)
                .collect()
        });
        cards.filter(|dies: &Vec<_>| !dies.is_empty()).collect()
    }

    /// Runs one process that has a context on each die, and checks its VRAM over and over.
    fn use_together(&self, dies: &[DieIndex]) -> Result<String, CheckError> {
        let mut job = Job::start(self.socket, dies, self.interrupt)?;
        if job.has_peers {
            let why = "CUDA has peer-to-peer on, so a write from one die to another would be lost";
            return Err(CheckError::Failed(why.to_owned()));
        }
        if self.status.simulated {
            return Err(CheckError::NotTested(
                "the simulator pages no memory of CUDA's".to_owned(),
            ));
        }
        self.wait_for_swaps(&mut job)?;
        job.finish(self.interrupt)?;
        Ok(format!(
            "peer-to-peer is off, and the contexts and their VRAM survived {SWAPS} swaps"
        ))
    }

    fn wait_for_swaps(&self, job: &mut Job) -> Result<(), CheckError> {
        let mut client = Client::connect(self.socket)?;
        let mut swaps = || client.status().map(|status| status.counters.swaps);
        let began = Instant::now();
        let goal = swaps()? + SWAPS;
        while swaps()? < goal {
            self.interrupt.check()?;
            if began.elapsed() > SWAP_LIMIT {
                let limit = SWAP_LIMIT.as_secs();
                return Err(CheckError::NotTested(format!(
                    "CUDA caused no {SWAPS} swaps in {limit} s"
                )));
            }
            job.poll_progress()?;
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}
