//! What a running barswapd says of its machine. It decides what can be leased.

use std::path::Path;

use anyhow::{Context, Result};
use barswap_client::Client;
use barswap_core::config::Config;
use barswap_core::machine::inventory::Inventory;
use barswap_core::machine::live::System;
use barswap_core::machine::report::Report;
use barswap_core::machine::snapshot;
use barswap_plan::rig::Rig;
use barswap_plan::{Instance, Launch, Plan, Planner};
use barswap_protocol::Status;
use nix::unistd::Uid;

pub struct Daemon {
    pub status: Status,
    report: Report,
    pub config: Config,
}

impl Daemon {
    pub fn ask(socket: &Path) -> Result<Self> {
        let mut client = Client::connect(socket)?;
        let status = client.status()?;
        let described = client.describe()?;
        let config: Config = serde_json::from_value(described.config).context(
            "barswapd's config has keys that this barswap does not know; restart barswapd",
        )?;
        let mut report = snapshot::parse(&described.snapshot)?;
        if !status.simulated {
            // Anyone may read which CPU a device is on, and the daemon has no use for that, so the
            // facts are read here.
            report.facts = System::default().report(&config.board_table())?.facts;
        }
        Ok(Self {
            status,
            report,
            config,
        })
    }

    pub fn rig(&self, config: &Config) -> Result<Rig> {
        Ok(Rig::of("barswapd's machine", &self.report, config)?)
    }

    /// Returns whether the rig is a description of the daemon's machine.
    pub fn has_the_cards_of(&self, rig: &Rig) -> bool {
        let inventory = Inventory::of(rig.machine(), &self.config.board_table());
        let described = inventory.cards.iter();
        let described = described.map(|card| (card.board.id, card.dies.len()));
        let actual = self.status.cards.iter();
        described.eq(actual.map(|card| (card.id, card.dies.len())))
    }

    /// Returns why the daemon would not grant a plan's leases, however long the commands waited.
    pub fn refusal(&self, plan: &Plan) -> Result<Option<String>> {
        // The plan may rest on another rig file or config, so it is checked against the daemon's
        // own.
        let rig = self.rig(&self.config)?;
        if let Some(reason) = Planner::new(&rig, &[], Launch::default()).refusal(plan) {
            return Ok(Some(format!("as barswapd is set up now, {reason}")));
        }
        let all: Vec<_> = plan.instances.iter().flat_map(Instance::own_dies).collect();
        let is_real = !self.status.simulated;
        for die in self.status.dies().filter(|die| all.contains(&die.index)) {
            let index = die.index;
            if let Some(reason) = &die.unavailable {
                return Ok(Some(format!("die {index} cannot be leased: {reason}")));
            }
            if is_real && die.needs_module && !self.status.module {
                return Ok(Some(format!(
                    "die {index} needs barswap's kernel module. Run `sudo barswap setup`, and then \
                     `sudo modprobe barswap`"
                )));
            }
        }
        let has_quota = is_real && !Uid::effective().is_root();
        match self.config.quota().dies {
            Some(most) if has_quota && all.len() > most => Ok(Some(format!(
                "barswapd's max_dies_per_user is {most}. Plan for fewer dies, or have that raised"
            ))),
            _ => Ok(None),
        }
    }
}
