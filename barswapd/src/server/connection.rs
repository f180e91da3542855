//! One client. Its calls are taken one at a time, and none while a reply is unsent, so a client
//! can make the daemon hold no more than one call and one reply.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use barswap_core::ClientId;
use barswap_core::protocol::{
    Acquire, BUFFER_BYTES, Fault, FaultKind, Grant, LeasedDie, MAX_CALL_BYTES, MAX_GRANT_WINDOWS,
};
use barswap_core::schedule::Holder;
use barswap_core::size::Size;
use nix::sys::epoll::EpollFlags;
use serde::Serialize;
use serde_json::json;

use super::acquire;
use super::call::{Call, Method};
use super::copy::{Copy, Direction};
use super::wire::{Incoming, Wire};
use crate::manager::{Answer, Manager, failed};
use crate::memfd;

/// How long a client may take to finish sending a call, or to make room for a reply.
pub const STALL_LIMIT: Duration = Duration::from_secs(10);

enum Task {
    Idle,
    /// For the manager's answer.
    Waiting,
    /// For a release, after which this goes on.
    Advancing(Acquire),
    /// For a grant, with which the lease's windows are sent.
    Opening,
    Copying(Copy),
}

pub struct Connection {
    id: ClientId,
    pub peer: Holder,
    pub wire: Wire,
    task: Task,
    /// Whether the call in hand wants no reply.
    oneway: bool,
    buffer: Option<File>,
    /// Counts the calls taken, which tells progress from a stall.
    pub calls: u64,
    /// Whether it has sent more during the call in hand. Few do, so until then epoll is left
    /// watching for input, which saves two system calls a call.
    is_muted: bool,
}

impl Connection {
    pub fn new(id: ClientId, stream: UnixStream, peer: Holder) -> Self {
        let wire = Wire::new(stream);
        Self {
            id,
            peer,
            wire,
            task: Task::Idle,
            oneway: false,
            buffer: None,
            calls: 0,
            is_muted: false,
        }
    }

    /// Does one bounded piece of work.
    pub fn step(&mut self, manager: &mut Manager) -> io::Result<()> {
        self.wire.flush()?;
        self.is_muted = !self.is_listening();
        let outcome = match (&mut self.task, &self.buffer) {
            (Task::Copying(copy), Some(buffer)) => {
                (copy.step(manager, &self.peer, buffer)).map(|finished| finished.then(Reply::empty))
            }
            (Task::Idle, _) if !self.wire.is_sending() => match self.wire.receive()? {
                Some(incoming) => self.take(incoming, manager),
                None => Ok(None),
            },
            _ => Ok(None),
        };
        outcome.transpose().map_or(Ok(()), |reply| self.reply(reply))
    }

    /// Takes what the call in hand was waiting for.
    pub fn hear(&mut self, answer: Result<Answer, Fault>, manager: &mut Manager) -> io::Result<()> {
        let reply = match (std::mem::replace(&mut self.task, Task::Idle), answer) {
            (Task::Advancing(call), Ok(Answer::Released)) => match self.acquire(call, manager) {
                Ok(()) => return Ok(()),
                Err(fault) => Err(fault),
            },
            (task, Ok(Answer::Granted(mut grant, flag))) => {
                let mut descriptors = Vec::from_iter(flag);
                if matches!(task, Task::Opening) {
                    descriptors.extend(self.open_windows(&mut grant, manager));
                }
                Ok(Reply { descriptors, ..Reply::of(&grant) })
            }
            (_, Ok(Answer::Released)) => Ok(Reply::empty()),
            (_, Err(fault)) => Err(fault),
        };
        self.reply(reply)
    }

    /// Ends the call in hand.
    pub fn reply(&mut self, reply: Result<Reply, Fault>) -> io::Result<()> {
        self.task = Task::Idle;
        if std::mem::take(&mut self.oneway) {
            return Ok(());
        }
        match reply {
            Ok(Reply { message, descriptors }) => self.wire.queue(&message, descriptors),
            Err(fault) => self.wire.queue(&serde_json::to_vec(&fault)?, Vec::new()),
        }
        self.wire.flush()
    }

