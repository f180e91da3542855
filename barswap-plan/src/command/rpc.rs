//! The commands of a model that has dies on other hosts, which llama.cpp reaches by RPC.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use barswap_protocol::DieIndex;
use barswap_protocol::text::joined;
use itertools::Itertools;

use super::{CommandError, Devices, Launch, peer_to_peer, shell_line};
use crate::invocation::{Invocation, owned};
use crate::place::{Placement, by_card};
use crate::plan::{RpcServer, Worker};
use crate::request::Request;
use crate::rig::Rig;

/// The default port of llama.cpp's RPC server. A host's other servers count up from it.
pub const FIRST_RPC_PORT: u16 = 50052;

/// How many ports each host has given out.
pub(crate) type Ports = BTreeMap<usize, u16>;

/// The RPC server through which this host lends the dies of one card to another.
#[derive(Clone, Debug)]
pub struct LentServer {
    /// The dies that it lends.
    pub dies: Vec<DieIndex>,
    /// Where it is told to listen.
    pub address: SocketAddrV4,
    /// The variables that it needs.
    pub env: BTreeMap<String, String>,
    /// Its invocation, without the address.
    command: Invocation,
}

impl LentServer {
    /// Returns the invocation that has it listen at [`Self::address`].
    pub fn invocation(&self) -> Invocation {
        let mut command = self.command.clone();
        command.push(&["-H", &self.address.ip().to_string()]);
        command.push(&["-p", &self.address.port().to_string()]);
        command
    }
}

/// Returns the variables for a llama-server that has dies on other hosts.
pub(crate) fn client_environment(has_own_dies: bool) -> BTreeMap<String, String> {
    // Without this, llama-server may make an RPC server listen for the others on every address.
    let mut variables = BTreeMap::from([("GGML_RPC_NO_COMM".to_owned(), "1".to_owned())]);
    if !has_own_dies {
        variables.insert("CUDA_VISIBLE_DEVICES".to_owned(), String::new());
    }
    variables
}

impl Launch {
    /// Returns an RPC server for each card of another host, in the order of the layers.
    pub(crate) fn rpc_servers(
        &self,
        rig: &Rig,
        placement: &Placement,
        ports: &mut Ports,
    ) -> Vec<RpcServer> {
        // A worker gives out its ports in the order of its cards.
        let mut cards: Vec<_> = by_card(rig, &placement.dies).enumerate().collect();
        cards.retain(|(_, dies)| rig.die(dies[0]).host > 0);
        cards.sort_by_key(|(_, dies)| dies[0]);
        let mut servers = BTreeMap::new();
        for (position, dies) in cards {
            let host = rig.die(dies[0]).host;
            let given = ports.entry(host).or_default();
            let address = match rig.remote(dies[0]) {
                Some(remote) => remote.address.clone(),
                None => format!("HOST{host}:{}", FIRST_RPC_PORT + *given),
            };
            *given += 1;
            servers.insert(position, RpcServer::new(host, dies, address));
        }
        servers.into_values().collect()
    }

    /// Returns the server that lends these dies, which are all of one card, to another host.
    pub(crate) fn lent_server(&self, rig: &Rig, dies: &[DieIndex], port: u16) -> LentServer {
        let devices = match self.device_names(rig, dies) {
            None if self.is_simulated => Some(joined(dies.iter().map(|_| "CPU"), ",")),
            names => names,
        };
        let command = Invocation {
            lease: self.lease(rig, dies),
            program: self.rpc_server.clone(),
            args: devices.map_or(Vec::new(), |names| owned(&["-d", &names])),
        };
        let mut env = peer_to_peer(rig, dies).unwrap_or_default();
        // RDMA would bypass an ssh tunnel.
        env.insert("GGML_RPC_NO_RDMA".to_owned(), "1".to_owned());
        LentServer {
            dies: dies.to_vec(),
            address: SocketAddrV4::new(Ipv4Addr::LOCALHOST, port),
            env,
            command,
        }
    }

    /// Returns what to run on each of the rig's other hosts.
    pub(crate) fn workers(
        &self,
        rig: &Rig,
        servers: &[RpcServer],
    ) -> Result<Vec<Worker>, CommandError> {
        let mut workers = Vec::new();
        // The servers are in the order of the layers, which keeps each host's together.
        for on_host in servers.chunk_by(|a, b| a.host == b.host) {
            let mut addresses = BTreeMap::new();
            for server in on_host {
                let dies = server.dies.iter().filter_map(|&die| rig.within_host(die));
                addresses.extend(dies.map(|die| (die, &server.address)));
            }
            // A remote has no die that the rig can number, and its server runs already.
            let Some(first) = addresses.values().next() else {
                continue;
            };
            let dies = joined(addresses.keys(), ",");
            let argv = owned(&[
                "barswap", "serve", "--worker", "--die", &dies, "--listen", first,
            ]);
            let command = shell_line(&BTreeMap::new(), &argv)?;
            workers.push(Worker {
                host: on_host[0].host,
                argv,
                command,
            });
        }
        Ok(workers)
    }

    /// Returns the `barswap serve` command for exactly this placement, with `extra` as the flags
    /// after `--`.
    pub(crate) fn serve(
        &self,
        rig: &Rig,
        model: &str,
        request: &Request,
        placement: &Placement,
        servers: &[RpcServer],
        extra: &[String],
    ) -> Vec<String> {
        let settings = &placement.fit.settings;
        let exact = Request {
            context: Some(settings.context),
            ubatch: Some(settings.ubatch),
            flash_attention: Some(settings.flash_attention),
            n_cpu_moe: settings.n_cpu_moe,
            instances: 1,
            cards: Vec::new(),
            dies: placement.own_dies(rig).into_iter().sorted().collect(),
            ..request.clone()
        };
        let mut words = owned(&["barswap", "serve"]);
        words.extend(self.socket_option());
        words.push(model.to_owned());
        words.extend(exact.options());
        let remotes = joined(servers.iter().map(|server| &server.address), ",");
        words.extend(owned(&["--remote", &remotes]));
        if self.server != Self::default().server {
            words.extend(owned(&["--server", &self.server]));
        }
        match &self.devices {
            Devices::Prefixed(prefix) => words.extend(owned(&["--device-prefix", prefix])),
            Devices::Unnamed if !self.is_simulated => {
                words.extend(owned(&["--device-prefix", "none"]))
            }
            Devices::Unnamed | Devices::Usual => {}
        }
        if !extra.is_empty() {
            words.push("--".to_owned());
            words.extend_from_slice(extra);
        }
        words
    }
}
