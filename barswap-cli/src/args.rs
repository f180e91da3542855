//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use barswap_client::{Client, Error};
use barswap_protocol::size::Size;
use barswap_protocol::{Access, Acquire, CardIndex, DEFAULT_SOCKET, DieIndex, LeaseId};
use clap::{ArgGroup, Parser, Subcommand};

use crate::time::{parse_interval, parse_time};
use crate::{export, plan, serve, setup};

/// Use more big-BAR GPUs than the address space can map.
#[derive(Debug, Parser)]
#[command(
    name = "barswap",
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 usage, 75 busy."
)]
pub struct Args {
    /// The daemon's socket
    #[arg(long, global = true, value_name = "PATH", env = "BARSWAP_SOCKET")]
    #[arg(default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Say why a GPU has no BAR, and what would fix it. Writes nothing and needs no daemon
    Doctor(Source),
    /// Make this machine's GPUs work from the next boot on. Shows every change, and asks first
    Setup(setup::Args),
    /// Show the tree of cards, and the path between each two dies. Needs no driver or daemon
    Topo(Topo),
    /// Save the machine as one JSON file, for `--from` and `barswapd --sim`
    Snapshot(Snapshot),
    /// Put a model on the right dies, and print the command that runs it. Needs no daemon
    Plan(Box<plan::args::Plan>),
    /// Serve a model with llama.cpp at one URL, on as many dies as it needs
    Serve(Box<serve::Serve>),
    /// The start of each program that `serve` runs
    #[command(hide = true)]
    Prelude(serve::prelude::Prelude),
    /// Write another program's config from plans
    #[command(subcommand)]
    Export(export::Export),
    /// Shrink 16 simulated dies, and swap them through 3 slots. Needs no daemon, root or GPU
    Demo,
    /// Show the slots, cards and leases
    Status(Status),
    /// Print the daemon's counters and state in Prometheus's text format
    Metrics(Metrics),
    /// Route dies, and keep them routed until `release`
    Reserve(Reserve),
    /// Run a command with dies of its own, for as long as it lasts
    Run(Run),
    /// The half of `run` that becomes the command
    #[command(hide = true)]
    Enter(Enter),
    /// End leases
    Release(Release),
    /// Copy bytes out of a leased die's window
    Read(Read),
    /// Copy bytes into a leased die's window
    Write(Write),
    /// Copy bytes from one die to another, through a page-locked buffer
    Copy(Copy),
    /// Try every die in every slot, and find out which modes CUDA is safe in
    Selftest(Selftest),
    /// The CUDA program that `selftest` runs
    #[command(hide = true)]
    CudaProbe,
    #[command(hide = true)]
    WriteManuals { dir: PathBuf },
}

/// Which machine to look at.
#[derive(Debug, clap::Args)]
pub struct Source {
    /// Instead of this machine, read a snapshot, or what lspci, dmesg, /proc/iomem, lscpu,
    /// nvidia-bug-report or hwloc printed. `-` is standard input
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub from: Vec<PathBuf>,

    /// The config, for the boards that it adds [default: /etc/barswap/config.toml]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Topo {
    #[command(flatten)]
    pub source: Source,

    /// Instead of this machine, show a built-in rig such as k80x8, or a rig file
    #[arg(long, value_name = "RIG", conflicts_with = "from")]
    pub rig: Option<PathBuf>,

    /// Also draw the tree and the address map in this file
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Snapshot {
    #[command(flatten)]
    pub source: Source,

    /// Save it here [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Status {
    /// Keep showing them, with the swap rate, every INTERVAL such as 2 or 500ms. Wakes no die
    #[arg(long, value_name = "INTERVAL", value_parser = parse_interval)]
    #[arg(num_args = 0..=1, default_missing_value = "1s")]
    pub watch: Option<Duration>,
}

#[derive(Debug, clap::Args)]
pub struct Metrics {
    /// Replace this file in one step, for node_exporter's textfile collector [default: standard
    /// output]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub struct Which {
    /// Every die of this card. Repeat it, or give a list such as 0,1
    #[arg(long, value_name = "N", value_delimiter = ',')]
    card: Vec<CardIndex>,

    /// This die. Repeat it, or give a list such as 6,7
    #[arg(long, value_name = "N", value_delimiter = ',')]
    die: Option<Vec<DieIndex>>,

    /// Any COUNT dies, on as few cards as possible
    #[arg(long, value_name = "COUNT")]
    dies: Option<usize>,
}

impl Which {
    pub fn request(&self, client: &mut Client, raw: bool) -> Result<Acquire, Error> {
        let mut acquire = Acquire {
            dies: self.die.clone(),
            count: self.dies,
            access: raw.then_some(Access::Raw),
            ..Acquire::default()
        };
        match self.card[..] {
            [] | [_] => acquire.card = self.card.first().copied(),
            _ => acquire.dies = Some(client.dies_of(&self.card)?),
        }
        Ok(acquire)
    }
}

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("what")
    .args(["card", "die", "dies", "spill", "renew"]).required(true).multiple(true))]
pub struct Reserve {
    #[command(flatten)]
    pub which: Which,

