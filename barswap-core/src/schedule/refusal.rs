//! Saying why a request was not met.

use std::collections::BTreeSet;

use super::{Lease, Patience, Request, Scheduler};
use crate::layout::Layout;
use crate::seating::need::{Access, Need, Want};
use crate::seating::search::any_seating;
use crate::size::Size;
use crate::text::{counted, joined};
use crate::{DieIndex, LeaseId};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It names a card or die that is not there, or makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// Waiting would not help.
    #[error("{0}")]
    NeverFits(String),
    #[error("{message}")]
    Busy { message: String, holders: Vec<LeaseId> },
}

fn exists(noun: &str, index: usize, count: usize) -> Result<(), Refusal> {
    if index < count {
        return Ok(());
    }
    Err(Refusal::Invalid(format!(
        "there is no {noun} {index}: this machine has {}, numbered from 0; `barswap status` lists \
         them",
        counted(count, noun)
    )))
}

/// # Errors
/// If one of the dies is not there.
pub fn check_dies(layout: &Layout, dies: &[DieIndex]) -> Result<(), Refusal> {
    dies.iter().try_for_each(|die| exists("die", die.0, layout.inventory().dies.len()))
}

/// Fails if `need` could not be met even on an idle machine.
pub(crate) fn check_possible(scheduler: &Scheduler, need: &Need) -> Result<(), Refusal> {
    let layout = scheduler.layout();
    let want = &need.want;
    let inventory = layout.inventory();
    if let Want::Card(card) = want {
        exists("card", card.0, inventory.cards.len())?;
    }
    let named = want.named_dies(layout);
    check_dies(layout, named)?;
    let mut seen = BTreeSet::new();
    for &die in named {
        if !seen.insert(die) {
            return Err(Refusal::Invalid(format!("die {die} is asked for twice")));
        }
        if let Some(hindrance) = layout.hindrance(die) {
            return Err(Refusal::NeverFits(format!("die {die} cannot be leased: {hindrance}")));
        }
    }
    let count = want.count(layout);
    if count == 0 {
        return Err(Refusal::Invalid("a lease needs at least one die".to_owned()));
    }
    if let Some(slot) = need.slot {
        exists("slot", slot.0, layout.slots().len())?;
    }
    check_access(layout, need)?;
    if count <= inventory.dies.len() && any_seating(layout, need, &[]).is_some() {
        return Ok(());
    }
    let usable = inventory.dies.iter().filter(|die| layout.hindrance(die.index).is_none()).count();
    let most = scheduler.seating().most_routed;
    let would_fit = |change: &dyn Fn(&mut Need)| {
        let mut other = need.clone();
        change(&mut other);
        any_seating(layout, &other, &[]).is_some()
    };
    let slots = layout.slots();
    let sizes: BTreeSet<_> = slots.iter().map(|slot| Size(slot.size())).collect();
    let slots = format!("{} of {}", counted(slots.len(), "slot"), joined(sizes, " or "));
    let limit = layout.slot_limit();
    let reason = if count > usable {
        format!("this machine has {} that can be leased", counted(usable, "die"))
    } else if let Some(slot) = need.slot
        && would_fit(&|need| need.slot = None)
    {
        format!(
            "they do not fit from slot {slot} on; `barswap status --json` lists each die's slots"
        )
    } else if need.access == Access::Vfio && would_fit(&|need| need.access = Access::Driver) {
        "too few dies can be given to VFIO, which cannot have a resident or shrunk one".to_owned()
    } else if would_fit(&|need| need.access = Access::Raw) {
        "a driver needs their companion BARs too, which have no room below 4 GiB or beside the \
         slots. Ask for fewer dies or for raw access, or enlarge the space below 4 GiB (TOLUD) in \
         the firmware's settings"
            .to_owned()
    } else if !layout.residents().is_empty() {
        let residents = crate::text::named("die", layout.residents().iter().map(|seat| seat.die));
        format!(
            "`resident` keeps {residents} in the {slots}, and the rest do not hold them. Ask for fewer dies"
        )
    } else if layout.is_by_kernel() && count > most {
        "the rescan backend maps one card at a time. Ask for fewer dies".to_owned()
    } else if count > most && layout.slots().len() == 1 {
        let dies =
            if named.is_empty() { "--dies 1".to_owned() } else { format!("--die {}", named[0]) };
        format!("this machine has one slot, so ask for one die at a time, as with {dies}")
    } else if count > most {
        let most = counted(most, "die");
        format!(
            "with {slots}, at most {most} can be routed at once. {limit}. Ask for fewer dies, or see paging in the manual"
        )
    } else {
        format!(
            "the {slots} cannot hold these dies together, since a card's dies need adjacent slots \
             and a large BAR needs aligned ones. {limit}. Ask for other dies, or fewer"
        )
    };
    Err(Refusal::NeverFits(format!("{want} can never be routed: {reason}")))
}

