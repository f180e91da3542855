//! `serve`: from a model's file to an endpoint.
//!
//! ```text
//! client --> balancer --> llama-server under `barswap run`                 dies that fit the slots
//!                     --> llama-server --> an RPC server for each card,    more dies, other hosts
//!                                          under `barswap run` or a worker
//! ```
//!
//! All that can be checked is checked before a lease is taken. Then each instance has a thread that
//! starts it, watches it and starts it again, and `console` reports on them all.

mod args;
mod balancer;
mod child;
mod console;
mod engine;
mod instance;
mod net;
mod order;
pub mod prelude;
mod signals;

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_client::{Client, Error};
use barswap_core::text::{counted, joined};
use barswap_plan::plan::{Instance, Plan};
use barswap_plan::request::variable_that_moves_memory;
use barswap_plan::{Launch, Request};
use listenfd::ListenFd;
use serde_json::json;

pub use self::args::Serve;
use self::balancer::Balancer;
use self::console::Service;
pub use self::engine::{find_rpc_server, find_server};
use self::instance::{Engine, Recipe};
pub use self::order::Order;
use self::order::{Endpoint, SHARED_MODE_IS_OFF};
use crate::output::Output;
use crate::plan::{Found, tell_notes};
use crate::queue;

pub fn run(socket: &Path, args: &Serve, output: Output) -> Result<()> {
    // It changes the environment, so it comes before any thread.
    let mut activated = ListenFd::from_env();
    // Under systemd, barswapd may be starting too.
    if std::env::var_os("NOTIFY_SOCKET").is_some() && args.remote.is_empty() {
        queue::connect(socket, Duration::MAX)?;
    }
    signals::listen()?;
    match &args.model {
        Some(model) => {
            let order = Order::read(args, model)?;
            let listen = |(number, endpoint): (usize, &Endpoint)| {
                let given =
                    activated.take_tcp_listener(number).context("systemd's socket is not TCP's")?;
                given.map_or_else(
                    || endpoint.bind(),
                    |it| Ok(it.set_nonblocking(false).map(|()| it)?),
                )
            };
            let listeners =
                order.endpoints.iter().enumerate().map(listen).collect::<Result<_>>()?;
            serve(socket, args, &order, listeners, output)
        }
        None => lend(socket, args, output),
    }
}

fn serve(
    socket: &Path,
    args: &Serve,
    order: &Order,
    listeners: Vec<TcpListener>,
    output: Output,
) -> Result<()> {
    if let Some(name) = variable_that_moves_memory(environment()) {
        bail!("{name} would change the memory that llama-server takes; unset it");
    }
    let found = survey(socket, args)?;
    let plans = order.plan(&found)?;
    let servers = plans.iter().flat_map(|plan| &plan.instances).flat_map(|it| &it.rpc_servers);
    if servers.clone().any(|server| server.host == 0) {
        find_rpc_server(&args.target)?;
        engine::check_pair(&found.launch)?;
    }

    let (mut services, mut lines, mut values) = (Vec::new(), Vec::new(), Vec::new());
    for ((plan, endpoint), listener) in plans.iter().zip(&order.endpoints).zip(listeners) {
        let name = endpoint.name.as_ref().unwrap_or(&plan.model.name);
        eprintln!("barswap: {name}: {}", plan.verdict);
        let url = format!("http://{}{}", listener.local_addr()?, endpoint.prefix);
        lines.push(if order.is_list { format!("{url} {name}") } else { url.clone() });
        values.push(json!({ "name": name, "url": url }));
        let balancer = Balancer::start(listener, plan.instances.len())?;
        services.push(service(name, plan, endpoint, &found.launch, &balancer));
    }
    tell_notes(&plans, &found.notes);
    let value = json!({ "url": values[0]["url"], "models": values });
    console::supervise(&services, args.verbose, || output.print(&value, || lines.join("\n")))
}

/// Finds the daemon, the engine and the remotes.
fn survey(socket: &Path, args: &Serve) -> Result<Found> {
    let here = match Client::connect(socket) {
        Err(Error::NotRunning(_)) if !args.remote.is_empty() => None,
        connected => connected.map(|_| Some(daemons_machine(socket, args)))?.transpose()?,
    };
    let mut launch = here.as_ref().map(|found| found.launch.clone()).unwrap_or_default();
    launch.server = find_server(&args.target)?;
    launch.server_help = match args.target.server_help()? {
        None => Some(engine::help(&launch.server)?),
        given => given,
    };
    launch.rpc_server = find_rpc_server(&args.target).unwrap_or(launch.rpc_server);
    let remotes = engine::remotes(&launch.server, &args.remote)?;
    let Some(mut found) = here else { return Found::of_remotes(&args.target, launch, &remotes) };
    found.launch = launch;
    if !remotes.is_empty() {
        found.rig = found.rig.with_remotes(&remotes)?;
    }
    Ok(found)
}

