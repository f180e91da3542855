//! The steps from what a machine has to what is wanted: listing them, showing them, making them.

use std::path::Path;
use std::process::Stdio;
use std::{env, fmt, fs};

use anyhow::{Result, ensure};
use barswap_core::config::{ATTEMPT_FILE, DEFAULT_CONFIG};
use barswap_core::trial::{Memory, RANGES_FILE};
use barswap_protocol::DeadRange;
use barswap_protocol::text::printable;
use nix::unistd::Group;
use serde::Serialize;
use similar::TextDiff;

use super::boot;
use super::choice::Choice;
use super::cmdline::{CMDLINE, GRUB};
use super::containers::{DOCKER, RUNTIME};
use super::files::MODPROBE;
use super::record::Record;
use super::{disk, reasons, tools};

const GROUP: &str = "barswap";
const MODULE: &str = concat!("barswap/", env!("CARGO_PKG_VERSION"));

#[derive(Serialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    /// Writes or deletes a file. `None` stands for no file.
    File {
        path: String,
        before: Option<String>,
        after: Option<String>,
        /// Why each new setting is needed, and what it risks.
        reasons: Vec<String>,
    },
    /// Installs the kernel module. Here and in the next two, `add` is false to undo the change.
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
    /// Runs a command that makes the files take effect.
    Command {
        command: Vec<String>,
    },
    /// Lets barswapd start after a boot in which it did not finish.
    TryAgain,
    /// Lets barswapd try these dead ranges again, and move the dies that have never started.
    Forget {
        dead: Vec<String>,
    },
    /// Asks for the key that signs the module to be enrolled at the next boot.
    Key {
        certificate: String,
    },
}

pub fn to_set_up(
    files: Vec<(&str, Option<String>)>,
    choice: &Choice,
    record: &Record,
) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    ensure!(
        choice.layout.page_table().is_none() || tools::succeeds(&["modinfo", "barswap_paging"]),
        "the paging module has not been built for this kernel. Install dkms and the kernel's \
         headers, run `sudo dpkg-reconfigure barswap`, and then setup again"
    );
    if choice.needs_module() && !tools::succeeds(&["modinfo", "barswap"]) {
        let kernel = boot::kernel_release()?;
        ensure!(
            tools::exists("dkms") && Path::new(&format!("/lib/modules/{kernel}/build")).exists(),
            "this machine needs barswap's kernel module, which cannot be built yet. Run `sudo \
             apt-get install dkms linux-headers-{kernel}`, and then setup again"
        );
        changes.push(Change::Module { kernel, add: true });
    }
    for (path, wanted) in files {
        let before = disk::read(path)?;
        let unchanged = record.without_setup(path, before.clone())?;
        // Once the user has edited one of setup's own files, it is theirs and is left alone.
        let is_shared = [DEFAULT_CONFIG, DOCKER, CMDLINE].contains(&path);
        let is_theirs = !is_shared && before.is_some() && unchanged == before;
        let after = if is_theirs {
            unchanged
        } else {
            wanted.or(unchanged)
        };
        if after != before {
            let [old, new] = [&before, &after].map(|text| text.as_deref().unwrap_or_default());
            let reasons = reasons::of(path, old, new)?;
            changes.push(Change::File {
                path: path.to_owned(),
                before,
                after,
                reasons,
            });
        }
    }
    let members = Group::from_name(GROUP)?.map(|group| group.mem);
    if members.is_none() {
        changes.push(Change::Group { add: true });
    }
    let user = env::var("SUDO_USER").ok().filter(|user| user != "root");
    if let Some(user) = user.filter(|user| !members.unwrap_or_default().contains(user)) {
        changes.push(Change::Member { user, add: true });
    }
    Ok(with_commands(changes, record))
}

/// Returns the changes that let barswapd try again. A record of a bad range is deleted only on
/// request, since trying that range may hang the machine.
pub fn to_try_again(forget_ranges: bool) -> Vec<Change> {
    let names_a_range = |attempt: &[u8]| {
        let second_line = attempt
            .split(|&byte| byte == b'\n')
            .nth(1)
            .unwrap_or_default();
        serde_json::from_slice::<DeadRange>(second_line).is_ok()
    };
    let mut changes = Vec::new();
    if fs::read(ATTEMPT_FILE).is_ok_and(|attempt| forget_ranges || !names_a_range(&attempt)) {
        changes.push(Change::TryAgain);
    }
    if forget_ranges && Path::new(RANGES_FILE).exists() {
        let memory = Memory::load(RANGES_FILE.as_ref()).unwrap_or_default();
        let dead = memory.dead.iter().map(ToString::to_string).collect();
        changes.push(Change::Forget { dead });
    }
    changes
}

pub fn to_undo(record: &Record) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for path in record.files.keys() {
        let before = disk::read(path)?;
        let after = record.without_setup(path, before.clone())?;
        if after != before {
            changes.push(Change::File {
                path: path.clone(),
                before,
                after,
                reasons: Vec::new(),
            });
        }
    }
    if let Some(group) = Group::from_name(GROUP)? {
        let members = record
            .members
            .iter()
            .filter(|user| group.mem.contains(user));
        changes.extend(members.map(|user| Change::Member {
            user: user.clone(),
            add: false,
        }));
        if record.made_group {
            changes.push(Change::Group { add: false });
        }
    }
    // DKMS fails to uninstall what a failed build never installed, or an earlier undo has removed.
    let has_module = |kernel: &&String| tools::succeeds(&["modinfo", "-k", kernel, "barswap"]);
    let kernels = record.kernels.iter().filter(has_module);
    changes.extend(kernels.map(|kernel| Change::Module {
        kernel: kernel.clone(),
        add: false,
    }));
    Ok(with_commands(changes, record))
}

