//! What each child of `serve` does before it becomes its program.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use landlock::{
    AccessFs, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, make_bitflags, path_beneath_rules,
};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::getppid;

const OPENING: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | WriteFile});
const HARMLESS_DEVICES: [&str; 9] =
    ["null", "zero", "full", "random", "urandom", "tty", "pts", "shm", "infiniband"];

#[derive(Debug, clap::Args)]
pub struct Prelude {
    parent: i32,

    #[arg(long)]
    no_dies: bool,

    #[arg(long)]
    listen_on_stdin: bool,

    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Returns only if it fails.
pub fn run(Prelude { parent, no_dies, listen_on_stdin, command }: &Prelude) -> Result<()> {
    // So that no card stays taken after `serve` is killed.
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    ensure!(getppid().as_raw() == *parent, "serve has gone");
    SigSet::all().thread_unblock()?;
    // `serve` has checked for Landlock where it matters.
    if *no_dies && let Ok(ruleset) = ruleset() {
        deny_devices(ruleset)?;
    }
    if *listen_on_stdin {
        super::seccomp::listen_on_stdin()?;
    }
    let (program, arguments) = command.split_first().context("there is no command")?;
    let path = if program == "barswap" { "/proc/self/exe".as_ref() } else { program.as_os_str() };
    let error = Command::new(path).arg0(program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

pub fn check_that_dies_can_be_denied() -> Result<()> {
    ruleset().map(drop).context(
        "serve needs Landlock to keep llama-server off parked dies; boot Linux 5.13 or later with \
         `landlock` in its lsm= list, or turn shared mode off",
    )
}

fn ruleset() -> Result<RulesetCreated> {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    Ok(ruleset.handle_access(OPENING)?.create()?)
}

/// A CUDA build opens every GPU node that it may, whatever it is told to use. The nodes of its
/// user's shared jobs are among them, and a parked die's address leads to another die.
fn deny_devices(ruleset: RulesetCreated) -> Result<()> {
    let mut allowed = HARMLESS_DEVICES.map(|name| PathBuf::from("/dev").join(name)).to_vec();
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        if entry.file_name() != "dev" && !entry.file_type()?.is_symlink() {
            allowed.push(entry.path());
        }
    }
    ruleset.add_rules(path_beneath_rules(allowed, OPENING))?.restrict_self()?;
    Ok(())
}
