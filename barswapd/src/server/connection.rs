//! One client. Its calls are taken one at a time, and none while a reply is unsent, so a client
//! can make the daemon hold no more than one call and one reply.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use barswap_core::lease::{Caller, Event, Request};
use barswap_protocol::size::Size;
use barswap_protocol::{
    Acquire, BUFFER_BYTES, Fault, FaultKind, Grant, Join, LeaseId, LeasedDie, MAX_CALL_BYTES,
    MAX_GRANT_WINDOWS, Prefetch, Release, Reserve, Transfer,
};
use nix::sys::epoll::EpollFlags;
use serde::Serialize;
use serde_json::json;

use super::call::Call;
use super::copy::{Copy, Direction};
use super::wire::{Incoming, Wire};
use crate::executor::{Answer, Service, failed};
use crate::linux::{memfd, syscalls};

/// How long a client may take to finish sending a call, to make room for a reply, or to read a
/// grant that it has waited for.
pub const STALL_LIMIT: Duration = Duration::from_secs(10);

enum Phase {
    Idle,
    /// It waits for the engine's answer. A grant may come with its windows, and long after it was
    /// asked for.
    Waiting {
        with_windows: bool,
        must_be_read: bool,
    },
    Copying(Copy),
}

pub struct Connection {
    pub caller: Caller,
    pub wire: Wire,
    phase: Phase,
    /// Whether the call in hand wants no reply.
    oneway: bool,
    /// Whether it takes reports of progress before its last reply.
    more: bool,
    buffer: Option<File>,
    /// A lease that it has waited for or reserved, and may not have read of. A suspended client
    /// never does.
    pub unclaimed: Option<LeaseId>,
    /// The number of calls taken, which tells progress from a stall.
    pub calls: u64,
    /// Whether it has sent more during the call in hand. Few do, so until then epoll is left
    /// watching for input, which saves two system calls a call.
    is_muted: bool,
}

impl Connection {
    pub fn new(stream: UnixStream, caller: Caller) -> Self {
        let wire = Wire::new(stream);
        Self {
            caller,
            unclaimed: None,
            wire,
            phase: Phase::Idle,
            oneway: false,
            more: false,
            buffer: None,
            calls: 0,
            is_muted: false,
        }
    }

    /// Does one bounded piece of work.
    pub fn step(&mut self, service: &mut Service) -> io::Result<()> {
        self.wire.flush()?;
        self.is_muted = !self.is_listening();
        let outcome = match (&mut self.phase, &self.buffer) {
            (Phase::Copying(copy), Some(buffer)) => (copy.step(service, &self.caller, buffer))
                .map(|finished| finished.then(Reply::empty)),
            (Phase::Idle, _) if !self.wire.is_sending() => match self.wire.receive()? {
                Some(incoming) => self.take(incoming, service),
                None => Ok(None),
            },
            _ => Ok(None),
        };
        outcome
            .transpose()
            .map_or(Ok(()), |reply| self.reply(reply))
    }

