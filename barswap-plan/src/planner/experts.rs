//! Finds how few of a model's experts must stay in host RAM for the rest to fit on dies.

use super::{Planner, Taken};
use crate::place::{Fitter, last_true};
use crate::remedies::Outcome;
use crate::request::Request;

impl Planner<'_> {
    /// Returns the least `--n-cpu-moe` that puts every layer on a die, as a remedy.
    pub(super) fn experts_remedy(&mut self, failed: &Fitter, taken: &Taken) -> Option<String> {
        let model = failed.model;
        if !model.has_experts_in(model.blocks()) {
            return None;
        }
        let with = |n_cpu_moe| Request {
            n_cpu_moe,
            ..failed.request.clone()
        };
        // The search leaves RAM out, so that a larger number never fits worse.
        let mut is_too_few = |count| {
            let request = with(count);
            let fitter = self.fitter(model, &request).ok();
            let placed = fitter.and_then(|mut fitter| self.place_within(&mut fitter, taken, None));
            placed.is_none_or(|all| Outcome::of(&all) == Outcome::Fails)
        };
        let least = if is_too_few(0) {
            last_true(0, model.blocks(), is_too_few) + 1
        } else {
            0
        };
        (self.attempt(model, &with(least), taken)? == Outcome::OnDies).then(|| {
            format!("--n-cpu-moe {least}, the fewest experts in host RAM with every layer on a die")
        })
    }
}
