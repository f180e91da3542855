//! The limits on one user's leases and requests.

use barswap_core::protocol::{Fault, FaultKind};
use barswap_core::schedule::{Holder, Request};

use super::{Manager, is_privileged};

impl Manager {
    pub(super) fn check_quota(&self, request: &Request) -> Result<(), Fault> {
        let (user, quota) = (&request.holder, self.session.config().quota());
        if is_privileged(user) {
            return Ok(());
        }
        let leases = || self.scheduler.leases().filter(|lease| lease.holder.uid == user.uid);
        let waiting = self.scheduler.queued_by(user.uid);
        let is_over_dies = |most| {
            let held = leases().filter(|lease| !lease.mode.shared).map(|lease| lease.seats.len());
            let asked = (self.scheduler.queue().chain([request]))
                .filter(|other| other.holder.uid == user.uid && !other.need.mode.shared)
                .map(|other| other.need.want.count(self.scheduler.layout()));
            held.chain(asked).fold(0, usize::saturating_add) > most
        };
        let fault = if waiting >= quota.waiting {
            over_limit(user, "waiting", quota.waiting)
        } else if leases().count() + waiting >= quota.leases {
            over_limit(user, "leases", quota.leases)
        } else if let Some(most) = quota.dies.filter(|&most| is_over_dies(most)) {
            over_limit(user, "dies", most)
        } else {
            return Ok(());
        };
        Err(fault.with("holders", leases().map(|lease| lease.id.0).collect::<Vec<_>>()))
    }
}

pub fn over_limit(user: &Holder, what: &str, most: usize) -> Fault {
    let message = format!(
        "{} would pass max_{what}_per_user, which is {most}; end one of that user's own, or have \
         root raise the limit in the config",
        user.user
    );
    FaultKind::Busy.saying(message).with("holders", Vec::<u64>::new())
}
