//! A port on loopback that leads to a Unix socket, for this user alone. llama.cpp's RPC client
//! speaks only TCP.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::unistd::Uid;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpStream;

use super::background::Background;
use super::net::{self, Address};
use super::peer;

/// The size of a relay's buffers, which are large because a model's weights pass through them.
const BUFFER_BYTES: usize = 256 << 10;

/// The way to an RPC server.
#[derive(Clone)]
pub struct Link {
    pub address: Address,
    /// The HOST:PORT that llama-server is given.
    pub tcp: String,
    _gate: Option<Arc<Background>>,
}

impl Link {
    pub fn to(address: Address) -> Result<Self> {
        let mut gate = None;
        let tcp = match &address {
            Address::Tcp(tcp) => tcp.clone(),
            Address::Unix(path) => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
                    .context("cannot listen on 127.0.0.1")?;
                let tcp = listener.local_addr()?.to_string();
                gate = Some(Arc::new(open(listener, path.clone())?));
                tcp
            }
        };
        Ok(Self {
            address,
            tcp,
            _gate: gate,
        })
    }
}

pub fn open(listener: TcpListener, path: PathBuf) -> Result<Background> {
    let address = listener.local_addr()?;
    let path = Arc::<Path>::from(path);
    Background::listening(listener, |listener| async move {
        let mut refused = Vec::new();
        loop {
            let client = listener.accept().await;
            match peer::user(&client).await {
                Some(user) if user == Uid::effective() => {
                    tokio::spawn(relay(client, Arc::clone(&path)));
                }
                Some(user) if !refused.contains(&user) => {
                    eprintln!("barswap: {address} serves you alone, and has refused user {user}");
                    refused.push(user);
                }
                _ => {}
            }
        }
    })
}

/// Passes bytes both ways. Each end learns of the other's failure when its own connection closes.
async fn relay(mut client: TcpStream, path: Arc<Path>) -> std::io::Result<(u64, u64)> {
    let mut server = net::reach_unix(&path).await?;
    copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES).await
}
