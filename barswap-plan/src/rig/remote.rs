//! Dies that other hosts lend through RPC servers. Only their memory is known.

use barswap_core::config::Config;
use barswap_core::machine::report::Report;
use barswap_core::rig::{Description, Nic, Rate};
use barswap_protocol::{CardIndex, DieIndex};
use itertools::Itertools;

use super::gpu::K80;
use super::{DieSpec, Gpu, Rig, RigError};

/// The rate that is assumed for a rig that names no NIC: a gigabit a second.
const USUAL_NETWORK: Rate = Rate(125e6);

/// One RPC server on another host. It counts as a card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Its address, as HOST:PORT.
    pub address: String,
    /// The bytes that each of its dies has for a model.
    pub memory: Vec<u64>,
}

impl Remote {
    fn host(&self) -> &str {
        self.address
            .rsplit_once(':')
            .map_or(&self.address, |(host, _)| host)
    }
}

impl Rig {
    /// Returns this rig's first host, with the remotes' dies after its own, host by host.
    ///
    /// # Errors
    /// Fails if that makes too many dies.
    pub fn with_remotes(&self, remotes: &[Remote]) -> Result<Self, RigError> {
        let mut description = self.description.clone();
        description.interconnect.hosts = 1;
        let name = self.name.clone();
        Self::new(name, description, self.config.clone(), remotes.to_vec())
    }

    /// Returns a rig of only the remotes' dies, for a machine that has none to give.
    ///
    /// # Errors
    /// Fails if there are no dies, or too many.
    pub fn of_remotes(mut report: Report, remotes: &[Remote]) -> Result<Self, RigError> {
        report.machine.devices.clear();
        let description = Description::captured(report);
        let name = "other hosts".to_owned();
        Self::new(name, description, Config::default(), remotes.to_vec())
    }

    pub(super) fn add_remotes(&mut self, mut remotes: Vec<Remote>) {
        let hosts: Vec<_> = remotes
            .iter()
            .map(Remote::host)
            .unique()
            .map(str::to_owned)
            .collect();
        let number = |remote: &Remote| {
            hosts
                .iter()
                .take_while(|host| *host != remote.host())
                .count()
        };
        remotes.sort_by_key(number);
        let first_card = self.dies.last().map_or(0, |die| die.card.0 + 1);
        let stand_in = Gpu::of(K80, "another host's GPU", None, &[], &mut Vec::new());
        for (card, remote) in (first_card..).map(CardIndex).zip(remotes) {
            for &memory in &remote.memory {
                let gpu = Gpu {
                    memory,
                    is_calibrated: false,
                    is_guess: true,
                    ..stand_in.clone()
                };
                let index = DieIndex(self.dies.len());
                let host = 1 + number(&remote);
                self.dies.push(DieSpec {
                    index,
                    card,
                    host,
                    gpu,
                });
            }
            self.remotes.insert(card, remote);
        }
        let rate = self.measured().network.unwrap_or(USUAL_NETWORK);
        let nics = &mut self.description.interconnect.nics;
        if nics.is_empty() && !self.remotes.is_empty() {
            nics.push(Nic::ethernet(rate));
        }
    }

    /// Returns the RPC server that lends a die, if one does.
    pub(crate) fn remote(&self, die: DieIndex) -> Option<&Remote> {
        self.remotes.get(&self.die(die).card)
    }

    /// Returns the number by which the die's own host knows it, or `None` for a remote's die.
    pub(crate) fn within_host(&self, die: DieIndex) -> Option<DieIndex> {
        let first = self.die(die).host * self.attachments.len();
        self.remote(die).is_none().then(|| DieIndex(die.0 - first))
    }
}
