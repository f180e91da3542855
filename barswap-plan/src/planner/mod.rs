//! Turns requests into plans: it places every instance, and then checks how they share the slots
//! and RAM.

mod experts;
mod joint;
mod lending;
mod shortage;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use barswap_core::seating::capacity_of;
use barswap_protocol::size::{GIB, MIB};
use barswap_protocol::{DieIndex, LeaseStatus};
use itertools::Itertools;

use crate::command::Launch;
use crate::describe;
use crate::model::Model;
use crate::place::{self, Fitter, Limits, Placed, Placement, Seating, Seatings};
use crate::plan::{AtOnce, Instance, Plan, PlanError};
use crate::remedies::{self, Outcome};
use crate::request::{MAX_DIES, Request, RequestError};
use crate::rig::{Gpu, Rig};

/// The host RAM that is left to the system.
const SYSTEM_RAM: u64 = GIB;
/// The host RAM that a llama-server takes for itself.
const PROCESS_RAM: u64 = 256 * MIB;

/// The most dies of a host for which [`Plan::at_once`] is counted. Counting seats an instance on
/// every die, and each is weighed in every slot against every other.
const MAX_COUNTED_DIES: usize = 32;

const PAGING_IS_OFF: &str = "its dies do not fit in the slots together, and paging is off. Run \
    `sudo barswap setup --paging`, or put `backend = \"paging\"` in barswapd's config and \
    restart it";

/// Makes plans for one rig.
pub struct Planner<'a> {
    rig: &'a Rig,
    leases: &'a [LeaseStatus],
    seatings: Seatings,
    launch: Launch,
}

/// What earlier models have been given.
#[derive(Clone, Default)]
struct Taken {
    dies: BTreeSet<DieIndex>,
    ram: u64,
}

type Failure = (usize, PlanError);

impl<'a> Planner<'a> {
    /// Returns a planner for a rig. `leases` are those of the rig's daemon, if it has one.
    pub fn new(rig: &'a Rig, leases: &'a [LeaseStatus], launch: Launch) -> Self {
        let idle = Seating::idle(rig);
        let seatings = Seatings {
            present: idle.with_leases(leases),
            idle,
        };
        Self {
            rig,
            leases,
            seatings,
            launch,
        }
    }

    /// Plans one model. An instance whose dies cannot work together has an `obstacle` in place of a
    /// command.
    ///
    /// # Errors
    /// Fails if the request makes no sense, or the model does not fit.
    pub fn plan(&mut self, model: &Model, request: &Request) -> Result<Plan, PlanError> {
        let mut plans = self
            .plan_together(&[(model, request)])
            .map_err(|(_, error)| error)?;
        Ok(plans.remove(0))
    }

    /// Plans models that run side by side, each instance on dies of its own. If only paging would
    /// let them, and it is off, this returns the plans with paging, and their `refusal` says so.
    ///
    /// # Errors
    /// Fails as [`Planner::plan`] does, with the position of the model that failed.
    pub fn plan_together(
        &mut self,
        models: &[(&Model, &Request)],
    ) -> Result<Vec<Plan>, (usize, PlanError)> {
        let plans = self.plan_as_configured(models);
        if let Ok(planned) = &plans
            && self.can_run_together(planned)
        {
            return plans;
        }
        let Some(mut paged) = self.plan_with_paging(models) else {
            return plans;
        };
        for (plan, unpaged) in paged.iter_mut().zip(plans.into_iter().flatten()) {
            if !unpaged.has_commands() {
                plan.without_sharing = unpaged.remedies;
            }
            // If the unpaged plan has no count, not even one instance runs without paging.
            let only_paged = |counts| AtOnce {
                exclusive: 0,
                ..counts
            };
            plan.at_once = unpaged.at_once.or(plan.at_once.map(only_paged));
        }
        for plan in &mut paged {
            plan.refuse(PAGING_IS_OFF.to_owned());
        }
        Ok(paged)
    }

    fn plan_with_paging(&self, models: &[(&Model, &Request)]) -> Option<Vec<Plan>> {
        let rig = self.rig.with_paging()?;
        let mut planner = Planner::new(&rig, self.leases, self.launch.clone());
        let plans = planner.plan_as_configured(models).ok()?;
        planner.can_run_together(&plans).then_some(plans)
    }

