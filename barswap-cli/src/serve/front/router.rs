//! The models that one port answers for, and their names.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use barswap_protocol::text::joined;
use hyper::Uri;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::access::{Access, Refusal};
use super::balancer::Balancer;
use crate::output::tell;

/// The way to one model. Its guards hold at whichever port a request comes in.
pub struct Route {
    pub name: String,
    pub aliases: Vec<String>,
    /// Its own port.
    pub address: SocketAddr,
    pub access: Access,
    pub balancer: Arc<Balancer>,
}

pub struct Router {
    /// The first is the port's own model, which gets the requests that name none.
    pub routes: Vec<Arc<Route>>,
    /// How many more requests may wait for each model.
    waiting: Vec<Semaphore>,
    /// When it started, in seconds since 1970.
    created: u64,
}

/// Returns the models that the first port may answer for, and says why it leaves any out.
pub fn behind_the_first(all: &[Arc<Route>]) -> Vec<Arc<Route>> {
    let mut routes: Vec<Arc<Route>> = Vec::new();
    for route in all {
        let Route { name, address, .. } = &**route;
        let first = all[0].address.ip();
        // The first port must not open a model to those whom its own address keeps out.
        if !first.is_loopback() && !address.ip().is_unspecified() && address.ip() != first {
            tell(format!(
                "{name} has a --host of its own, so it answers only at {address}."
            ));
        } else if routes.iter().any(|earlier| earlier.name == *name) {
            tell(format!(
                "Two models are called {name}, so the second answers only at {address}. Give it \
                 another `name`."
            ));
        } else {
            routes.push(Arc::clone(route));
        }
    }
    routes
}

impl Router {
    /// Makes a port's router. No model's clients may wait on more than half of the port's
    /// `connections`, so that a model that hangs does not stop the others.
    pub fn new(routes: Vec<Arc<Route>>, connections: usize) -> Self {
        let places = |_| Semaphore::new((connections / 2).max(1));
        Self {
            waiting: routes.iter().map(places).collect(),
            routes,
            created: UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
        }
    }

    /// Returns the number of the model that has this name, or else this alias.
    pub fn find(&self, name: &str) -> Option<usize> {
        let has_alias = |route: &Arc<Route>| route.aliases.iter().any(|alias| alias == name);
        let named = self.routes.iter().position(|route| route.name == name);
        named.or_else(|| self.routes.iter().position(has_alias))
    }

    pub fn place_to_wait(&self, model: usize) -> Result<SemaphorePermit<'_>, Refusal> {
        let place = self.waiting[model].try_acquire();
        place.map_err(|_| Refusal::Crowded)
    }

    /// Returns a request's target with a model's own prefix in place of the port's.
    pub fn readdressed(&self, uri: &Uri, model: usize) -> Option<Uri> {
        let rest = uri.path_and_query()?.as_str().strip_prefix(self.prefix())?;
        let prefix = &self.routes[model].access.prefix;
        format!("{prefix}{rest}").parse().ok()
    }

    pub fn is_listing(&self, uri: &Uri) -> bool {
        let path = uri.path().strip_prefix(self.prefix());
        matches!(path, Some("/v1/models" | "/models"))
    }

    fn prefix(&self) -> &str {
        &self.routes[0].access.prefix
    }

    /// Returns OpenAI's list of models.
    pub fn listing(&self, names: &[&str]) -> Value {
        let created = self.created;
        let entry =
            |id| json!({ "id": id, "object": "model", "created": created, "owned_by": "barswap" });
        json!({ "object": "list", "data": Vec::from_iter(names.iter().map(entry)) })
    }
}

/// Returns OpenAI's error for a model that is not among `names`.
pub fn not_found(name: &str, names: &[&str]) -> Value {
    let message = format!(
        "The model `{name:.200}` does not exist. Ask for one of these: {}",
        joined(names, ", ")
    );
    json!({ "error": {
        "code": "model_not_found",
        "message": message,
        "param": "model",
        "type": "invalid_request_error",
    } })
}