fn check_access(layout: &Layout, Need { want, access, slot }: &Need) -> Result<(), Refusal> {
    let named = want.named_dies(layout);
    let reason = if slot.is_some() && layout.is_by_kernel() {
        "under the rescan backend the kernel chooses the slots".to_owned()
    } else if *access == Access::Vfio && named.iter().any(|&die| layout.is_resident(die)) {
        "a resident die keeps its driver, so VFIO cannot have it".to_owned()
    } else if *access == Access::Vfio && named.iter().any(|&die| layout.is_shrunk(die)) {
        "vfio-pci resets a die, which would give a shrunk BAR its old size; for VFIO, set `shrink = \
         false` in this board's [[board]] entry"
            .to_owned()
    } else {
        return Ok(());
    };
    Err(Refusal::NeverFits(reason))
}

/// Refuses a request that will not wait, and that would be refused once lease `ending` had gone.
pub(crate) fn check_free_after(
    scheduler: &Scheduler,
    request: &Request,
    ending: LeaseId,
) -> Result<(), Refusal> {
    if request.patience != Patience::For(std::time::Duration::ZERO) {
        return Ok(());
    }
    // A kept lease may be recalled, and one that is over may be gone by then.
    let stays = |it: &&Lease| !(it.is_or_spills(ending) || it.kept || it.is_leaving());
    let (layout, need) = (scheduler.layout(), &request.need);
    let staying: Vec<_> = scheduler.leases().filter(stays).collect();
    let named = need.want.named_dies(layout);
    let mut holders = staying.clone();
    holders.retain(|lease| lease.dies().any(|die| named.contains(&die)));
    let want = &need.want;
    let start = if holders.is_empty() {
        holders.extend(staying);
        let taken: Vec<_> = holders.iter().flat_map(|lease| &lease.seats).copied().collect();
        if taken.is_empty() || any_seating(layout, need, &taken).is_some() {
            return Ok(());
        }
        format!("no room for {want}: the slots are held by")
    } else {
        format!("{want} is busy: it is held by")
    };
    let message = format!("{start} {}", joined(&holders, "; "));
    Err(Refusal::Busy { message, holders: holders.iter().map(|lease| lease.id).collect() })
}

/// Why the request at `position` in the queue has not been granted.
pub(super) fn busy(scheduler: &Scheduler, position: usize) -> Refusal {
    let request = &scheduler.queue.waiters()[position].request;
    let want = &request.need.want;
    let named = want.named_dies(scheduler.layout());
    let has_the_dies = |lease: &&Lease| lease.dies().any(|die| named.contains(&die));
    let mut holders: Vec<_> = scheduler.leases().filter(has_the_dies).collect();
    let mut message = if !holders.is_empty() {
        format!("{want} is busy: it is held by ")
    } else {
        holders.extend(scheduler.leases());
        if position > 0
            && any_seating(scheduler.layout(), &request.need, scheduler.seating().routed())
                .is_some()
        {
            let first = &scheduler.queue.waiters()[0].request;
            format!(
                "{want} is busy: the free slots are kept for {} ahead in the queue, first {} for \
                 {}, and the others are held by ",
                counted(position, "request"),
                first.holder,
                first.need.want
            )
        } else {
            format!("no room for {want}: the slots are held by ")
        }
    };
    message += &joined(&holders, "; ");
    let would_wait = request.patience != Patience::For(std::time::Duration::ZERO);
    if would_wait && scheduler.holds_dies(request) {
        message += ". A connection that holds a lease may not wait for another: release it, and \
                    ask for all the dies at once";
    }
    Refusal::Busy { message, holders: holders.iter().map(|lease| lease.id).collect() }
}
