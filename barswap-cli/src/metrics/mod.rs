//! `barswap metrics`: one `Status` call, for Prometheus.

mod text;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use barswap_client::Client;
use barswap_protocol::Status;

use crate::args::Metrics;
use crate::output::{Output, named_file};
use crate::status::UNANSWERED;

/// Half of Prometheus's default scrape timeout.
const PATIENCE: Duration = Duration::from_secs(5);

/// Writes the metrics. With no daemon it still writes, so that the last good figures are not left
/// standing.
pub fn run(socket: &Path, args: &Metrics, output: Output) -> Result<()> {
    ensure!(
        !output.json,
        "metrics have no JSON form; use `barswap status --json`"
    );
    let status = ask(socket);
    let text = text::render(status.as_ref().ok());
    match named_file(args.output.as_deref()) {
        Some(path) => {
            replace(path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        None => io::stdout().write_all(text.as_bytes())?,
    }
    status.map(drop)
}

fn ask(socket: &Path) -> Result<Status> {
    let socket = socket.to_owned();
    let (sender, answer) = mpsc::channel();
    thread::spawn(move || {
        sender
            .send(Client::connect(&socket).and_then(|mut c| c.status()))
            .ok()
    });
    Ok(answer
        .recv_timeout(PATIENCE)
        .map_err(|_| anyhow!(UNANSWERED))??)
}

fn replace(path: &Path, text: &str) -> Result<()> {
    // A rename would put a file in the place of /dev/null or /dev/stdout.
    let is_special = fs::symlink_metadata(path).is_ok_and(|found| !found.is_file());
    ensure!(
        !is_special,
        "it is not a plain file. Name one, or leave out --output"
    );
    // The collector reads *.prom only, so it never sees the temporary file.
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))
        .map_err(|error| anyhow!("{}. Name a folder that you can write in", error.kind()))?;
    file.write_all(text.as_bytes())?;
    // The collector runs as another user, so the file must be open to all.
    file.as_file()
        .set_permissions(Permissions::from_mode(0o644))?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}
