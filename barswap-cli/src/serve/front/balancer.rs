//! Chooses one of a model's instances for each request.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

pub struct Balancer {
    loads: Mutex<Vec<Load>>,
    /// The most work that one instance gets at a time.
    limit: u32,
    /// Work that finds every instance full waits here, in the order that it came.
    queue: tokio::sync::Mutex<()>,
    changed: Notify,
}

#[derive(Clone, Default)]
struct Load {
    /// Where the instance answers, or `None` while it is not healthy.
    socket: Option<Arc<Path>>,
    requests: u32,
    /// The number of the latest work that it got, so that equals take turns.
    latest: u64,
    had_work: bool,
}

/// An instance's place in a balancer.
#[derive(Clone)]
pub struct Upstream(Arc<Balancer>, usize);

impl Upstream {
    pub fn set(&self, socket: Option<&Path>) {
        self.0.loads()[self.1].socket = socket.map(Arc::from);
        self.0.changed.notify_one();
    }

    /// Returns whether it has had work at any time since this was last asked.
    pub fn had_work(&self) -> bool {
        let load = &mut self.0.loads()[self.1];
        std::mem::replace(&mut load.had_work, load.requests > 0)
    }
}

/// What a request asks of the balancer.
pub struct Criteria {
    /// Whether the request is work, which is counted and waits for room. A read-only request does
    /// neither.
    pub is_work: bool,
    /// The instance that has this client's last prompt in its cache.
    pub preferred: Option<usize>,
    /// The instances that have refused the connection.
    pub except: Vec<usize>,
}

/// A request's place at an instance, until it is dropped.
pub struct Ticket {
    pub instance: usize,
    pub socket: Arc<Path>,
    counted_by: Option<Arc<Balancer>>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(balancer) = &self.counted_by {
            balancer.loads()[self.instance].requests -= 1;
            balancer.changed.notify_one();
        }
    }
}

enum Choice {
    Ticket(Ticket),
    AllFull,
    NoneHealthy,
}

impl Balancer {
    pub fn new(instances: usize, limit: u32) -> Arc<Self> {
        let loads = Mutex::new(vec![Load::default(); instances]);
        Arc::new(Self {
            loads,
            limit,
            queue: Default::default(),
            changed: Notify::new(),
        })
    }

    pub fn upstream(self: &Arc<Self>, instance: usize) -> Upstream {
        Upstream(Arc::clone(self), instance)
    }

    fn loads(&self) -> MutexGuard<'_, Vec<Load>> {
        self.loads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a place at the healthy instance that has the least work, if any is healthy.
    pub async fn take(self: &Arc<Self>, criteria: &Criteria) -> Option<Ticket> {
        let _turn = if criteria.is_work {
            Some(self.queue.lock().await)
        } else {
            None
        };
        loop {
            match self.choose(criteria) {
                Choice::Ticket(ticket) => return Some(ticket),
                Choice::NoneHealthy => return None,
                Choice::AllFull => self.changed.notified().await,
            }
        }
    }

    fn choose(self: &Arc<Self>, criteria: &Criteria) -> Choice {
        let mut loads = self.loads();
        let latest = loads.iter().map(|load| load.latest).max().unwrap_or(0);
        let best = (loads.iter_mut().enumerate())
            .filter(|(instance, _)| !criteria.except.contains(instance))
            .filter_map(|(instance, load)| Some((instance, load.socket.clone()?, load)))
            .min_by_key(|(instance, _, load)| {
                let is_other = Some(*instance) != criteria.preferred;
                (load.requests, is_other, load.latest)
            });
        let Some((instance, socket, load)) = best else {
            return Choice::NoneHealthy;
        };
        if criteria.is_work {
            if load.requests >= self.limit {
                return Choice::AllFull;
            }
            load.requests += 1;
            load.latest = latest + 1;
            load.had_work = true;
        }
        let counted_by = criteria.is_work.then(|| Arc::clone(self));
        Choice::Ticket(Ticket {
            instance,
            socket,
            counted_by,
        })
    }
}
