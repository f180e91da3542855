//! `barswap serve`, which takes a model from its file to an HTTP endpoint.
//!
//! ```text
//! client --> front ==> llama-server under `barswap run`
//!                       '--> gate ==> a worker's RPC server, for each card of another host
//! --> TCP    ==> a Unix socket that only this user can reach
//! ```
//!
//! All that can be checked is checked before a lease is taken. Then each instance has a thread that
//! starts it, watches it and starts it again, and `console` reports on them all.

mod args;
mod background;
mod child;
mod console;
mod deployment;
mod endpoint;
mod engine;
mod front;
mod gate;
mod instance;
mod net;
mod peer;
pub mod prelude;
mod rpc;
mod seccomp;
mod signals;
mod watchdog;
mod worker;

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use barswap_client::{Client, Error};
use barswap_plan::{RpcServer, Setting};
use listenfd::ListenFd;
use serde_json::json;

pub use self::args::Serve;
use self::console::Service;
pub use self::deployment::Deployment;
pub use self::engine::{find_rpc_server, find_server};
use self::gate::Link;
use self::instance::{Engine, Job, Program};
use self::net::Address;
use self::watchdog::WatchConfig;
pub use self::worker::lending;
use crate::output::{Output, tell};
use crate::plan::{Survey, tell_notes};
use crate::queue;

/// The most of a model's name that goes into its lease's label, so that the URL is not cut off.
const LABELLED_NAME_CHARS: usize = 100;

pub fn run(socket: &Path, args: &Serve, output: Output) -> Result<()> {
    // Taking systemd's sockets changes the environment, so it comes before any thread is started.
    let mut activated = ListenFd::from_env();
    // Under systemd, barswapd may be starting too.
    if std::env::var_os("NOTIFY_SOCKET").is_some() && args.remote.is_empty() {
        queue::connect(socket, Duration::MAX)?;
    }
    signals::listen()?;
    let Some(model) = &args.model else {
        return worker::lend(socket, args, output);
    };
    endpoint::check_for_secrets(&args.options.request())?;
    let deployment = Deployment::read(args, model)?;
    let mut listeners = Vec::new();
    for (number, endpoint) in deployment.endpoints.iter().enumerate() {
        let given = activated.take_tcp_listener(number);
        listeners.push(match given.context("systemd's socket is not TCP's")? {
            Some(listener) => listener,
            None => endpoint.bind()?,
        });
    }
    serve(socket, args, &deployment, listeners, output)
}

fn serve(
    socket: &Path,
    args: &Serve,
    deployment: &Deployment,
    listeners: Vec<TcpListener>,
    output: Output,
) -> Result<()> {
    let mut remotes = Vec::new();
    for remote in &args.remote {
        remotes.push(Link::to(Address::new(remote))?);
    }
    let survey = survey_all(socket, args, &remotes)?;
    let plans = deployment.plan(&survey)?;
    let launch = &survey.launch;
    let help = launch.server_help.as_deref().unwrap_or_default();

    let mut services = Vec::new();
    let mut ports = Vec::new();
    let mut lines = Vec::new();
    let mut values = Vec::new();
    for ((plan, endpoint), listener) in plans.iter().zip(&deployment.endpoints).zip(listeners) {
        let name = endpoint.name.as_ref().unwrap_or(&plan.model.name);
        let address = listener.local_addr()?;
        endpoint.check_exposure(address)?;
        tell(format!("{name}: {}", plan.verdict));
        let url = format!("http://{address}{}", endpoint.access.prefix);
        lines.push(if deployment.is_list {
            format!("{url} {name}")
        } else {
            url.clone()
        });
        values.push(json!({ "name": name, "url": url }));

        let balancer = front::Balancer::new(plan.instances.len(), endpoint.requests_at_once);
        let mut jobs = Vec::new();
        for (number, instance) in plan.instances.iter().enumerate() {
            let mut invocation = instance.engine.clone();
            invocation.label(&format!("{name:.LABELLED_NAME_CHARS$} at {url}"));
            let name = match plan.instances.len() {
                1 => name.clone(),
                _ => format!("{name} {}", number + 1),
            };
            let mut env = instance.env.clone();
            env.extend(endpoint.engine_variables());
            let with_link = |server: &RpcServer| {
                let link = remotes.iter().find(|link| link.tcp == server.address)?;
                Some((link.clone(), server.dies.len()))
            };
            let program = Program::Engine(Box::new(Engine {
                invocation,
                remotes: instance.rpc_servers.iter().filter_map(with_link).collect(),
                env,
                takes_socket: help.contains(".sock"),
                watch: WatchConfig::new(args.hung_after, endpoint, instance, launch.is_simulated),
                upstream: balancer.upstream(number),
            }));
            jobs.push(Job { name, program });
        }
        let load_s = plan.load_s();
        services.push(Service { jobs, load_s });
        let route = front::Route {
            name: name.clone(),
            aliases: endpoint.aliases.clone(),
            address,
            access: endpoint.access.clone(),
            balancer,
        };
        ports.push((listener, route));
    }
    let _fronts = front::start(ports)?;
    tell_notes(&plans, &survey.notes);
    let value = json!({ "url": values[0]["url"], "models": values });
    console::supervise(&services, args.verbose, || {
        output.print(&value, || lines.join("\n"))
    })
}

/// Finds the daemon, the engine and the remotes.
fn survey_all(socket: &Path, args: &Serve, remotes: &[Link]) -> Result<Survey> {
    let here = match Client::connect(socket) {
        Err(Error::NotRunning(_)) if !args.remote.is_empty() => None,
        Err(error) => return Err(error.into()),
        Ok(_) => Some(daemons_machine(socket, args)?),
    };
    let mut launch = here
        .as_ref()
        .map(|survey| survey.launch.clone())
        .unwrap_or_default();
    launch.settings = Setting::all();
    launch.server = find_server(&args.target)?;
    launch.server_help = match args.target.server_help()? {
        None => Some(engine::help(&launch.server)?),
        given => given,
    };
    let remotes = engine::remotes(&launch.server, remotes)?;
    let Some(mut survey) = here else {
        return Survey::of_remotes(&args.target, launch, &remotes);
    };
    survey.launch = launch;
    if !remotes.is_empty() {
        survey.rig = survey.rig.with_remotes(&remotes)?;
    }
    Ok(survey)
}

fn daemons_machine(socket: &Path, args: &Serve) -> Result<Survey> {
    Client::connect(socket)?.status()?;
    let survey = Survey::new(socket, &args.target)?;
    ensure!(
        survey.has_daemon(),
        "--rig is not barswapd's machine; leave it out"
    );
    Ok(survey)
}
