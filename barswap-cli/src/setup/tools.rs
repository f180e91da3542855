//! The system's programs, as setup uses them.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// `su` leaves the administrator's folders out of PATH.
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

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
