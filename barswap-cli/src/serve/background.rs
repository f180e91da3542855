//! Work that waits on sockets, each piece on a thread of its own so that none holds up another.

use std::net::TcpListener;
use std::thread;

use anyhow::Result;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use super::signals::TICK;

/// A running piece of work. It stops, with every task that it has spawned, when this is dropped.
pub struct Background {
    _running: oneshot::Sender<()>,
}

impl Background {
    pub fn start(work: impl Future<Output = ()> + Send + 'static) -> Result<Self> {
        Self::on(runtime()?, work)
    }

    pub fn listening<F: Future<Output = ()> + Send + 'static>(
        listener: TcpListener,
        work: impl FnOnce(Listener) -> F,
    ) -> Result<Self> {
        let runtime = runtime()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        Self::on(runtime, work(Listener(listener)))
    }

    fn on(runtime: Runtime, work: impl Future<Output = ()> + Send + 'static) -> Result<Self> {
        let (running, dropped) = oneshot::channel();
        runtime.spawn(work);
        thread::Builder::new().spawn(move || runtime.block_on(dropped))?;
        Ok(Self { _running: running })
    }
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

pub struct Listener(tokio::net::TcpListener);

impl Listener {
    /// Returns the next client. If the process is out of descriptors, this waits until some are
    /// free.
    pub async fn accept(&self) -> TcpStream {
        loop {
            match self.0.accept().await {
                // Tokens and RPC's commands are small, and none may wait for the next.
                Ok((client, _)) if client.set_nodelay(true).is_ok() => return client,
                _ => tokio::time::sleep(TICK).await,
            }
        }
    }
}
