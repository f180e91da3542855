//! The system's own programs, such as modprobe.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Returns a command that is looked for in the system's folders alone.
pub fn system_tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .stdin(Stdio::null());
    command
}

pub fn load_module(name: &str, option: Option<&str>) -> Result<()> {
    let output = system_tool("modprobe")
        .arg(name)
        .args(option)
        .output()
        .context("cannot run modprobe")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "cannot load the {name} module: {}",
        complaint.trim()
    );
    Ok(())
}
