//! Passes one request to an engine, and its reply back.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::access::{Access, Refusal, is_read_only};
use super::balancer::{Criteria, Ticket};
use super::naming;
use super::router::{Route, Router, not_found};
use crate::serve::net;

/// The headers that are about one connection, and not about the message.
const HOP_HEADERS: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "expect",
];
/// The headers that the front has checked. The engine sees every client as local, so it must not
/// check them again.
const CHECKED_HEADERS: [&str; 4] = ["origin", "sec-fetch-site", "sec-fetch-mode", "x-api-key"];
/// How long the body of a refused request is read.
const LINGER: Duration = Duration::from_secs(1);

type Payload = BoxBody<Bytes, hyper::Error>;
type Reply = Response<Payload>;

/// One client's connection.
pub struct Connection {
    pub router: Arc<Router>,
    pub on_loopback: bool,
    pub is_other_user: bool,
    /// The instance of each model that it used last.
    pub last_instances: Mutex<BTreeMap<usize, usize>>,
}

impl Connection {
    pub async fn answer(&self, request: Request<Incoming>) -> Reply {
        let routes = &self.router.routes;
        let check = |route: &Arc<Route>| self.check_client(&route.access, &request);
        if let Err(refusal) = check(&routes[0])
            && routes[1..].iter().all(|route| check(route).is_err())
        {
            return refuse(request, refusal).await;
        }
        let origin = request.headers().get(header::ORIGIN).cloned();
        // A browser sends its preflight request without a key.
        let mut reply = if request.method() == Method::OPTIONS {
            preflight(request.headers())
        } else if routes.len() > 1 {
            self.route(request).await
        } else {
            self.forward(0, request.map(BodyExt::boxed)).await
        };
        let headers = reply.headers_mut();
        headers.remove(header::ACCESS_CONTROL_ALLOW_ORIGIN);
        if let Some(origin) = origin {
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, text("true"));
            headers.append(header::VARY, text("Origin"));
        }
        reply
    }

    fn check_client(&self, access: &Access, request: &Request<impl Body>) -> Result<(), Refusal> {
        if self.is_other_user && access.own_user_only {
            return Err(Refusal::User);
        }
        access.check_site(request, self.on_loopback)
    }

    /// Returns the key to give the engine, if the request passes all of a model's guards.
    fn admit<'a>(
        &self,
        route: &'a Route,
        request: &Request<impl Body>,
    ) -> Result<Option<&'a HeaderValue>, Refusal> {
        self.check_client(&route.access, request)?;
        route.access.check_key(request)
    }

    /// Passes a request to the one of several models that it names.
    async fn route(&self, mut request: Request<Incoming>) -> Reply {
        let router = &self.router;
        let is_open = |route: &&Arc<Route>| self.admit(route, &request).is_ok();
        let open = router.routes.iter().filter(is_open);
        let names: Vec<_> = open.map(|route| route.name.as_str()).collect();
        // A client that no model admits learns no names, and takes no memory.
        if names.is_empty() {
            return self.forward(0, request.map(BodyExt::boxed)).await;
        }
        if is_read_only(&request) {
            if router.is_listing(request.uri()) {
                return json_reply(StatusCode::OK, &router.listing(&names));
            }
            return self.forward(0, request.map(BodyExt::boxed)).await;
        }
        let (body, _room) = match naming::read(request.body_mut()).await {
            Ok(read) => read,
            Err(refusal) => return refuse(request, refusal).await,
        };
        let mut model = 0;
        if let Some(name) = naming::model_in(request.headers(), &body) {
            let Some(found) = router.find(&name) else {
                return json_reply(StatusCode::NOT_FOUND, &not_found(&name, &names));
            };
            model = found;
        }
        if let Some(uri) = router.readdressed(request.uri(), model) {
            *request.uri_mut() = uri;
        }
        match router.place_to_wait(model) {
            Ok(_place) => self.forward(model, request.map(|_| payload(body))).await,
            Err(refusal) => error(refusal),
        }
    }

    async fn forward(&self, model: usize, mut request: Request<Payload>) -> Reply {
        let key = match self.admit(&self.router.routes[model], &request) {
            Ok(key) => key,
            Err(refusal) => return refuse(request, refusal).await,
        };
        let Some((ticket, engine)) = self.connect(model, !is_read_only(&request)).await else {
            return refuse(request, Refusal::NoInstance).await;
        };
        let client_upgrade = upgrade::on(&mut request);
        *request.version_mut() = Version::HTTP_11;
        let path = request.uri().path_and_query().cloned();
        *request.uri_mut() = path.map_or_else(Uri::default, Uri::from);
        let headers = request.headers_mut();
        for name in HOP_HEADERS.into_iter().chain(CHECKED_HEADERS) {
            headers.remove(name);
        }
        if let Some(key) = key {
            headers.insert(header::AUTHORIZATION, key.clone());
        }

        let Ok(mut reply) = send(engine, request).await else {
            return error(Refusal::EngineFailed);
        };
        *reply.version_mut() = Version::HTTP_11;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            tokio::spawn(join(client_upgrade, upgrade::on(&mut reply), ticket));
            return reply.map(BodyExt::boxed);
        }
        for name in HOP_HEADERS {
            reply.headers_mut().remove(name);
        }
        // When the client leaves, the body is dropped with its ticket, and the engine stops working
        // for it.
        let keep_ticket = move |frame| {
            let _ = &ticket;
            frame
        };
        reply.map(|body| body.map_frame(keep_ticket).boxed())
    }

    async fn connect(&self, model: usize, is_work: bool) -> Option<(Ticket, UnixStream)> {
        let last = || {
            self.last_instances
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let mut criteria = Criteria {
            is_work,
            preferred: last().get(&model).copied(),
            except: Vec::new(),
        };
        let balancer = &self.router.routes[model].balancer;
        loop {
            let ticket = balancer.take(&criteria).await?;
            let Ok(engine) = net::reach_unix(&ticket.socket).await else {
                criteria.except.push(ticket.instance);
                continue;
            };
            last().insert(model, ticket.instance);
            return Some((ticket, engine));
        }
    }
}

