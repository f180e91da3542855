//! The Debian kernels that tests/run unpacks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::host::{cache, missing, stdout_of, tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    V6_1,
    V6_12,
}

impl Kernel {
    fn series(self) -> &'static str {
        match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }

    /// The folder that its packages were unpacked into.
    pub fn tree(self) -> PathBuf {
        cache().join("kernels").join(self.series())
    }

    /// What modules are built against.
    pub fn headers(self) -> PathBuf {
        let headers = self
            .tree()
            .join(format!("usr/src/linux-headers-{}", self.release()));
        if headers.exists() {
            headers
        } else {
            missing(headers.display())
        }
    }

    /// What `uname -r` prints.
    pub fn release(self) -> String {
        let releases = fs::read_dir(self.tree().join("lib/modules"));
        let release = releases.ok().and_then(|mut releases| releases.next()?.ok());
        let release = release.unwrap_or_else(|| missing(format!("Linux {}", self.series())));
        release.file_name().to_string_lossy().into_owned()
    }

    pub(super) fn image(self) -> PathBuf {
        self.tree().join(format!("boot/vmlinuz-{}", self.release()))
    }

    /// Returns the files of one of the kernel's modules and of all that it needs. One that is
    /// built in has none.
    pub(super) fn module_files(self, name: &str) -> Vec<PathBuf> {
        let steps = stdout_of(
            Command::new(tool("modprobe"))
                .args([
                    "--config=/dev/null",
                    "--show-depends",
                    "--set-version",
                    &self.release(),
                ])
                .args([Path::new("--dirname"), &self.tree(), Path::new(name)]),
        );
        let files = steps
            .lines()
            .filter_map(|step| step.strip_prefix("insmod "));
        files.map(|file| PathBuf::from(file.trim_end())).collect()
    }
}
