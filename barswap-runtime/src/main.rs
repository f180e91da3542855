//! barswap-runtime: an OCI runtime in front of crun or runc.
//!
//! For a container that asks for dies it takes a lease, joins its job, and becomes the real
//! runtime, which makes the container's cgroup inside the job's. So the job is never empty while
//! the container lives or is being made, and is once it has ended or failed. Nothing is left to
//! clean up.

mod arguments;
mod features;
mod request;
mod spec;

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use barswap_core::config::Config;
use barswap_protocol::text::{joined, presentable};
use barswap_protocol::{DEFAULT_SOCKET, Grant, JobOptions};
use nix::sys::stat::{major, minor};
use nix::unistd::Uid;
use serde_json::{Value, json};

use crate::arguments::Arguments;
use crate::request::{Request, Settings};
use crate::spec::{Node, Variables};

/// The folder with a file for each container that has dies. The file holds the runtime that made
/// the container, and its variables.
const CONTAINERS: &str = "/run/barswap/containers";
const PLAIN_RUNTIMES: [&str; 2] = ["crun", "runc"];
const NVIDIA_RUNTIME: &str = "nvidia-container-runtime";
const CONTROL_NODES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

fn main() -> ExitCode {
    let arguments = Arguments::new(std::env::args_os().skip(1).collect());
    run(&arguments).unwrap_or_else(|error| {
        let message = format!("barswap: {}", presentable(error));
        eprintln!("{message}");
        // Docker shows only what it finds in the log.
        let time = humantime::format_rfc3339(SystemTime::now()).to_string();
        let line = json!({ "level": "error", "msg": message, "time": time });
        let open = |log| OpenOptions::new().create(true).append(true).open(log);
        if let Some(Err(also)) = arguments.log().map(|log| writeln!(open(log)?, "{line}")) {
            eprintln!("barswap: cannot write the log: {also}");
        }
        ExitCode::FAILURE
    })
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.verb() == Some("features") {
        // Containers with dies may get another runtime than those without, and the answer must hold
        // for both. A broken config is reported when such a container is made.
        let with_dies = runtime_for_dies(&Config::load(None).unwrap_or_default())?;
        let shared = features::shared_by(&find(&PLAIN_RUNTIMES)?, &with_dies)?;
        writeln!(std::io::stdout(), "{shared}")?;
        return Ok(ExitCode::SUCCESS);
    }
    let record = arguments
        .container()
        .map(|id| Path::new(CONTAINERS).join(id));
    if let Some(record) = &record
        && arguments.makes_container()
    {
        create(arguments, record)?;
    }
    let Some(record) = record.filter(|record| record.exists()) else {
        let runtime = find(&PLAIN_RUNTIMES)?;
        return Err(Command::new(&runtime).args(arguments.all()).exec())
            .context(cannot_run(&runtime));
    };
    let (runtime, variables): (PathBuf, Variables) = serde_json::from_value(read(&record)?)?;
    // An engine describes a process for `exec` by what it knew before the container was made.
    if let Some(file) = arguments.process() {
        let mut process = read(&file)?;
        spec::set_variables(&mut process, &variables).context("its process is malformed")?;
        write(&file, &process)?;
    }
    let mut command = Command::new(&runtime);
    command.args(arguments.without_systemd());
    if arguments.verb() != Some("delete") {
        return Err(command.exec()).context(cannot_run(&runtime));
    }
    let status = command.status().context(cannot_run(&runtime))?;
    if !status.success() {
        return Ok(ExitCode::FAILURE);
    }
    forget(&record).map(|()| ExitCode::SUCCESS)
}

