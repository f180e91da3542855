//! Finds the rig to plan for, and what its daemon has leased.

use std::path::Path;

use anyhow::{Context, Result};
use barswap_client::Error;
use barswap_core::config::Config;
use barswap_core::file;
use barswap_core::layout::Layout;
use barswap_core::machine::live::System;
use barswap_plan::rig::{Remote, Rig};
use barswap_plan::{Devices, Instance, Launch, Plan, Planner, Setting};
use barswap_protocol::{DEFAULT_SOCKET, DieIndex};

use super::args::Target;
use super::before_setup;
use super::daemon::Daemon;

const NO_DRIVER: &str = "CUDA will find no die until barswapd's config names a driver. Run `sudo \
                         barswap setup`";
const NOT_SET_UP: &str = "this machine has not been set up. Run `sudo barswap setup`";

/// What was found out about the machine to plan for.
pub struct Survey {
    pub rig: Rig,
    daemon: Option<Daemon>,
    /// What keeps every command from working on this machine.
    refusal: Option<String>,
    without_driver: Vec<DieIndex>,
    pub launch: Launch,
    pub notes: Vec<String>,
}

impl Survey {
    pub fn new(socket: &Path, target: &Target) -> Result<Self> {
        let mut notes = Vec::new();
        let mut refusal = None;
        let mut daemon = match Daemon::ask(socket) {
            Ok(daemon) => Some(daemon),
            Err(error) if matches!(error.downcast_ref(), Some(Error::NotRunning(_))) => None,
            Err(error) => {
                notes.push(format!("The plan knows of no leases: {error:#}."));
                if target.rig.is_none()
                    && matches!(error.downcast_ref(), Some(Error::NoPermission(_)))
                {
                    refusal = Some(error.to_string());
                }
                None
            }
        };
        let load = |config: &Config, daemon: Option<&Daemon>| -> Result<Rig> {
            Ok(match (&target.rig, daemon) {
                (Some(rig), _) => Rig::load(rig, config)?,
                (None, Some(daemon)) => daemon.rig(config)?,
                (None, None) => {
                    let report = System::default().report(&config.board_table())?;
                    Rig::of("this machine", &report, config)?
                }
            })
        };
        let own_config = || Config::load(target.config.as_deref());
        let mut config = match &daemon {
            Some(daemon) if target.config.is_none() => daemon.config.clone(),
            _ => own_config()?,
        };
        // These two keys are always the daemon's, whatever config was named.
        if let Some(daemon) = &daemon {
            config.backend = daemon.config.backend;
            config.allow_shared = daemon.config.allow_shared;
        }
        let mut rig = load(&config, daemon.as_ref())?;
        if let Some(running) = &daemon
            && !running.has_the_cards_of(&rig)
        {
            daemon = None;
            rig = load(&own_config()?, None)?;
        }
        if daemon.is_none()
            && let Some((assumed, note)) = before_setup::assume(&rig, target)
        {
            rig = load(&assumed, None)?;
            config = assumed;
            notes.push(note);
            if target.rig.is_none() {
                refusal.get_or_insert_with(|| NOT_SET_UP.to_owned());
            }
        }
        if let Some(figures) = &target.measured {
            rig = rig.with_measured(figures)?;
        }

        let is_simulated = daemon
            .as_ref()
            .is_some_and(|daemon| daemon.status.simulated);
        let mut launch = Launch::default();
        launch.server.clone_from(&target.server);
        launch.rpc_server = target.rpc_server.clone().unwrap_or(launch.rpc_server);
        launch.is_simulated = is_simulated;
        launch.settings = Setting::all();
        if socket != Path::new(DEFAULT_SOCKET) {
            let socket = std::path::absolute(socket)?;
            let socket = socket.to_str().context("the socket's path is not UTF-8")?;
            launch.socket = Some(socket.to_owned());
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

        let is_this_machine = (target.rig.is_none() || daemon.is_some()) && !is_simulated;
        let mut without_driver = Vec::new();
        if is_this_machine {
            let config = daemon.as_ref().map_or(&config, |daemon| &daemon.config);
            without_driver = dies_without_driver(&rig, config);
        }
        if !without_driver.is_empty() {
            notes.push(format!("{NO_DRIVER}."));
        }
        Ok(Self {
            rig,
            daemon,
            refusal,
            without_driver,
            launch,
            notes,
        })
    }

    /// Returns a survey of only the remotes, for a machine that has no dies to give.
    pub fn of_remotes(target: &Target, launch: Launch, remotes: &[Remote]) -> Result<Self> {
        let report = System::default().report(&Config::default().board_table())?;
        let mut rig = Rig::of_remotes(report, remotes)?;
        if let Some(figures) = &target.measured {
            rig = rig.with_measured(figures)?;
        }
        let notes =
            vec!["barswapd is not running here, so only the remotes' dies are used.".into()];
        Ok(Self {
            rig,
            daemon: None,
            refusal: None,
            without_driver: Vec::new(),
            launch,
            notes,
        })
    }

    /// Returns whether the rig is the machine of a running daemon.
    pub fn has_daemon(&self) -> bool {
        self.daemon.is_some()
    }

    pub fn planner(&self) -> Planner<'_> {
        let daemon = self.daemon.as_ref();
        let leases = daemon.map_or(&[][..], |daemon| &daemon.status.leases);
        Planner::new(&self.rig, leases, self.launch.clone())
    }

    /// Refuses a plan whose commands would fail on this machine as it is.
    pub fn check(&self, plan: &mut Plan) -> Result<()> {
        let dies: Vec<_> = plan.instances.iter().flat_map(Instance::own_dies).collect();
        if let Some(daemon) = &self.daemon
            && let Some(reason) = daemon.refusal(plan)?
        {
            plan.refuse(reason);
        } else if let Some(reason) = &self.refusal {
            plan.refuse(reason.clone());
        } else if dies.iter().any(|die| self.without_driver.contains(die)) {
            plan.refuse(NO_DRIVER.to_owned());
        }
        Ok(())
    }
}

impl Target {
    pub fn server_help(&self) -> Result<Option<String>> {
        let read = |path| file::load(path, |text| Ok(text.into()));
        Ok(self.server_help.as_deref().map(read).transpose()?)
    }
}

fn dies_without_driver(rig: &Rig, config: &Config) -> Vec<DieIndex> {
    let layout = Layout::new(rig.machine().clone(), config);
    layout
        .managed_dies()
        .map(|die| die.index)
        .filter(|&die| layout.driver_for(die).is_none())
        .collect()
}
