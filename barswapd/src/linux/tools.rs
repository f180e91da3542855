//! The system's own programs, such as modprobe.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

const BUSY_LIMIT: Duration = Duration::from_secs(3);
const BUSY_POLL: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("cannot load the {name} module: {complaint}")]
pub struct NotLoaded {
    name: String,
    complaint: String,
}

/// Returns a command that is looked for in the system's folders alone.
pub fn system_tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .stdin(Stdio::null());
    command
}

/// Loads a module. The kernel calls it busy while another's load of it fails, or while it is
/// unloaded, so that is waited out.
pub fn load_module(name: &str, option: Option<&str>) -> Result<()> {
    let began = Instant::now();
    loop {
        let output = system_tool("modprobe")
            .arg(name)
            .args(option)
            .output()
            .context("cannot run modprobe")?;
        if output.status.success() {
            return Ok(());
        }
        let complaint = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        if !complaint.contains("resource busy") || began.elapsed() > BUSY_LIMIT {
            bail!(NotLoaded {
                name: name.to_owned(),
                complaint
            });
        }
        std::thread::sleep(BUSY_POLL);
    }
}
