//! The command line of `serve`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::front::parse_origin;
use super::net;
use crate::plan::absolute;
use crate::plan::args::{Options, Target};
use crate::time::parse_time;

#[derive(Debug, clap::Args)]
#[command(args_override_self = true)]
pub struct Serve {
    /// A GGUF file, an Ollama model's name, or a .toml list of [[model]] tables
    #[arg(required_unless_present = "worker", conflicts_with = "worker")]
    pub model: Option<PathBuf>,

    /// The address to answer at [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "worker")]
    pub host: Option<String>,

    /// The port to answer at; 0 is any free one. A list's models count up from it, and the first
    /// port answers for them all [default: 8080]
    #[arg(long, conflicts_with = "worker")]
    pub port: Option<u16>,

    /// Answer only clients that send one of this file's keys, of which each line has one
    #[arg(long, value_name = "FILE", conflicts_with = "worker")]
    pub api_key_file: Option<PathBuf>,

    /// Also answer this origin's web pages, and to its name, as in https://chat.example.org. `*`
    /// allows all
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin)]
    #[arg(conflicts_with = "worker")]
    pub allow_origin: Vec<String>,

    /// Restart an engine that shows no sign of life for this long, or whose work stands still for
    /// 20 times as long [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_hang_limit, conflicts_with = "worker")]
    pub hung_after: Option<Duration>,

    /// Also use the dies that a worker lends at this HOST:PORT or Unix socket. Repeat it, or give a
    /// list
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_remote)]
    #[arg(conflicts_with = "worker")]
    pub remote: Vec<String>,

    /// Lend the dies of --card, --die or --dies to another host's `serve`
    #[arg(long)]
    pub worker: bool,

    /// Lend any COUNT dies
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["model", "card", "die"])]
    pub dies: Option<usize>,

    /// Where a worker's first card listens: HOST:PORT or a Unix socket's path. The others take the
    /// next ports, or add .1 and so on. Beyond loopback anyone may connect [default:
    /// 127.0.0.1:50052]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_listen, conflicts_with = "model")]
    pub listen: Option<String>,

    /// Show all that the engines print
    #[arg(long, short)]
    pub verbose: bool,

    #[command(flatten)]
    pub options: Options,

    #[command(flatten)]
    pub target: Target,
}

fn parse_hang_limit(text: &str) -> Result<Duration> {
    let allowed = Duration::from_millis(100)..=Duration::from_hours(24);
    let time = parse_time(text).ok().filter(|time| allowed.contains(time));
    time.context("give a time from 100ms to 24h, such as 2min")
}

fn parse_listen(text: &str) -> Result<String> {
    if !net::is_path(text) {
        return Ok(text.to_owned());
    }
    let path = absolute(text)?;
    ensure!(
        !path.contains(','),
        "a comma separates remotes; choose a path without one"
    );
    // The later cards' paths are up to three characters longer.
    ensure!(
        path.len() + 3 <= net::MAX_PATH_BYTES,
        "that is too long for a socket; shorten it"
    );
    Ok(path)
}

fn parse_remote(text: &str) -> Result<String> {
    if net::is_path(text) {
        return absolute(text.trim());
    }
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let is_name = |host: &str| !host.is_empty() && host.chars().all(is_allowed);
    if let Some((host, port)) = text.trim().split_once(':')
        && let Ok(port) = port.parse::<u16>()
        && is_name(host)
    {
        return Ok(format!("{}:{port}", host.to_lowercase()));
    }
    bail!("write HOST:PORT with a name or an IPv4 address, or a Unix socket's path")
}
