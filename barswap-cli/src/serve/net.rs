//! Ports, Unix sockets and their addresses.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use barswap_plan::FIRST_RPC_PORT;
use derive_more::Display;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::stat::{Mode, fchmod};
use nix::unistd::Uid;
use tempfile::TempDir;

use crate::output::tell;

pub const LOOPBACK: &str = "127.0.0.1";
/// The longest path of a Unix socket.
pub const MAX_PATH_BYTES: usize = 107;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where an RPC server listens.
#[derive(Clone, Display, PartialEq, Eq)]
pub enum Address {
    /// A TCP address, as HOST:PORT.
    Tcp(String),
    #[display("{}", _0.display())]
    Unix(PathBuf),
}

/// Returns whether an option's value is meant as a Unix socket.
pub fn is_path(text: &str) -> bool {
    text.contains('/') || text.ends_with(".sock")
}

impl Address {
    pub fn new(text: &str) -> Self {
        if is_path(text) {
            Self::Unix(text.into())
        } else {
            Self::Tcp(text.to_owned())
        }
    }

    /// Returns a connection on which no call blocks.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Unix(path) => connect_unix(path),
            Self::Tcp(address) => {
                let address = address.to_socket_addrs()?.find(SocketAddr::is_ipv4);
                let address = address.ok_or(ErrorKind::AddrNotAvailable)?;
                let stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
                stream.set_nonblocking(true)?;
                Ok(stream.into())
            }
        }
    }
}

/// A temporary folder for sockets, which no other user can enter.
pub struct Folder {
    folder: TempDir,
    /// A lock on the folder, which keeps systemd from cleaning it out.
    _lock: File,
}

impl Folder {
    pub fn new() -> Result<Self> {
        // The path must leave room for a socket's name, and llama-server splits it at commas.
        let suits = |path: &str| path.len() < MAX_PATH_BYTES / 2 && !path.contains([',', '"']);
        let parent = Some(std::env::temp_dir())
            .filter(|path| path.is_absolute() && path.is_dir() && path.to_str().is_some_and(suits))
            .unwrap_or_else(|| "/tmp".into());
        let folder = tempfile::Builder::new()
            .prefix("barswap-serve-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .context("cannot make a folder for sockets; name a place for it with TMPDIR")?;
        let lock = File::open(&folder)?;
        // Where a folder cannot be locked, systemd does not clean it either, so a failure is
        // ignored.
        let _ = lock.try_lock();
        Ok(Self {
            folder,
            _lock: lock,
        })
    }

    pub fn socket(&self, name: &str) -> PathBuf {
        self.folder.path().join(format!("{name}.sock"))
    }
}

fn unix_socket(flags: SockFlag) -> nix::Result<OwnedFd> {
    socket::socket(
        AddressFamily::Unix,
        SockType::Stream,
        flags | SockFlag::SOCK_CLOEXEC,
        None,
    )
}

/// Listens for this user alone. It replaces a socket that nothing listens on any more.
pub fn bind_unix(path: &Path) -> Result<UnixListener> {
    let listen = || {
        if let Ok(found) = fs::symlink_metadata(path) {
            ensure!(found.file_type().is_socket(), "a file is there");
            match connect_unix(path) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?
                }
                _ => bail!("it is in use"),
            }
        }
        let listener = unix_socket(SockFlag::empty())?;
        // The file takes the socket's mode, so it is never open to others.
        fchmod(&listener, Mode::S_IRUSR | Mode::S_IWUSR)?;
        socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        Ok(listener.into())
    };
    listen().with_context(|| format!("cannot listen on {}", path.display()))
}

/// Connects without blocking. Another user's socket is refused, since they may have taken a
/// tunnel's place.
pub fn connect_unix(path: &Path) -> io::Result<OwnedFd> {
    let stream = unix_socket(SockFlag::SOCK_NONBLOCK)?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    match Uid::from_raw(socket::getsockopt(&stream, sockopt::PeerCredentials)?.uid()) {
        owner if owner.is_root() || owner == Uid::effective() => Ok(stream),
        owner => Err(io::Error::other(format!(
            "the socket is user {owner}'s, not yours"
        ))),
    }
}

/// Connects as [`connect_unix`] does, but waits for room in the server's queue.
pub async fn reach_unix(path: &Path) -> io::Result<tokio::net::UnixStream> {
    loop {
        match connect_unix(path) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                tokio::time::sleep(super::signals::TICK).await;
            }
            stream => return tokio::net::UnixStream::from_std(stream?.into()),
        }
    }
}

/// Returns at least one address to listen on, with those of IPv4 first. Prints a warning if a name
/// turns out to mean loopback.
pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (host, port).to_socket_addrs();
    let mut found: Vec<_> = found
        .with_context(|| format!("cannot find the host {host:?}"))?
        .collect();
    ensure!(!found.is_empty(), "the host {host:?} has no address");
    found.sort_by_key(SocketAddr::is_ipv6);
    // Debian gives a host's own name a loopback address.
    let address = found[0].ip();
    if address.is_loopback() && host.parse::<IpAddr>().is_err() && !host.ends_with("localhost") {
        tell(format!(
            "Warning: {host} is {address} here, which no other host can reach. To let them in, give \
             an address that `hostname -I` shows."
        ));
    }
    Ok(found)
}

/// Listens on a TCP port. `options` names the options that choose the address, for the error
/// message.
pub fn bind(address: impl Into<SocketAddr>, options: &str) -> Result<TcpListener> {
    let address = address.into();
    TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "port {} is in use on {}; stop the program that has it (`ss -ltnp` names it), or \
             choose another with {options}",
            address.port(),
            address.ip(),
        ),
        _ => anyhow!("cannot listen on {address}: {error}; choose another with {options}"),
    })
}

/// Parses a worker's address from HOST:PORT, or from either part alone.
pub fn worker_address(given: Option<&str>) -> Result<SocketAddrV4> {
    let given = given.unwrap_or_default();
    let is_port = given.bytes().all(|byte| byte.is_ascii_digit());
    let (host, port) = match given.split_once(':') {
        Some(both) => both,
        None if is_port => ("", given),
        None => (given, ""),
    };
    let port = match port {
        "" => Some(FIRST_RPC_PORT),
        port => port.parse().ok().filter(|&port| port > 0),
    };
    let wrong =
        || anyhow!("--listen takes an IPv4 address and a port, such as 10.0.0.2:50052, or a path");
    let port = port.ok_or_else(wrong)?;
    match resolve(if host.is_empty() { LOOPBACK } else { host }, port)?[0] {
        SocketAddr::V4(address) => Ok(address),
        SocketAddr::V6(_) => Err(wrong()),
    }
}