/// Sends a request to an engine. Each request has a connection of its own, since an idle one would
/// hold one of the engine's threads.
pub async fn send<B>(
    engine: UnixStream,
    mut request: Request<B>,
) -> hyper::Result<Response<Incoming>>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let headers = request.headers_mut();
    let afterwards = if headers.contains_key(header::UPGRADE) {
        "Upgrade"
    } else {
        "close"
    };
    headers.insert(header::CONNECTION, text(afterwards));
    headers.insert(header::HOST, text("localhost"));
    let mut client = http1::Builder::new();
    client.preserve_header_case(true).title_case_headers(true);
    let (mut sender, connection) = client.handshake(TokioIo::new(engine)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await
}

/// Passes a WebSocket's bytes both ways.
async fn join(client: OnUpgrade, engine: OnUpgrade, _ticket: Ticket) -> anyhow::Result<()> {
    let mut client = TokioIo::new(client.await?);
    let mut engine = TokioIo::new(engine.await?);
    tokio::io::copy_bidirectional(&mut client, &mut engine).await?;
    Ok(())
}

fn preflight(asked: &HeaderMap) -> Reply {
    let mut reply = Reply::default();
    let headers = reply.headers_mut();
    if let Some(method) = asked.get(header::ACCESS_CONTROL_REQUEST_METHOD) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, method.clone());
    }
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    reply
}

async fn refuse(
    request: Request<impl Body<Data: Send, Error: Send> + Unpin>,
    refusal: Refusal,
) -> Reply {
    // Closing with the request unread would reset the connection, and lose the answer.
    let mut body = request.into_body();
    let drain = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = tokio::time::timeout(LINGER, drain).await;
    error(refusal)
}

/// Returns an error in llama-server's format, so that clients understand it.
fn error(refusal: Refusal) -> Reply {
    let (status, kind, message) = refusal.describe();
    let body = json!({ "error": { "code": status.as_u16(), "message": message, "type": kind } });
    let mut reply = json_reply(status, &body);
    let headers = reply.headers_mut();
    if status.is_server_error() {
        headers.insert(header::RETRY_AFTER, text("1"));
    }
    if matches!(refusal, Refusal::Crowded) {
        // An idle connection would keep the place that another model's client needs.
        headers.insert(header::CONNECTION, text("close"));
    }
    reply
}

fn json_reply(status: StatusCode, value: &Value) -> Reply {
    let mut reply = Reply::new(payload(value.to_string().into()));
    *reply.status_mut() = status;
    let headers = reply.headers_mut();
    headers.insert(header::CONTENT_TYPE, text("application/json"));
    reply
}

fn payload(bytes: Bytes) -> Payload {
    Full::new(bytes).map_err(|never| match never {}).boxed()
}

fn text(value: &'static str) -> HeaderValue {
    HeaderValue::from_static(value)
}
