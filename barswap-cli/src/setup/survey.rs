//! What setup reads of this machine.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use barswap_client::Client;
use barswap_core::config::{Config, DEFAULT_CONFIG};
use barswap_core::machine::live::System;
use barswap_core::machine::snapshot;
use barswap_protocol::PciId;

use super::choice::{Choice, Rig};
use super::secure_boot::Lockdown;
use super::{boot, disk, packages, tools};

pub struct Survey {
    pub rig: Rig,
    pub config_text: String,
    pub notes: Vec<String>,
}

impl Survey {
    pub fn take(socket: &Path) -> Result<Self> {
        // Loading the config first gives errors that name the line.
        let boards = Config::load(None)?.board_table();
        let config_text = disk::read(DEFAULT_CONFIG)?.unwrap_or_default();
        let system = System::default();
        let mut report = system.report(&boards)?;
        // What a running daemon has moved or shrunk would look as if it needed nothing.
        if let Ok(mut client) = Client::connect(socket) {
            ensure!(
                !client.status()?.simulated,
                "{} is a simulator's socket; leave it out",
                socket.display()
            );
            report.machine = snapshot::parse(&client.describe()?.snapshot)?
                .machine
                .untouched();
        }
        let notes = Vec::from_iter(report.machine.assume_bar_sizes(&boards));
        let rig = Rig {
            report,
            lockdown: Lockdown::of_this_machine(),
        };
        Ok(Self {
            rig,
            config_text,
            notes,
        })
    }
}

/// Names the package that gives the cards their driver, unless one that suits them is installed.
pub fn driver_advice(choice: &Choice) -> Option<String> {
    let mut ids: Vec<_> = choice.boards_of_nvidia().collect();
    if ids.is_empty() {
        return None;
    }
    ids.retain(|id| id.vendor == PciId::NVIDIA);
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let kernel = boot::kernel_release().unwrap_or_default();
    packages::advice(&ids, &os_release, &kernel, tools::nvidia_driver())
}

pub fn check_installed() -> Result<()> {
    let folders = ["/usr/lib", "/lib", "/etc"].map(|top| Path::new(top).join("udev/rules.d"));
    let is_installed = folders
        .iter()
        .any(|folder| folder.join("70-barswap.rules").exists());
    ensure!(
        is_installed,
        "nothing would start barswap at boot; install its package first, as the manual says"
    );
    Ok(())
}