/// Appends the commands that must follow the changes, and those that an earlier run left undone.
fn with_commands(mut changes: Vec<Change>, record: &Record) -> Vec<Change> {
    let mut commands = record.pending.clone();
    commands.extend(changes.iter().filter_map(Change::follow_up));
    changes.extend(
        commands
            .into_iter()
            .map(|command| Change::Command { command }),
    );
    changes
}

pub fn make(changes: &[Change], record: &mut Record) -> Result<()> {
    for change in changes {
        record.pending.extend(change.follow_up());
        match change {
            Change::File {
                path,
                before,
                after,
                ..
            } => record.change_file(path, before, after)?,
            Change::TryAgain => disk::delete(ATTEMPT_FILE)?,
            Change::Forget { .. } => disk::delete(RANGES_FILE)?,
            Change::Key { .. } => tools::run(&change.command(), Stdio::inherit())?,
            _ => {
                change.note(record);
                record.save()?;
                tools::run(&change.command(), Stdio::null())?;
            }
        }
        if let Change::Command { command } = change {
            record.pending.remove(command);
        }
    }
    record.remove_empty_folders();
    record.save()
}

impl Change {
    fn note(&self, record: &mut Record) {
        match self {
            Self::Module { kernel, add: true } => _ = record.kernels.insert(kernel.clone()),
            Self::Group { add: true } => record.made_group = true,
            Self::Member { user, add: true } => _ = record.members.insert(user.clone()),
            _ => {}
        }
    }

    /// Returns the command that makes this change take effect.
    fn follow_up(&self) -> Option<Vec<String>> {
        let Self::File { path, .. } = self else {
            return None;
        };
        match path.as_str() {
            GRUB => boot::update_grub(),
            CMDLINE => boot::refresh_entries(),
            // The initramfs has copies of these files.
            DEFAULT_CONFIG | MODPROBE => boot::update_initramfs(),
            _ => None,
        }
    }

    /// Returns the command that makes this change, or nothing if setup makes it by itself.
    fn command(&self) -> Vec<&str> {
        match self {
            Self::Module { kernel, add } => {
                vec![
                    "dkms",
                    if *add { "install" } else { "uninstall" },
                    MODULE,
                    "-k",
                    kernel,
                ]
            }
            Self::Group { add: true } => vec!["groupadd", "--system", GROUP],
            Self::Group { add: false } => vec!["groupdel", GROUP],
            Self::Member { user, add } => {
                vec![
                    "gpasswd",
                    if *add { "--add" } else { "--delete" },
                    user,
                    GROUP,
                ]
            }
            Self::Command { command } => command.iter().map(String::as_str).collect(),
            Self::Key { certificate } => vec!["mokutil", "--import", certificate],
            Self::File { .. } | Self::TryAgain | Self::Forget { .. } => Vec::new(),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let purpose = match self {
            Self::File {
                path, after: None, ..
            } => return write!(f, "Delete {path}."),
            // Docker's file gets no diff, since its other lines may hold passwords, and apt keeps a
            // log of what is printed.
            Self::File {
                path,
                after: Some(after),
                ..
            } if path == DOCKER => {
                return if after.contains(RUNTIME) {
                    write!(
                        f,
                        "Add {RUNTIME} to the runtimes in {path}, as \"barswap\"."
                    )
                } else {
                    write!(f, "Take \"barswap\" out of the runtimes in {path}.")
                };
            }
            Self::File {
                path,
                before,
                after: Some(after),
                reasons,
            } => {
                write!(
                    f,
                    "{} {path}:",
                    if before.is_some() { "Change" } else { "Write" }
                )?;
                let diff = TextDiff::from_lines(before.as_deref().unwrap_or_default(), after);
                for line in diff.iter_all_changes() {
                    if line.tag() != similar::ChangeTag::Equal {
                        write!(
                            f,
                            "\n     {} {}",
                            line.tag(),
                            printable(line.value().trim_end())
                        )?;
                    }
                }
                return reasons
                    .iter()
                    .try_for_each(|reason| write!(f, "\n   {reason}"));
            }
            Self::TryAgain => {
                return write!(f, "Delete {ATTEMPT_FILE}, so that barswapd tries again.");
            }
            Self::Forget { dead } => {
                write!(
                    f,
                    "Delete {RANGES_FILE}, so that barswapd tries every range again."
                )?;
                for range in dead {
                    write!(f, "\n     {range}")?;
                }
                return write!(
                    f,
                    "\n   Risk: a range that hung the machine may do so once more. Name it in the \
                     config's `avoid` to prevent that."
                );
            }
            Self::Key { .. } => {
                ", so that Secure Boot lets the kernel module load. It asks you to choose a \
                 password. Risk: the kernel will load whatever DKMS or root signs with this key"
            }
            Self::Module { add: true, .. } => ", for the kernel module",
            Self::Member { add: true, .. } => ", so that you may take leases",
            _ => "",
        };
        write!(
            f,
            "Run `{}`{purpose}.",
            printable(&self.command().join(" "))
        )
    }
}
