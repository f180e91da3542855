//! The event loop. It is the only thread, so swaps happen one at a time.

mod admission;
mod call;
mod connection;
mod copy;
mod listener;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use barswap_core::config::Config;
use barswap_core::lease::{Caller, ClientId, Event};
use barswap_core::sim::Fabric;
use barswap_protocol::FaultKind;
use log::{debug, info, warn};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Uid;
use sd_notify::NotifyState;

use self::admission::Admission;
use self::connection::{Connection, STALL_LIMIT};
use self::listener::Listener;
use crate::executor::{Answer, Service, give_back};
use crate::linux::clock::now;
use crate::linux::{lock, processes};
use crate::options::{Options, RUN_DIR};

/// The most events, and the most new clients, that one round of the loop takes.
const BATCH: usize = 64;

// These are epoll's tokens. A client's is its id.
const LISTENER: u64 = u64::MAX;
const SIGNALS: u64 = u64::MAX - 1;
const SERVICE: u64 = u64::MAX - 2;
const TIMER: u64 = u64::MAX - 3;

pub fn serve(options: &Options, rig: Option<Fabric>, config: &Config) -> Result<()> {
    ensure!(
        options.sim.is_some() || Uid::effective().is_root(),
        "driving the hardware takes root; run barswapd as root, or try `barswapd --sim k80x8`"
    );
    // There is one set of hardware, whatever state directory a second daemon is given.
    let hardware_lock = || lock::take(RUN_DIR.as_ref(), "hardware.lock");
    let _hardware_lock = options.sim.is_none().then(hardware_lock).transpose()?;
    let _state_lock = lock::take(&options.state_dir, "state.lock")?;
    if options.give_back {
        return give_back(options, rig, config);
    }

    // From here a request to stop waits for the loop, and so never cuts a plan short.
    let handled = SigSet::from_iter([
        Signal::SIGTERM,
        Signal::SIGINT,
        Signal::SIGHUP,
        Signal::SIGCHLD,
    ]);
    handled.thread_block()?;
    let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?;
    let listener = Listener::bind(&options.socket)?;
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    epoll.add(
        &listener.socket,
        EpollEvent::new(EpollFlags::EPOLLIN, LISTENER),
    )?;
    epoll.add(&signals, EpollEvent::new(EpollFlags::EPOLLIN, SIGNALS))?;
    let admission = Admission::new(config.quota())?;

    let service = Service::start(options, rig, config)?;
    epoll.add(&service, EpollEvent::new(EpollFlags::EPOLLIN, SERVICE))?;
    // Epoll's own timeout counts whole milliseconds, which is coarse for a recall.
    let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)?;
    epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, TIMER))?;
    let mut server = Server {
        service,
        signals,
        timer,
        alarm: None,
        listener,
        epoll,
        admission,
        next_client: ClientId(0),
        clients: BTreeMap::new(),
        runnable: BTreeSet::new(),
        stalled: BTreeMap::new(),
    };
    let served = server.run(options);
    while let Some(&client) = server.clients.keys().next() {
        server.close(client);
    }
    server.service.stop().and(served)
}

struct Client {
    connection: Connection,
    /// What epoll is watching for.
    interest: EpollFlags,
}

struct Server {
    service: Service,
    listener: Listener,
    epoll: Epoll,
    signals: SignalFd,
    timer: TimerFd,
    /// What the timer is set to.
    alarm: Option<Duration>,
    admission: Admission,
    next_client: ClientId,
    clients: BTreeMap<ClientId, Client>,
    /// The clients that have work in hand. Each gets one step a turn.
    runnable: BTreeSet<ClientId>,
    /// When each stalled client is cut off.
    stalled: BTreeMap<ClientId, Duration>,
}

impl Server {
    /// Serves until a signal says to stop.
    fn run(&mut self, options: &Options) -> Result<()> {
        sd_notify::notify(&[NotifyState::Ready]).context("cannot notify systemd")?;
        info!("ready on {}", options.socket.display());
        let mut events = [EpollEvent::empty(); BATCH];
        loop {
            let timeout = self.set_alarm()?;
            let count = match self.epoll.wait(&mut events, timeout) {
                Err(Errno::EINTR) => 0,
                count => count?,
            };
            for event in &events[..count] {
                match event.data() {
                    SERVICE => self.service.collect_events()?,
                    // Leases that are due end before any client can use them.
                    TIMER => {
                        self.alarm = Some(Duration::ZERO);
                        self.service.tick();
                    }
                    SIGNALS if self.is_only_a_child()? => {}
                    SIGNALS => {
                        let notified = sd_notify::notify(&[NotifyState::Stopping]);
                        return notified.context("cannot notify systemd");
                    }
                    LISTENER => _ = (0..BATCH).all(|_| self.accept()),
                    client => self.wake(ClientId(client), event.events()),
                }
            }
            self.deliver_answers();
            for client in std::mem::take(&mut self.runnable) {
                self.work_on(client, Connection::step);
                self.deliver_answers();
            }
            self.cut_off_stalled();
            self.service.tick();
            self.deliver_answers();
        }
    }

