//! `barswap export systemd`, which rewrites a `serve` command for a start with no shell, PATH or
//! current folder.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use barswap_protocol::DEFAULT_SOCKET;
use nix::unistd::{Uid, User};

use super::secrets;
use super::unit::Unit;
use crate::output::tell;
use crate::plan::{Survey, absolute, tell_notes};
use crate::serve::{self, Deployment, Serve};

/// The starts of the names of the variables that llama.cpp may need. The key is among them so that
/// it is refused, since a unit without it would answer anyone.
const CARRIED: [&str; 4] = ["LD_LIBRARY_PATH", "GGML_", "LLAMA_ARG_", "LLAMA_API_KEY"];

#[derive(Debug, clap::Args)]
#[group(id = "unit")]
pub struct Args {
    /// Save it here [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// Who runs it [default: you, also under sudo]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,

    #[command(flatten)]
    serve: Serve,
}

pub fn unit(socket: &Path, Args { user, serve, .. }: &Args) -> Result<Unit> {
    let extra = serve.options.request().extra_args;
    let environment: Vec<_> = env::vars_os()
        .map(|(name, value)| (name.display().to_string(), value))
        .filter(|(name, _)| CARRIED.iter().any(|start| name.starts_with(start)))
        .map(|(name, value)| format!("{name}={}", value.display()))
        .collect();
    secrets::refuse(extra.iter().chain(&environment))?;
    let mut command = vec![absolute(&env::current_exe()?)?, "serve".to_owned()];
    let mut subject = "this host's dies".to_owned();
    let mut files = Vec::new();
    if let Some(given) = &serve.model {
        let deployment = Deployment::read(serve, given)?;
        check(socket, serve, &deployment)?;
        let file = match deployment.models.first().path() {
            Some(path) if !deployment.is_list => path,
            _ => given,
        };
        // A model that is not a file has one of Ollama's names, which is kept whole since it may
        // have slashes.
        let file_name = given.file_name().filter(|_| given.exists());
        let name = file_name.unwrap_or(given.as_os_str());
        subject = name.to_string_lossy().into_owned();
        command.push(absolute(file)?);
        files = deployment
            .files
            .iter()
            .map(absolute)
            .collect::<Result<_>>()?;
    } else {
        serve::lending(serve)?;
    }
    command.extend(options(socket, serve)?);
    let mut folder = None;
    if !extra.is_empty() {
        command.push("--".to_owned());
        command.extend(extra);
        // The flags after `--` may name files by relative paths.
        folder = Some(absolute(".")?);
    }
    let is_local = serve.host.is_none() && serve.listen.is_none() && serve.remote.is_empty();
    Ok(Unit {
        subject,
        user: runner(user.as_deref())?,
        environment,
        folder,
        files,
        needs_daemon: serve.remote.is_empty() || socket.exists(),
        needs_network: !is_local,
        command,
    })
}

/// Plans the deployment, so that it fails now rather than at the next boot.
fn check(socket: &Path, serve: &Serve, deployment: &Deployment) -> Result<()> {
    match Survey::new(socket, &serve.target) {
        Ok(survey) if serve.remote.is_empty() => {
            tell_notes(&deployment.plan(&survey)?, &survey.notes)
        }
        Ok(_) => {}
        Err(error) => tell(format!(
            "the unit was not checked against a machine: {error:#}"
        )),
    }
    Ok(())
}

fn options(socket: &Path, serve: &Serve) -> Result<Vec<String>> {
    let target = &serve.target;
    let file = |path: &Option<PathBuf>| path.as_deref().map(absolute).transpose();
    let server = serve::find_server(target).unwrap_or_else(|error| {
        tell(error);
        target.server.clone()
    });
    let rpc_server = serve::find_rpc_server(target).ok();
    let rig = match &target.rig {
        Some(built_in) if !built_in.exists() => built_in.to_str().map(str::to_owned),
        rig => file(rig)?,
    };

    let mut words = Vec::new();
    if serve.worker {
        words.push("--worker".to_owned());
    }
    if serve.verbose {
        words.push("--verbose".to_owned());
    }
    words.extend(serve.options.request().options());
    let mut add = |name: &str, value: Option<String>| {
        if let Some(value) = value {
            words.extend([name.to_owned(), value]);
        }
    };
    if socket != Path::new(DEFAULT_SOCKET) {
        add("--socket", Some(absolute(socket)?));
    }
    add("--host", serve.host.clone());
    add("--port", serve.port.map(|port| port.to_string()));
    if !serve.remote.is_empty() {
        add("--remote", Some(serve.remote.join(",")));
    }
    add("--dies", serve.dies.map(|count| count.to_string()));
    add("--listen", serve.listen.clone());
    add("--rig", rig);
    add("--measured", file(&target.measured)?);
    add("--config", file(&target.config)?);
    add("--server", Some(server));
    add("--rpc-server", rpc_server.or(target.rpc_server.clone()));
    add("--server-help", file(&target.server_help)?);
    add("--device-prefix", target.device_prefix.clone());
    add("--api-key-file", file(&serve.api_key_file)?);
    for origin in &serve.allow_origin {
        add("--allow-origin", Some(origin.clone()));
    }
    let hung_after = serve.hung_after.map(|time| time.as_millis());
    add("--hung-after", hung_after.map(|time| format!("{time}ms")));
    Ok(words)
}

fn runner(named: Option<&str>) -> Result<String> {
    let sudo_user = env::var("SUDO_USER").ok();
    let user = match named.map(str::to_owned).or(sudo_user) {
        Some(name) => User::from_name(&name)?.with_context(|| format!("there is no user {name:?}")),
        None => User::from_uid(Uid::current())?.context("you have no user name; give --user"),
    };
    Ok(user?.name)
}
