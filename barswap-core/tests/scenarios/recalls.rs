//! Kept leases give way, whatever other leases are on their way out.

use std::time::Duration;

use barswap_core::lease::{ClientId, Event, Kind, Request};
use barswap_core::seating::{DieSelector, SeatRequest};
use barswap_protocol::{Access, LeaseId};

use crate::host::{Host, OPERATOR, Seen};
use crate::rigs::{DRIVER, caller, dies, k80x8, k80x8_with, request, waiting};

/// Takes a kept lease on one die, and puts it down.
fn put_down(host: &mut Host, client: u64, die: usize, access: Access) -> LeaseId {
    let lease = host.acquire(Request {
        kind: Kind::Kept(ClientId(client)),
        ..request(client, SeatRequest::new(dies(&[die]), access))
    });
    host.world.put_down.insert(lease.id);
    lease.id
}

#[test]
fn a_lease_that_is_put_down_gives_way_while_a_job_is_being_killed() {
    let mut host = Host::started(k80x8());
    host.acquire(request(0, dies(&[0])));
    put_down(&mut host, 1, 2, Access::Raw);
    let job = host.acquire(request(2, dies(&[4]))).id;
    host.run(Event::Join(caller(OPERATOR), job, Default::default()));
    host.run(Event::ForceRelease(caller(OPERATOR), job));

    let seen = host.submit(request(3, DieSelector::Count(1)));
    assert_eq!(seen, [Seen::Grant(ClientId(3), LeaseId(4))]);
    assert!(host.engine.lease(job).is_leaving());
}

#[test]
fn another_lease_is_recalled_when_the_first_goes_into_quarantine() {
    let mut host = Host::started(k80x8_with("8G", "1280M", DRIVER));
    host.acquire(request(0, dies(&[0])));
    let older = put_down(&mut host, 1, 2, Access::Driver);
    let newer = put_down(&mut host, 2, 4, Access::Raw);
    // The older one's unbind never returns.
    host.world.trouble.is_slow = true;
    assert_eq!(host.submit(waiting(3, DieSelector::Count(1))), []);
    assert!(host.engine.lease(older).is_leaving());
    assert!(!host.engine.lease(newer).is_leaving());

    let seen = host.wait(Duration::from_secs(5));
    assert!(host.engine.lease(older).quarantine().is_some());
    assert_eq!(seen, [Seen::Grant(ClientId(3), LeaseId(4))]);
}
