//! Whom an endpoint answers.
//!
//! A browser lets any page send requests to any address, and says in `Origin` whose page it is. A
//! page can also point its own name at loopback, and then only `Host` gives it away.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use hyper::body::Body;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use subtle::ConstantTimeEq;

const ANY_ORIGIN: &str = "*";
/// The endings of the files of llama-server's web page, which must load before it can ask for a
/// key.
const PAGE_FILES: [&str; 10] = [
    ".html",
    ".js",
    ".css",
    ".json",
    ".webmanifest",
    ".svg",
    ".png",
    ".ico",
    ".woff2",
    ".wasm",
];

#[derive(Clone)]
pub struct Access {
    /// The path that llama-server's `--api-prefix` gives.
    pub prefix: String,
    /// The keys that clients may send. If there are none, no key is asked for.
    pub keys: Vec<String>,
    /// The `Authorization` header that the engines accept.
    pub engine_key: Option<HeaderValue>,
    /// The origins that are allowed besides the endpoint's own, in lower case.
    pub origins: Vec<String>,
    /// What this host is called, in lower case.
    pub names: Vec<String>,
    /// Whether other users are refused. With tools and no key, they could run programs as this
    /// user.
    pub own_user_only: bool,
}

/// Why a request gets no answer from an engine.
#[derive(Clone, Copy)]
pub enum Refusal {
    Host,
    Origin,
    User,
    Key,
    BodyCutOff,
    BodyTooLarge,
    Crowded,
    NoInstance,
    EngineFailed,
}

impl Refusal {
    /// Returns the status, llama-server's name for such an error, and the message.
    pub fn describe(self) -> (StatusCode, &'static str, &'static str) {
        let forbidden = |message| (StatusCode::FORBIDDEN, "permission_error", message);
        let unavailable = |message| {
            (
                StatusCode::SERVICE_UNAVAILABLE,
                "unavailable_error",
                message,
            )
        };
        match self {
            Self::Host => forbidden(
                "This is not the server's name. `barswap serve --allow-origin http://NAME` \
                 allows it",
            ),
            Self::Origin => forbidden(
                "Other sites' pages are refused. `barswap serve --allow-origin ORIGIN` allows one",
            ),
            Self::User => forbidden(
                "Tools are on, so other users need a key. `barswap serve --api-key-file` sets one",
            ),
            Self::Key => (
                StatusCode::UNAUTHORIZED,
                "authentication_error",
                "Invalid API Key",
            ),
            Self::BodyCutOff => (
                StatusCode::BAD_REQUEST,
                "invalid_request_error",
                "The request did not arrive whole; send it again",
            ),
            Self::BodyTooLarge => (
                StatusCode::PAYLOAD_TOO_LARGE,
                "invalid_request_error",
                "The request is too large for a port of several models; serve its model alone",
            ),
            Self::Crowded => unavailable("Too many requests are waiting; try again"),
            Self::NoInstance => unavailable("No instance is ready"),
            Self::EngineFailed => (
                StatusCode::BAD_GATEWAY,
                "server_error",
                "The engine failed; try again",
            ),
        }
    }
}

/// Returns an origin as a browser writes it: in lower case, and with no path or default port.
pub fn parse_origin(text: &str) -> Result<String> {
    let origin = text.trim().trim_end_matches('/').to_lowercase();
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
    let host = origin.split_once("://").map_or("", |(_, host)| host);
    ensure!(
        origin == ANY_ORIGIN || !host.is_empty() && host.chars().all(is_allowed),
        "write an origin such as https://chat.example.org or http://localhost:3000, or `*`"
    );
    let usual_port = if origin.starts_with("https:") {
        ":443"
    } else {
        ":80"
    };
    let origin = origin.strip_suffix(usual_port).unwrap_or(&origin);
    Ok(origin.to_owned())
}

