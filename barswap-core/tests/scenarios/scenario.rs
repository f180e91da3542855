//! Plays events on a [`Host`], and checks that the scheduler's answers are fair.

use std::collections::BTreeMap;
use std::time::Duration;

use barswap_core::layout::Layout;
use barswap_core::schedule::{Action, Lease, Refusal, Request, Scheduler, Tenure};
use barswap_core::seating::need::{Need, Want};
use barswap_core::{CardIndex, ClientId, DieIndex, LeaseId};
use proptest::sample::Index;

use crate::events::{Ask, CLIENTS, Event, Step};
use crate::host::{Host, Killed};
use crate::rigs::{request, waiting};

/// Fairness is checked for every subset of this many leases.
const MAX_LEASES_VARIED: usize = 4;

/// How often each kind of thing happened, to show that the cases are not trivial.
pub type Tally = BTreeMap<&'static str, u32>;

struct Scenario<'a> {
    host: Host,
    /// A scheduler with no leases, on which to ask what would fit.
    idle: Scheduler,
    last_lease: LeaseId,
    tally: &'a mut Tally,
}

impl Scenario<'_> {
    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Does `work`, and if it is killed starts again until a start gets through.
    fn survive(&mut self, cuts: &[usize], work: impl FnOnce(&mut Self) -> Result<(), Killed>) {
        let mut cuts = cuts.iter().copied();
        self.host.wire.cut_after = cuts.next();
        let mut outcome = work(self).and_then(|()| self.settle());
        while outcome.is_err() {
            self.count("kills");
            self.host.wire.cut_after = cuts.next();
            outcome = self.host.start().and_then(|()| self.settle());
        }
        self.host.wire.cut_after = None;
    }

    fn happen(&mut self, event: &Event) -> Result<(), Killed> {
        let leases: Vec<_> = self.host.scheduler.leases().map(|lease| lease.id).collect();
        match *event {
            Event::Request { client, ref ask, mode, patience, reserved, limit, lingers, kept } => {
                let mut request = request(client, Need::new(want(self.host.layout(), ask), mode));
                (request.patience, request.reserved, request.lingers, request.kept) =
                    (patience, reserved, lingers, kept);
                request.limit = limit.map(Duration::from_secs);
                self.ask(request);
            }
            Event::Hint(client, ref dies) => {
                let count = self.host.layout().inventory().dies.len();
                let dies = dies.iter().map(|die| DieIndex(die.index(count))).collect();
                self.host.scheduler.hint(ClientId(client), dies).unwrap();
            }
            Event::Release(_) | Event::Spill(..) if leases.is_empty() => {}
            Event::Spill(client, index) => self.spill(client, *index.get(&leases)),
            Event::Toggle(index) => {
                let kept = self.host.scheduler.leases().filter(|lease| lease.kept);
                if let Some(id) = pick(index, kept.map(|lease| lease.id))
                    && !self.host.put_down.remove(&id)
                {
                    self.host.put_down.insert(id);
                }
            }
            Event::Remove(index) => {
                if let Some(card) = pick(index, self.host.removable_cards()) {
                    self.count("cards removed");
                    self.host.remove_card(card);
                }
            }
            Event::Return(index) => {
                if let Some(card) = pick(index, self.host.removed_cards()) {
                    self.count("cards returned");
                    self.host.return_card(card);
                }
            }
            Event::Release(index) => self.host.release(*index.get(&leases))?,
            Event::EndTurn(index) => {
                if let Some(id) = pick(index, self.host.running()) {
                    self.host.end_turn(id)?;
                }
            }
            Event::Round(index) => self.go_round(index)?,
            Event::Disconnect(client) => {
                self.host.disconnect(ClientId(client))?;
                let tied = Tenure::Connection(ClientId(client));
                assert!(self.host.scheduler.leases().all(|lease| lease.tenure != tied));
            }
            Event::Seconds(seconds) => self.host.now += Duration::from_secs(seconds),
            Event::Restart => {
                if leases.is_empty() {
                    self.host.stop()?;
                }
                self.host.start()?;
            }
        }
        Ok(())
    }

    /// Ends only the turns that have a rival, as the daemon does, until none has been left out.
    fn go_round(&mut self, first: Index) -> Result<(), Killed> {
        let mut left_out: Vec<_> = self.host.scheduler.leases().map(|lease| lease.id).collect();
        for _ in 0..=left_out.len() {
            left_out.retain(|&id| self.host.scheduler.is_parked(id));
            let mut running = self.host.running();
            let split = first.index(running.len() + 1);
            running.rotate_left(split);
            for id in running {
                if !left_out.is_empty() && self.host.scheduler.has_rival(id) {
                    self.count("turns given up to a rival");
                    self.host.end_turn(id)?;
                    self.settle()?;
                    left_out.retain(|&id| self.host.scheduler.is_parked(id));
                }
            }
        }
        assert_eq!(left_out, [], "these leases never get a turn");
        Ok(())
    }

    fn spill(&mut self, client: u64, id: LeaseId) {
        let base = self.host.scheduler.lease(id).unwrap();
        if base.spill_of.is_none()
            && let Ok(need) = self.host.scheduler.spill_need(base, None)
        {
            let mut request = waiting(client, need);
            (request.spill_of, request.reserved) = (Some(id), client.is_multiple_of(2));
            self.ask(request);
        }
    }

    fn ask(&mut self, mut request: Request) {
        let tied = Tenure::Connection(request.client);
        request.is_using_kept = (self.host.scheduler.leases())
            .any(|it| it.kept && it.tenure == tied && !self.host.put_down.contains(&it.id));
        // A connection waits for one answer before it makes its next call.
        if self.host.scheduler.queue().all(|waiter| waiter.client != request.client) {
            let outcome = self.host.scheduler.request(request, self.host.now);
            assert!(!matches!(outcome, Err(Refusal::Busy { .. })));
        }
    }

    fn settle(&mut self) -> Result<(), Killed> {
        loop {
            let queue: Vec<_> = self.host.scheduler.queue().cloned().collect();
            let writes = self.host.wire.writes;
            let idle: Vec<_> = self.host.scheduler.seating().idle().copied().collect();
            match self.host.step()? {
                Some(Action::Grant(_, id)) if self.host.scheduler.lease(id).is_none() => {
                    self.count("grants that failed");
                }
                Some(Action::Grant(client, id)) => {
                    let position = queue.iter().position(|w| w.client == client).unwrap();
                    let lease = self.host.scheduler.lease(id).unwrap().clone();
                    self.check_grant(&queue[position].need.want, &lease);
                    // A request for idle dies may go ahead, for a time that another test bounds.
                    let is_hit = lease.seats.iter().all(|seat| idle.contains(seat));
                    if is_hit {
                        self.count("grants of idle dies");
                    }
                    for waiter in queue[..position].iter().filter(|_| !is_hit) {
                        self.count("passes");
                        self.check_not_delayed(&waiter.need, &lease);
                    }
                    if lease.spill_of.is_some() {
                        self.count("spills");
                    }
                    if lease.seats.iter().any(|seat| seat.flank.is_some()) {
                        self.count("leases with flanks");
                    }
                    if self.host.wire.writes > writes {
                        self.count("swaps");
                    }
                }
                Some(Action::Turn(_)) => self.count("turns"),
                Some(Action::Refuse(..)) => self.count("refusals"),
                Some(Action::Expire(id)) if self.host.put_down.remove(&id) => self.count("recalls"),
                Some(Action::Expire(_)) => self.count("expiries"),
                None => break,
            }
        }
        let scheduler = &self.host.scheduler;
        assert!(scheduler.next_deadline().is_none_or(|deadline| deadline > self.host.now));
        if let Some(first) = scheduler.queue().next() {
            let is_put_down = |it: &Lease| self.host.put_down.iter().any(|&id| it.is_or_spills(id));
            let in_use = scheduler.leases().filter(|lease| !is_put_down(lease));
            let is_free = self.would_fit(&first.need, in_use, |id| scheduler.is_parked(id));
            let leases: Vec<_> = scheduler
                .leases()
                .map(|it| {
                    (it.id, it.mode.shared, scheduler.is_parked(it.id), crate::rigs::places(it))
                })
                .collect();
            assert!(
                !is_free,
                "{:?} is first in line, and waits for free seats beside {leases:?}",
                first.need
            );
        }
        Ok(())
    }

    fn check_grant(&mut self, want: &Want, lease: &Lease) {
        assert!(lease.id > self.last_lease, "lease {} is numbered out of turn", lease.id);
        self.last_lease = lease.id;
        let mut named = want.named_dies(self.host.layout()).to_vec();
        named.sort_unstable();
        match want {
            Want::Count(count) => assert_eq!(lease.seats.len(), *count),
            _ => assert_eq!(lease.dies().collect::<Vec<_>>(), named),
        }
        let others = self.host.scheduler.leases().filter(|other| other.id != lease.id);
        for die in others.flat_map(Lease::dies) {
            assert!(lease.dies().all(|own| own != die), "die {die} is leased twice");
        }
    }

    /// Whichever of the other leases end, `waiter` fits beside `passer` if it fits without it.
    fn check_not_delayed(&self, waiter: &Need, passer: &Lease) {
        let others: Vec<_> = self.host.scheduler.leases().filter(|l| l.id != passer.id).collect();
        for mask in 0..1 << others.len().min(MAX_LEASES_VARIED) {
            let staying =
                (0..).zip(&others).filter(|(i, _)| mask >> (i % MAX_LEASES_VARIED) & 1 == 0);
            let staying: Vec<_> = staying.map(|(_, &lease)| lease).collect();
            assert!(
                self.would_fit(waiter, staying.iter().copied().chain([passer]), |_| false)
                    || !self.would_fit(waiter, staying.iter().copied(), |_| false),
                "{passer:?} delays {waiter:?} while these stay: {staying:?}"
            );
        }
    }

    /// Whether `need` would be granted if it were first in line, and these were all the leases.
    /// The shared ones are routed where they can be, unless they are `parked`.
    fn would_fit<'l>(
        &self,
        need: &Need,
        leases: impl Iterator<Item = &'l Lease>,
        parked: impl Fn(LeaseId) -> bool,
    ) -> bool {
        let mut scheduler = self.idle.clone();
        let mut leases: Vec<_> = leases.cloned().collect();
        leases.sort_by_key(|lease| lease.mode.shared);
        for mut lease in leases {
            lease.expires = None;
            if parked(lease.id) || !scheduler.reinstate(lease.clone()) {
                assert!(lease.mode.shared && scheduler.reinstate_parked(lease));
            }
        }
        scheduler.request(request(CLIENTS, need.clone()), Duration::ZERO).unwrap();
        matches!(scheduler.next_action(Duration::ZERO), Some(Action::Grant(..)))
    }

    /// Ends leases until none is left, by when every waiter must have been served.
    fn drain(&mut self) {
        while let Some(id) = self.host.scheduler.leases().map(|lease| lease.id).min() {
            self.survive(&[], |scenario| scenario.host.release(id));
        }
        assert_eq!(self.host.scheduler.queue().count(), 0, "a request waits on an idle machine");
    }
}

