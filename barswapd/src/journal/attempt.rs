//! Keeping a boot that hangs from repeating.
//!
//! The file holds the id of the boot in which a start began. Unlike the journal it must outlast a
//! hang, so it is synced to the disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use barswap_core::config::ATTEMPT_FILE;
use barswap_core::machine::live::System;
use log::warn;

const VERSION: u32 = 1;
const OFF: &str = "barswap=off";

pub fn is_switched_off() -> bool {
    System::default().was_booted_with(OFF)
}

/// Fails if the hardware must not be written to in this boot.
pub fn begin() -> Result<()> {
    ensure!(
        !is_switched_off(),
        "{OFF} is on the kernel's command line, so barswap writes nothing; boot without it"
    );
    let own = format!("{VERSION} {}\n", System::default().boot_id()?);
    ensure!(
        !fs::read(ATTEMPT_FILE).is_ok_and(|earlier| earlier != own.as_bytes()),
        "barswapd did not finish starting in an earlier boot, and may have hung the machine, so it \
         writes nothing. `journalctl -b -1 -u barswapd` may say why. To try again, run `sudo \
         barswap setup` or delete {ATTEMPT_FILE}, and reboot"
    );
    let write = || {
        fs::create_dir_all(folder())?;
        let mut file = File::create(ATTEMPT_FILE)?;
        file.write_all(own.as_bytes())?;
        file.sync_all()?;
        File::open(folder())?.sync_all()
    };
    // A machine with no disk to write to must still start.
    write().unwrap_or_else(|error: io::Error| {
        warn!("a start that hangs would be repeated: cannot write {ATTEMPT_FILE}: {error}");
    });
    Ok(())
}

pub fn finish() -> Result<()> {
    match fs::remove_file(ATTEMPT_FILE).and_then(|()| File::open(folder())?.sync_all()) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ReadOnlyFilesystem) =>
        {
            Ok(())
        }
        removed => removed.with_context(|| format!("cannot remove {ATTEMPT_FILE}")),
    }
}

fn folder() -> &'static Path {
    Path::new(ATTEMPT_FILE).parent().expect("it is in a folder")
}
