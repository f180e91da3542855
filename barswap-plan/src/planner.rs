//! From requests to plans: placing every instance, then seeing how they share the slots and RAM.

use std::collections::BTreeSet;

use barswap_core::DieIndex;
use barswap_core::protocol::status::LeaseStatus;
use barswap_core::seating::capacity::Capacity;
use barswap_core::size::{GIB, MIB, Size};
use barswap_core::text::{counted, named};

use crate::command::Launch;
use crate::describe::{self, JointSettings};
use crate::model::Model;
use crate::place::{self, Fitter, Limits, Placement, Room};
use crate::plan::{AtOnce, Plan, PlanError};
use crate::remedies::{self, Outcome};
use crate::request::{Request, RequestError};
use crate::rig::Rig;

/// Host RAM that is left to the system, and that a llama-server takes for itself.
const SYSTEM_RAM: u64 = GIB;
const PROCESS_RAM: u64 = 256 * MIB;
/// llama-server's default for its prompt cache.
const MAX_CACHE_RAM: u64 = 8 * GIB;

pub struct Planner<'a> {
    rig: &'a Rig,
    room: Room,
    launch: Launch,
}

/// A model's instances, placed.
struct Placed<'a> {
    fitter: Fitter<'a>,
    placements: Vec<Placement>,
}

/// What earlier models have been given.
#[derive(Clone, Default)]
struct Taken {
    dies: BTreeSet<DieIndex>,
    ram: u64,
}

impl<'a> Planner<'a> {
    /// `leases` are those of the rig's daemon, if it has one.
    pub fn new(rig: &'a Rig, leases: &[LeaseStatus], launch: Launch) -> Self {
        Self { rig, room: Room::new(rig, leases), launch }
    }

    /// A plan whose dies cannot be routed together has an `obstacle` in place of a command.
    ///
    /// # Errors
    /// If the request makes no sense, or the model does not fit.
    pub fn plan(&mut self, model: &Model, request: &Request) -> Result<Plan, PlanError> {
        let mut plans = self.plan_together(&[(model, request)]).map_err(|(_, error)| error)?;
        Ok(plans.remove(0))
    }

    /// Plans for models that run side by side, each instance on dies of its own.
    ///
    /// # Errors
    /// As [`Planner::plan`], with the position of the model that failed.
    pub fn plan_together(
        &mut self,
        models: &[(&Model, &Request)],
    ) -> Result<Vec<Plan>, (usize, PlanError)> {
        // Those that name their dies go first, then the large ones, which need whole cards.
        let mut order: Vec<_> = (0..models.len()).collect();
        order.sort_by_key(|&position| {
            let (model, request) = models[position];
            (request.cards.is_empty() && request.dies.is_empty(), u64::MAX - model.weights())
        });
        let mut taken = Taken::default();
        let mut placed = Vec::new();
        for position in order {
            let (model, request) = models[position];
            let (own, remedies) = self.place(model, request, &taken).map_err(|e| (position, e))?;
            taken.add(&own);
            placed.push((position, own, remedies));
        }
        placed.sort_by_key(|(position, ..)| *position);

        let all = placed.iter().flat_map(|(_, own, _)| &own.placements);
        let runnable: Vec<_> = all.filter(|p| p.obstacle.is_none()).map(|p| &p.dies[..]).collect();
        let joint = self.joint_settings(&runnable, &taken);
        let finish = |(position, mut own, remedies): (usize, Placed, _)| {
            let at_once = self.at_once(&mut own);
            let Placed { fitter, placements } = own;
            let plan = describe::plan(self.rig, &self.launch, &joint, fitter, placements);
            let plan = plan.map_err(|error| (position, PlanError::Invalid(error.to_string())))?;
            Ok(Plan { at_once, remedies, ..plan })
        };
        placed.into_iter().map(finish).collect()
    }