    /// Add a die of the same card to this lease, as a lease that ends with it. --die may name it
    #[arg(long, value_name = "LEASE", conflicts_with_all = ["card", "dies", "raw"])]
    pub spill: Option<LeaseId>,

    /// Give this lease a new time limit, which --for counts from now
    #[arg(long, value_name = "LEASE", requires = "limit")]
    #[arg(conflicts_with_all = ["card", "die", "dies", "spill", "raw", "wait"])]
    pub renew: Option<LeaseId>,

    /// End the lease after this long, such as 90, 10m or 2h
    #[arg(long = "for", value_name = "TIME", value_parser = parse_time)]
    pub limit: Option<Duration>,

    /// If the dies are busy, wait for them: for as long as it takes, or up to TIME
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub wait: Option<Option<Duration>>,

    /// Bind no driver, so that `read` and `write` work
    #[arg(long)]
    pub raw: bool,
}

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("what").args(["card", "die", "dies", "lease"]).required(true))]
pub struct Run {
    #[command(flatten)]
    pub which: Which,

    /// Run inside this lease of your own, which is reserved or has a job running
    #[arg(long, value_name = "LEASE", conflicts_with_all = ["tied", "raw"])]
    pub lease: Option<LeaseId>,

    /// Changes nothing: where dies are paged, every command shares the slots
    #[arg(long)]
    pub share: bool,

    /// End the command if this process is killed, and keep it within this unit's limits [default:
    /// in a Slurm job]
    #[arg(long)]
    pub tied: bool,

    /// Give up if the dies are still busy after this long [default: never]. With this option it
    /// also waits, up to a minute, for barswapd to start
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub wait: Option<Option<Duration>>,

    /// Bind no driver
    #[arg(long)]
    pub raw: bool,

    /// What `status` shows in place of the command
    #[arg(long, hide = true, value_name = "TEXT")]
    pub label: Option<String>,

    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Debug, clap::Args)]
pub struct Enter {
    pub lease: LeaseId,

    #[arg(long)]
    pub tied: bool,

    #[arg(long)]
    pub label: Option<String>,

    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("what").args(["leases", "card", "all", "slurm_job"]).required(true))]
pub struct Release {
    /// The leases' numbers, as `status` shows them
    #[arg(value_name = "LEASE")]
    pub leases: Vec<LeaseId>,

    /// End whatever leases hold dies of this card. Repeat it, or give a list such as 0,1
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub card: Vec<CardIndex>,

    /// End all of your own leases
    #[arg(long)]
    pub all: bool,

    /// Kill their jobs
    #[arg(long)]
    pub force: bool,

    /// For Slurm's epilog: kill and release all that this job took, and wait until it is free
    #[arg(long, value_name = "ID")]
    pub slurm_job: Option<u64>,
}

#[derive(Debug, clap::Args)]
pub struct Selftest {
    /// Also write a pattern to each idle die, to prove which one answers, and put the old bytes
    /// back
    #[arg(long)]
    pub write: bool,

    /// Where to save the report
    #[arg(long, value_name = "FILE", default_value = "barswap-selftest.json")]
    pub report: PathBuf,
}

/// A place in a leased window.
#[derive(Debug, clap::Args)]
pub struct Place {
    pub lease: LeaseId,

    /// Which of the lease's dies, if it has several
    #[arg(long, value_name = "N")]
    pub die: Option<DieIndex>,

    /// From the start of the window, such as 4096, 0x1000 or 4K
    #[arg(long, value_name = "BYTES", default_value = "0")]
    pub offset: Size,
}

#[derive(Debug, clap::Args)]
pub struct Read {
    #[command(flatten)]
    pub place: Place,

    /// How much to read
    #[arg(long, value_name = "BYTES", default_value = "256")]
    pub length: Size,

    /// Save the bytes here. Otherwise a terminal gets a hex dump, and a pipe the bytes themselves
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
pub struct Write {
    #[command(flatten)]
    pub place: Place,

    /// The bytes to write [default: standard input]
    pub file: Option<PathBuf>,

    /// The bytes to write, as hexadecimal digits such as deadbeef
    #[arg(long, value_name = "DIGITS", conflicts_with = "file", value_parser = parse_hex)]
    pub hex: Option<Box<[u8]>>,
}

#[derive(Debug, clap::Args)]
pub struct Copy {
    /// The die to read. One that you have reserved is used under that lease
    pub from: usize,

    /// The die to write, likewise
    pub to: usize,

    /// How much to copy, such as 4096 or 2G
    #[arg(long, value_name = "BYTES")]
    pub length: Size,

    #[arg(long, value_name = "BYTES", default_value = "0")]
    pub from_offset: Size,

    #[arg(long, value_name = "BYTES", default_value = "0")]
    pub to_offset: Size,

    /// If the dies are busy, wait for them: for as long as it takes, or up to TIME
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub wait: Option<Option<Duration>>,
}

fn parse_hex(text: &str) -> Result<Box<[u8]>, String> {
    let digits: String = text.split_whitespace().collect();
    hex::decode(digits.strip_prefix("0x").unwrap_or(&digits))
        .map(Vec::into_boxed_slice)
        .map_err(|error| format!("{error}; give two hexadecimal digits for each byte"))
}
