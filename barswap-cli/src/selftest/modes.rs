//! Whether CUDA works in exclusive mode, and whether a context survives being parked.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use barswap_client::Client;
use barswap_core::DieIndex;
use barswap_core::protocol::status::Status;

use super::interrupt::Interrupt;
use super::job::{Job, POLL};
use super::report::{CheckError, Kind, Outcome, Report};
use barswap_memory::cuda::Cuda;

/// How often a context must be seen to be parked and to come back.
const PARKINGS: u64 = 10;
const PARKING_LIMIT: Duration = Duration::from_secs(60);

pub struct Modes<'a> {
    pub socket: &'a Path,
    pub status: &'a Status,
    pub interrupt: &'a Interrupt,
}

impl Modes<'_> {
    pub fn check_exclusive(&self, report: &mut Report) {
        if let Some(why) = self.obstacle() {
            return report.record(Kind::CudaExclusive, &[], None, Err(CheckError::NotTested(why)));
        }
        let mut pending = VecDeque::from(self.cards());
        while let Some(dies) = pending.pop_front() {
            let result = Job::start(self.socket, &dies, false, self.interrupt).and_then(|job| {
                report.cuda_version = Some(job.cuda_version);
                job.finish(self.interrupt)
            });
            match result {
                // A card that cannot be had whole may still be had a die at a time.
                Err(CheckError::NotTested(_)) if dies.len() > 1 => {
                    pending.extend(dies.iter().map(|&die| vec![die]));
                }
                _ => {
                    report.record(Kind::CudaExclusive, &dies, None, result.map(|()| String::new()))
                }
            }
        }
    }

    pub fn check_shared(&self, report: &mut Report) {
        let capacity = &self.status.capacity;
        let works = report.find(Kind::CudaExclusive, Outcome::Passed).is_some()
            && report.find(Kind::CudaExclusive, Outcome::Failed).is_none();
        let obstacle = (self.obstacle())
            .or_else(|| (capacity.shared_cards == 0).then(|| capacity.shared_limit.clone()))
            .or_else(|| (!works).then(|| "CUDA must first work in exclusive mode".to_owned()));
        let mut jobs = Vec::new();
        let parked = match obstacle {
            Some(why) => Err(CheckError::NotTested(why)),
            None => {
                self.start_competing_jobs(&mut jobs).and_then(|()| self.watch_parkings(&mut jobs))
            }
        };
        let dies: Vec<_> = jobs.iter().flat_map(|job| job.dies.clone()).collect();
        let result = parked.and_then(|()| {
            jobs.into_iter().try_for_each(|job| job.finish(self.interrupt))?;
            Ok(format!("a context and its VRAM survived being parked at least {PARKINGS} times"))
        });
        report.record(Kind::CudaShared, &dies, None, result);
    }

    /// All that keeps CUDA from being tried.
    fn obstacle(&self) -> Option<String> {
        let Status { simulated, module, .. } = *self.status;
        let dies = self.status.cards.iter().flat_map(|card| &card.dies);
        let need_module = dies.filter(|die| die.driver.is_some()).all(|die| die.needs_module);
        let obstacles = [
            (Cuda::load().is_none(), "libcuda.so.1 is not installed, or does not load"),
            (self.cards().is_empty(), "no `driver` is configured for any die that barswap manages"),
            (
                !simulated && !module && need_module && !self.cards().is_empty(),
                "the barswap kernel module is not loaded",
            ),
        ];
        let found: Vec<_> = obstacles.iter().filter(|(is, _)| *is).map(|(_, why)| *why).collect();
        (!found.is_empty()).then(|| found.join("; "))
    }

    /// Each card's dies that barswap binds a driver to.
    fn cards(&self) -> Vec<Vec<DieIndex>> {
        let cards = self.status.cards.iter().map(|card| {
            card.dies.iter().filter(|die| die.driver.is_some()).map(|die| die.index).collect()
        });
        cards.filter(|dies: &Vec<_>| !dies.is_empty()).collect()
    }

    /// Starts a shared job on one card after another, until they no longer fit side by side.
    fn start_competing_jobs(&self, jobs: &mut Vec<Job>) -> Result<(), CheckError> {
        let mut client = Client::connect(self.socket)?;
        let mut why = "no other card needs the same slots".to_owned();
        for dies in self.cards() {
            match Job::start(self.socket, &dies, true, self.interrupt) {
                Ok(job) => jobs.push(job),
                Err(_) if self.interrupt.is_raised() => return Err(CheckError::interrupted()),
                Err(CheckError::NotTested(refusal)) => why = refusal,
                Err(failed) => return Err(failed),
            }
            let status = client.status()?;
            if jobs.iter().filter_map(|job| job.lease(&status)).any(|lease| lease.parked) {
                return Ok(());
            }
        }
        // One that its first parking has ended is no sign that there is room for all.
        let status = client.status()?;
        for job in jobs.iter_mut().filter(|job| job.lease(&status).is_none()) {
            job.next(self.interrupt)?;
        }
        Err(CheckError::NotTested(format!("there is nothing to swap with: {why}")))
    }

    /// Waits until the daemon has shown one of the jobs parked, and back again, often enough.
    fn watch_parkings(&self, jobs: &mut [Job]) -> Result<(), CheckError> {
        let mut client = Client::connect(self.socket)?;
        let began = Instant::now();
        while began.elapsed() < PARKING_LIMIT {
            if self.interrupt.is_raised() {
                return Err(CheckError::interrupted());
            }
            let status = client.status()?;
            for job in jobs.iter_mut() {
                job.poll_progress()?;
                if job
                    .lease(&status)
                    .and_then(|lease| lease.turns)
                    .is_some_and(|it| it.count >= PARKINGS)
                {
                    return Ok(());
                }
            }
            std::thread::sleep(POLL);
        }
        let status = client.status()?;
        let stuck = jobs.iter().find_map(|job| job.lease(&status)?.quarantine.clone());
        Err(stuck.map(CheckError::Failed).unwrap_or(CheckError::NotTested(format!(
            "no context was seen to be parked {PARKINGS} times in {} s; leave `slice_ms` out of the config",
            PARKING_LIMIT.as_secs()
        ))))
    }
}
