//! Knowing that a job is asleep, and what would wake it. A frozen job cannot say.
//!
//! ```text
//! look: sample threads, set the alarm, sample again --> freeze --> watch --> alarm --> thaw
//! ```
//!
//! Two equal samples show that no thread has run since the alarm was set. A thread can still take
//! its data between that and the freeze, and then looks as if it were waiting for it. So for that
//! moment the alarm is latched: any ring counts, though the file is no longer ready.

mod alarm;
mod call;
mod thread;

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use barswap_core::lease::Outcome;
use log::debug;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::time::{ClockId, clock_gettime};

use self::alarm::Alarm;
use self::call::{Call, Timeout};
use self::thread::{Sample, Thread};
use super::clock::now;
use super::job::Job;
use super::processes;

/// The threads of a job that has more are not read, and it is looked at instead.
const MAX_THREADS: usize = 256;
/// How many of a job's threads keep their files open.
const MAX_HELD: usize = 8;
/// Within this of a thaw, a wait is taken to have just begun.
const JUST_NOW: Duration = Duration::from_millis(3);

/// A wait that began in a turn no longer than this is taken to have begun at its end.
const SHORT_TURN: Duration = Duration::from_millis(100);

pub struct Sleeper {
    threads: BTreeMap<i32, Thread>,
    /// A freeze interrupts every call, so none is older than this.
    thawed: Duration,
    frozen: Duration,
    nap: Option<Nap>,
    /// It watches the alarm for changes. While `always_ready` is in the alarm, epoll finds that
    /// still ready when it is asked, and so reports every change.
    latch: Epoll,
    always_ready: EventFd,
    /// The signals that it has been woken for, and has left pending.
    ignored_signals: u64,
}

struct Nap {
    threads: Vec<i32>,
    alarm: Alarm,
    until: Option<Duration>,
    /// Whether nothing but the alarm, the time or a signal can end it.
    is_watched: bool,
    countdowns: Vec<Countdown>,
    is_frozen: bool,
}

/// select and ppoll stop their clocks during a freeze, so it is for barswap to count them down.
struct Countdown {
    thread: i32,
    call: String,
    at: u64,
    nanoseconds_a_unit: u32,
    /// As stored before the freeze.
    length: Duration,
    until: Option<Duration>,
}

impl Sleeper {
    pub fn new() -> Result<Self> {
        Ok(Self {
            threads: BTreeMap::new(),
            thawed: now(),
            frozen: Duration::MAX,
            nap: None,
            latch: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            always_ready: EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC)?,
            ignored_signals: 0,
        })
    }

    /// Whether a job that is not frozen is asleep. If so, it is to be frozen next.
    pub fn look(&mut self, job: &mut dyn Job) -> Result<bool> {
        self.nap = None;
        let ids = job.threads()?;
        let Some(samples) = self.sample(&ids) else { return Ok(false) };
        let (until, countdowns) = Default::default();
        let mut nap = Nap {
            threads: ids.clone(),
            alarm: Alarm::new()?,
            until,
            is_watched: true,
            countdowns,
            is_frozen: false,
        };
        nap.is_watched = samples.len() == ids.len();
        for (id, sample) in &samples {
            let thread = self.threads.get_mut(id).expect("it has just been sampled");
            if nap.add(thread, sample, &ids, self.thawed).is_none() {
                debug!(
                    "thread {id} is in a call that cannot be watched: {}",
                    sample.call.trim_end()
                );
                nap.is_watched = false;
            }
        }
        nap.alarm.has_rung()?;
        nap.alarm.epoll.add(&self.always_ready, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        self.latch.add(
            &nap.alarm.epoll.0,
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
        )?;
        self.is_latched()?;
        // A thread that could not be read may be running.
        if self.threads.values().any(Thread::will_run)
            || self.sample(&ids) != Some(samples)
            || job.threads()? != ids
            || !nap.is_watched && job.is_busy()?
        {
            return Ok(false);
        }
        if self.ignored_signals != 0 {
            self.ignored_signals &= self.pending_signals();
        }
        self.nap = Some(nap);
        Ok(true)
    }

    /// Once it is frozen: `Running` if it has woken since the look, and otherwise `Sleeps`.
    pub fn watch(&mut self) -> Result<Outcome> {
        let is_latched = self.is_latched()?;
        let Some(nap) = self.nap.as_mut() else { return Ok(Outcome::Running) };
        nap.is_frozen = true;
        for countdown in &mut nap.countdowns {
            let left = self.threads[&countdown.thread]
                .read_time(countdown.at, countdown.nanoseconds_a_unit);
            // Only what the kernel has just written may be written again.
            countdown.until = left
                .filter(|&left| left < countdown.length)
                .and_then(|left| now().checked_add(left));
            nap.is_watched &= countdown.until.is_some();
            nap.until = nap.until.into_iter().chain(countdown.until).min();
        }
        if is_latched {
            return Ok(Outcome::Running);
        }
        nap.alarm.epoll.delete(&self.always_ready)?;
        Ok(Outcome::Sleeps { until: nap.until, is_watched: nap.is_watched })
    }

    /// After [`Sleeper::watch`], it is readable once the job has something to do.
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.nap.as_ref().filter(|nap| nap.is_frozen).map(|nap| nap.alarm.epoll.0.as_fd())
    }

    /// Whether a job that is frozen in its sleep has been sent a signal, or its own timer has.
    pub fn has_new_signal(&mut self) -> bool {
        let pending = self.pending_signals();
        pending & !std::mem::replace(&mut self.ignored_signals, pending) != 0
    }

    /// Whether a process has entered the frozen job, as with `docker exec`.
    pub fn has_newcomer(&self, job: &mut dyn Job) -> bool {
        let is_known = |id: &_| self.nap.as_ref().is_some_and(|nap| nap.threads.contains(id));
        job.can_be_entered() && job.threads().is_ok_and(|ids| !ids.iter().all(is_known))
    }

    pub fn freeze(&mut self, job: &mut dyn Job) -> Result<()> {
        self.frozen = now();
        job.set_frozen(true)
    }

    pub fn thaw(&mut self, job: &mut dyn Job) -> Result<()> {
        if self.nap.is_none() && self.frozen <= self.thawed + SHORT_TURN {
            self.note_interrupted(&job.threads()?);
        }
        self.thawed = now();
        // Its alarm is closed last, when the job is on its way.
        let nap = self.nap.take();
        for countdown in nap.iter().flat_map(|nap| &nap.countdowns) {
            let thread = &self.threads[&countdown.thread];
            if let (Some(until), Ok(at)) = (countdown.until, countdown.at.try_into())
                && thread.sample().is_some_and(|sample| sample.call == countdown.call)
                && let Err(error) = thread.write_time(
                    at,
                    countdown.nanoseconds_a_unit,
                    until.saturating_sub(self.thawed),
                )
            {
                debug!("the time-out of thread {} will be late: {error}", thread.id);
            }
        }
        job.set_frozen(false)
    }

    /// A job that was frozen at work may have threads that sleep. Once they resume, nothing shows
    /// when they began.
    fn note_interrupted(&mut self, ids: &[i32]) {
        for (id, sample) in self.sample(ids).unwrap_or_default() {
            let thread = self.threads.get_mut(&id).expect("it has just been sampled");
            let Some(call) = Call::parse(&sample.call) else { continue };
            let length = match call.wait(ids) {
                Some((_, Timeout::After(length))) => Some(length),
                Some((_, Timeout::AfterStored(at))) => thread.read_time(at, 1),
                _ => continue,
            };
            thread.last_timeout =
                length.map(|length| (call.args, self.frozen.saturating_add(length)));
        }
    }

    /// `None` if a thread runs. Those that cannot be read are left out.
    fn sample(&mut self, ids: &[i32]) -> Option<Vec<(i32, Sample)>> {
        let ids = if ids.len() > MAX_THREADS { &[] } else { ids };
        self.threads.retain(|id, _| ids.contains(id));
        let mut samples = Vec::new();
        for &id in ids {
            if !self.threads.contains_key(&id) {
                let holds_files =
                    self.threads.values().filter(|it| it.holds_files()).count() < MAX_HELD;
                self.threads.insert(id, Thread::new(id, holds_files)?);
            }
            match self.threads[&id].sample() {
                Some(sample) if sample.call.starts_with("running") => return None,
                Some(sample) => samples.push((id, sample)),
                None => _ = self.threads.remove(&id),
            }
        }
        Some(samples)
    }

    fn is_latched(&self) -> Result<bool> {
        Ok(self.latch.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO)? > 0)
    }

    /// But for SIGCHLD: the alarm tells of an exit, and the simulator's freezer sends it.
    fn pending_signals(&self) -> u64 {
        let leaders = self.threads.values().filter(|thread| thread.id == thread.process);
        let sets = leaders.filter_map(|it| {
            u64::from_str_radix(&processes::status_field(it.id, "ShdPnd:")?, 16).ok()
        });
        sets.fold(0, |all, set| all | set) & !(1 << (libc::SIGCHLD - 1))
    }
}

