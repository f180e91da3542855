//! Reading and replacing files, so that an interruption leaves the old text or the new.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::tools;

/// The first line of each file of setup's own.
pub const HEADING: &str = "# Written by `barswap setup`, whose --undo removes it.\n";
pub const PUBLIC: u32 = 0o644;
pub const PRIVATE: u32 = 0o600;

/// Returns a file's text, or `None` if there is no such file.
pub fn read(path: &str) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        text => text
            .map(Some)
            .with_context(|| format!("cannot read {path}")),
    }
}

pub fn delete(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    // A read-only folder would refuse even to delete what is not there.
    if path.symlink_metadata().is_ok() {
        fs::remove_file(path).with_context(|| format!("cannot delete {}", path.display()))?;
    }
    Ok(())
}

/// Replaces a file in one step. A link to it stays, and so does who may read it. A new file gets
/// `mode`.
pub fn write(path: &str, text: &str, mode: u32) -> Result<()> {
    // Signals are held back until the draft is gone, so that an interruption leaves none behind.
    let unblocked = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let written = replace(&target(path), text, mode);
    let tidied = delete_draft(path);
    unblocked.thread_set_mask()?;
    written
        .with_context(|| format!("cannot change {path}"))
        .and(tidied)
}

/// Deletes the draft of a file, which SIGKILL or a power cut may have left.
pub fn delete_draft(path: &str) -> Result<()> {
    delete(draft_of(&target(path)))
}

fn replace(path: &Path, text: &str, mode: u32) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let draft = draft_of(path);
    fs::create_dir_all(folder)?;
    delete(&draft)?;
    let mut file = if path.exists() {
        // The draft starts as a copy, so that it has the owner, group, mode, access lists and
        // security label.
        tools::run(
            &[
                "cp",
                "-a",
                &path.to_string_lossy(),
                &draft.to_string_lossy(),
            ],
            Stdio::null(),
        )?;
        File::create(&draft)?
    } else {
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&draft)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file
    };
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(&draft, path)?;
    Ok(File::open(folder)?.sync_all()?)
}

fn target(path: &str) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.into())
}

/// Returns the path of a file's draft. It is always the same, so that the next run finds it.
fn draft_of(path: &Path) -> PathBuf {
    path.with_file_name(format!(
        ".{}.barswap-draft",
        path.file_name().unwrap_or_default().display()
    ))
}
