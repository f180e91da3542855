//! Where one model answers, and whom. `serve` takes these settings over from llama-server, whether
//! they come from its flags, its variables or its config files.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::file;
use barswap_plan::{MAX_UBATCH, PORT_MACRO, Request, Setting};
use hyper::header::HeaderValue;

use super::front::{Access, parse_origin};
use super::{Serve, net};

/// The flags of llama-server with which a client can run programs.
const TOOLS: &str =
    "--tools -ag --agent --mcp-servers-config --mcp-servers-json --ui-mcp-proxy --webui-mcp-proxy";
/// How many requests an engine gets beyond those that it can work on.
const SPARE_REQUESTS: u32 = 8;
/// The engine's threads that no long request can take, so that the watchdog is always answered.
const SPARE_THREADS: u32 = 4;

pub struct Endpoint {
    /// The model's name, if a models file gave one.
    pub name: Option<String>,
    /// The names that llama-server's `--alias` gives it.
    pub aliases: Vec<String>,
    host: String,
    pub port: u16,
    pub access: Access,
    /// The only key that the engines know. The front sends it in place of a client's.
    engine_key: Option<String>,
    names_context_shift: bool,
    /// The most requests that one instance gets at a time.
    pub requests_at_once: u32,
    /// The most tokens that an engine works on without a sign of progress.
    pub batch: u32,
}

impl Endpoint {
    /// Returns a model's endpoint, and removes the flags that describe it from the request. `keys`
    /// are valid for every model.
    pub fn take(
        args: &Serve,
        keys: &[String],
        name: Option<String>,
        port: u16,
        request: &mut Request,
    ) -> Result<Self> {
        let mut given = EngineOptions {
            args: &mut request.extra_args,
            outside: Setting::all(),
        };
        if let Some(source) = given.find("--ssl-key-file --ssl-cert-file") {
            bail!("serve speaks no TLS; leave out {source}, and put a proxy in front");
        }
        if let Some(source) = given.find("--connect") {
            bail!("{source} would let clients go round serve; leave it out");
        }
        if let Some(source) = given.find("--sleep-idle-seconds") {
            ensure!(
                args.remote.is_empty(),
                "{source} would let go of the remotes; leave it out"
            );
        }
        let host = given.take_flags("--host")?.pop().or(args.host.clone());
        let ports = given.take_flags("--port")?;
        let port = match ports.iter().rfind(|port| *port != PORT_MACRO) {
            Some(port) => port
                .parse()
                .ok()
                .context("--port needs a number up to 65535")?,
            None => port,
        };

        let mut keys = keys.to_vec();
        for list in given.take("--api-key")? {
            let listed = list.split(',').filter(|key| !key.is_empty());
            keys.extend(listed.map(str::to_owned));
        }
        for file in given.take("--api-key-file")? {
            keys.extend(read_keys(file.as_ref())?);
        }
        let mut origins = args.allow_origin.clone();
        if let Some(list) = given.take("--cors-origins")?.pop()
            && list != "localhost"
        {
            for origin in list.split(',') {
                origins.push(parse_origin(origin).context("cannot read --cors-origins")?);
            }
        }
        let prefix = given.take("--api-prefix")?.pop().unwrap_or_default();
        ensure!(
            prefix.is_empty()
                || prefix.starts_with('/') && prefix.bytes().all(|byte| byte.is_ascii_graphic()),
            "--api-prefix needs a path such as /llama"
        );
        let threads = given.last_number("--threads-http").unwrap_or(0);
        given.take_flags("--threads-http")?;
        let is_shift_off = |setting: &Setting| setting.is_among("--no-context-shift");
        let busy = request.sequences.saturating_add(SPARE_REQUESTS);
        let host = host.unwrap_or_else(|| net::LOOPBACK.to_owned());
        let own_name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let guards_tools =
            given.find(TOOLS).is_some() && given.find("--allow-unauthenticated-tools").is_none();
        let engine_key = (!keys.is_empty()).then(random_key).transpose()?;
        let header = engine_key.as_ref().map(|key| format!("Bearer {key}"));
        let access = Access {
            prefix: prefix.clone(),
            own_user_only: guards_tools && keys.is_empty(),
            keys,
            engine_key: header.map(HeaderValue::try_from).transpose()?,
            origins,
            names: vec![host.to_lowercase(), own_name.to_lowercase()],
        };
        let endpoint = Self {
            name,
            aliases: given.aliases(),
            host,
            port,
            access,
            engine_key,
            names_context_shift: given.find("--context-shift").is_some()
                || given.outside.iter().any(is_shift_off),
            requests_at_once: busy.max(threads),
            batch: given.last_number("-b --batch-size").unwrap_or(MAX_UBATCH),
        };
        if !prefix.is_empty() {
            request
                .extra_args
                .extend(["--api-prefix".to_owned(), prefix]);
        }
        request.assigns_ports = false;
        Ok(endpoint)
    }

    pub fn bind(&self) -> Result<TcpListener> {
        let host = self.host.trim_matches(['[', ']']);
        net::bind(net::resolve(host, self.port)?[0], "--host or --port")
    }