    fn plan_as_configured(&mut self, models: &[(&Model, &Request)]) -> Result<Vec<Plan>, Failure> {
        let mut set = Vec::new();
        for position in order(models) {
            set.push(self.place(models, position, &Taken::by(&set))?);
        }
        self.finish(vec![set])
    }

    /// Plans as [`Planner::plan_together`] does, but puts a model that cannot run beside the others
    /// into another [`Plan::set`], which may use the same dies. Instances that could not run beside
    /// the rest of their model's are left out, with a note.
    ///
    /// # Errors
    /// Fails as [`Planner::plan`] does, with the position of the model that failed.
    pub fn plan_in_sets(
        &mut self,
        models: &[(&Model, &Request)],
    ) -> Result<Vec<Plan>, (usize, PlanError)> {
        let overflow = |placements: &[Placement]| {
            placements
                .iter()
                .map(|placement| placement.fit.on_host)
                .max()
        };
        let mut sets: Vec<Vec<Placed>> = Vec::new();
        'models: for position in order(models) {
            let mut placed = self.place(models, position, &Taken::default())?;
            for set in &mut sets {
                let beside = self.place_instances(&mut placed.fitter, &Taken::by(set));
                let Some(beside) = beside else { continue };
                let earlier = set.iter().flat_map(|other| &other.placements);
                let all: Vec<_> = earlier.chain(&beside).collect();
                if overflow(&beside) <= overflow(&placed.placements) && self.run_at_once(&all) {
                    placed.placements = beside;
                    set.push(placed);
                    continue 'models;
                }
            }
            let wanted = placed.placements.len();
            while placed.placements.len() > 1
                && !self.run_at_once(&Vec::from_iter(&placed.placements))
            {
                placed.placements.pop();
            }
            if placed.placements.len() < wanted {
                let remedy = self
                    .rig
                    .with_paging()
                    .map_or("", |_| " Paging would run more.");
                placed.notes.push(format!(
                    "Only {} of the {wanted} instances of {} can run at once, so the others are \
                     left out.{remedy}",
                    placed.placements.len(),
                    placed.fitter.model.name,
                ));
            }
            sets.push(vec![placed]);
        }
        self.finish(sets)
    }

    /// Returns whether all the instances of these plans can run at once, with the rig to
    /// themselves.
    pub fn can_run_together(&mut self, plans: &[Plan]) -> bool {
        let instances = plans.iter().flat_map(|plan| &plan.instances);
        let leases: Vec<_> = instances.map(Instance::own_dies).collect();
        plans.iter().all(Plan::has_commands) && self.seatings.idle.at_once(&leases) == leases.len()
    }

    /// Returns why this rig would never grant the leases of a plan that was made for another setup
    /// of it.
    pub fn refusal(&mut self, plan: &Plan) -> Option<String> {
        let mut leases = plan.instances.iter().map(Instance::own_dies);
        leases
            .find_map(|dies| self.seatings.idle.admits(&dies).err())
            .map(|refusal| refusal.to_string())
    }

    /// Returns whether these placements can all run at once, with the rig to themselves.
    fn run_at_once(&mut self, placements: &[&Placement]) -> bool {
        let leases: Vec<_> = placements
            .iter()
            .map(|placement| placement.own_dies(self.rig))
            .collect();
        placements
            .iter()
            .all(|placement| placement.obstacle.is_none())
            && self.seatings.idle.at_once(&leases) == leases.len()
    }

    fn finish(&mut self, sets: Vec<Vec<Placed>>) -> Result<Vec<Plan>, Failure> {
        let mut plans = BTreeMap::new();
        // The count gives one model the whole rig, so it says nothing of several.
        let is_counted = sets.iter().flatten().count() == 1
            && self.seatings.idle.layout().inventory().dies.len() <= MAX_COUNTED_DIES;
        for (number, set) in sets.into_iter().enumerate() {
            let joint = self.joint_settings(&set);
            for mut placed in set {
                let at_once = if is_counted {
                    self.at_once(&mut placed.fitter, &placed.placements[0])
                } else {
                    None
                };
                let position = placed.position;
                let mut plan = describe::plan(self.rig, &self.launch, &joint, placed)
                    .map_err(|error| (position, PlanError::Invalid(error.to_string())))?;
                plan.at_once = at_once;
                plan.set = number;
                plans.insert(position, plan);
            }
        }
        Ok(plans.into_values().collect())
    }

    /// Places a model's instances, and finds remedies if they cannot run.
    fn place<'m>(
        &mut self,
        models: &[(&'m Model, &'m Request)],
        position: usize,
        taken: &Taken,
    ) -> Result<Placed<'m>, Failure>
    where
        'a: 'm,
    {
        let (model, request) = models[position];
        let invalid = |error: RequestError| (position, PlanError::Invalid(error.to_string()));
        self.check(request, models.len()).map_err(invalid)?;
        let mut fitter = self.fitter(model, request).map_err(invalid)?;
        let Some(placements) = self.place_instances(&mut fitter, taken) else {
            if let Some(gpu) = self.gpu_of_unknown_size(request) {
                return Err(invalid(RequestError::UnknownMemory {
                    name: gpu.name.clone(),
                    id: gpu.id,
                }));
            }
            let problem = self.shortage(&fitter, taken);
            let remedies = self.remedies(&fitter, taken);
            return Err((position, PlanError::NothingFits { problem, remedies }));
        };
        let outcome = Outcome::of(&placements);
        let mut remedies = Vec::new();
        let mut notes = Vec::new();
        if outcome == Outcome::Fails {
            remedies = self.remedies(&fitter, taken);
        } else if outcome == Outcome::Overflows
            && let Some(remedy) = self.experts_remedy(&fitter, taken)
        {
            notes.push(format!("It is usually faster with {remedy}."));
            remedies.push(remedy);
        }
        Ok(Placed {
            position,
            fitter,
            placements,
            remedies,
            notes,
        })
    }

    fn fitter<'m>(&self, model: &'m Model, request: &'m Request) -> Result<Fitter<'m>, RequestError>
    where
        'a: 'm,
    {
        let help = self.launch.server_help.as_deref();
        Fitter::new(self.rig, model, request, help, &self.launch.settings)
    }

    fn remedies(&mut self, failed: &Fitter, taken: &Taken) -> Vec<String> {
        let routable = capacity_of(self.seatings.idle.layout()).live_dies.max(1);
        let context = failed.settings.context;
        let mut found = remedies::find(failed.request, context, routable, |changed| {
            self.attempt(failed.model, changed, taken)
                .unwrap_or(Outcome::Fails)
        });
        found.extend(self.experts_remedy(failed, taken));
        found
    }

    /// Returns how well a changed request would run, or `None` if it cannot even be placed.
    fn attempt(&mut self, model: &Model, request: &Request, taken: &Taken) -> Option<Outcome> {
        request.check().ok()?;
        let mut fitter = self.fitter(model, request).ok()?;
        Some(Outcome::of(&self.place_instances(&mut fitter, taken)?))
    }

    fn check(&self, request: &Request, models: usize) -> Result<(), RequestError> {
        request.check()?;
        let dies = self.rig.dies();
        let layout = self.seatings.idle.layout();
        let cards = dies.last().map_or(0, |die| die.card.0 + 1);
        let named = (request.cards.iter().map(|card| ("card", card.0, cards)))
            .chain(request.dies.iter().map(|die| ("die", die.0, dies.len())));
        for (noun, index, count) in named {
            if index >= count {
                return Err(RequestError::NotInRig { noun, index, count });
            }
        }
        let has_remotes = dies.iter().any(|die| self.rig.remote(die.index).is_some());
        if has_remotes && (models > 1 || request.instances > 1) {
            return Err(RequestError::SharedRemote);
        }
        if !has_remotes && self.seatings.idle.knows_slots {
            layout.check_usable()?;
        }
        Ok(())
    }

    /// Returns a GPU of unknown size that the request could have had, and that might have held the
    /// model.
    fn gpu_of_unknown_size(&self, request: &Request) -> Option<&Gpu> {
        let dies = self.rig.dies().iter().filter(|die| request.allows(die));
        dies.map(|die| &die.gpu).find(|gpu| gpu.memory == 0)
    }

    fn place_instances(&mut self, fitter: &mut Fitter, taken: &Taken) -> Option<Vec<Placement>> {
        self.place_within(fitter, taken, self.rig.ram())
    }

    /// Places every instance. Without `ram` no layer overflows, and experts take any amount.
    fn place_within(
        &mut self,
        fitter: &mut Fitter,
        taken: &Taken,
        ram: Option<u64>,
    ) -> Option<Vec<Placement>> {
        let count = fitter.request.instances;
        let share = place::available(&self.seatings.present, fitter, &taken.dies).len() / count;
        let allowed = fitter.request.max_dies.unwrap_or(usize::MAX);
        let mut limits = Limits {
            taken: taken.dies.clone(),
            max_dies: allowed.min(share).min(MAX_DIES),
            overflow: ram_for_each(ram, taken, count),
        };
        let next = |_| {
            let placement = place::place(&mut self.seatings, fitter, &limits)?;
            limits.taken.extend(&placement.dies);
            Some(placement)
        };
        (0..count).map(next).collect()
    }

    /// Counts the instances, none larger than the first, that the free dies hold and that can run
    /// at once.
    fn at_once(&mut self, fitter: &mut Fitter, first: &Placement) -> Option<AtOnce> {
        if first.obstacle.is_some() || place::uses_rpc(self.rig, &first.dies) {
            return None;
        }
        let size = |placement: &Placement| place::cards(self.rig, &placement.dies);
        let is_leased = |die| self.seatings.present.lease_on(die).is_some();
        let dies = self.rig.dies().iter();
        let dies = dies.filter(|die| die.host > 0 || is_leased(die.index));
        let taken = dies.map(|die| die.index).collect();
        let needs_ram =
            first.fit.on_host > 0 || fitter.settings.n_cpu_moe > 0 && self.rig.ram().is_some();
        let overflow = needs_ram.then(|| fitter.host(&first.fit).total());
        let most = overflow.map_or(usize::MAX, |each| {
            let spare = self.rig.ram().unwrap_or(0).saturating_sub(SYSTEM_RAM);
            usize::try_from(spare / (each + PROCESS_RAM)).unwrap_or(usize::MAX)
        });
        let mut limits = Limits {
            taken,
            max_dies: first.dies.len(),
            overflow,
        };
        let next = || {
            let next = place::place(&mut self.seatings, fitter, &limits)
                .filter(|next| next.obstacle.is_none() && size(next) <= size(first))?;
            limits.taken.extend(&next.dies);
            Some(next.dies)
        };
        let groups: Vec<_> = std::iter::from_fn(next).take(most).collect();
        let fit = groups.len();
        let exclusive = self.seatings.present.at_once(&groups);
        let paging_helps = exclusive < fit && self.rig.with_paging().is_some();
        let at_once = AtOnce {
            fit,
            exclusive,
            shared: if paging_helps { fit } else { exclusive },
        };
        self.seatings.present.knows_slots.then_some(at_once)
    }
}

/// Returns the bytes of host RAM that each of a model's instances may take.
fn ram_for_each(ram: Option<u64>, taken: &Taken, instances: usize) -> Option<u64> {
    let spare = ram?.saturating_sub(SYSTEM_RAM + taken.ram);
    Some((spare / instances as u64).saturating_sub(PROCESS_RAM))
}

/// Returns the order in which to place the models. Those that name their dies go first, and then
/// the large ones, which need whole cards.
fn order(models: &[(&Model, &Request)]) -> impl Iterator<Item = usize> {
    (0..models.len()).sorted_by_key(|&position| {
        let (model, request) = models[position];
        (!request.names_dies(), Reverse(model.weights()))
    })
}

impl Taken {
    fn by(set: &[Placed]) -> Self {
        let mut taken = Self::default();
        for placed in set {
            let mut weights = 0;
            for Placement { dies, fit, .. } in &placed.placements {
                taken.dies.extend(dies);
                let host = placed.fitter.host(fit);
                taken.ram += host.kv + host.compute + PROCESS_RAM;
                // Instances of one model map the same file.
                weights = host.weights.max(weights);
            }
            taken.ram += weights;
        }
        taken
    }
}