fn pick<T: Copy>(index: Index, items: impl IntoIterator<Item = T>) -> Option<T> {
    let items: Vec<_> = items.into_iter().collect();
    (!items.is_empty()).then(|| *index.get(&items))
}

fn want(layout: &Layout, ask: &Ask) -> Want {
    let inventory = layout.inventory();
    match ask {
        Ask::Card(card) => Want::Card(CardIndex(card.index(inventory.cards.len()))),
        Ask::Dies(dies) => {
            Want::Dies(dies.iter().map(|die| DieIndex(die.index(inventory.dies.len()))).collect())
        }
        Ask::Count(count) => Want::Count(*count),
    }
}

pub fn play(
    layout: Layout,
    boot_cuts: &[usize],
    steps: &[Step],
    stop_cuts: &[usize],
    tally: &mut Tally,
) {
    let idle = Scheduler::new(layout.clone(), LeaseId(u64::MAX / 2));
    let mut scenario = Scenario { host: Host::booted(layout), idle, last_lease: LeaseId(0), tally };
    scenario.survive(boot_cuts, |scenario| scenario.host.start());
    for (event, cuts) in steps {
        scenario.survive(cuts, |scenario| scenario.happen(event));
    }
    scenario.drain();
    *scenario.tally.entry("prefetches").or_default() += scenario.host.prefetches;
    scenario.survive(stop_cuts, |scenario| scenario.host.stop());
    scenario.host.stop().unwrap();
}
