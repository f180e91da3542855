//! The models' ports: HTTP reverse proxies in front of their instances. Bodies pass as they come,
//! except that a port of several models reads a request whole, to find which one it names.

mod access;
mod balancer;
mod naming;
mod proxy;
mod router;

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Uid;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

pub use self::access::{Access, parse_origin};
pub use self::balancer::{Balancer, Upstream};
use self::proxy::Connection;
pub use self::proxy::send;
pub use self::router::Route;
use self::router::Router;
use super::background::Background;
use super::peer;

const WANTED_DESCRIPTORS: u64 = 16384;
/// A client that takes no byte of its reply for this long is dropped, as llama-server would drop
/// it.
const CLIENT_TIMEOUT_MS: u32 = 600_000;

/// Starts answering for each model at its listener, and for them all at the first.
pub fn start(ports: Vec<(TcpListener, Route)>) -> Result<Vec<Background>> {
    let (listeners, routes): (Vec<_>, Vec<_>) = ports.into_iter().unzip();
    let routes: Vec<_> = routes.into_iter().map(Arc::new).collect();
    // Each port has its own share, so that its clients cannot use up another's.
    let all = most_connections()?;
    let others = routes.len().saturating_sub(1);
    let for_first = if others == 0 { all } else { all / 2 };
    let for_other = (all - for_first) / others.max(1);
    let mut fronts = Vec::new();
    for (number, listener) in listeners.into_iter().enumerate() {
        let (routes, connections) = match number {
            0 => (router::behind_the_first(&routes), for_first),
            _ => (vec![Arc::clone(&routes[number])], for_other),
        };
        let router = Arc::new(Router::new(routes, connections));
        fronts.push(listen(listener, router, connections.max(1))?);
    }
    Ok(fronts)
}

/// Raises the limit on descriptors, and returns how many connections that allows.
fn most_connections() -> Result<usize> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = WANTED_DESCRIPTORS.min(hard);
    setrlimit(Resource::RLIMIT_NOFILE, limit.max(soft), hard)?;
    // A connection takes two descriptors, and half of all are kept for starting and watching the
    // engines.
    Ok(usize::try_from(limit)? / 4)
}

/// Starts answering at `listener`. Clients past `connections` wait in the kernel's queue.
fn listen(listener: TcpListener, router: Arc<Router>, connections: usize) -> Result<Background> {
    let places = Arc::new(Semaphore::new(connections));
    Background::listening(listener, |listener| async move {
        while let Ok(place) = Arc::clone(&places).acquire_owned().await {
            let client = listener.accept().await;
            let router = Arc::clone(&router);
            tokio::spawn(async move {
                // A broken connection affects only its own client, so it is not reported.
                let _ = attend(client, router).await;
                drop(place);
            });
        }
    })
}

async fn attend(client: TcpStream, router: Arc<Router>) -> Result<()> {
    setsockopt(&client, sockopt::TcpUserTimeout, &CLIENT_TIMEOUT_MS)?;
    let minds_user = router.routes.iter().any(|route| route.access.own_user_only);
    let connection = Connection {
        on_loopback: client.local_addr()?.ip().to_canonical().is_loopback(),
        is_other_user: minds_user && peer::user(&client).await != Some(Uid::effective()),
        last_instances: Default::default(),
        router,
    };
    let connection = Arc::new(connection);
    let service = service_fn(move |request| {
        let connection = Arc::clone(&connection);
        async move { Ok::<_, Infallible>(connection.answer(request).await) }
    });
    let mut server = http1::Builder::new();
    // With a timer, hyper closes a connection that sends no request for 30 s.
    server
        .timer(TokioTimer::new())
        .preserve_header_case(true)
        .title_case_headers(true);
    Ok(server
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await?)
}
