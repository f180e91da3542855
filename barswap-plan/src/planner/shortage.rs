//! Names the limit that a model ran into.

use barswap_protocol::size::Size;
use barswap_protocol::text::counted;

use super::{Planner, Taken, ram_for_each};
use crate::place::{Fitter, available};
use crate::request::MAX_DIES;
use crate::settings::SplitMode;

impl Planner<'_> {
    pub(super) fn shortage(&self, fitter: &Fitter, taken: &Taken) -> String {
        let request = fitter.request;
        let instances = request.instances;
        let whose = if !taken.dies.is_empty() {
            "the other models leave"
        } else if request.names_dies() {
            "--card and --die leave"
        } else {
            "the rig has"
        };
        let dies = available(&self.seatings.present, fitter, &taken.dies);
        let count = dies.len();
        let context = fitter.settings.context;
        if count == 0 {
            return format!("{whose} no die that can be used");
        } else if count < instances {
            return format!("{instances} instances need a die each, and {whose} {count}");
        }
        let experts = fitter.least_on_host();
        if let Some(room) = ram_for_each(self.rig.ram(), taken, instances)
            && fitter.settings.n_cpu_moe > 0
            && experts > room
        {
            return format!(
                "with the experts of {} it takes {} of host RAM, and can have {}. Ask for fewer \
                 of them there",
                counted(fitter.settings.n_cpu_moe, "layer"),
                Size(experts),
                Size(room),
            );
        }
        let mut memory: Vec<_> = dies
            .iter()
            .map(|&die| self.rig.die(die).gpu.memory)
            .collect();
        memory.sort_unstable_by(|a, b| b.cmp(a));
        let block = fitter.least_for_a_block(&dies);
        let is_tensor = request.split == Some(SplitMode::Tensor);
        if !is_tensor && block.saturating_add(request.margin) > memory[0] {
            return format!(
                "at {context} tokens of context one layer needs {} with its cache and compute \
                 buffer, and a die has {} less a margin of {}",
                Size(block),
                Size(memory[0]),
                Size(request.margin),
            );
        }

        let allowed = request.max_dies.unwrap_or(usize::MAX);
        let most = (count / instances).min(allowed).min(MAX_DIES);
        let why = if most == count / instances {
            match instances {
                1 => format!("all that {whose}"),
                _ => format!("each instance's share of the {count} that {whose}"),
            }
        } else if most == allowed {
            "all that --max-dies allows".to_owned()
        } else {
            "the most that llama.cpp takes".to_owned()
        };
        let ending = if is_tensor {
            " under a tensor split".to_owned()
        } else if let Some(ram) = self.rig.ram() {
            format!(", even with overflow into {} of RAM", Size(ram))
        } else {
            String::new()
        };
        format!(
            "{} of weights and {context} tokens of context do not fit on {} ({}){ending}. \
             That is {why}",
            Size(fitter.model.weights()),
            counted(most, "die"),
            Size(memory[..most].iter().sum()),
        )
    }
}
