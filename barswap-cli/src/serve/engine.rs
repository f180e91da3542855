//! Finds llama.cpp's programs, and asks them what they can do. None of this opens a die.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use barswap_plan::Request;
use barswap_plan::rig::Remote;
use barswap_protocol::size::MIB;

use super::child::Child;
use super::gate::Link;
use crate::plan::absolute;
use crate::plan::args::Target;

const TIMEOUT: Duration = Duration::from_secs(30);
const RPC_BUILD: &str = "build llama.cpp with -DGGML_RPC=ON, and take llama-server and every RPC \
                         server from that one build";

pub fn find_server(target: &Target) -> Result<String> {
    find(target.server.as_ref()).with_context(|| {
        format!(
            "cannot find the program {:?}; install llama.cpp, or name its llama-server with \
             --server",
            target.server
        )
    })
}

pub fn find_rpc_server(target: &Target) -> Result<String> {
    if let Some(named) = &target.rpc_server {
        return find(named.as_ref()).with_context(|| format!("cannot find the program {named:?}"));
    }
    let names = ["ggml-rpc-server", "rpc-server"];
    // The folder of llama-server is searched first, since the two must be of one build.
    let server =
        find(target.server.as_ref()).and_then(|server| Path::new(&server).canonicalize().ok());
    let beside = server
        .iter()
        .flat_map(|server| names.map(|name| server.with_file_name(name)));
    let mut paths = beside.chain(names.map(Into::into));
    paths.find_map(|path| find(&path)).with_context(|| {
        format!(
            "this needs llama.cpp's ggml-rpc-server, which was not found; {RPC_BUILD}. \
             --rpc-server names it"
        )
    })
}

fn find(program: &Path) -> Option<String> {
    absolute(which::which(program).ok()?).ok()
}

pub fn help(server: &str) -> Result<String> {
    help_with(server, "--ctx-size", "llama-server", "--server")
}

fn help_with(program: &str, flag: &str, what: &str, option: &str) -> Result<String> {
    let ending = match Child::finish(program, &["--help"], TIMEOUT)? {
        Some(child) if child.output().contains(flag) => return Ok(child.output()),
        Some(child) => format!("lists no {flag}{}", child.last_lines()),
        None => "does not end".to_owned(),
    };
    bail!("{program} is no working {what}; name one with {option}. Its --help {ending}")
}

pub fn check_rpc_server(program: &str) -> Result<()> {
    let help = help_with(program, "--port", "RPC server", "--rpc-server")?;
    ensure!(
        help.lines()
            .any(|line| line.contains("--device") && line.contains("comma")),
        "{program} is from before an RPC server could have several dies; use a newer llama.cpp"
    );
    Ok(())
}

pub fn remotes(server: &str, links: &[Link]) -> Result<Vec<Remote>> {
    let mut remotes: Vec<Remote> = Vec::new();
    for (position, link) in links.iter().enumerate() {
        ensure!(
            links[..position]
                .iter()
                .all(|earlier| earlier.address != link.address),
            "--remote {} is given twice",
            link.address
        );
        remotes.push(Remote {
            address: link.tcp.clone(),
            memory: memory_at(server, link)?,
        });
    }
    Ok(remotes)
}

/// Returns the usable memory, in bytes, of each die of an RPC server.
pub fn memory_at(server: &str, Link { address, tcp, .. }: &Link) -> Result<Vec<u64>> {
    address.connect().map_err(|error| {
        anyhow!(
            "nothing answers at {address}: {error}. Start `barswap serve --worker` there, with its \
             --listen or an ssh tunnel"
        )
    })?;
    let child = Child::finish(server, &["--rpc", tcp, "--list-devices"], TIMEOUT)?;
    let child = child.with_context(|| {
        format!(
            "{address} does not reply. An RPC server takes one client at a time; stop the other"
        )
    })?;
    let memory: Vec<_> = child
        .output()
        .lines()
        .filter_map(|line| listed_memory(line, tcp))
        .collect();
    ensure!(
        !memory.is_empty(),
        "{server} cannot use the RPC server at {address}. See that the worker runs, as the user \
         who connects to it, and {RPC_BUILD}. It found no device there{}",
        child.last_lines()
    );
    Ok(memory)
}

/// Parses a die's usable bytes from a line such as `RPC0: HOST:PORT (11441 MiB, 11300 MiB free)`.
fn listed_memory(line: &str, address: &str) -> Option<u64> {
    let (number, rest) = line.trim().strip_prefix("RPC")?.split_once(": ")?;
    number.parse::<u32>().ok()?;
    let figures = rest
        .strip_prefix(address)?
        .strip_prefix(" (")?
        .strip_suffix(" MiB free)")?;
    let (total, free) = figures.split_once(" MiB, ")?;
    let bytes = |mib: &str| Some(u64::from(mib.parse::<u32>().ok()?) * MIB);
    // The server's own context is already taken, and the margin allows for that again.
    Some(bytes(total)?.min(bytes(free)? + Request::default().margin))
}

/// Returns what to do about an engine's last lines, where starting it again would not help.
pub fn remedy(failure: &str) -> Option<&'static str> {
    const REMEDIES: [(&[&str], &str); 5] = [
        (
            &["invalid device", "unknown device"],
            "llama.cpp does not see the dies. It must be built for them, as with -DGGML_CUDA=ON, \
             and barswapd's config must name their driver. --device-prefix suits another backend",
        ),
        (
            &["invalid argument:", "error while handling argument"],
            "Correct the flags after `--`",
        ),
        (
            &[
                "SPLIT_MODE_TENSOR not implemented",
                "quantization not implemented",
            ],
            "This tensor split needs a newer build of llama.cpp; update it, or give --split layer",
        ),
        (
            &["out of memory", "failed to allocate"],
            "Give a wider --margin, or a smaller --ctx",
        ),
        (
            &[
                "unknown model architecture",
                "invalid ggml type",
                "wrong number of tensors",
            ],
            "This llama.cpp cannot read this model; use a newer build, or another file",
        ),
    ];
    let fits = |(signs, _): &&(&[&str], &str)| signs.iter().any(|sign| failure.contains(sign));
    REMEDIES.iter().find(fits).map(|&(_, remedy)| remedy)
}
