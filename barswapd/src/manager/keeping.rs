//! Kept leases, which their clients put down and pick up unseen, until they are recalled.

use std::os::fd::OwnedFd;

use anyhow::Result;
use barswap_core::schedule::{Stage, Tenure};
use barswap_core::{ClientId, LeaseId};
use barswap_memory::KeepFlag;
use log::warn;

use super::Manager;
use crate::clock::now;
use crate::memfd;

impl Manager {
    /// The client's end of a kept lease's flag.
    pub(super) fn make_keep_flag(&mut self, id: LeaseId) -> Result<Option<OwnedFd>> {
        if !self.lease(id).kept {
            return Ok(None);
        }
        let file = memfd::sealed("barswap-keep", KeepFlag::BYTES)?;
        self.tenant(id).keep.insert(KeepFlag::new(&file)?).pick_up();
        Ok(Some(file.into()))
    }

    pub(super) fn is_using_a_kept_lease(&self, client: ClientId) -> bool {
        let mut own = self.scheduler.leases().filter(|it| it.tenure == Tenure::Connection(client));
        own.any(|lease| lease.kept && lease.stage == Stage::Active && !self.is_put_down(lease.id))
    }

    /// Recalls the kept leases that are in a waiter's way, and no others. True if one has ended.
    pub(super) fn review_recalls(&mut self) -> bool {
        let kept = self.scheduler.leases().filter(|it| it.kept && it.stage == Stage::Active);
        let kept: Vec<_> = kept.map(|lease| lease.id).collect();
        if kept.is_empty() {
            return false;
        }
        let (now, limit) = (now(), self.session.config().recall());
        let recalls = self.scheduler.recalls(now, |id| self.is_put_down(id));
        let mut any_ended = false;
        for id in kept {
            let tenant = self.tenant(id);
            let Some(flag) = &tenant.keep else { continue };
            let is_over = if recalls.firm.contains(&id) {
                let (is_idle, deadline) =
                    (flag.recall(), *tenant.recall_deadline.get_or_insert(now + limit));
                tenant.wake_by(deadline);
                if !is_idle && deadline <= now {
                    warn!(
                        "lease {id} was recalled {} ms ago, and is still in use",
                        limit.as_millis()
                    );
                }
                is_idle || deadline <= now
            } else {
                tenant.recall_deadline.take().inspect(|_| flag.cancel_recall());
                recalls.if_idle.contains(&id) && flag.take_if_idle()
            };
            if is_over {
                self.end(id);
                any_ended = true;
            }
        }
        any_ended
    }

    fn is_put_down(&self, id: LeaseId) -> bool {
        self.tenants.get(&id).and_then(|tenant| tenant.keep.as_ref()).is_some_and(KeepFlag::is_idle)
    }
}