    /// A model's placements, with remedies if they cannot run.
    fn place<'m>(
        &mut self,
        model: &'m Model,
        request: &'m Request,
        taken: &Taken,
    ) -> Result<(Placed<'m>, Vec<String>), PlanError>
    where
        'a: 'm,
    {
        let invalid = |error: RequestError| PlanError::Invalid(error.to_string());
        self.check(request).map_err(invalid)?;
        let mut fitter = Fitter::new(self.rig, model, request).map_err(invalid)?;
        let placements = self.place_instances(&mut fitter, taken);
        let runs = |placements: &[Placement]| placements.iter().all(|p| p.obstacle.is_none());
        let mut remedies = Vec::new();
        if !placements.as_deref().is_some_and(runs) {
            let routable = Capacity::of(self.room.layout()).live_dies.max(1);
            let mut find = |must_run: bool| {
                remedies::find(request, fitter.context(), routable, |changed| {
                    let fitter = Fitter::new(self.rig, model, changed).ok();
                    let placed = fitter.and_then(|mut f| self.place_instances(&mut f, taken));
                    match placed.filter(|placed| !must_run || runs(placed)) {
                        None => Outcome::Fails,
                        Some(placed) if placed.iter().any(|p| p.fit.on_host > 0) => {
                            Outcome::Overflows
                        }
                        Some(_) => Outcome::OnDies,
                    }
                })
            };
            remedies = find(true);
            if remedies.is_empty() && placements.is_none() {
                let caveat = " (but on more dies than can be routed together)";
                remedies = find(false).into_iter().map(|remedy| remedy + caveat).collect();
            }
        }
        match placements {
            Some(placements) => Ok((Placed { fitter, placements }, remedies)),
            None => {
                Err(PlanError::NothingFits { problem: self.shortage(&fitter, taken), remedies })
            }
        }
    }

    fn check(&self, request: &Request) -> Result<(), RequestError> {
        request.check()?;
        let (dies, layout) = (self.rig.dies(), self.room.layout());
        let cards = dies.last().map_or(0, |die| die.card.0 + 1);
        let named = (request.cards.iter().map(|card| ("card", card.0, cards)))
            .chain(request.dies.iter().map(|die| ("die", die.0, dies.len())));
        for (noun, index, count) in named {
            if index >= count {
                return Err(RequestError::NotInRig { noun, index, count });
            }
        }
        if self.room.knows_slots() {
            layout.check_usable()?;
        }
        Ok(())
    }

    fn place_instances(&mut self, fitter: &mut Fitter, taken: &Taken) -> Option<Vec<Placement>> {
        let (rig, count) = (self.rig, fitter.request.instances);
        let mut dies = place::eligible(rig, &self.room, fitter);
        dies.retain(|die| !taken.dies.contains(die));
        let max_dies = fitter.request.max_dies.unwrap_or(usize::MAX).min(dies.len() / count);
        let spare_ram = rig.ram().map(|ram| ram.saturating_sub(SYSTEM_RAM + taken.ram));
        let overflow = spare_ram.map(|ram| (ram / count as u64).saturating_sub(PROCESS_RAM));
        let mut taken = taken.dies.clone();
        let next = |_| {
            let limits = Limits { taken: &taken, max_dies, overflow };
            let placement = place::place(rig, &mut self.room, fitter, &limits)?;
            taken.extend(&placement.dies);
            Some(placement)
        };
        (0..count).map(next).collect()
    }

    fn shortage(&self, fitter: &Fitter, taken: &Taken) -> String {
        let mut dies = place::eligible(self.rig, &self.room, fitter);
        dies.retain(|die| !taken.dies.contains(die));
        let memory = dies.iter().map(|die| self.rig.dies()[die.0].gpu.memory).sum();
        let instances = match fitter.request.instances {
            1 => String::new(),
            count => format!(" {count} times"),
        };
        let left = if taken.dies.is_empty() { "" } else { " that the other models leave" };
        let ram =
            self.rig.ram().map(|ram| format!(", even with overflow into {} of RAM", Size(ram)));
        format!(
            "{} of weights and {} tokens of context do not fit{instances} on the {} ({}){left}{}",
            Size(fitter.model.weights()),
            fitter.context(),
            counted(dies.len(), "die"),
            Size(memory),
            ram.unwrap_or_default(),
        )
    }

    /// Fills the free dies with instances no larger than the first.
    fn at_once(&mut self, Placed { fitter, placements }: &mut Placed) -> Option<AtOnce> {
        let first = placements.first().filter(|first| first.obstacle.is_none())?;
        let size = |placement: &Placement| place::cards(self.rig, &placement.dies);
        let dies = self
            .rig
            .dies()
            .iter()
            .filter(|die| die.host > 0 || self.room.lease_on(die.index).is_some());
        let mut taken: BTreeSet<_> = dies.map(|die| die.index).collect();
        let overflow = (first.fit.on_host > 0)
            .then(|| fitter.footprint(&first.fit.settings).host(first.fit.on_host).total());
        let most = overflow.map_or(usize::MAX, |each| {
            let spare = self.rig.ram().unwrap_or(0).saturating_sub(SYSTEM_RAM);
            usize::try_from(spare / (each + PROCESS_RAM)).unwrap_or(usize::MAX)
        });
        let next = || {
            let limits = Limits { taken: &taken, max_dies: first.dies.len(), overflow };
            let next = place::place(self.rig, &mut self.room, fitter, &limits)
                .filter(|next| next.obstacle.is_none() && size(next) <= size(first))?;
            taken.extend(&next.dies);
            Some(next.dies)
        };
        let groups: Vec<_> = std::iter::from_fn(next).take(most).collect();
        let mut count = |shared| self.room.at_once(groups.iter().map(Vec::as_slice), shared);
        let at_once = AtOnce { fit: groups.len(), exclusive: count(false), shared: count(true) };
        self.room.knows_slots().then_some(at_once)
    }

    /// What follows from all the instances together.
    fn joint_settings(&mut self, instances: &[&[DieIndex]], taken: &Taken) -> JointSettings {
        let (rig, wanted) = (self.rig, instances.len());
        let mut notes = Vec::new();
        let exclusive = self.room.at_once(instances.iter().copied(), false);
        let in_turns = self.room.at_once(instances.iter().copied(), true);
        // Shared mode is the riskier, so it is used only where it lets more of them run.
        let shared = in_turns > exclusive && (wanted > 1 || rig.config().allow_shared);
        let unshared =
            instances.iter().filter(|dies| !shared || self.room.admits(dies, true).is_err());
        let exclusive_dies: BTreeSet<_> = unshared.flat_map(|dies| dies.iter().copied()).collect();
        if shared && !rig.config().allow_shared {
            notes.push(
                "--share needs `allow_shared = true` in barswapd's config. Read about shared mode \
                 in the manual first."
                    .to_owned(),
            );
        }

        let running = if shared { in_turns } else { exclusive };
        let dies = instances.iter().copied().flatten();
        let leases: BTreeSet<_> = dies.filter_map(|&die| self.room.lease_on(die)).collect();
        let cause = if leases.is_empty() { "slots".to_owned() } else { named("lease", leases) };
        match wanted - running {
            0 => {}
            _ if wanted == 1 => notes.push(format!("The command will first wait for {cause}.")),
            _ => notes.push(format!(
                "Only {running} of the {wanted} instances can run now; the others will wait for \
                 {cause}."
            )),
        }
        if let Some(Err(obstacle)) = (instances.iter().map(|dies| self.room.admits(dies, true)))
            .find(|admitted| admitted.is_err() && running < wanted && wanted > 1)
        {
            notes.push(format!("They cannot all take turns: {obstacle}."));
        }
        if !self.room.knows_slots() {
            notes.push(
                "The slots were not checked, since the memory map is unknown. Plan again as root, \
                 or with barswapd running."
                    .to_owned(),
            );
        }

        let spare = rig.ram().map(|ram| ram.checked_sub(SYSTEM_RAM + taken.ram));
        if spare == Some(None) && wanted > 0 {
            let (needed, ram) = (Size(SYSTEM_RAM + taken.ram), Size(rig.ram().unwrap_or(0)));
            notes.push(format!("The host needs about {needed} of RAM for this, and has {ram}."));
        }
        // The other half is for the page cache, which the weights pass through.
        let cache_ram =
            (spare.flatten().unwrap_or(0) / 2 / wanted.max(1) as u64).min(MAX_CACHE_RAM);
        JointSettings { exclusive_dies, cache_ram, notes }
    }
}

impl Taken {
    fn add(&mut self, Placed { fitter, placements }: &Placed) {
        let mut weights = 0;
        for Placement { dies, fit, .. } in placements {
            self.dies.extend(dies);
            let host = fitter.footprint(&fit.settings).host(fit.on_host);
            self.ram += host.kv + host.compute + PROCESS_RAM;
            // Instances of one model map the same file.
            weights = host.weights.max(weights);
        }
        self.ram += weights;
    }
}