    /// Takes what the call in hand was waiting for.
    pub fn on_answer(
        &mut self,
        answer: Result<Answer, Fault>,
        service: &mut Service,
    ) -> io::Result<()> {
        if let Ok(Answer::Clearing(grant)) = &answer {
            // A client that is slow to read misses some.
            if self.more && !self.wire.is_sending() {
                let progress = format!(r#"{{"continues":true,"parameters":{}}}"#, json!(grant));
                self.wire.queue(progress.as_bytes(), Vec::new());
            }
            return self.wire.flush();
        }
        let reply = answer.map(|answer| {
            let Answer::Granted(mut grant, flag) = answer else {
                return Reply::empty();
            };
            let mut descriptors = Vec::from_iter(flag);
            if let Phase::Waiting {
                with_windows,
                must_be_read,
            } = self.phase
            {
                self.unclaimed = (must_be_read && !self.oneway).then_some(grant.lease);
                if with_windows {
                    descriptors.extend(self.open_windows(&mut grant, service));
                }
            }
            Reply {
                descriptors,
                ..Reply::of(&grant)
            }
        });
        self.reply(reply)
    }

    /// Ends the call in hand.
    pub fn reply(&mut self, reply: Result<Reply, Fault>) -> io::Result<()> {
        self.phase = Phase::Idle;
        if std::mem::take(&mut self.oneway) {
            return Ok(());
        }
        match reply {
            Ok(Reply {
                message,
                descriptors,
            }) => self.wire.queue(&message, descriptors),
            Err(fault) => self.wire.queue(&serde_json::to_vec(&fault)?, Vec::new()),
        }
        self.wire.flush()
    }

    /// Returns the reply, or `None` if it comes later.
    fn take(&mut self, incoming: Incoming, service: &mut Service) -> Result<Option<Reply>, Fault> {
        self.calls += 1;
        self.unclaimed = None;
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
        self.more = call.more && !call.oneway;
        let caller = || self.caller.clone();
        let mut with_windows = false;
        let mut must_be_read = false;
        let event = match call.name().unwrap_or_default() {
            "Acquire" => {
                let call: Acquire = call.parameters()?;
                with_windows = call.windows == Some(true);
                must_be_read = call.wait_ms.unwrap_or(0) != 0 || call.reserve == Some(true);
                Event::Acquire(Request::parse(caller(), call)?)
            }
            "Reserve" => {
                let Reserve { lease, limit_ms } = call.parameters()?;
                Event::Reserve(caller(), lease, limit_ms.map(Duration::from_millis))
            }
            "Join" => {
                let join: Join = call.parameters()?;
                Event::Join(caller(), join.lease, join.options())
            }
            "Release" => match call.parameters()? {
                Release {
                    lease,
                    force: Some(true),
                } => Event::ForceRelease(caller(), lease),
                Release { lease, .. } => Event::Release(caller(), lease),
            },
            "Prefetch" => Event::Prefetch(self.caller.client, call.parameters::<Prefetch>()?.dies),
            "Read" => return self.start_copy(service, Direction::FromDie, call.parameters()?),
            "Write" => return self.start_copy(service, Direction::ToDie, call.parameters()?),
            _ => return self.answer_at_once(&call, service).map(Some),
        };
        self.phase = Phase::Waiting {
            with_windows,
            must_be_read,
        };
        service.handle(event);
        Ok(None)
    }

    /// Answers a call that changes no lease.
    fn answer_at_once(&mut self, call: &Call, service: &mut Service) -> Result<Reply, Fault> {
        let caller = &self.caller;
        Ok(match call.name().unwrap_or_default() {
            "Status" => Reply::of(&service.status(caller)),
            "Describe" => Reply::of(&service.describe().map_err(|error| failed(&error))?),
            "Route" => Reply::of(&service.route_between(caller, call.parameters()?)?),
            "ReadStraps" => Reply::of(&service.read_straps(caller, call.parameters()?)?),
            "OpenWindow" => {
                let (opened, window) = service.open_window(caller, call.parameters()?)?;
                Reply {
                    descriptors: vec![window],
                    ..Reply::of(&opened)
                }
            }
            "OpenDevice" => {
                let device = service.open_device(caller, call.parameters()?)?;
                Reply {
                    descriptors: vec![device],
                    ..Reply::empty()
                }
            }
            "OpenBuffer" => self.open_buffer().map_err(|error| failed(&error))?,
            _ => Reply::of(&call.introspect()?),
        })
    }

    fn start_copy(
        &mut self,
        service: &mut Service,
        direction: Direction,
        transfer: Transfer,
    ) -> Result<Option<Reply>, Fault> {
        let copy = Copy::start(service, &self.caller, direction, transfer)?;
        if self.buffer.is_none() {
            let message = "this connection has no buffer yet; call OpenBuffer first";
            return Err(FaultKind::InvalidRequest.saying(message));
        }
        self.phase = Phase::Copying(copy);
        Ok(None)
    }

    /// Returns all of a grant's windows, or none. `OpenWindow` then tells the client why not.
    fn open_windows(&self, grant: &mut Grant, service: &mut Service) -> Vec<OwnedFd> {
        let lease = grant.lease;
        if grant.dies.len() > MAX_GRANT_WINDOWS {
            return Vec::new();
        }
        let dies = grant.dies.iter();
        let opened = dies.map(|die| {
            service.open_window(
                &self.caller,
                LeasedDie {
                    lease,
                    die: die.index,
                },
            )
        });
        let (kinds, windows): (Vec<_>, _) = opened.collect::<Result<_, _>>().unwrap_or_default();
        grant.windows = kinds.first().copied();
        windows
    }

    fn open_buffer(&mut self) -> anyhow::Result<Reply> {
        let buffer = self
            .buffer
            .take()
            .map_or_else(|| memfd::sealed("barswap-buffer", BUFFER_BYTES), Ok)?;
        let descriptors = vec![self.buffer.insert(buffer).try_clone()?.into()];
        Ok(Reply {
            descriptors,
            ..Reply::of(&json!({ "size": BUFFER_BYTES }))
        })
    }

    fn is_listening(&self) -> bool {
        matches!(self.phase, Phase::Idle) && !self.wire.is_sending()
    }

    /// Whether [`Connection::step`] has work to do with no help from the socket.
    pub fn has_work(&self) -> bool {
        matches!(self.phase, Phase::Copying(_)) || self.is_listening() && self.wire.has_message()
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. })
    }

    /// Whether the next move is the client's, and it may not have made it.
    pub fn may_be_stalled(&self) -> bool {
        self.wire.is_sending() || self.is_mid_call() || self.unclaimed.is_some()
    }

    /// Returns what it has failed to do in time, if anything.
    pub fn stall(&mut self) -> Option<String> {
        self.unclaimed
            .take_if(|_| syscalls::has_unread_output(self.wire.stream.as_fd()) != Ok(true));
        let seconds = STALL_LIMIT.as_secs();
        match self.unclaimed {
            Some(lease) => Some(format!(
                "it has not read its grant of lease {lease} for {seconds} s"
            )),
            None if self.wire.is_sending() => Some(format!("it has read no reply for {seconds} s")),
            None => (self.is_mid_call())
                .then(|| format!("a message stayed incomplete, with no NUL, for {seconds} s")),
        }
    }

    fn is_mid_call(&self) -> bool {
        self.is_listening() && self.wire.is_mid_message()
    }

    pub fn is_finished(&self) -> bool {
        self.is_listening() && self.wire.is_drained()
    }

    /// Returns the socket events that would give it something to do.
    pub fn interest(&self) -> EpollFlags {
        match (
            self.wire.is_sending(),
            self.is_listening() || !self.is_muted,
        ) {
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
        Self {
            message: br#"{"parameters":{}}"#.to_vec(),
            descriptors: Vec::new(),
        }
    }

    pub fn of(parameters: &impl Serialize) -> Self {
        #[derive(Serialize)]
        struct Message<T> {
            parameters: T,
        }
        let mut message = Vec::with_capacity(512);
        serde_json::to_writer(&mut message, &Message { parameters }).expect("every key is text");
        Self {
            message,
            descriptors: Vec::new(),
        }
    }
}