/// Returns whether a request only reads, and so is soon answered.
pub fn is_read_only(request: &Request<impl Body>) -> bool {
    matches!(*request.method(), Method::GET | Method::HEAD)
        && request.body().is_end_stream()
        && !request.headers().contains_key(header::UPGRADE)
}

impl Access {
    /// Refuses what another site's page has sent.
    pub fn check_site(
        &self,
        request: &Request<impl Body>,
        on_loopback: bool,
    ) -> Result<(), Refusal> {
        // On a network, the key is the guard, and no page has it.
        if self.allows(ANY_ORIGIN) || !on_loopback && !self.keys.is_empty() {
            return Ok(());
        }
        let text = |name: &str| {
            let value = request.headers().get(name)?;
            Some(String::from_utf8_lossy(value.as_bytes()).to_lowercase())
        };
        let host = text("host");
        if on_loopback && host.as_ref().is_some_and(|host| !self.answers_to(host)) {
            return Err(Refusal::Host);
        }
        let is_allowed = match (text("origin"), text("sec-fetch-site").as_deref()) {
            (Some(origin), _) => {
                let is_own = |(_, own): (&str, &str)| Some(own) == host.as_deref();
                self.allows(&origin) || origin.split_once("://").is_some_and(is_own)
            }
            // An image or a script has no origin. Another site may only link to the web page.
            (None, Some("cross-site" | "same-site")) => {
                text("sec-fetch-mode").is_some_and(|mode| mode == "navigate")
                    && self.read_only_path(request).is_some_and(is_page)
            }
            (None, _) => true,
        };
        if is_allowed {
            Ok(())
        } else {
            Err(Refusal::Origin)
        }
    }

    /// Returns the key to give the engine. A request for the web page's files gets none, so the
    /// engine decides whether to answer it.
    pub fn check_key(&self, request: &Request<impl Body>) -> Result<Option<&HeaderValue>, Refusal> {
        let path = self.read_only_path(request);
        if self.keys.is_empty()
            || self.has_key(request.headers())
            || matches!(path, Some("/health" | "/v1/health"))
        {
            Ok(self.engine_key.as_ref())
        } else if path.is_some_and(is_page) {
            Ok(None)
        } else {
            Err(Refusal::Key)
        }
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        let mut offered = ["authorization", "x-api-key"]
            .into_iter()
            .filter_map(|name| headers.get(name));
        offered.any(|value| {
            let value = value.as_bytes();
            let value = value.strip_prefix(b"Bearer ").unwrap_or(value);
            self.keys
                .iter()
                .any(|key| key.as_bytes().ct_eq(value).into())
        })
    }

    /// Returns the path after the prefix, if the request only reads.
    fn read_only_path<'a>(&self, request: &'a Request<impl Body>) -> Option<&'a str> {
        if !is_read_only(request) {
            return None;
        }
        request.uri().path().strip_prefix(&self.prefix)
    }

    fn allows(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| allowed == origin)
    }

    /// Returns whether a `Host` header names this server. No other site can make a bare address, or
    /// a name under localhost, its own.
    fn answers_to(&self, host: &str) -> bool {
        let name = name_of(host);
        let mut origins = self
            .origins
            .iter()
            .filter_map(|origin| origin.split_once("://"));
        name.parse::<IpAddr>().is_ok()
            || name.rsplit('.').next() == Some("localhost")
            || self.names.iter().any(|own| own == name)
            || origins.any(|(_, host)| name_of(host) == name)
    }
}

fn is_page(path: &str) -> bool {
    matches!(path, "" | "/") || PAGE_FILES.iter().any(|ending| path.ends_with(ending))
}

/// Returns a host's name without the port, or the brackets of an IPv6 address.
fn name_of(host: &str) -> &str {
    match host.strip_prefix('[') {
        Some(address) => address.split_once(']').map_or(host, |(address, _)| address),
        None => host.split_once(':').map_or(host, |(name, _)| name),
    }
}