impl Nap {
    /// Notes what would end one thread's wait. `None` if that is not all known.
    fn add(
        &mut self,
        thread: &mut Thread,
        sample: &Sample,
        ids: &[i32],
        thawed: Duration,
    ) -> Option<()> {
        let mut call = Call::parse(&sample.call)?;
        let is_resumed = call.is_resumed();
        if is_resumed {
            call = call.before_resuming(&fs::read_to_string(thread.path("wchan")).ok()?);
        }
        let (files, timeout) = call.wait(ids)?;
        let of_socket = self.alarm.watch(thread, &files);
        let until = match (timeout, of_socket) {
            (Timeout::Never, None | Some(Duration::ZERO)) => None,
            (Timeout::Countdown { at, nanoseconds_a_unit }, _) => {
                let (length, call) =
                    (thread.read_time(at, nanoseconds_a_unit)?, sample.call.clone());
                self.countdowns.push(Countdown {
                    thread: thread.id,
                    call,
                    at,
                    nanoseconds_a_unit,
                    length,
                    until: None,
                });
                None
            }
            (Timeout::AtStored(clock, at), _) => {
                let present = clock_gettime(ClockId::from_raw(clock)).ok()?.into();
                Some(now().saturating_add(thread.read_time(at, 1)?.saturating_sub(present)))
            }
            // It goes on to the end that it had. One that is past was reckoned too early.
            _ if is_resumed => Some(
                thread.last_timeout.filter(|&(args, until)| args == call.args && until > now())?.1,
            ),
            (Timeout::After(length), _) | (Timeout::Never, Some(length)) => {
                Some(began(thread, thawed)?.saturating_add(length))
            }
            (Timeout::AfterStored(at), _) => {
                Some(began(thread, thawed)?.saturating_add(thread.read_time(at, 1)?))
            }
        };
        thread.last_timeout = until.map(|until| (call.args, until));
        self.until = self.until.into_iter().chain(until).min();
        of_socket.map(drop)
    }
}

/// When a thread's call began. `None` if the scheduler's clock gives an impossible answer.
fn began(thread: &Thread, thawed: Duration) -> Option<Duration> {
    if now() < thawed + JUST_NOW {
        return Some(now());
    }
    let asleep = thread.time_asleep()?;
    now().checked_sub(asleep).filter(|&began| began + JUST_NOW >= thawed)
}
