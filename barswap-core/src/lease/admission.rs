//! Checking a call whole, before it has any effect.

use std::time::Duration;

use barswap_protocol::text::{joined, named};
use barswap_protocol::{DieIndex, LeaseId, Stage};

use super::{Caller, Engine, Executor, Kind, Lease, Refusal, Request, Wait};
use crate::schedule::check_dies;
use crate::seating::search::any_seating;
use crate::seating::{DieSelector, SeatRequest};

impl Engine {
    /// Returns a lease that the caller may act on: one of its user's, or any if it is privileged.
    pub(super) fn lease_of(&self, caller: &Caller, id: LeaseId) -> Result<&Lease, Refusal> {
        match self.get(id) {
            Some(lease) if caller.is_privileged || caller.holder.uid == lease.holder.uid => {
                Ok(lease)
            }
            Some(lease) => Err(Refusal::NotOwner {
                lease: id,
                owner: lease.holder.user.clone(),
            }),
            None if id < self.next_lease => Err(Refusal::Ended(id)),
            None => Err(Refusal::Unknown(id)),
        }
    }

    /// Returns a lease that the caller may act on, if it has begun and is not over.
    pub fn active_lease_of(&self, caller: &Caller, id: LeaseId) -> Result<&Lease, Refusal> {
        let lease = self.lease_of(caller, id)?;
        match lease.stage() {
            Stage::Starting => Err(Refusal::NotBegun(id)),
            Stage::Active => Ok(lease),
            Stage::Ending => Err(Refusal::Over(id)),
        }
    }

    /// Sends a request on its way to the queue, after any release that it asks for.
    pub(super) fn admit(&mut self, mut request: Request, executor: &mut dyn Executor) {
        if let Err(refusal) = self.check_request(&mut request) {
            return self.reply(request.caller.client, Err(refusal), executor);
        }
        match request.release {
            Some(id) => self.release(&request.caller.clone(), id, Some(request), executor),
            None => self.admitted.push_back(request),
        }
    }

    /// Makes a lease outlive its connection. With `limit`, it then lasts that long from now.
    pub(super) fn reserve(
        &mut self,
        caller: &Caller,
        id: LeaseId,
        limit: Option<Duration>,
        executor: &mut dyn Executor,
    ) -> Result<(), Refusal> {
        check_limit(limit)?;
        let before = self.active_lease_of(caller, id)?.clone();
        if matches!(before.kind, Kind::Kept(_) | Kind::Job) {
            let message =
                format!("lease {id} is kept or a job's, so it cannot be reserved or renewed");
            return Err(Refusal::Invalid(message));
        }
        let lease = self.lease_mut(id);
        lease.kind = Kind::Reserved;
        if let Some(limit) = limit {
            lease.expires = Some(executor.now().saturating_add(limit));
        }
        if let Err(error) = self.save(executor) {
            *self.lease_mut(id) = before;
            return Err(error.into());
        }
        log::info!("reserved {}", self.lease(id));
        Ok(())
    }

    /// Checks a request whole, and settles which dies a spill means.
    fn check_request(&self, request: &mut Request) -> Result<(), Refusal> {
        check_limit(request.limit)?;
        if let Some(id) = request.spill_of {
            let base = self.active_lease_of(&request.caller, id)?;
            request.seats.dies = DieSelector::Dies(self.dies_to_spill(base, request)?);
            request.seats.access = base.access;
        }
        if let Some(dies) = &request.next {
            self.check_hint(dies)?;
        }
        self.check_quota(request, request.release)?;
        self.scheduler.check(&request.seats)?;
        if let Some(id) = request.release {
            self.lease_of(&request.caller, id)?;
            self.check_free_without(id, request)?;
        }
        Ok(())
    }

    /// Returns the dies that a spill adds to `base`. Fails if they are on another card, or can
    /// never be routed beside it.
    fn dies_to_spill(&self, base: &Lease, request: &Request) -> Result<Vec<DieIndex>, Refusal> {
        let id = base.id;
        let inventory = self.layout().inventory();
        if request.kind.is_kept() || request.release == Some(id) {
            let message = format!("spill takes no keep, nor a release of lease {id}");
            return Err(Refusal::Invalid(message));
        }
        if let Some(first) = base.spill_of {
            let message = format!("lease {id} is a spill itself; spill from lease {first}");
            return Err(Refusal::Invalid(message));
        }
        if !self.layout().abilities().routes_many_leases {
            return Err(Refusal::NeverFits(format!(
                "lease {id} cannot grow under the rescan backend; lease the whole card instead"
            )));
        }

        let with_spills = self.leases().filter(|lease| lease.is_or_spills(id));
        let held: Vec<_> = with_spills.flat_map(Lease::dies).collect();
        let on_its_cards = || {
            base.dies()
                .flat_map(|die| &inventory.card_of(die).dies)
                .copied()
        };
        let first_free = on_its_cards().find(|die| !held.contains(die));
        let dies = match (&request.seats.dies, first_free) {
            (DieSelector::Dies(dies), _) => dies.clone(),
            (_, Some(die)) => vec![die],
            (_, None) => {
                return Err(Refusal::NeverFits(format!(
                    "lease {id} has every die of its card; spill to host RAM instead"
                )));
            }
        };
        check_dies(self.layout(), &dies)?;
        if let Some(die) = dies.iter().find(|die| held.contains(die)) {
            return Err(Refusal::Invalid(format!(
                "lease {id} has die {die} already"
            )));
        }
        if let Some(&die) = dies
            .iter()
            .find(|&&die| on_its_cards().all(|own| own != die))
        {
            let instead = first_free.map_or(String::new(), |die| format!("die {die}, then "));
            return Err(Refusal::NeverFits(format!(
                "die {die} is on card {}, and lease {id} holds {}. Data for another card goes \
                 through the host, so its die is no faster than host RAM; spill to \
                 {instead}host RAM",
                inventory.die(die).card,
                named("die", base.dies()),
            )));
        }
        let mut together = [held.as_slice(), &dies].concat();
        together.sort_unstable();
        self.scheduler
            .check(&SeatRequest::new(DieSelector::Dies(together), base.access))?;
        Ok(dies)
    }

