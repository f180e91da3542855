//! Watching the files that a job's threads wait on, without holding or reading them.
//!
//! A duplicate is closed as soon as epoll has it. Epoll then watches the file for as long as the
//! job has it open, and no longer.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs;
use std::os::fd::OwnedFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::{SFlag, fstat};
use nix::sys::time::TimeVal;

use super::call::Files;
use super::thread::Thread;
use crate::linux::syscalls;

/// The most descriptors that are watched for one job, and the most processes.
const MAX_FILES: usize = 512;
const MAX_PROCESSES: usize = 16;
/// What may be polled besides sockets and pipes. A GPU may not: its driver could reach for a
/// parked die, and NVIDIA's forgets an event once it has been polled for.
const HARMLESS: [&str; 11] = [
    "anon_inode:[eventfd]",
    "anon_inode:[timerfd]",
    "anon_inode:[pidfd]",
    "anon_inode:inotify",
    "/dev/pts/",
    "/dev/ptmx",
    "/dev/tty",
    "/dev/console",
    "/dev/input/",
    "/dev/hidraw",
    "/dev/net/tun",
];
const READ: EpollFlags = EpollFlags::EPOLLIN;
const WRITE: EpollFlags = EpollFlags::EPOLLOUT;
const SELECT_SETS: [EpollFlags; 3] = [READ, WRITE, EpollFlags::EPOLLPRI];

/// Only changes ring it, so a file that stays ready while its job ignores it earns no turns.
pub struct Alarm {
    pub epoll: Epoll,
    processes: BTreeMap<i32, OwnedFd>,
    files: usize,
}

impl Alarm {
    pub fn new() -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self { epoll, processes: BTreeMap::new(), files: 0 })
    }

    /// Watches for the end of a thread's process, and for these files. `None` if there is more
    /// that could end the wait, and otherwise the time-out that a socket has of its own, or zero.
    pub fn watch(&mut self, thread: &Thread, files: &Files) -> Option<Duration> {
        let has_room = self.processes.len() < MAX_PROCESSES;
        if let Entry::Vacant(place) = self.processes.entry(thread.process) {
            let process = has_room.then(|| syscalls::open_process(thread.process))?.ok()?;
            self.epoll.add(&process, EpollEvent::new(READ | EpollFlags::EPOLLET, 0)).ok()?;
            place.insert(process);
        }
        let wanted: Vec<_> = match *files {
            Files::None => Vec::new(),
            Files::Read(number) => return self.watch_file(thread, number, READ),
            Files::Write(number) => return self.watch_file(thread, number, WRITE),
            Files::Poll { at, count } => {
                let list = thread
                    .read(at, usize::try_from(count).ok().filter(|&it| it <= MAX_FILES)? * 8)?;
                let entry = |&[a, b, c, d, e, f, _, _]: &[u8; 8]| {
                    let events = EpollFlags::from_bits_truncate(u16::from_le_bytes([e, f]).into());
                    (i32::from_le_bytes([a, b, c, d]), events)
                };
                list.as_chunks().0.iter().map(entry).filter(|&(number, _)| number >= 0).collect()
            }
            Files::Select { sets, count } => {
                let (count, mut wanted) = (usize::try_from(count).ok()?.min(1 << 16), Vec::new());
                for (at, events) in sets.into_iter().zip(SELECT_SETS).filter(|&(at, _)| at != 0) {
                    let set = thread.read(at, count.div_ceil(8))?;
                    let numbers =
                        (0..count).filter(|number| set[number / 8] >> (number % 8) & 1 == 1);
                    wanted.extend(
                        numbers.filter_map(|number| Some((number.try_into().ok()?, events))),
                    );
                }
                wanted
            }
        };
        self.watch_all(thread, wanted)
    }

    /// Whether it has rung since this was last asked.
    pub fn has_rung(&self) -> nix::Result<bool> {
        let mut events = vec![EpollEvent::empty(); self.files + self.processes.len() + 1];
        Ok(self.epoll.wait(&mut events, EpollTimeout::ZERO)? > 0)
    }

    /// As many as can be, even if one cannot.
    fn watch_all(&mut self, thread: &Thread, files: Vec<(i32, EpollFlags)>) -> Option<Duration> {
        let missed = files
            .into_iter()
            .filter(|&(number, events)| self.watch_file(thread, number, events).is_none());
        (missed.count() == 0).then_some(Duration::ZERO)
    }

    fn watch_file(&mut self, thread: &Thread, number: i32, events: EpollFlags) -> Option<Duration> {
        if self.files == MAX_FILES {
            return None;
        }
        self.files += 1;
        let name = fs::read_link(thread.path(&format!("fd/{number}"))).ok()?;
        let name = name.to_str()?;
        match name {
            // To poll it would be to poll all that is in it, as this process and not as the job.
            "anon_inode:[eventpoll]" => {
                let listing = fs::read_to_string(thread.path(&format!("fdinfo/{number}"))).ok()?;
                return self.watch_all(thread, listing.lines().filter_map(epoll_entry).collect());
            }
            // Signals are seen in another way.
            "anon_inode:[signalfd]" => return Some(Duration::ZERO),
            _ => {}
        }
        let (is_socket, is_harmless) =
            (name.starts_with("socket:"), HARMLESS.iter().any(|it| name.starts_with(it)));
        if name.starts_with("/dev/") && !is_harmless {
            return None;
        }
        let file = syscalls::duplicate(&self.processes[&thread.process], number).ok()?;
        let is_pipe = || {
            fstat(&file).is_ok_and(|it| it.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFIFO.bits())
        };
        if !(is_socket || is_harmless || is_pipe()) {
            return None;
        }
        let change = |events| EpollEvent::new(events | EpollFlags::EPOLLET, 0);
        match self.epoll.add(&file, change(events)) {
            Err(Errno::EEXIST) => {
                self.epoll.modify(&file, &mut change(SELECT_SETS.into_iter().collect()))
            }
            added => added,
        }
        .ok()?;
        let timeout = match events {
            READ if is_socket => getsockopt(&file, sockopt::ReceiveTimeout).ok()?,
            WRITE if is_socket => getsockopt(&file, sockopt::SendTimeout).ok()?,
            _ => TimeVal::new(0, 0),
        };
        Some(
            Duration::from_secs(timeout.tv_sec().unsigned_abs())
                + Duration::from_micros(timeout.tv_usec().unsigned_abs()),
        )
    }
}

/// From "tfd: 5 events: 80000019 data: ...". The upper bits say how the job watches, not for what.
fn epoll_entry(line: &str) -> Option<(i32, EpollFlags)> {
    let mut words = line.strip_prefix("tfd:")?.split_whitespace();
    let (number, events) =
        (words.next()?.parse().ok()?, u32::from_str_radix(words.nth(1)?, 16).ok()?);
    Some((number, EpollFlags::from_bits_truncate((events & 0xffff).cast_signed())))
}
