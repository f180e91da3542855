//! Keeping one instance running: its RPC servers, and then its llama-server. If any of them dies,
//! all are stopped and started again, since llama-server cannot go on without a server's buffers.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use barswap_core::text::{joined, named};
use barswap_plan::plan::RpcServer;
use barswap_plan::request::PORT_MACRO;

use super::balancer::Backend;
use super::child::Child;
use super::net::{self, Port, Tripwire};
use super::{engine, signals};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After this long in good health, earlier failures are forgotten.
const STEADY: Duration = Duration::from_secs(60);
/// Each question wakes an engine that takes turns.
const HEALTH_INTERVAL: Duration = Duration::from_millis(200);

pub struct Recipe {
    pub name: String,
    pub rpc_servers: Vec<RpcServer>,
    /// A worker has none, and its servers keep their addresses.
    pub engine: Option<Engine>,
}

pub struct Engine {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Before each path of its API.
    pub prefix: String,
    pub backend: Backend,
}

pub enum Event {
    Line(String),
    Healthy,
    /// With the pause before the next start.
    Failed(String, Duration),
}

/// Sends one instance's events.
#[derive(Clone)]
pub struct Reporter {
    pub number: usize,
    pub events: Sender<(usize, Event)>,
}

impl Reporter {
    fn send(&self, event: Event) {
        // The console has stopped listening only if all is being stopped.
        let _ = self.events.send((self.number, event));
    }
}

/// What one start has started.
#[derive(Default)]
struct Running {
    engine: Option<Child>,
    rpc_servers: Vec<Child>,
    tripwires: Vec<(String, Tripwire)>,
    ports: Vec<Port>,
    healthy_since: Option<Instant>,
}

/// Returns once `serve` is stopping, and the instance has given its dies back.
pub fn keep_running(recipe: &Recipe, reporter: &Reporter) {
    let mut pause = FIRST_PAUSE;
    while !signals::is_stopping() {
        let mut running = Running::default();
        let Err(failure) = running.run(recipe, reporter);
        if let Some(engine) = &recipe.engine {
            engine.backend.set(None);
        }
        if running.healthy_since.is_some_and(|since| since.elapsed() > STEADY) {
            pause = FIRST_PAUSE;
        }
        if !signals::is_stopping() {
            reporter.send(Event::Failed(format!("{failure:#}"), pause));
        }
        drop(running);
        let began = Instant::now();
        while began.elapsed() < pause && !signals::is_stopping() {
            std::thread::sleep(signals::TICK);
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

impl Running {
    fn run(&mut self, recipe: &Recipe, reporter: &Reporter) -> Result<Infallible> {
        let start = |name: &str, argv: &[String], env: &_| {
            let reporter = reporter.clone();
            Child::start(name, argv, env, move |line| reporter.send(Event::Line(line.to_owned())))
        };
        let mut servers = recipe.rpc_servers.clone();
        for server in servers.iter_mut().filter(|server| server.host == 0) {
            if recipe.engine.is_some() {
                server.listen_at(self.ports.push_mut(Port::free()?).0);
            }
            let name = format!("the RPC server of {}", named("die", &server.dies));
            self.rpc_servers.push(start(&name, &server.argv, &server.env)?);
        }
        for server in servers.iter().filter(|server| server.host == 0) {
            self.wait_until(|| net::connect(&server.address).is_ok())?;
        }
        if let Some(engine) = &recipe.engine {
            let address = self.ports.push_mut(Port::free()?).0;
            let argv = engine.command(&servers, address.port())?;
            self.engine = Some(start("llama-server", &argv, &engine.env)?);
            self.wait_until(|| {
                std::thread::sleep(HEALTH_INTERVAL);
                net::is_healthy(address, &engine.prefix)
            })?;
            for RpcServer { address, .. } in servers.into_iter().filter(|server| server.host > 0) {
                let tripwire = Tripwire::to(&address).with_context(|| format!("lost {address}"))?;
                self.tripwires.push((address, tripwire));
            }
            engine.backend.set(Some(address));
        }
        self.healthy_since = Some(Instant::now());
        reporter.send(Event::Healthy);
        signals::wait_for(|| self.check().map(|()| None))
    }

    fn wait_until(&self, mut is_so: impl FnMut() -> bool) -> Result<()> {
        signals::wait_for(|| self.check().map(|()| is_so().then_some(())))
    }

    /// llama-server comes last, since it aborts when a server has gone.
    fn check(&self) -> Result<()> {
        if let Some((address, _)) = self.tripwires.iter().find(|(_, wire)| wire.is_broken()) {
            bail!("the worker at {address} has gone");
        }
        self.rpc_servers.iter().chain(&self.engine).try_for_each(Child::check)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // One that has lost a server may wait for it for ever.
        if let Some(engine) = self.engine.take()
            && self.tripwires.iter().any(|(_, wire)| wire.is_broken())
        {
            engine.kill();
        }
        for server in &mut self.rpc_servers {
            server.ask_to_stop();
        }
    }
}

impl Engine {
    fn command(&self, servers: &[RpcServer], port: u16) -> Result<Vec<String>> {
        let mut argv = self.argv.clone();
        if let Some(last) = argv.last_mut().filter(|last| *last == PORT_MACRO) {
            *last = port.to_string();
        }
        if let [program, flag, addresses, ..] = &mut argv[..]
            && flag == "--rpc"
        {
            // Devices are numbered across the servers, so one too few would shift all the layers.
            for (position, RpcServer { address, dies, .. }) in (1..).zip(servers) {
                let (found, planned) = (engine::memory_at(program, address)?.len(), dies.len());
                let may_have_more = servers[position..].is_empty();
                ensure!(
                    found == planned || found > planned && may_have_more,
                    "the RPC server at {address} has {found} dies, where the plan has {planned}"
                );
            }
            *addresses = joined(servers.iter().map(|server| &server.address), ",");
        }
        Ok(argv)
    }
}
