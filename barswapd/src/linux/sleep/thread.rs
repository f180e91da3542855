//! Reading a job's thread: what it is in, whether it has run, and its memory.

use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::linux::processes;

const FILES: [&str; 3] = ["schedstat", "syscall", "stat"];
/// A field of /proc/TID/stat.
const LAST_CPU: usize = 39;

pub struct Thread {
    pub id: i32,
    pub process: i32,
    /// Opening one costs more than reading it.
    files: Option<[File; 3]>,
    /// The arguments of its last call that had a time-out, and when that was to end.
    pub last_timeout: Option<([u64; 6], Duration)>,
}

/// Two that are equal show that the thread has not run between them.
#[derive(PartialEq, Eq)]
pub struct Sample {
    run_times: String,
    pub call: String,
}

impl Thread {
    pub fn new(id: i32, holds_files: bool) -> Option<Self> {
        let process = processes::status_field(id, "Tgid:")?.parse().ok()?;
        let mut thread = Self { id, process, files: None, last_timeout: None };
        if holds_files {
            thread.files = thread.open();
        }
        Some(thread)
    }

    pub fn holds_files(&self) -> bool {
        self.files.is_some()
    }

    pub fn path(&self, name: &str) -> String {
        format!("/proc/{}/task/{}/{name}", self.process, self.id)
    }

    fn open(&self) -> Option<[File; 3]> {
        let [first, second, third] = FILES.map(|name| File::open(self.path(name)).ok());
        Some([first?, second?, third?])
    }

    fn with_files<T>(&self, read: impl Fn(&[File; 3]) -> Option<T>) -> Option<T> {
        self.files.as_ref().map_or_else(|| read(&self.open()?), &read)
    }

    /// `None` if it has gone, or may not be traced.
    pub fn sample(&self) -> Option<Sample> {
        self.with_files(|[run_times, call, _]| {
            Some(Sample { run_times: start_of(run_times)?, call: start_of(call)? })
        })
    }

    /// Whether it waits for a lock or a disk, which ends by itself, or has been woken and is not yet
    /// on a CPU's queue. Either way its sample is that of a thread that sleeps.
    pub fn will_run(&self) -> bool {
        let stat = self.with_files(|[_, _, stat]| start_of(stat));
        stat.is_some_and(|stat| {
            stat.rsplit(") ").next().is_some_and(|rest| rest.starts_with(['D', 'R']))
        })
    }

    /// How long ago it last ran, by the scheduler's clock. That leaves out interrupts and stolen
    /// time, and so differs from one CPU to the next: this process reads it on the thread's own.
    pub fn time_asleep(&self) -> Option<Duration> {
        let last_ran = |path: &str| {
            let text = fs::read_to_string(path).ok()?;
            let line = text.lines().find(|line| line.starts_with("se.exec_start"))?;
            Duration::try_from_secs_f64(line.rsplit(' ').next()?.parse::<f64>().ok()? / 1e3).ok()
        };
        let then = last_ran(&self.path("sched"))?;
        let (this, mut there) = (Pid::from_raw(0), CpuSet::new());
        there.set(processes::stat_field(self.id, LAST_CPU)?.parse().ok()?).ok()?;
        let anywhere = sched_getaffinity(this).ok()?;
        sched_setaffinity(this, &there).ok()?;
        // That brings its own figure up to date, if it has not had to move.
        std::thread::yield_now();
        let present = last_ran("/proc/thread-self/sched");
        sched_setaffinity(this, &anywhere).ok()?;
        Some(present?.saturating_sub(then))
    }

    /// Unlike /proc/PID/mem, this refuses a mapped device, and so cannot reach a die.
    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let (mut bytes, place) =
            (vec![0; length], RemoteIoVec { base: address.try_into().ok()?, len: length });
        let read =
            process_vm_readv(Pid::from_raw(self.id), &mut [IoSliceMut::new(&mut bytes)], &[place]);
        (read == Ok(length)).then_some(bytes)
    }

    /// A timespec, or with 1,000 nanoseconds a unit a timeval.
    pub fn read_time(&self, address: u64, nanoseconds_a_unit: u32) -> Option<Duration> {
        let bytes = self.read(address, 16)?;
        let &[seconds, units] = bytes.as_chunks().0 else { return None };
        let fraction = u64::from_le_bytes(units).checked_mul(nanoseconds_a_unit.into())?;
        Duration::from_secs(u64::from_le_bytes(seconds)).checked_add(Duration::from_nanos(fraction))
    }

    pub fn write_time(
        &self,
        address: usize,
        nanoseconds_a_unit: u32,
        time: Duration,
    ) -> nix::Result<usize> {
        let words = [time.as_secs(), (time.subsec_nanos() / nanoseconds_a_unit).into()];
        let (bytes, place) = (words.map(u64::to_le_bytes), RemoteIoVec { base: address, len: 16 });
        process_vm_writev(Pid::from_raw(self.id), &[IoSlice::new(bytes.as_flattened())], &[place])
    }
}

fn start_of(file: &File) -> Option<String> {
    let mut bytes = [0; 256];
    let length = file.read_at(&mut bytes, 0).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
}
