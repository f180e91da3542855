//! The commands that start an instance.

mod help;
mod rpc;

use std::collections::{BTreeMap, BTreeSet};

use barswap_protocol::DieIndex;
use barswap_protocol::text::{joined, printable};
use itertools::Itertools;
use smart_default::SmartDefault;

pub use self::rpc::{FIRST_RPC_PORT, LentServer};
pub(crate) use self::rpc::{Ports, client_environment};
use crate::invocation::{Invocation, owned};
use crate::place::Placement;
use crate::plan::RpcServer;
use crate::request::{RequestError, Setting};
use crate::rig::Rig;
use crate::settings::{SplitMode, on_off};

/// The most peers that CUDA allows a GPU that is not on an NVSwitch.
const MAX_PEERS: usize = 8;

/// Why a placement cannot be written as a command.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("cannot find the model's folder: {0}")]
    NoFolder(std::io::Error),
    #[error("the model's path is not UTF-8; rename it")]
    PathNotUtf8,
    #[error("instances cannot share one --port; leave it out")]
    SharedPort,
    #[error(
        "this needs llama.cpp's RPC backend, which this llama-server lacks; build llama.cpp with \
         -DGGML_RPC=ON"
    )]
    NoRpc,
    #[error("the server's help does not list {0}; save it with `llama-server --help > FILE`")]
    UnlistedFlag(&'static str),
    #[error("{:?} has a control character; rename it", printable(.0))]
    ControlCharacter(String),
    #[error(transparent)]
    Setting(#[from] RequestError),
}

/// How the machine's programs are called.
#[derive(Clone, Debug, SmartDefault)]
pub struct Launch {
    /// The name or path of llama-server.
    #[default = "llama-server"]
    pub server: String,
    /// The daemon's socket, if it is not the default.
    pub socket: Option<String>,
    /// What llama.cpp calls the dies.
    pub devices: Devices,
    /// What llama-server's `--help` printed, which tells its flags and what it can do.
    pub server_help: Option<String>,
    /// The name or path of llama.cpp's RPC server.
    #[default = "ggml-rpc-server"]
    pub rpc_server: String,
    /// Whether the dies are the simulator's, for which an RPC server offers its CPU.
    pub is_simulated: bool,
    /// What llama-server will read besides its flags. A plan that they would falsify is refused.
    pub settings: Vec<Setting>,
}

/// What llama.cpp calls the dies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Devices {
    /// They are named after the default backend for their maker, as in CUDA0 and CUDA1.
    #[default]
    Usual,
    /// They are numbered after this prefix, as in Vulkan0.
    Prefixed(String),
    /// They are not named, so llama-server runs on whatever it finds, be that only the CPU.
    Unnamed,
}

impl Launch {
    /// Returns llama-server's flags for a placement. `cache_ram` is in bytes.
    pub(crate) fn args(
        &self,
        rig: &Rig,
        model: &str,
        placement: &Placement,
        servers: &[RpcServer],
        cache_ram: u64,
    ) -> Result<Vec<String>, CommandError> {
        let Placement { dies, fit, .. } = placement;
        let settings = &fit.settings;
        let units = fit.runs.last().map_or(0, |run| run.end) - fit.on_host;
        let shares = match fit.split {
            SplitMode::Layer => joined(fit.runs.iter().map(|run| run.len()), ","),
            SplitMode::Tensor => joined(dies.iter().map(|_| 1), ","),
        };

        // The dies of other hosts have the first layers.
        let own = placement.own_dies(rig);
        let lent = (0..dies.len() - own.len()).map(|number| format!("RPC{number}"));
        let names = self.device_names(rig, &own);

        let mut args = Vec::new();
        // `--rpc` makes the devices that `-dev` names, so it goes first.
        if !servers.is_empty() {
            let addresses = joined(servers.iter().map(|server| &server.address), ",");
            args.extend(self.spell("--rpc", addresses)?);
        }
        args.extend(self.spell("-m", model.to_owned())?);
        if names.is_some() || own.is_empty() {
            args.extend(self.spell("-dev", joined(lent.chain(names), ","))?);
        }
        // Even a default is spelled out, since a variable or a config file could change it.
        let flags = [
            ("-sm", fit.split.to_string()),
            ("-ngl", units.to_string()),
            ("-ts", shares),
            ("-c", settings.context.to_string()),
            ("-ub", settings.ubatch.to_string()),
            ("-np", settings.sequences.to_string()),
            ("-fa", on_off(settings.flash_attention).to_owned()),
            ("-ctk", settings.key_type.to_string()),
            ("-ctv", settings.value_type.to_string()),
            ("--fit", "off".to_owned()),
            ("--cache-ram", (cache_ram >> 20).to_string()),
        ];
        for (flag, value) in flags {
            args.extend(self.spell(flag, value)?);
        }
        if settings.n_cpu_moe > 0 {
            args.extend(self.spell("-ncmoe", settings.n_cpu_moe.to_string())?);
        }
        Ok(args)
    }