    /// Fails if a request would take its user past a limit, once lease `ending` has gone.
    pub(super) fn check_quota(
        &self,
        request: &Request,
        ending: Option<LeaseId>,
    ) -> Result<(), Refusal> {
        if request.caller.is_privileged {
            return Ok(());
        }
        let user = &request.caller.holder;
        let quota = self.layout().config().quota();
        let stays = |lease: &&Lease| !ending.is_some_and(|id| lease.is_or_spills(id));
        let leases = || {
            self.leases()
                .filter(|lease| lease.holder.uid == user.uid)
                .filter(stays)
        };
        let waiting = self.queue.count_of_user(user.uid);
        let count_dies = || {
            let asked = self
                .queue()
                .filter(|other| other.caller.holder.uid == user.uid);
            let asked = asked
                .chain([request])
                .map(|other| other.seats.dies.count(self.layout()));
            leases()
                .map(|lease| lease.seats.len())
                .chain(asked)
                .fold(0, usize::saturating_add)
        };

        let (what, most) = if waiting >= quota.waiting {
            ("waiting", quota.waiting)
        } else if leases().count() + waiting >= quota.leases {
            ("leases", quota.leases)
        } else if let Some(most) = quota.dies.filter(|&most| count_dies() > most) {
            ("dies", most)
        } else {
            return Ok(());
        };
        let holders = leases().map(|lease| lease.id).collect();
        Err(Refusal::OverQuota {
            user: user.user.clone(),
            what,
            most,
            holders,
        })
    }

    /// Refuses a request that will not wait, and that would be busy even without lease `ending`.
    /// That lease is then not released in vain.
    fn check_free_without(&self, ending: LeaseId, request: &Request) -> Result<(), Refusal> {
        if request.wait != Wait::NONE {
            return Ok(());
        }
        // A kept lease may be recalled, and one that is over may have gone by then.
        let goes = |lease: &Lease| {
            lease.is_or_spills(ending) || lease.kind.is_kept() || lease.is_leaving()
        };
        let staying: Vec<_> = self.leases().filter(|lease| !goes(lease)).collect();
        let taken: Vec<_> = staying
            .iter()
            .flat_map(|lease| &lease.seats)
            .copied()
            .collect();
        if taken.is_empty() || any_seating(self.layout(), &request.seats, &taken).is_some() {
            return Ok(());
        }
        Err(self.busy(request, staying, ""))
    }

    /// Names those of `leases` that have a request's dies, or else all, since they have the slots.
    pub(super) fn busy(&self, request: &Request, mut leases: Vec<&Lease>, advice: &str) -> Refusal {
        let dies = &request.seats.dies;
        let named = dies.named(self.layout());
        let has_a_die = |lease: &&Lease| lease.dies().any(|die| named.contains(&die));
        let start = if leases.iter().any(has_a_die) {
            leases.retain(has_a_die);
            format!("{dies} is busy: it is held by")
        } else if let Some(first) = self.queue().next()
            && any_seating(self.layout(), &request.seats, self.seating().routed()).is_some()
        {
            format!(
                "{dies} is busy: the free slots are kept for requests ahead in the queue, first {} \
                 for {}, and the others are held by",
                first.caller.holder, first.seats.dies
            )
        } else {
            format!("no room for {dies}: the slots are held by")
        };
        let own = advice_on_own_lease(&request.caller, &leases).unwrap_or_default();
        Refusal::Busy {
            message: format!("{start} {}{advice}{own}", joined(&leases, "; ")),
            holders: leases.iter().map(|lease| lease.id).collect(),
        }
    }
}

fn check_limit(limit: Option<Duration>) -> Result<(), Refusal> {
    if limit == Some(Duration::ZERO) {
        let message = "a time limit of zero leaves no time; leave it out for no limit";
        return Err(Refusal::Invalid(message.to_owned()));
    }
    Ok(())
}

/// Tells a user what to do about one of their own leases that is in the way.
fn advice_on_own_lease(caller: &Caller, leases: &[&Lease]) -> Option<String> {
    let own = leases
        .iter()
        .filter(|lease| lease.holder.uid == caller.holder.uid);
    own.filter(|lease| lease.stage() == Stage::Active).find_map(|lease| {
        let id = lease.id;
        let force = match lease.kind {
            Kind::Reserved if lease.job.is_none() => "",
            Kind::Reserved | Kind::Job => "--force ",
            Kind::Connection(_) | Kind::Kept(_) => return None,
        };
        Some(format!(
            ". Lease {id} is your own: use it with `barswap run --lease {id} COMMAND`, or end it \
             with `barswap release {force}{id}`"
        ))
    })
}
