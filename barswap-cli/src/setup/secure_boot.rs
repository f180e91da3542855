//! Under lockdown barswap writes through its module, which loads only if its key is enrolled.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use barswap_core::machine::live::System;

use super::{packages, tools};

/// The paths of which shim, the boot loader that keeps an owner's keys, leaves at least one.
const SIGNS_OF_SHIM: [&str; 2] = [
    "/sys/firmware/efi/mok-variables",
    "/sys/firmware/efi/efivars/MokListRT-605dab50-e046-4300-abb6-3dd810dd8b23",
];
const UBUNTUS_KEY: &str = "/var/lib/shim-signed/mok/MOK.der";
const DKMS_KEY: &str = "/var/lib/dkms/mok.pub";

pub const BLUE_SCREEN: &str = "at the next boot a blue screen waits 10 seconds for a key. Press \
     one, choose Enroll MOK, Continue and Yes, type the password that you gave mokutil, and \
     reboot. It takes a screen and a keyboard. If you miss it, run setup again";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lockdown {
    Off,
    /// The module is loaded, or a key can be enrolled for it.
    WithModule,
    WithoutModule,
}

#[derive(PartialEq, Eq)]
pub enum Key {
    Enrolled,
    /// The key waits for the blue screen.
    Requested,
    /// Its certificate is at this path, or will be once DKMS has built the module.
    Unknown(String),
}

fn is_module_loaded() -> bool {
    Path::new("/sys/module/barswap").exists()
}

impl Lockdown {
    pub fn of_this_machine() -> Self {
        if System::default().lockdown().is_none() {
            Self::Off
        } else if is_module_loaded() || SIGNS_OF_SHIM.iter().any(|path| Path::new(path).exists()) {
            Self::WithModule
        } else {
            Self::WithoutModule
        }
    }
}

/// Returns the state of the key with which DKMS signs.
pub fn key() -> Result<Key> {
    if is_module_loaded() {
        return Ok(Key::Enrolled);
    }
    ensure!(
        tools::exists("mokutil"),
        "under Secure Boot the key of barswap's kernel module must be enrolled. Run `sudo apt-get \
         install mokutil`, and then setup again"
    );
    let more = fs::read_dir("/etc/dkms/framework.conf.d")
        .into_iter()
        .flatten()
        .flatten();
    let mut files: Vec<_> = more.map(|file| file.path()).collect();
    files.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "conf")
    });
    files.sort();
    files.insert(0, "/etc/dkms/framework.conf".into());
    let settings: Vec<_> = files
        .iter()
        .filter_map(|path| fs::read_to_string(path).ok())
        .collect();
    let os_release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let certificate = certificate(&settings.join("\n"), packages::field(&os_release, "ID="));
    // mokutil's exit status has differed from release to release, so its words are read.
    let answer = tools::output(&["mokutil", "--test-key", &certificate]);
    Ok(if answer.contains("enrollment request") {
        Key::Requested
    } else if answer.contains("already") {
        Key::Enrolled
    } else {
        Key::Unknown(certificate)
    })
}

/// Returns the path of the certificate that DKMS signs with. DKMS goes by the distribution, unless
/// its settings name a certificate.
fn certificate(dkms_settings: &str, system: &str) -> String {
    let mut lines = dkms_settings.lines().rev();
    let chosen = lines.find_map(|line| line.trim().strip_prefix("mok_certificate="));
    let usual = if system == "ubuntu" {
        UBUNTUS_KEY
    } else {
        DKMS_KEY
    };
    chosen
        .map_or(usual, |path| path.trim_matches(['"', '\'']))
        .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_certificate_is_the_distributions_unless_dkms_is_told_another() {
        let commented = "# mok_certificate=/root/unused.der\n";
        assert_eq!(certificate(commented, "debian"), DKMS_KEY);
        assert_eq!(certificate(commented, "ubuntu"), UBUNTUS_KEY);
        let twice = "mok_certificate=/a.der\r\n mok_certificate=\"/b.der\"\r\n";
        assert_eq!(certificate(twice, "ubuntu"), "/b.der");
    }
}