    /// Returns the value of `-dev`. `barswap run` shows a program only its own dies, numbered in
    /// die order.
    fn device_names(&self, rig: &Rig, dies: &[DieIndex]) -> Option<String> {
        let prefix = match &self.devices {
            Devices::Usual => &rig.die(*dies.first()?).gpu.device_prefix,
            Devices::Prefixed(prefix) => prefix,
            Devices::Unnamed => return None,
        };
        let number = |die: &DieIndex| dies.iter().filter(|&other| other < die).count();
        Some(joined(
            dies.iter().map(|die| format!("{prefix}{}", number(die))),
            ",",
        ))
    }

    /// Returns the options of `barswap run` that lease `dies`, or `None` if there are no dies.
    fn lease(&self, rig: &Rig, dies: &[DieIndex]) -> Option<Vec<String>> {
        let dies: BTreeSet<_> = dies.iter().copied().collect();
        let card = rig.die(*dies.first()?).card;
        let on_card = rig.dies().iter().filter(|die| die.card == card);
        let mut options = self.socket_option();
        if on_card.map(|die| &die.index).eq(&dies) {
            options.extend(["--card".to_owned(), card.to_string()]);
        } else {
            options.extend(["--die".to_owned(), joined(dies, ",")]);
        }
        Some(options)
    }

    /// Returns llama-server's invocation, under a lease of those of its dies that are on this host.
    pub(crate) fn engine(&self, rig: &Rig, own_dies: &[DieIndex], args: Vec<String>) -> Invocation {
        Invocation {
            lease: self.lease(rig, own_dies),
            program: self.server.clone(),
            args,
        }
    }

    fn socket_option(&self) -> Vec<String> {
        match &self.socket {
            Some(socket) => owned(&["--socket", socket]),
            None => Vec::new(),
        }
    }
}

/// Returns the variables that turn peer-to-peer on for these dies, or else the reason why it stays
/// off.
pub(crate) fn peer_to_peer(
    rig: &Rig,
    dies: &[DieIndex],
) -> Result<BTreeMap<String, String>, &'static str> {
    let hops = || dies.iter().copied().tuple_windows();
    let is_pair = |&(a, b): &(DieIndex, DieIndex)| rig.die(a).card == rig.die(b).card;
    let redirects: Vec<_> = hops()
        .filter(is_pair)
        .map(|(a, b)| rig.acs_redirects(a, b))
        .collect();
    if rig.pages() && dies.len() > 1 {
        Err(
            "Peer-to-peer is off while any die is paged, so dies relay their data through the \
             host.",
        )
    } else if redirects.contains(&Some(true)) {
        Err(
            "Peer-to-peer stays off, since ACS sends traffic between the card's dies up to the \
             CPU. The kernel option pci=disable_acs_redir changes that.",
        )
    } else if redirects.contains(&None) {
        Err(
            "Peer-to-peer stays off, since it is unknown whether ACS redirects it. Plan again as \
             root, or with barswapd running.",
        )
    } else if !hops().any(|(a, b)| rig.route(a, b).is_peer()) {
        Ok(BTreeMap::new())
    } else if dies.len() > MAX_PEERS + 1 && !rig.has_nvswitch() {
        Err(
            "Peer-to-peer stays off, since llama.cpp would make every die a peer of every other, \
             and CUDA gives a die at most 8.",
        )
    } else {
        Ok([("GGML_CUDA_P2P".to_owned(), "1".to_owned())].into())
    }
}

/// Returns a command as one line for a POSIX shell.
///
/// # Errors
/// Fails if a word has a control character, which a terminal would act on even in quotes.
pub(crate) fn shell_line(
    env: &BTreeMap<String, String>,
    words: &[String],
) -> Result<String, CommandError> {
    let mut line = Vec::new();
    for (name, value) in env {
        line.push(format!("{name}={}", quote(value)?));
    }
    for word in words {
        line.push(quote(word)?);
    }
    Ok(line.join(" "))
}

fn quote(word: &str) -> Result<String, CommandError> {
    // shlex quotes the comma, which no shell needs outside braces.
    let is_plain = |c: char| ",.:".contains(c) || c.is_ascii_alphanumeric();
    if word.contains(',') && word.chars().all(is_plain) {
        return Ok(word.to_owned());
    }
    match shlex::try_quote(word) {
        Ok(quoted) if printable(word) == word => Ok(quoted.into_owned()),
        _ => Err(CommandError::ControlCharacter(word.to_owned())),
    }
}
