//! The steps from what a machine has to what is wanted: listing them, showing them, making them.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fmt, fs};

use anyhow::{Result, ensure};
use barswap_core::config::{ATTEMPT_FILE, DEFAULT_CONFIG};
use barswap_core::text::printable;
use nix::unistd::Group;
use serde::Serialize;
use similar::TextDiff;

use super::choice::Choice;
use super::containers::DOCKER;
use super::files::{GRUB, MODPROBE};
use super::record::{Edit, Record};
use super::tools;

const GROUP: &str = "barswap";
const MODULE: &str = concat!("barswap/", env!("CARGO_PKG_VERSION"));

#[derive(Serialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    /// `None` stands for no file.
    File {
        path: String,
        before: Option<String>,
        after: Option<String>,
    },
    /// In each of these, `add` is false to take it back.
    Module {
        kernel: String,
        add: bool,
    },
    Group {
        add: bool,
    },
    Member {
        user: String,
        add: bool,
    },
    /// One that makes the files take effect.
    Command {
        command: Vec<String>,
    },
    /// Lets barswapd start after a boot in which it did not finish.
    TryAgain,
}

pub fn to_set_up(
    files: impl Iterator<Item = (&'static str, Option<String>)>,
    choice: &Choice,
    record: &Record,
) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    if choice.needs_module() && !tools::succeeds(&["modinfo", "barswap"]) {
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned();
        ensure!(
            tools::exists("dkms") && Path::new(&format!("/lib/modules/{kernel}/build")).exists(),
            "a driver needs barswap's kernel module, which cannot be built yet. Run `sudo apt-get \
             install dkms linux-headers-{kernel}`, and then setup again"
        );
        changes.push(Change::Module { kernel, add: true });
    }
    for (path, wanted) in files {
        let before = tools::read(path)?;
        let unchanged = record.without_setup(path, before.clone())?;
        // One of setup's own files that the user has edited is theirs now.
        let is_theirs =
            ![DEFAULT_CONFIG, DOCKER].contains(&path) && before.is_some() && unchanged == before;
        let after = wanted.filter(|_| !is_theirs).or(unchanged);
        if after != before {
            changes.push(Change::File { path: path.to_owned(), before, after });
        }
    }
    let members = Group::from_name(GROUP)?.map(|group| group.mem);
    changes.extend(members.is_none().then_some(Change::Group { add: true }));
    let user = env::var("SUDO_USER").ok().filter(|user| user != "root");
    if let Some(user) = user.filter(|user| !members.unwrap_or_default().contains(user)) {
        changes.push(Change::Member { user, add: true });
    }
    changes.extend(Path::new(ATTEMPT_FILE).exists().then_some(Change::TryAgain));
    Ok(with_commands(changes, record))
}

pub fn to_undo(record: &Record) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for path in record.files.keys() {
        let before = tools::read(path)?;
        let after = record.without_setup(path, before.clone())?;
        if after != before {
            changes.push(Change::File { path: path.clone(), before, after });
        }
    }
    if let Some(group) = Group::from_name(GROUP)? {
        let members = record.members.iter().filter(|user| group.mem.contains(user));
        changes.extend(members.map(|user| Change::Member { user: user.clone(), add: false }));
        changes.extend(record.made_group.then_some(Change::Group { add: false }));
    }
    let kernels =
        record.kernels.iter().filter(|kernel| Path::new("/lib/modules").join(kernel).exists());
    changes.extend(kernels.map(|kernel| Change::Module { kernel: kernel.clone(), add: false }));
    Ok(with_commands(changes, record))
}

/// With those that an earlier run did not get to.
fn with_commands(mut changes: Vec<Change>, record: &Record) -> Vec<Change> {
    let mut commands = record.pending.clone();
    commands.extend(changes.iter().filter_map(Change::sequel));
    changes.extend(commands.into_iter().map(|command| Change::Command { command }));
    changes
}

pub fn make(changes: &[Change], record: &mut Record) -> Result<()> {
    for change in changes {
        record.pending.extend(change.sequel());
        change.note(record)?;
        record.save()?;
        match change {
            Change::File { path, after, .. } => tools::write(path, after.as_deref())?,
            Change::TryAgain => tools::write(ATTEMPT_FILE, None)?,
            _ => tools::run(&change.command())?,
        }
        match change {
            Change::Command { command } => _ = record.pending.remove(command),
            Change::Module { kernel, add: false } => _ = record.kernels.remove(kernel),
            _ => {}
        }
    }
    // One that is not empty is still in use.
    record.folders.reverse();
    record.folders.retain(|folder| fs::remove_dir(folder).is_err());
    record.folders.reverse();
    record.save()
}

impl Change {
    fn note(&self, record: &mut Record) -> Result<()> {
        match self {
            Self::File { path, before, after } => {
                let before = record.without_setup(path, before.clone())?;
                record.files.insert(path.clone(), Edit { before, after: after.clone() });
                let folders = Path::new(path).ancestors().skip(1).take_while(|it| !it.exists());
                record
                    .folders
                    .extend(BTreeSet::from_iter(folders.map(|it| it.display().to_string())));
            }
            Self::Module { kernel, add: true } => _ = record.kernels.insert(kernel.clone()),
            Self::Group { add: true } => record.made_group = true,
            Self::Member { user, add: true } => _ = record.members.insert(user.clone()),
            _ => {}
        }
        Ok(())
    }

    /// The command that must follow it.
    fn sequel(&self) -> Option<Vec<String>> {
        let Self::File { path, .. } = self else { return None };
        let command = match path.as_str() {
            GRUB => &["update-grub"][..],
            // The initramfs has copies of these.
            DEFAULT_CONFIG | MODPROBE => &["update-initramfs", "-u", "-k", "all"],
            _ => return None,
        };
        tools::exists(command[0]).then(|| command.iter().map(ToString::to_string).collect())
    }

    /// Empty for a change that setup makes itself.
    fn command(&self) -> Vec<&str> {
        match self {
            Self::Module { kernel, add } => {
                vec!["dkms", if *add { "install" } else { "uninstall" }, MODULE, "-k", kernel]
            }
            Self::Group { add: true } => vec!["groupadd", "--system", GROUP],
            Self::Group { add: false } => vec!["groupdel", GROUP],
            Self::Member { user, add } => {
                vec!["gpasswd", if *add { "--add" } else { "--delete" }, user, GROUP]
            }
            Self::Command { command } => command.iter().map(String::as_str).collect(),
            Self::File { .. } | Self::TryAgain => Vec::new(),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let purpose = match self {
            Self::File { path, after: None, .. } => return write!(f, "Delete {path}."),
            Self::File { path, before, after: Some(after) } => {
                write!(f, "{} {path}:", if before.is_some() { "Change" } else { "Write" })?;
                let diff = TextDiff::from_lines(before.as_deref().unwrap_or_default(), after);
                let mut lines =
                    diff.iter_all_changes().filter(|line| line.tag() != similar::ChangeTag::Equal);
                return lines.try_for_each(|line| {
                    write!(f, "\n     {} {}", line.tag(), printable(line.value().trim_end()))
                });
            }
            Self::TryAgain => {
                return write!(f, "Delete {ATTEMPT_FILE}, so that barswapd tries again.");
            }
            Self::Module { add: true, .. } => ", for the kernel module",
            Self::Member { add: true, .. } => ", so that you may take leases",
            _ => "",
        };
        write!(f, "Run `{}`{purpose}.", printable(&self.command().join(" ")))
    }
}