    /// The reply, or `None` if it comes later.
    fn take(&mut self, incoming: Incoming, manager: &mut Manager) -> Result<Option<Reply>, Fault> {
        self.calls += 1;
        let invalid = |message| Err(FaultKind::InvalidRequest.saying(message));
        let call = match &incoming {
            Incoming::Message(message) => Call::parse(message)?,
            Incoming::Oversized => {
                return invalid(format!(
                    "the message is over the limit of {}",
                    Size(MAX_CALL_BYTES)
                ));
            }
            Incoming::CutShort => {
                return invalid(
                    "the message is incomplete: it must end with a NUL byte".to_owned(),
                );
            }
        };
        self.oneway = call.oneway;
        let (direction, transfer) = match call.method()? {
            Method::Introspect(description) => return Ok(Some(Reply::of(&description))),
            Method::Status => return Ok(Some(Reply::of(&manager.status()))),
            Method::Describe => return manager.describe().map(|machine| Some(Reply::of(&machine))),
            Method::Release(release) => {
                manager.release(self.id, &self.peer, release.lease)?;
                self.task = Task::Waiting;
                return Ok(None);
            }
            Method::Join(join) => {
                return manager.join(&self.peer, join.lease).map(|()| Some(Reply::empty()));
            }
            Method::OpenWindow(die) => {
                let (opened, window) = manager.open_window(&self.peer, die)?;
                return Ok(Some(Reply { descriptors: vec![window], ..Reply::of(&opened) }));
            }
            Method::OpenDevice(die) => {
                return manager.open_device(&self.peer, die).map(|fd| Some(fd.into()));
            }
            Method::Acquire(acquire) => {
                match acquire.release {
                    Some(lease) => {
                        manager.release(self.id, &self.peer, lease)?;
                        self.task = Task::Advancing(acquire);
                    }
                    None => self.acquire(acquire, manager)?,
                }
                return Ok(None);
            }
            Method::Prefetch(hint) => {
                return manager.hint(self.id, hint.dies).map(|()| Some(Reply::empty()));
            }
            Method::Route(pair) => {
                return manager.route_between(&self.peer, pair).map(|it| Some(Reply::of(&it)));
            }
            Method::OpenBuffer => return self.open_buffer().map(Some).map_err(|e| failed(&e)),
            Method::Read(transfer) => (Direction::FromDie, transfer),
            Method::Write(transfer) => (Direction::ToDie, transfer),
        };
        let copy = Copy::start(manager, &self.peer, direction, transfer)?;
        if self.buffer.is_none() {
            return invalid("this connection has no buffer yet; call OpenBuffer first".to_owned());
        }
        self.task = Task::Copying(copy);
        Ok(None)
    }

    fn acquire(&mut self, call: Acquire, manager: &mut Manager) -> Result<(), Fault> {
        let task = if call.windows == Some(true) { Task::Opening } else { Task::Waiting };
        acquire::submit(manager, self.id, &self.peer, call)?;
        self.task = task;
        Ok(())
    }

    /// All of a grant's windows, or none. `OpenWindow` then tells the client why not.
    fn open_windows(&self, grant: &mut Grant, manager: &mut Manager) -> Vec<OwnedFd> {
        let lease = grant.lease;
        let dies = grant.dies.iter().filter(|_| grant.dies.len() <= MAX_GRANT_WINDOWS);
        let opened =
            dies.map(|die| manager.open_window(&self.peer, LeasedDie { lease, die: die.index }));
        let (kinds, windows): (Vec<_>, _) = opened.collect::<Result<_, _>>().unwrap_or_default();
        grant.windows = kinds.first().copied();
        windows
    }

    fn open_buffer(&mut self) -> anyhow::Result<Reply> {
        let buffer =
            self.buffer.take().map_or_else(|| memfd::sealed("barswap-buffer", BUFFER_BYTES), Ok)?;
        let descriptors = vec![self.buffer.insert(buffer).try_clone()?.into()];
        Ok(Reply { descriptors, ..Reply::of(&json!({ "size": BUFFER_BYTES })) })
    }

    fn is_listening(&self) -> bool {
        matches!(self.task, Task::Idle) && !self.wire.is_sending()
    }

    /// Whether [`Connection::step`] has work to do with no help from the socket.
    pub fn has_work(&self) -> bool {
        matches!(self.task, Task::Copying(_)) || self.is_listening() && self.wire.has_message()
    }

    /// Whether that work must wait for a shared lease's turn.
    pub fn is_paused(&self, manager: &Manager) -> bool {
        matches!(&self.task, Task::Copying(copy) if copy.is_paused(manager))
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.task, Task::Waiting | Task::Advancing(_) | Task::Opening)
    }

    /// Whether the next move is the client's, and it has begun and not finished it.
    pub fn is_stalled(&self) -> bool {
        self.wire.is_sending() || self.is_listening() && self.wire.is_mid_message()
    }

    pub fn is_finished(&self) -> bool {
        self.is_listening() && self.wire.is_drained()
    }

    /// The socket events that would give it something to do.
    pub fn interest(&self) -> EpollFlags {
        match (self.wire.is_sending(), self.is_listening() || !self.is_muted) {
            (true, _) => EpollFlags::EPOLLOUT,
            (_, true) => EpollFlags::EPOLLIN,
            _ => EpollFlags::empty(),
        }
    }
}

pub struct Reply {
    message: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Reply {
    pub fn empty() -> Self {
        Self { message: br#"{"parameters":{}}"#.to_vec(), descriptors: Vec::new() }
    }

    pub fn of(parameters: &impl Serialize) -> Self {
        #[derive(Serialize)]
        struct Message<T> {
            parameters: T,
        }
        let mut message = Vec::with_capacity(512);
        serde_json::to_writer(&mut message, &Message { parameters }).expect("every key is text");
        Self { message, descriptors: Vec::new() }
    }
}

impl From<OwnedFd> for Reply {
    fn from(descriptor: OwnedFd) -> Self {
        Self { descriptors: vec![descriptor], ..Self::empty() }
    }
}
