//! The socket, and who is at the other end of it.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use barswap_protocol::Holder;
use log::warn;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Group, Uid, User};

/// Its members may connect.
const GROUP: &str = "barswap";

pub struct Listener {
    pub socket: UnixListener,
    path: PathBuf,
    /// A name can take a trip to a directory server, so each is looked up once.
    user_names: HashMap<u32, String>,
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        let shown = path.display();
        if let Ok(existing) = fs::symlink_metadata(path) {
            ensure!(
                existing.file_type().is_socket(),
                "{shown} is not a socket; give another --socket"
            );
            ensure!(
                UnixStream::connect(path).is_err(),
                "another barswapd is already running on {shown}; stop it first"
            );
            fs::remove_file(path).with_context(|| format!("cannot replace {shown}"))?;
        }
        let bind = || -> io::Result<UnixListener> {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            let usual = umask(Mode::from_bits_truncate(0o177));
            let socket = UnixListener::bind(path);
            umask(usual);
            let socket = socket?;
            socket.set_nonblocking(true)?;
            // A simulator that an ordinary user runs is that user's alone.
            if Uid::effective().is_root()
                && let Some(group) = Group::from_name(GROUP)?
            {
                chown(path, None, Some(group.gid.as_raw()))?;
                fs::set_permissions(path, Permissions::from_mode(0o660))?;
            }
            Ok(socket)
        };
        let socket = bind()
            .with_context(|| format!("cannot listen on {shown}; run as root, or give --socket"))?;
        Ok(Self {
            socket,
            path: path.to_owned(),
            user_names: HashMap::new(),
        })
    }

    pub fn accept(&mut self) -> io::Result<(UnixStream, Holder)> {
        let (stream, _) = self.socket.accept()?;
        stream.set_nonblocking(true)?;
        let peer = getsockopt(&stream, PeerCredentials)?;
        let uid = peer.uid();
        let pid = peer.pid();
        let user = self.user_names.entry(uid).or_insert_with(|| {
            User::from_uid(uid.into())
                .ok()
                .flatten()
                .map_or(format!("uid {uid}"), |user| user.name)
        });
        let command = crate::linux::processes::command(pid);
        Ok((
            stream,
            Holder {
                uid,
                pid,
                user: user.clone(),
                command,
            },
        ))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.path) {
            warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}
