//! Finding the rig to plan for, and what its daemon has leased.

use std::path::Path;

use anyhow::{Context, Result};
use barswap_client::{Client, Error};
use barswap_core::config::Config;
use barswap_core::file;
use barswap_core::machine::inventory::Inventory;
use barswap_core::machine::live::System;
use barswap_core::machine::report::Report;
use barswap_core::machine::snapshot;
use barswap_core::protocol::DEFAULT_SOCKET;
use barswap_core::protocol::status::{LeaseStatus, Status};
use barswap_plan::rig::{Remote, Rig};
use barswap_plan::{Devices, Launch, Planner};

use super::args::Target;

pub struct Found {
    pub rig: Rig,
    leases: Vec<LeaseStatus>,
    pub launch: Launch,
    /// `None` unless the rig is a running daemon's.
    pub daemon_config: Option<Config>,
    pub notes: Vec<String>,
}

struct Daemon {
    status: Status,
    report: Report,
    config: Config,
}

impl Found {
    pub fn new(socket: &Path, target: &Target) -> Result<Self> {
        let mut notes = Vec::new();
        let mut daemon = match Daemon::ask(socket) {
            Ok(daemon) => Some(daemon),
            Err(error) if matches!(error.downcast_ref(), Some(Error::NotRunning(_))) => None,
            Err(error) => {
                notes.push(format!("The plan knows of no leases: {error:#}."));
                None
            }
        };
        let load = |config: &Config, daemon: Option<&Daemon>| -> Result<Rig> {
            Ok(match (&target.rig, daemon) {
                (Some(rig), _) => Rig::load(rig, config)?,
                (None, Some(daemon)) => Rig::of("barswapd's machine", &daemon.report, config)?,
                (None, None) => {
                    let report = System::default().report(&config.board_table())?;
                    Rig::of("this machine", &report, config)?
                }
            })
        };
        let own_config = || Config::load(target.config.as_deref());
        let config = match &daemon {
            Some(daemon) if target.config.is_none() => daemon.config.clone(),
            _ => own_config()?,
        };
        let mut rig = load(&config, daemon.as_ref())?;
        if daemon.take_if(|daemon| !daemon.has_the_cards_of(&rig)).is_some() {
            rig = load(&own_config()?, None)?;
        }
        if let Some(figures) = &target.measured {
            rig = rig.with_measured(figures)?;
        }

        let is_simulated = daemon.as_ref().is_some_and(|daemon| daemon.status.simulated);
        let mut launch = Launch::default();
        launch.server.clone_from(&target.server);
        launch.rpc_server = target.rpc_server.clone().unwrap_or(launch.rpc_server);
        launch.is_simulated = is_simulated;
        launch.settings = barswap_plan::request::Setting::all();
        if socket != Path::new(DEFAULT_SOCKET) {
            let socket = std::path::absolute(socket)?;
            launch.socket = Some(socket.to_str().context("the socket's path is not UTF-8")?.into());
        }
        launch.server_help = target.server_help()?;
        launch.devices = match &target.device_prefix {
            Some(none) if none.eq_ignore_ascii_case("none") => Devices::Unnamed,
            Some(prefix) => Devices::Prefixed(prefix.clone()),
            None if is_simulated => {
                notes.push("barswapd's dies are simulated, so the command names no device.".into());
                Devices::Unnamed
            }
            None => Devices::Usual,
        };
        if (target.rig.is_none() || daemon.is_some()) && !is_simulated {
            notes.extend(lack_of_a_driver(&rig, &config));
        }
        let (leases, daemon_config) = daemon.map(|it| (it.status.leases, it.config)).unzip();
        Ok(Self { rig, leases: leases.unwrap_or_default(), launch, daemon_config, notes })
    }

    /// For a machine that has no dies to give.
    pub fn of_remotes(target: &Target, launch: Launch, remotes: &[Remote]) -> Result<Self> {
        let report = System::default().report(&Config::default().board_table())?;
        let mut rig = Rig::of_remotes(report, remotes)?;
        if let Some(figures) = &target.measured {
            rig = rig.with_measured(figures)?;
        }
        let notes =
            vec!["barswapd is not running here, so only the remotes' dies are used.".into()];
        Ok(Self { rig, leases: Vec::new(), launch, daemon_config: None, notes })
    }

    /// The daemon has the last word, whatever config was named.
    pub fn allows_sharing(&self) -> bool {
        self.daemon_config.as_ref().unwrap_or(self.rig.config()).allow_shared
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner::new(&self.rig, &self.leases, self.launch.clone())
    }
}

impl Target {
    pub fn server_help(&self) -> Result<Option<String>> {
        let read = |path| file::load(path, |text| Ok(text.into()));
        Ok(self.server_help.as_deref().map(read).transpose()?)
    }
}

impl Daemon {
    fn ask(socket: &Path) -> Result<Self> {
        let mut client = Client::connect(socket)?;
        let (status, described) = (client.status()?, client.describe()?);
        let mut report = snapshot::parse(&described.snapshot)?;
        if !status.simulated {
            // Anyone may read which CPU a device is on, and the daemon has no use for it.
            report.facts = System::default().report(&described.config.board_table())?.facts;
        }
        Ok(Self { status, report, config: described.config })
    }

    /// Whether the rig is a description of the daemon's machine.
    fn has_the_cards_of(&self, rig: &Rig) -> bool {
        let inventory = Inventory::of(rig.machine(), &self.config.board_table());
        let described = inventory.cards.iter().map(|card| (card.board.id, card.dies.len()));
        described.eq(self.status.cards.iter().map(|card| (card.id, card.dies.len())))
    }
}

fn lack_of_a_driver(rig: &Rig, config: &Config) -> Option<String> {
    let layout = barswap_core::layout::Layout::new(rig.machine().clone(), config);
    let lacks = layout.managed_dies().any(|die| layout.driver_for(die.index).is_none());
    lacks.then(|| {
        "CUDA will find no die until barswapd's config has driver = \"nvidia\".".to_owned()
    })
}
