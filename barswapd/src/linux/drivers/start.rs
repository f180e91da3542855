//! Binding dies as barswapd starts. Unlike a lease's, each of these fails alone.

use std::fs::{self, OpenOptions};

use anyhow::{Context, Result};
use barswap_protocol::DieIndex;
use serde::{Deserialize, Serialize};

use super::{
    Binding, Detach, after_bind, bind, bound_nodes, detach, nodes, nvidia, offer, settle_udev,
};
use crate::linux::tools::NotLoaded;

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub dies: Vec<Binding>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Each GPU is opened once, and only the resident dies keep their driver.
    Trial,
    /// The dies are made ordinary GPUs.
    Service {
        /// Whether the driver was loaded during a trial, when udev's rules were kept from acting.
        was_muted: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    /// Whether the driver could not be loaded at all, which says nothing of the die.
    pub has_no_driver: bool,
}

impl Start {
    pub fn run(&self) -> Result<Vec<(DieIndex, Failure)>> {
        offer(&self.dies)?;
        let mut outcomes: Vec<_> = self.dies.iter().map(bind).collect();
        let is_nvidias =
            |(die, bound): (&Binding, &Result<()>)| bound.is_ok() && die.driver == nvidia::DRIVER;
        let has_nvidia = self.dies.iter().zip(&outcomes).any(is_nvidias);
        if has_nvidia && let Purpose::Service { was_muted } = self.purpose {
            if was_muted {
                nvidia::announce()?;
            }
            nvidia::prepare_for_cuda()?;
        }
        settle_udev()?;
        for (die, outcome) in self.dies.iter().zip(&mut outcomes) {
            if outcome.is_ok() {
                *outcome = if self.purpose == Purpose::Trial {
                    open_once(die)
                } else {
                    publish(die)
                };
            }
        }
        if self.purpose != Purpose::Trial {
            self.run_after_bind(&mut outcomes)?;
        }

        let mut leased = self.dies.clone();
        leased.retain(|die| !die.is_resident);
        detach(
            &Detach {
                dies: leased,
                ..Detach::default()
            },
            |_| Ok(()),
        )?;

        let failures = self.dies.iter().zip(outcomes);
        Ok(failures
            .filter_map(|(die, outcome)| Some((die.index, failure(die, &outcome.err()?))))
            .collect())
    }

    /// Runs the owner's command for the dies that are ready, and notes where that fails.
    fn run_after_bind(&self, outcomes: &mut [Result<()>]) -> Result<()> {
        let mut ready = Vec::new();
        let mut their_outcomes = Vec::new();
        for (die, outcome) in self.dies.iter().zip(outcomes) {
            if outcome.is_ok() && die.after_bind.is_some() {
                ready.push((die, nodes::find(die)?));
                their_outcomes.push(outcome);
            }
        }
        for (outcome, result) in their_outcomes.into_iter().zip(after_bind::run(&ready)) {
            *outcome = result;
        }
        Ok(())
    }
}

fn failure(die: &Binding, error: &anyhow::Error) -> Failure {
    let reason = format!("{error:#}");
    // A later die may have loaded the driver, though that failed for this one.
    let lacked_driver = error.is::<NotLoaded>() || !super::driver_dir(&die.driver).exists();
    // NVIDIA's module does not stay loaded if it has refused every die, and modprobe then says
    // this.
    Failure {
        has_no_driver: lacked_driver && !reason.contains("No such device"),
        reason,
    }
}

/// NVIDIA's driver looks only at BAR0 when it binds, and starts the GPU at the first open.
fn open_once(die: &Binding) -> Result<()> {
    for node in bound_nodes(die)? {
        let is_ours = nodes::create(&node.path, node.major, node.minor)?;
        let opened = OpenOptions::new().read(true).write(true).open(&node.path);
        if is_ours {
            fs::remove_file(&node.path)?;
        }
        opened.with_context(|| format!("cannot open its node from the {} driver", die.driver))?;
    }
    Ok(())
}

fn publish(die: &Binding) -> Result<()> {
    bound_nodes(die)?
        .iter()
        .try_for_each(|node| nvidia::publish(&node.path, node.major, node.minor))
}
