//! One port for a model's instances. It passes bytes on as they come, and reads none of them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddrV4, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::signals::TICK;

/// Each takes two descriptors of the usual 1024, and a restart needs some too.
const MAX_CONNECTIONS: usize = 400;
/// As llama-server answers while it loads, so that clients try again.
const UNAVAILABLE: &str = "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\n\
    Content-Type: application/json\r\nConnection: close\r\n\r\n\
    {\"error\":{\"code\":503,\"message\":\"No instance is ready\",\"type\":\"unavailable_error\"}}";
const LINGER: Duration = Duration::from_secs(1);
const MAX_REFUSED_BYTES: u64 = 64 << 20;

static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

pub struct Balancer(Mutex<Vec<Load>>);

#[derive(Clone, Default)]
struct Load {
    /// `None` while the instance is not healthy.
    address: Option<SocketAddrV4>,
    connections: usize,
    /// The number of the latest connection that it got, so that equals take turns.
    latest: u64,
}

/// An instance's place in a balancer.
pub struct Backend(Arc<Balancer>, usize);

impl Backend {
    pub fn set(&self, address: Option<SocketAddrV4>) {
        self.0.loads()[self.1].address = address;
    }
}

impl Balancer {
    pub fn start(listener: TcpListener, instances: usize) -> io::Result<Arc<Self>> {
        let balancer = Arc::new(Self(Mutex::new(vec![Load::default(); instances])));
        let own = Arc::clone(&balancer);
        thread::Builder::new().spawn(move || {
            loop {
                // Out of descriptors or threads, one client is dropped and the rest go on.
                if own.admit(&listener).is_err() {
                    thread::sleep(TICK);
                }
            }
        })?;
        Ok(balancer)
    }

    pub fn backend(self: &Arc<Self>, instance: usize) -> Backend {
        Backend(Arc::clone(self), instance)
    }

    fn loads(&self) -> MutexGuard<'_, Vec<Load>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit(self: &Arc<Self>, listener: &TcpListener) -> io::Result<()> {
        // The others wait in the kernel's queue.
        while CONNECTIONS.load(Relaxed) >= MAX_CONNECTIONS {
            thread::sleep(TICK);
        }
        let ((client, _), own) = (listener.accept()?, Arc::clone(self));
        CONNECTIONS.fetch_add(1, Relaxed);
        let leave = || _ = CONNECTIONS.fetch_sub(1, Relaxed);
        let attend = move || {
            // A broken connection is its two ends' business.
            let _ = own.attend(&client);
            leave();
        };
        thread::Builder::new().spawn(attend).map(drop).inspect_err(|_| leave())
    }

    fn attend(&self, client: &TcpStream) -> io::Result<()> {
        let mut refused = Vec::new();
        while let Some((instance, address)) = self.take(&refused) {
            let relayed = TcpStream::connect(address).map(|engine| relay(client, &engine));
            self.loads()[instance].connections -= 1;
            match relayed {
                Ok(outcome) => return outcome,
                Err(_) => refused.push(instance),
            }
        }
        let mut client = client;
        client.write_all(UNAVAILABLE.as_bytes())?;
        client.shutdown(Shutdown::Write)?;
        // Closing with the request unread would reset the connection, and lose the answer.
        client.set_read_timeout(Some(LINGER))?;
        io::copy(&mut client.take(MAX_REFUSED_BYTES), &mut io::sink()).map(drop)
    }

    /// Counts a connection for the healthy instance that has the fewest.
    fn take(&self, except: &[usize]) -> Option<(usize, SocketAddrV4)> {
        let mut loads = self.loads();
        let latest = loads.iter().map(|load| load.latest).max()?;
        let healthy = loads.iter_mut().enumerate();
        let healthy = healthy.filter(|(at, load)| load.address.is_some() && !except.contains(at));
        let (instance, load) = healthy.min_by_key(|(_, load)| (load.connections, load.latest))?;
        (load.connections, load.latest) = (load.connections + 1, latest + 1);
        Some((instance, load.address?))
    }
}

/// Until the engine has no more to say, or the client has gone.
fn relay(mut client: &TcpStream, mut engine: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    engine.set_nodelay(true)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, move || {
            // This is how the engine learns that a client has gone, and stops working for it.
            io::copy(&mut client, &mut engine).map(drop).and(engine.shutdown(Shutdown::Write))
        })?;
        let answered = io::copy(&mut engine, &mut client).map(drop);
        answered.and(client.shutdown(Shutdown::Both)).and(engine.shutdown(Shutdown::Both))
    })
}