fn daemons_machine(socket: &Path, args: &Serve) -> Result<Found> {
    Client::connect(socket)?.status()?;
    let found = Found::new(socket, &args.target)?;
    let config =
        found.daemon_config.as_ref().context("--rig is not barswapd's machine; leave it out")?;
    // Only shared mode parks a die that has a driver.
    if config.allow_shared && !found.launch.is_simulated {
        prelude::check_that_dies_can_be_denied()?;
    }
    Ok(found)
}

fn service(
    name: &str,
    plan: &Plan,
    endpoint: &Endpoint,
    launch: &Launch,
    balancer: &Arc<Balancer>,
) -> Service {
    let recipe = |(number, instance): (usize, &Instance)| Recipe {
        name: if plan.instances.len() == 1 {
            name.into()
        } else {
            format!("{name} {}", number + 1)
        },
        rpc_servers: instance.rpc_servers.clone(),
        engine: Some(Engine {
            argv: match instance.rpc_servers[..] {
                [] => instance.argv.clone(),
                _ => [vec![launch.server.clone()], instance.args.clone()].concat(),
            },
            env: instance.env.clone(),
            prefix: endpoint.prefix.clone(),
            backend: balancer.backend(number),
        }),
    };
    let load_s = plan.instances.iter().filter_map(Instance::estimate).map(|it| it.load_s).sum();
    Service { recipes: plan.instances.iter().enumerate().map(recipe).collect(), load_s }
}

fn lend(socket: &Path, args: &Serve, output: Output) -> Result<()> {
    let (request, first) = lending(args)?;
    let mut found = daemons_machine(socket, args)?;
    found.launch.rpc_server = find_rpc_server(&args.target)?;
    engine::check_rpc_server(&found.launch.rpc_server)?;
    let mut rpc_servers = found.planner().lend(&request)?;
    if rpc_servers.iter().any(|server| server.shared) && !found.allows_sharing() {
        let cards = counted(rpc_servers.len(), "card");
        bail!("{cards} must take turns on the slots, but {SHARED_MODE_IS_OFF} Or lend fewer dies.");
    }
    let host = match first.ip() {
        &Ipv4Addr::UNSPECIFIED => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        address => address.to_string(),
    };
    let (mut services, mut addresses) = (Vec::new(), Vec::new());
    for (offset, server) in (0..).zip(&mut rpc_servers) {
        let port = first.port().checked_add(offset).context("the ports run past 65535")?;
        let address = SocketAddrV4::new(*first.ip(), port);
        net::bind(address, "--listen")?;
        server.listen_at(address);
        if !address.ip().is_loopback() && !server.shared {
            server.env.remove("GGML_RPC_NO_RDMA");
        }
        addresses.push(format!("{host}:{port}"));
        let recipe =
            Recipe { name: address.to_string(), rpc_servers: vec![server.clone()], engine: None };
        services.push(Service { recipes: vec![recipe], load_s: 0.0 });
    }
    tell_notes(&[], &found.notes);
    if !first.ip().is_loopback() {
        eprintln!(
            "barswap: RPC has no authentication: whoever reaches these ports can run code as you."
        );
    }
    let line = || format!("--remote {}", joined(&addresses, ","));
    console::supervise(&services, args.verbose, || {
        output.print(&json!({ "remotes": addresses }), line)
    })
}

/// Which dies a worker is to lend, and where the first card listens.
pub fn lending(args: &Serve) -> Result<(Request, SocketAddrV4)> {
    let (given, mut request) = (args.options.request(), Request::default());
    (request.cards, request.dies) = (given.cards.clone(), given.dies.clone());
    ensure!(
        given == request,
        "a worker runs no model; give those options to the `serve` that uses it"
    );
    request.max_dies = args.dies;
    ensure!(request != Request::default(), "say which dies to lend, with --card, --die or --dies");
    Ok((request, net::worker_address(args.listen.as_deref())?))
}

/// This process's variables, as text.
pub fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}