    /// Warns if anyone could use the model at this address, which systemd may have chosen. Fails if
    /// they could also use its tools.
    pub fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        if self.access.keys.is_empty() && !address.ip().to_canonical().is_loopback() {
            ensure!(
                !self.access.own_user_only,
                "llama-server's tools would let whoever reaches {address} run programs as you; \
                 give --api-key-file, or leave out --host"
            );
            eprintln!(
                "barswap: Warning: whoever reaches {address} can use the model. --api-key-file \
                 asks them for a key."
            );
        }
        Ok(())
    }

    /// Returns the variables for the engines. Unlike flags, they are hidden from other users, and a
    /// build that lacks one ignores it.
    pub fn engine_variables(&self) -> Vec<(String, String)> {
        let threads = self.requests_at_once.saturating_add(SPARE_THREADS);
        let mut variables = vec![
            ("LLAMA_ARG_THREADS_HTTP".into(), threads.to_string()),
            // The watchdog reads an engine's progress from /metrics.
            ("LLAMA_ARG_ENDPOINT_METRICS".into(), "1".into()),
        ];
        if let Some(key) = &self.engine_key {
            variables.push(("LLAMA_API_KEY".into(), key.clone()));
        }
        if let Some(name) = &self.name
            && self.aliases.is_empty()
        {
            variables.push(("LLAMA_ARG_ALIAS".into(), name.clone()));
        }
        // Old builds would drop the middle of a full context in silence.
        if !self.names_context_shift {
            variables.push(("LLAMA_ARG_NO_CONTEXT_SHIFT".into(), "1".into()));
        }
        variables
    }
}

/// Refuses a secret among the flags on `serve`'s own command line.
pub fn check_for_secrets(request: &Request) -> Result<()> {
    let places = [
        ("--api-key", "a file for --api-key-file"),
        ("-hft --hf-token", "HF_TOKEN"),
    ];
    for (flags, place) in places {
        let mut words = request.extra_args.iter();
        if let Some(flag) = words.find_map(|word| flag_among(word, flags)) {
            bail!("every user can read a command line, so put the value of {flag} in {place}");
        }
    }
    Ok(())
}

/// Reads a file with one key on each line. Blank lines and those that start with `#` do not count.
pub fn read_keys(path: &Path) -> Result<Vec<String>> {
    let parse = |text: &str| {
        let lines = text
            .trim_start_matches('\u{feff}')
            .split(['\r', '\n'])
            .map(str::trim);
        let keys = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let keys: Vec<_> = keys.map(str::to_owned).collect();
        if keys.is_empty() {
            return Err("it has no key; `openssl rand -hex 32` makes one".into());
        }
        Ok(keys)
    };
    Ok(file::load(path, parse)?)
}

fn random_key() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).context("cannot get random bytes for the engines' key")?;
    Ok(hex::encode(bytes))
}

/// Returns which of `flags`, separated by spaces, a word is. llama.cpp reads an underscore as a
/// hyphen.
fn flag_among<'a>(word: &str, flags: &'a str) -> Option<&'a str> {
    let name = word.split('=').next()?.replace('_', "-");
    flags.split(' ').find(|flag| *flag == name)
}

/// Everything that llama-server would be told, by flags, variables or config files.
struct EngineOptions<'a> {
    args: &'a mut Vec<String>,
    outside: Vec<Setting>,
}

impl EngineOptions<'_> {
    /// Returns the flag or setting that turns one of these flags on, if any does.
    fn find(&self, flags: &str) -> Option<String> {
        if let Some(flag) = self.args.iter().find_map(|word| flag_among(word, flags)) {
            return Some(flag.to_owned());
        }
        let setting = self.settings(flags).find(|setting| !setting.is_off())?;
        Some(setting.source.clone())
    }

    fn settings(&self, flags: &str) -> impl Iterator<Item = &Setting> {
        let all = self.outside.iter();
        all.filter(move |setting| setting.is_among(flags))
    }

    /// Removes these flags, and returns their values.
    fn take_flags(&mut self, flags: &str) -> Result<Vec<String>> {
        let mut values = Vec::new();
        let mut words = std::mem::take(self.args).into_iter();
        while let Some(word) = words.next() {
            let Some(flag) = flag_among(&word, flags) else {
                self.args.push(word);
                continue;
            };
            let value = word.split_once('=').map(|(_, value)| value.to_owned());
            let value = value.or_else(|| words.next());
            values.push(value.with_context(|| format!("{flag} needs a value"))?);
        }
        Ok(values)
    }

    /// Removes these flags, and returns the values that variables and config files give them,
    /// followed by their own.
    fn take(&mut self, flags: &str) -> Result<Vec<String>> {
        let outside = self.settings(flags).map(|setting| setting.value.clone());
        let mut values: Vec<_> = outside.filter(|value| !value.is_empty()).collect();
        values.extend(self.take_flags(flags)?);
        Ok(values)
    }

    /// Returns the names that `--alias` gives among the flags. A variable's would be every model's.
    fn aliases(&self) -> Vec<String> {
        let pairs = self.args.windows(2);
        let pairs = pairs.filter(|pair| flag_among(&pair[0], "-a --alias").is_some());
        let names = pairs.flat_map(|pair| pair[1].split(','));
        names.map(|name| name.trim().to_owned()).collect()
    }

    fn last_number<T: FromStr>(&self, flags: &str) -> Option<T> {
        let mut pairs = self.args.windows(2);
        match pairs.rfind(|pair| flag_among(&pair[0], flags).is_some()) {
            Some(pair) => pair[1].parse().ok(),
            None => self.settings(flags).last()?.value.parse().ok(),
        }
    }
}
