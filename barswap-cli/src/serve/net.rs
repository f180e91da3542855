//! Ports and addresses, and asking whether a server is up.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::socket::{setsockopt, sockopt};

const USUAL_RPC_PORT: u16 = 50052;
/// A server that takes turns answers only in its own.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REPLY_BYTES: u64 = 4096;
/// A silent host is asked after so many seconds, and then three times more.
const KEEP_ALIVE_S: u32 = 5;

static GIVEN_OUT: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// A free port on loopback, which no other child gets while this lives.
pub struct Port(pub SocketAddrV4);

impl Port {
    pub fn free() -> Result<Self> {
        loop {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
            let port = listener.context("cannot listen on 127.0.0.1")?.local_addr()?.port();
            if GIVEN_OUT.lock().unwrap_or_else(PoisonError::into_inner).insert(port) {
                return Ok(Self(SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)));
            }
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        GIVEN_OUT.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.0.port());
    }
}

/// At least one address, with IPv4 first.
pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (host, port).to_socket_addrs();
    let mut found: Vec<_> =
        found.with_context(|| format!("cannot find the host {host:?}"))?.collect();
    ensure!(!found.is_empty(), "the host {host:?} has no address");
    found.sort_by_key(SocketAddr::is_ipv6);
    Ok(found)
}

/// `options` are those that choose the address.
pub fn bind(address: impl Into<SocketAddr>, options: &str) -> Result<TcpListener> {
    let address = address.into();
    TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "port {} is in use on {}; stop the program that has it (`ss -ltnp` names it), or choose \
             another with {options}",
            address.port(),
            address.ip(),
        ),
        _ => anyhow!("cannot listen on {address}: {error}; choose another with {options}"),
    })
}

/// From HOST:PORT, or either alone.
pub fn worker_address(given: Option<&str>) -> Result<SocketAddrV4> {
    let given = given.unwrap_or_default();
    let is_port = given.bytes().all(|byte| byte.is_ascii_digit());
    let (host, port) =
        given.split_once(':').unwrap_or(if is_port { ("", given) } else { (given, "") });
    let port =
        if port.is_empty() { Some(USUAL_RPC_PORT) } else { port.parse().ok().filter(|&it| it > 0) };
    let wrong = || anyhow!("--listen takes an IPv4 address and a port, such as 10.0.0.2:50052");
    let port = port.ok_or_else(wrong)?;
    match resolve(if host.is_empty() { "127.0.0.1" } else { host }, port)?[0] {
        SocketAddr::V4(address) => Ok(address),
        SocketAddr::V6(_) => Err(wrong()),
    }
}

/// To HOST:PORT.
pub fn connect(address: &str) -> io::Result<TcpStream> {
    let address = address.to_socket_addrs()?.find(SocketAddr::is_ipv4);
    TcpStream::connect_timeout(&address.ok_or(ErrorKind::AddrNotAvailable)?, PATIENCE)
}

/// Whether llama-server has loaded its model.
pub fn is_healthy(address: SocketAddrV4, prefix: &str) -> bool {
    let ask = || -> io::Result<Vec<u8>> {
        let mut stream = TcpStream::connect_timeout(&address.into(), PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let request =
            format!("GET {prefix}/health HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes())?;
        let mut reply = Vec::new();
        stream.take(MAX_REPLY_BYTES).read_to_end(&mut reply).map(|_| reply)
    };
    ask().is_ok_and(|reply| reply.get(..12).is_some_and(|status| status.ends_with(b" 200")))
}

/// A connection that waits in a busy RPC server's queue, and breaks when the server or its host
/// goes. llama-server would notice the first only at its next request, and the second never.
pub struct Tripwire(TcpStream);

impl Tripwire {
    pub fn to(address: &str) -> io::Result<Self> {
        let stream = connect(address)?;
        stream.set_nonblocking(true)?;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &KEEP_ALIVE_S)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &KEEP_ALIVE_S)?;
        setsockopt(&stream, sockopt::TcpKeepCount, &3)?;
        Ok(Self(stream))
    }

    pub fn is_broken(&self) -> bool {
        !self.0.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}
