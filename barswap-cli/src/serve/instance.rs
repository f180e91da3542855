//! Keeps one llama-server running, or one of a worker's RPC servers. It is started again if it dies
//! or hangs. llama-server is also started again if it loses a worker, since it cannot go on without
//! that worker's buffers.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use barswap_plan::{Invocation, LentServer};
use barswap_protocol::text::named;

use super::child::Child;
use super::front::Upstream;
use super::gate::Link;
use super::net::{self, Address, Folder};
use super::rpc::{Readiness, Tripwire};
use super::watchdog::{WatchConfig, Watchdog};
use super::{engine, signals};
use crate::time::poll;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After this long in good health, earlier failures are forgotten.
const STEADY: Duration = Duration::from_secs(60);
/// llama-server wants a port even when it listens on a Unix socket.
const UNUSED_PORT: &str = "8080";

/// One program that `serve` keeps running.
pub struct Job {
    /// What messages call it.
    pub name: String,
    pub program: Program,
}

pub enum Program {
    Engine(Box<Engine>),
    /// A worker's RPC server, and the address at which it is reached.
    RpcServer(LentServer, Address),
}

/// One llama-server.
pub struct Engine {
    pub invocation: Invocation,
    /// Its RPC servers in the order of their layers, each with the number of dies that the plan
    /// uses.
    pub remotes: Vec<(Link, usize)>,
    pub env: BTreeMap<String, String>,
    /// Whether its `--host` may be a Unix socket.
    pub takes_socket: bool,
    pub watch: WatchConfig,
    pub upstream: Upstream,
}

pub enum Event {
    Line(String),
    Healthy,
    /// It has failed for this reason, and starts again after this pause.
    Failed(String, Duration),
}

/// The sender of one instance's events.
#[derive(Clone)]
pub struct Reporter {
    pub number: usize,
    pub events: Sender<(usize, Event)>,
}

impl Reporter {
    fn send(&self, event: Event) {
        // The console has stopped listening only if everything is stopping, so a failure is
        // ignored.
        let _ = self.events.send((self.number, event));
    }

    /// Returns a function that sends a child's lines as events.
    fn line_sender(&self) -> impl Fn(&str) + Send + use<> {
        let reporter = self.clone();
        move |line| reporter.send(Event::Line(line.to_owned()))
    }
}

/// Everything that belongs to one run of the program. The child is stopped first when this is
/// dropped.
#[derive(Default)]
struct Running {
    child: Option<Child>,
    watchdog: Option<Watchdog>,
    tripwires: Vec<Tripwire>,
    folder: Option<Folder>,
    healthy_since: Option<Instant>,
}

/// Runs a job again and again. Returns once `serve` is stopping, and the job has given its dies
/// back.
pub fn keep_running(job: &Job, reporter: &Reporter) {
    let mut pause = FIRST_PAUSE;
    while !signals::is_stopping() {
        let mut running = Running::default();
        let Err(failure) = running.run(job, reporter);
        if let Program::Engine(engine) = &job.program {
            engine.upstream.set(None);
        }
        if running
            .healthy_since
            .is_some_and(|since| since.elapsed() > STEADY)
        {
            pause = FIRST_PAUSE;
        }
        if !signals::is_stopping() {
            reporter.send(Event::Failed(format!("{failure:#}"), pause));
        }
        drop(running);
        poll(pause, signals::TICK, signals::is_stopping);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

impl Running {
    fn run(&mut self, job: &Job, reporter: &Reporter) -> Result<Infallible> {
        match &job.program {
            Program::Engine(engine) => self.start_engine(engine, reporter)?,
            Program::RpcServer(server, address) => {
                let name = format!("the RPC server of {}", named("die", &server.dies));
                let (listener, readiness) = Readiness::prepare(address)?;
                let on_line = reporter.line_sender();
                let child =
                    Child::start(&name, &server.invocation(), &server.env, listener, on_line)?;
                self.child = Some(child);
                self.wait_until(|| readiness.is_ready())?;
            }
        }
        self.healthy_since = Some(Instant::now());
        reporter.send(Event::Healthy);
        signals::wait_for(|| self.check().map(|()| None))
    }

    /// Returns once the engine has loaded its model, and the balancer sends it requests.
    fn start_engine(&mut self, engine: &Engine, reporter: &Reporter) -> Result<()> {
        let socket = self.folder.insert(Folder::new()?).socket("engine");
        engine.check_remotes()?;
        let (invocation, listener) = engine.listening_at(&socket)?;
        let on_line = reporter.line_sender();
        let child = Child::start("llama-server", &invocation, &engine.env, listener, on_line)?;
        self.child = Some(child);
        self.watchdog = Some(engine.watch.start(&socket, &engine.upstream)?);
        self.wait_until(|| self.watchdog.as_ref().is_some_and(Watchdog::has_loaded))?;
        for (Link { address, .. }, _) in &engine.remotes {
            let tripwire = Tripwire::to(address).with_context(|| format!("lost {address}"))?;
            self.tripwires.push(tripwire);
        }
        engine.upstream.set(Some(&socket));
        Ok(())
    }

    fn wait_until(&self, mut is_so: impl FnMut() -> bool) -> Result<()> {
        signals::wait_for(|| self.check().map(|()| is_so().then_some(())))
    }

    /// Fails if a worker has gone, or the child has ended or hangs. A lost worker is reported
    /// first, since llama-server aborts because of it.
    fn check(&self) -> Result<()> {
        self.tripwires.iter().try_for_each(Tripwire::check)?;
        let child = self.child.as_ref().expect("the child has been started");
        child.check()?;
        if let Some(sign) = self.watchdog.as_ref().and_then(Watchdog::hang) {
            let lines = child.last_lines();
            bail!("llama-server hangs: {sign} (--hung-after gives it longer){lines}");
        }
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // An engine that has lost a server may wait for it for ever, so it is killed at once.
        if let Some(engine) = &self.child
            && self.tripwires.iter().any(|wire| wire.check().is_err())
        {
            engine.kill();
        }
    }
}

impl Engine {
    /// Returns the invocation that has the engine answer at `socket`. If the engine knows only TCP,
    /// this also returns the listener that it gets in place of a port.
    fn listening_at(&self, socket: &Path) -> Result<(Invocation, Option<UnixListener>)> {
        let mut invocation = self.invocation.clone();
        invocation.push(&["--port", UNUSED_PORT]);
        if self.takes_socket {
            invocation.push(&["--host", &socket.to_string_lossy()]);
            return Ok((invocation, None));
        }
        invocation.push(&["--host", net::LOOPBACK]);
        Ok((invocation, Some(net::bind_unix(socket)?)))
    }

    /// Fails unless each RPC server has the dies of the plan. llama-server numbers devices across
    /// its servers, so only the last may have more without shifting the layers.
    fn check_remotes(&self) -> Result<()> {
        for (number, (link, planned)) in (1..).zip(&self.remotes) {
            let found = engine::memory_at(&self.invocation.program, link)?.len();
            let is_last = number == self.remotes.len();
            ensure!(
                found == *planned || found > *planned && is_last,
                "the RPC server at {} has {found} dies, where the plan has {planned}",
                link.address
            );
        }
        Ok(())
    }
}