    /// Sets the timer for the next deadline, and returns how long epoll may wait.
    fn set_alarm(&mut self) -> Result<EpollTimeout> {
        let deadline = self
            .stalled
            .values()
            .copied()
            .chain(self.service.deadline())
            .min();
        if !self.runnable.is_empty() || deadline.is_some_and(|time| time <= now()) {
            return Ok(EpollTimeout::ZERO);
        }
        if std::mem::replace(&mut self.alarm, deadline) != deadline {
            match deadline.map(|time| time.min(Duration::from_secs(u32::MAX.into()))) {
                Some(time) => {
                    let at = Expiration::OneShot(time.into());
                    self.timer.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
                }
                None => self.timer.unset()?,
            }
        }
        Ok(EpollTimeout::NONE)
    }

    /// Takes a signal. If it says that helpers have exited, reaps them.
    fn is_only_a_child(&self) -> Result<bool> {
        let signal = self.signals.read_signal()?.map(|info| info.ssi_signo);
        let reap = || waitpid(None, Some(WaitPidFlag::WNOHANG));
        while reap().is_ok_and(|status| status != WaitStatus::StillAlive) {}
        Ok(signal == Some(Signal::SIGCHLD as u32))
    }

    /// Accepts one client. Returns false if nobody was waiting.
    fn accept(&mut self) -> bool {
        let accepted = self.listener.accept().and_then(|(stream, holder)| {
            let id = self.next_client;
            self.next_client.0 += 1;
            // Whoever runs a simulator is as good as root there.
            let is_privileged = holder.uid == 0 || holder.uid == Uid::effective().as_raw();
            let origin = processes::cgroup(holder.pid);
            let mut connection = Connection::new(
                stream,
                Caller {
                    client: id,
                    holder,
                    is_privileged,
                    origin,
                },
            );
            if let Err(fault) = self.admission.admit(&connection.caller) {
                return connection.reply(Err(fault));
            }
            let interest = connection.interest();
            let watched = self
                .epoll
                .add(&connection.wire.stream, EpollEvent::new(interest, id.0));
            self.clients.insert(
                id,
                Client {
                    connection,
                    interest,
                },
            );
            Ok(watched.inspect_err(|_| self.close(id))?)
        });
        match &accepted {
            Err(error) if error.kind() != ErrorKind::WouldBlock => warn!("lost a client: {error}"),
            _ => {}
        }
        accepted.is_ok()
    }

    fn wake(&mut self, client: ClientId, events: EpollFlags) {
        // Other clients find out that the peer has gone when they next read or write.
        let is_waiting = self
            .clients
            .get(&client)
            .is_some_and(|c| c.connection.is_waiting());
        if is_waiting && events.intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR) {
            self.close(client);
        } else {
            self.runnable.insert(client);
        }
    }

    fn deliver_answers(&mut self) {
        while let Some((client, answer)) = self.service.next_answer() {
            let lease = if let Ok(Answer::Granted(grant, _)) = &answer {
                Some(grant.lease)
            } else {
                None
            };
            let delivered = self.work_on(client, |connection, service| {
                connection.on_answer(answer, service)
            });
            if !delivered && let Some(lease) = lease {
                self.service.handle(Event::Unclaimed(lease));
            }
        }
    }

    /// Does `work` on a connection and notes what it needs next. Returns whether that went well.
    fn work_on(
        &mut self,
        id: ClientId,
        work: impl FnOnce(&mut Connection, &mut Service) -> io::Result<()>,
    ) -> bool {
        let Some(Client {
            connection,
            interest,
        }) = self.clients.get_mut(&id)
        else {
            return false;
        };
        let calls_before = connection.calls;
        let worked = work(connection, &mut self.service).and_then(|()| {
            if std::mem::replace(interest, connection.interest()) != *interest {
                self.epoll.modify(
                    &connection.wire.stream,
                    &mut EpollEvent::new(*interest, id.0),
                )?;
            }
            Ok(())
        });
        if !connection.may_be_stalled() || connection.calls != calls_before {
            self.stalled.remove(&id);
        }
        if connection.may_be_stalled() {
            self.stalled
                .entry(id)
                .or_insert_with(|| now() + STALL_LIMIT);
        }
        if connection.has_work() {
            self.runnable.insert(id);
        }
        if let Err(error) = &worked {
            debug!("lost {}: {error}", connection.caller.holder);
        }
        // This is how the kernel says that the peer has gone with something unread.
        let is_reset = worked
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionReset);
        let unread = connection.unclaimed;
        if worked.is_err() || connection.is_finished() {
            self.close(id);
        }
        if is_reset && let Some(lease) = unread {
            self.service.handle(Event::Unclaimed(lease));
        }
        worked.is_ok()
    }

    fn cut_off_stalled(&mut self) {
        let now = now();
        while let Some((&id, _)) = self.stalled.iter().find(|(_, deadline)| **deadline <= now) {
            self.stalled.remove(&id);
            let Some(Client { connection, .. }) = self.clients.get_mut(&id) else {
                continue;
            };
            let Some(problem) = connection.stall() else {
                continue;
            };
            warn!("cutting off {}: {problem}", connection.caller.holder);
            match connection.unclaimed {
                Some(lease) => self.service.handle(Event::Unclaimed(lease)),
                None => {
                    let fault = FaultKind::InvalidRequest.saying(problem);
                    self.work_on(id, |connection, _| connection.reply(Err(fault)));
                }
            }
            self.close(id);
        }
    }

    /// Closes a connection. This is the one way out for a client, whatever the cause.
    fn close(&mut self, id: ClientId) {
        self.runnable.remove(&id);
        self.stalled.remove(&id);
        if let Some(client) = self.clients.remove(&id) {
            self.admission.leave(&client.connection.caller);
            self.service.handle(Event::Disconnected(id));
        }
    }
}