/// If the container asks for dies, puts this process into their job and leaves `record`.
fn create(arguments: &Arguments, record: &Path) -> Result<()> {
    let file = arguments.bundle().join("config.json");
    let mut spec = read(&file)?;
    let settings = Settings::read(&spec)?;
    if !settings.asks_for_dies() {
        return forget(record);
    }
    let config = Config::load(None)?;
    let request = Request::of(settings, config.container_variables != Some(false))?;
    ensure!(
        arguments.verb() != Some("restore"),
        "a container with dies cannot be restored from a checkpoint"
    );
    ensure!(
        is_really_root(),
        "the container asks for dies, which a rootless one cannot have. Use root's podman or \
         Docker, or `barswap run -- podman run --cgroups=disabled ...`"
    );
    let runtime = runtime_for_dies(&config)?;

    // Nothing in the container's spec can name another socket. A failure closes this connection, or
    // ends this process, and either way the lease goes.
    let (mut client, grant) = request.take(DEFAULT_SOCKET.as_ref())?;
    let id = record.file_name().unwrap_or_default().to_string_lossy();
    let command = Some(format!("container {id:.12}: {}", spec::command(&spec)));
    client.join_with(
        grant.lease,
        JobOptions {
            tied: false,
            leaf: true,
            command,
        },
    )?;
    let mut cgroups = procfs::process::Process::myself()?.cgroups()?.into_iter();
    let leaf = cgroups
        .find(|cgroup| cgroup.hierarchy == 0)
        .context("there is no cgroup v2")?;
    let cgroup = Path::new(&leaf.pathname).with_file_name("container");
    spec::give(&mut spec, &grant, &nodes(&grant)?, &cgroup)
        .context("its config.json is malformed")?;
    write(&file, &spec)?;
    fs::create_dir_all(CONTAINERS).with_context(|| format!("cannot create {CONTAINERS}"))?;
    write(
        record,
        &serde_json::to_value((runtime, spec::variables(&grant)))?,
    )
}

fn runtime_for_dies(config: &Config) -> Result<PathBuf> {
    match &config.oci_runtime {
        Some(named) => find(&[named]),
        None => find(&[&[NVIDIA_RUNTIME][..], &PLAIN_RUNTIMES].concat()),
    }
}

fn read(file: &Path) -> Result<Value> {
    let parse = || -> Result<Value> { Ok(serde_json::from_slice(&fs::read(file)?)?) };
    parse().with_context(|| format!("cannot read {}", file.display()))
}

fn write(file: &Path, value: &Value) -> Result<()> {
    fs::write(file, value.to_string()).with_context(|| format!("cannot write {}", file.display()))
}

fn forget(record: &Path) -> Result<()> {
    match fs::remove_file(record) {
        Err(error) if error.kind() != ErrorKind::NotFound && is_really_root() => Err(error.into()),
        _ => Ok(()),
    }
}

/// Returns whether this process is the machine's root. Rootless podman is root only in a namespace
/// of its own.
fn is_really_root() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    Uid::effective().is_root() && map.split_whitespace().eq(["0", "0", "4294967295"])
}

fn nodes(grant: &Grant) -> Result<Vec<Node>> {
    let mut paths: Vec<_> = grant
        .dies
        .iter()
        .flat_map(|die| die.nodes.clone())
        .collect();
    if paths
        .iter()
        .any(|path| path.to_string_lossy().starts_with("/dev/nvidia"))
    {
        paths.extend(
            CONTROL_NODES
                .map(PathBuf::from)
                .into_iter()
                .filter(|path| path.exists()),
        );
    }
    let mut nodes = Vec::new();
    for path in paths {
        let file =
            fs::metadata(&path).with_context(|| format!("cannot find {}", path.display()))?;
        nodes.push(Node {
            path,
            major: major(file.rdev()),
            minor: minor(file.rdev()),
        });
    }
    Ok(nodes)
}

/// Returns the first of these programs that is installed. An engine may give its runtime no PATH.
fn find(names: &[impl AsRef<Path>]) -> Result<PathBuf> {
    let path = Some("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    let found = names
        .iter()
        .find_map(|name| which::which_in(name.as_ref(), path, "/").ok());
    let shown = names.iter().map(|name| name.as_ref().display());
    found.with_context(|| format!("cannot find {}; install it", joined(shown, " or ")))
}

fn cannot_run(runtime: &Path) -> String {
    format!("cannot run {}", runtime.display())
}
