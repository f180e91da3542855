//! Checking a call whole, before it has any effect.

use std::time::Duration;

use super::denial::invalid;
use super::state::State;
use super::{Answer, Ask, Caller, Denial, Engine, Kind, Outcome, Task, Wish};
use crate::schedule::{Lease, Request, Stage, Tenure, check_free_after, check_possible};
use crate::seating::need::Need;
use crate::{ClientId, LeaseId};

impl Engine {
    /// A lease that `caller` may act on.
    ///
    /// # Errors
    /// If there is none of that number, or it is another user's.
    pub fn lease_of(&self, caller: &Caller, id: LeaseId) -> Result<&Lease, Denial> {
        match self.scheduler.lease(id) {
            Some(lease) if caller.is_privileged || caller.holder.uid == lease.holder.uid => {
                Ok(lease)
            }
            Some(lease) => Err(Denial::NotOwner { lease: id, owner: lease.holder.user.clone() }),
            None if id < self.scheduler.next_lease() => Err(Denial::Ended(id)),
            None => Err(Denial::Unknown(id)),
        }
    }

    /// # Errors
    /// As [`Engine::lease_of`], and if the lease is not in use.
    pub fn active_lease_of(&self, caller: &Caller, id: LeaseId) -> Result<&Lease, Denial> {
        let lease = self.lease_of(caller, id)?;
        match lease.stage {
            Stage::Active => Ok(lease),
            Stage::Ending => Err(Denial::Over(id)),
            Stage::Granted | Stage::Starting => Err(Denial::NotBegun(id)),
        }
    }

    pub(super) fn on_acquire(&mut self, caller: Caller, ask: Ask) {
        let release = ask.release;
        match (self.check_ask(&caller, ask), release) {
            (Err(denial), _) => self.answer(caller.client, Err(denial)),
            (Ok(request), Some(id)) => self.release(caller, id, Some(request)),
            (Ok(request), None) => self.arrivals.push_back((caller, request)),
        }
    }

    pub(super) fn enqueue(&mut self, caller: &Caller, mut request: Request) {
        // The user's other connections may have asked for more during this one's release.
        if let Err(denial) = self.check_quota(caller, &request, None) {
            return self.answer(caller.client, Err(denial));
        }
        let tied = Tenure::Connection(caller.client);
        let own: Vec<_> = self.kept().filter(|it| it.tenure == tied).map(|it| it.id).collect();
        if own.is_empty() {
            return self.scheduler.enqueue(request, self.now);
        }
        self.perform(Task::ReadFlags, move |engine, flags| {
            request.is_using_kept = !matches!(
                flags, Ok(Outcome::Leases(put_down)) if own.iter().all(|id| put_down.contains(id))
            );
            engine.scheduler.enqueue(request, engine.now);
        });
    }

    pub(super) fn on_reserve(&mut self, caller: &Caller, id: LeaseId) {
        let client = caller.client;
        let tenure = match self.active_lease_of(caller, id) {
            Ok(lease) if matches!(Kind::of(lease), Kind::Tied | Kind::Reserved) => Ok(lease.tenure),
            Ok(_) => invalid(format!("lease {id} cannot be reserved: it is kept, or a job's")),
            Err(denial) => Err(denial),
        };
        let before = match tenure {
            Ok(tenure) => tenure,
            Err(denial) => return self.answer(client, Err(denial)),
        };
        self.scheduler.update(id, |lease| lease.tenure = Tenure::Reserved);
        self.save(move |engine, saved| {
            match saved {
                Ok(()) => log::info!("reserved {}", engine.lease(id)),
                Err(_) => engine.scheduler.update(id, |lease| lease.tenure = before),
            }
            engine.answer(client, saved.map(|()| Answer::Done).map_err(Denial::from));
        });
    }

    pub(super) fn on_disconnected(&mut self, client: ClientId) {
        self.released.remove(&client);
        let mut ending = self.scheduler.disconnect(client);
        for (&id, state) in &mut self.states {
            match state {
                State::Ending { releasers, .. } => {
                    releasers.retain(|it| it.caller.client != client)
                }
                // Nobody would hear of it, reserved or not.
                State::Granted { client: own } | State::Attaching { client: own, .. }
                    if *own == client =>
                {
                    ending.push(id)
                }
                _ => {}
            }
        }
        ending.into_iter().for_each(|id| self.end(id));
    }

    fn check_ask(&self, caller: &Caller, ask: Ask) -> Result<Request, Denial> {
        if ask.limit == Some(Duration::ZERO) {
            return invalid("a time limit of zero leaves no time; leave it out for no limit");
        }
        let (mut need, spill_of) = match ask.wish {
            Wish::Dies(want, access) => (Need::new(want, access), None),
            Wish::Spill(id, dies) => {
                let base = self.active_lease_of(caller, id)?;
                if ask.kind == Kind::Kept || ask.release == Some(id) {
                    return invalid(format!("spill takes no keep, nor a release of lease {id}"));
                }
                if let Some(first) = base.spill_of {
                    return invalid(format!(
                        "lease {id} is an overflow tier itself; spill from lease {first}"
                    ));
                }
                (self.scheduler.spill_need(base, dies)?, Some(id))
            }
        };
        need.slot = ask.slot;
        let mut request = Request::new(caller.client, caller.holder.clone(), need);
        (request.reserved, request.kept) = (ask.kind == Kind::Reserved, ask.kind == Kind::Kept);
        (request.patience, request.limit, request.lingers) = (ask.patience, ask.limit, ask.lingers);
        (request.spill_of, request.next, request.origin) =
            (spill_of, ask.next, caller.origin.clone());
        request.next.iter().try_for_each(|dies| self.scheduler.check_hint(dies))?;
        self.check_quota(caller, &request, ask.release)?;
        check_possible(&self.scheduler, &request.need)?;
        if let Some(id) = ask.release {
            self.lease_of(caller, id)?;
            check_free_after(&self.scheduler, &request, id)?;
        }
        Ok(request)
    }

    /// As it will be once `ending` has gone.
    fn check_quota(
        &self,
        caller: &Caller,
        request: &Request,
        ending: Option<LeaseId>,
    ) -> Result<(), Denial> {
        if caller.is_privileged {
            return Ok(());
        }
        let (uid, quota) = (caller.holder.uid, self.layout().config().quota());
        let stays = |lease: &&Lease| !ending.is_some_and(|id| lease.is_or_spills(id));
        let leases = || self.scheduler.leases().filter(|it| it.holder.uid == uid).filter(stays);
        let waiting = self.scheduler.queued_by(uid);
        let dies = || {
            let held = leases().map(|lease| lease.seats.len());
            let asked = (self.scheduler.queue().chain([request]))
                .filter(|other| other.holder.uid == uid)
                .map(|other| other.need.want.count(self.layout()));
            held.chain(asked).fold(0, usize::saturating_add)
        };
        let (what, most) = match quota.dies {
            _ if waiting >= quota.waiting => ("waiting", quota.waiting),
            _ if leases().count() + waiting >= quota.leases => ("leases", quota.leases),
            Some(most) if dies() > most => ("dies", most),
            _ => return Ok(()),
        };
        let (user, holders) = (caller.holder.user.clone(), leases().map(|it| it.id).collect());
        Err(Denial::OverQuota { user, what, most, holders })
    }
}
