//! Works out what follows from all the instances that run together: who must wait, and how much RAM
//! is left.

use std::collections::BTreeSet;

use barswap_core::shrink;
use barswap_protocol::Backend;
use barswap_protocol::size::{GIB, Size};
use barswap_protocol::text::named;

use super::{Planner, SYSTEM_RAM, Taken};
use crate::describe::JointSettings;
use crate::place::Placed;
use crate::request::MAX_DIES;
use crate::rig::Rig;

/// llama-server's default for its prompt cache.
const MAX_CACHE_RAM: u64 = 8 * GIB;

impl Planner<'_> {
    pub(super) fn joint_settings(&mut self, set: &[Placed]) -> JointSettings {
        let rig = self.rig;
        let seating = &mut self.seatings.present;
        let taken = Taken::by(set);
        let mut runnable: Vec<_> = set.iter().flat_map(|placed| &placed.placements).collect();
        runnable.retain(|placement| placement.obstacle.is_none());
        let instances: Vec<_> = runnable
            .iter()
            .map(|placement| placement.own_dies(rig))
            .collect();
        let wanted = instances.len();
        let running = seating.at_once(&instances);
        let mut notes = Vec::new();
        let mut all_dies = runnable.iter().flat_map(|placement| &placement.dies);
        if all_dies.any(|&die| rig.is_paged(die)) {
            notes.push(
                "This rests on paging, which NVIDIA's driver has never met. Trust it only once \
                 `barswap selftest` has passed it on your machine."
                    .to_owned(),
            );
            if would_shrink(rig) {
                notes.push(
                    "With `shrink = true` in barswapd's config, these cards would need no paging. \
                     `sudo barswap setup` writes that."
                        .to_owned(),
                );
            }
        }
        if instances.iter().any(|dies| dies.len() == MAX_DIES) {
            notes.push(format!(
                "A llama.cpp that is built with BLAS takes one die fewer than these {MAX_DIES}."
            ));
        }

        let dies = instances.iter().flatten();
        let leases: BTreeSet<_> = dies.filter_map(|&die| seating.lease_on(die)).collect();
        let cause = if leases.is_empty() {
            "slots".to_owned()
        } else {
            named("lease", leases)
        };
        match wanted - running {
            0 => {}
            _ if wanted == 1 => notes.push(format!("The command will first wait for {cause}.")),
            _ => notes.push(format!(
                "Only {running} of the {wanted} instances can run now; the others will wait for \
                 {cause}."
            )),
        }
        if !seating.knows_slots && instances.iter().any(|dies| !dies.is_empty()) {
            notes.push(
                "The slots were not checked, since the memory map is unknown. Plan again as root, \
                 or with barswapd running."
                    .to_owned(),
            );
        }

        let spare = rig.ram().map(|ram| ram.checked_sub(SYSTEM_RAM + taken.ram));
        if spare == Some(None) && wanted > 0 {
            let needed = Size(SYSTEM_RAM + taken.ram);
            let ram = Size(rig.ram().unwrap_or(0));
            notes.push(format!(
                "The host needs about {needed} of RAM for this, and has {ram}."
            ));
        }
        // The prompt caches get half of the spare RAM. The rest is for the page cache, which the
        // weights pass through.
        let cache_ram =
            (spare.flatten().unwrap_or(0) / 2 / wanted.max(1) as u64).min(MAX_CACHE_RAM);
        JointSettings { cache_ram, notes }
    }
}

/// Returns whether the rig has dies that are known to shrink, and a config that says nothing of it.
fn would_shrink(rig: &Rig) -> bool {
    let mut config = rig.config().clone();
    let is_unset = config.shrink.replace(true).is_none() && config.backend != Backend::Rescan;
    is_unset && shrink::predict(rig.machine().clone(), &config, &[]) != *rig.machine()
}
