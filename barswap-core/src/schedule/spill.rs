//! A lease's overflow tier: more dies of its own card, under a lease of their own.

use super::refusal::{check_dies, check_possible};
use super::{Lease, Refusal, Scheduler};
use crate::DieIndex;
use crate::seating::need::{Need, Want};
use crate::text::named;

impl Scheduler {
    /// What to ask for, so that `lease` gets `siblings`, or else the first that it lacks.
    ///
    /// # Errors
    /// If they are on another card, or can never be routed beside it.
    pub fn spill_need(
        &self,
        lease: &Lease,
        siblings: Option<Vec<DieIndex>>,
    ) -> Result<Need, Refusal> {
        let (id, inventory) = (lease.id, self.layout.inventory());
        let never = |reason: String| Err(Refusal::NeverFits(reason));
        if self.layout.is_by_kernel() {
            return never(format!(
                "lease {id} cannot grow under the rescan backend; lease the whole card instead"
            ));
        }
        let with_tiers = self.leases().filter(|other| other.is_or_spills(id));
        let held: Vec<_> = with_tiers.flat_map(Lease::dies).collect();
        let on_its_cards = || lease.dies().flat_map(|die| &inventory.card_of(die).dies).copied();
        let first = on_its_cards().find(|die| !held.contains(die));
        let Some(siblings) = siblings.or(first.map(|die| vec![die])) else {
            return never(format!(
                "lease {id} has every die of its card; spill to host RAM instead"
            ));
        };
        check_dies(&self.layout, &siblings)?;
        for &die in &siblings {
            if held.contains(&die) {
                return Err(Refusal::Invalid(format!("lease {id} has die {die} already")));
            }
            if !on_its_cards().any(|own| own == die) {
                let instead = first.map_or(String::new(), |die| format!("die {die}, then "));
                return never(format!(
                    "die {die} is on card {}, and lease {id} holds {}. Data for another card goes \
                     through the host, so its die is no faster a tier than host RAM; spill to \
                     {instead}host RAM",
                    inventory.die(die).card,
                    named("die", lease.dies()),
                ));
            }
        }
        let mut together = [held.as_slice(), &siblings].concat();
        together.sort_unstable();
        check_possible(self, &Need::new(Want::Dies(together), lease.access))?;
        Ok(Need::new(Want::Dies(siblings), lease.access))
    }
}
