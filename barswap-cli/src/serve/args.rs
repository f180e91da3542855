//! The command line of `serve`.

use std::path::PathBuf;

use crate::plan::args::{Options, Target};

#[derive(Debug, clap::Args)]
#[command(args_override_self = true)]
pub struct Serve {
    /// A GGUF file, an Ollama model's name, or a .toml list of [[model]] tables
    #[arg(required_unless_present = "worker", conflicts_with = "worker")]
    pub model: Option<PathBuf>,

    /// The address to answer at [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "worker")]
    pub host: Option<String>,

    /// The port to answer at; 0 is any free one. A list's models count up from it [default: 8080]
    #[arg(long, conflicts_with = "worker")]
    pub port: Option<u16>,

    /// Also use the dies that a worker lends at this address. Repeat it, or give a list
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = parse_remote, conflicts_with = "worker")]
    pub remote: Vec<String>,

    /// Lend the dies of --card, --die or --dies to another host's `serve`
    #[arg(long)]
    pub worker: bool,

    /// Lend any COUNT dies
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["model", "card", "die"])]
    pub dies: Option<usize>,

    /// Where a worker's first card listens; the others take the next ports. There is no
    /// authentication [default: 127.0.0.1:50052]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "model")]
    pub listen: Option<String>,

    /// Show all that the engines print
    #[arg(long, short)]
    pub verbose: bool,

    #[command(flatten)]
    pub options: Options,

    #[command(flatten)]
    pub target: Target,
}

fn parse_remote(text: &str) -> Result<String, &'static str> {
    let is_name = |host: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    match text.trim().split_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        Some((host, Ok(port))) if !host.is_empty() && is_name(host) => {
            Ok(format!("{}:{port}", host.to_lowercase()))
        }
        _ => Err("write a name or an IPv4 address with a port, such as 10.0.0.2:50052"),
    }
}
