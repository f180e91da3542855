//! The system's files and programs, as setup uses them.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// `su` leaves the administrator's folders out of PATH.
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// `None` if there is no such file.
pub fn read(path: &str) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("cannot read {path}")),
    }
}

/// Replaces a file in one step, or with `None` deletes it. A link to it and its mode stay.
pub fn write(path: &str, text: Option<&str>) -> Result<()> {
    let write = || -> io::Result<()> {
        let Some(text) = text else {
            return if Path::new(path).exists() { fs::remove_file(path) } else { Ok(()) };
        };
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let folder = path.parent().unwrap_or(&path);
        fs::create_dir_all(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        let mode = fs::metadata(&path).map_or(Permissions::from_mode(0o644), |it| it.permissions());
        draft.as_file().set_permissions(mode)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(&path).map(drop)?)
    };
    write().with_context(|| format!("cannot change {path}"))
}

pub fn exists(program: &str) -> bool {
    which::which_in(program, Some(PATH), "/").is_ok()
}

fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env("PATH", PATH).stdin(Stdio::null());
    command
}

/// What it prints goes to standard error, since standard output may be JSON.
pub fn run(words: &[&str]) -> Result<()> {
    let line = words.join(" ");
    let status = command(words)
        .stdout(io::stderr())
        .status()
        .with_context(|| format!("cannot run `{line}`"))?;
    ensure!(
        status.success(),
        "`{line}` failed. Mend that and run setup again, or take it all back with --undo"
    );
    Ok(())
}

pub fn succeeds(words: &[&str]) -> bool {
    command(words).output().is_ok_and(|output| output.status.success())
}

/// That of the module which `modprobe nvidia` would load, such as "470.256.02", or "" if it has none.
pub fn nvidia_version() -> Option<String> {
    // Debian renames the files.
    ["nvidia", "nvidia-current", "nvidia-tesla-470", "nvidia-tesla"].into_iter().find_map(|name| {
        let output = command(&["modinfo", "--field=version", name]).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    })
}
