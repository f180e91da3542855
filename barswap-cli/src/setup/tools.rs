//! The system's programs, as setup uses them.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::packages::Driver;

/// Where programs are looked for. `su` leaves the administrator's folders out of PATH.
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

pub fn exists(program: &str) -> bool {
    which::which_in(program, Some(PATH), "/").is_ok()
}

fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env("PATH", PATH)
        .stdin(Stdio::null());
    command
}

/// Runs a command. What it prints goes to standard error, since standard output may be JSON.
pub fn run(words: &[&str], input: Stdio) -> Result<()> {
    let line = words.join(" ");
    let status = command(words)
        .stdin(input)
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
    command(words)
        .output()
        .is_ok_and(|output| output.status.success())
}

/// Returns what a command prints, in English, whether or not it succeeds.
pub fn output(words: &[&str]) -> String {
    let output = command(words)
        .env("LC_ALL", "C")
        .output()
        .map(|output| output.stdout);
    String::from_utf8_lossy(&output.unwrap_or_default())
        .trim()
        .to_owned()
}

/// Returns the module that `modprobe nvidia` would load.
pub fn nvidia_driver() -> Option<Driver> {
    // Debian renames the module's file, so each of its names is tried.
    let names = [
        "nvidia",
        "nvidia-current",
        "nvidia-tesla-470",
        "nvidia-tesla",
        "nvidia-current-open",
    ];
    let name = names
        .into_iter()
        .find(|name| succeeds(&["modinfo", name]))?;
    let field = |field| output(&["modinfo", "--field", field, name]);
    Some(Driver {
        version: field("version"),
        is_open: field("license").contains("MIT"),
    })
}
