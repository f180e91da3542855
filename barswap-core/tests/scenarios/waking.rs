//! Who gets the next turn, among jobs that sleep and jobs that do not.

use std::time::Duration;

use barswap_core::LeaseId;
use barswap_core::lease::{Activity, Event};

use crate::host::{Host, Seen};
use crate::rigs::{SHARED_DRIVER, card, k80x8_with, request, shared};

const MILLISECOND: Duration = Duration::from_millis(1);

/// Jobs on one pair of slots, of which the first few have fallen asleep.
fn jobs<const COUNT: usize>(config: &str, asleep: usize) -> (Host, [LeaseId; COUNT]) {
    let mut host = Host::started(k80x8_with("8G", "1280M", &format!("{SHARED_DRIVER}{config}")));
    let leases = std::array::from_fn(|index| host.acquire(request(0, shared(card(index)))).id);
    for _ in 0..200 {
        host.world.jobs.values_mut().take(asleep).for_each(|job| job.is_asleep = true);
        host.wait(MILLISECOND);
    }
    (host, leases)
}

/// The turns that begin within this many milliseconds.
fn turns(host: &mut Host, milliseconds: usize) -> Vec<LeaseId> {
    let seen = (0..milliseconds).flat_map(|_| host.wait(MILLISECOND));
    seen.filter_map(|it| if let Seen::Turn(id) = it { Some(id) } else { None }).collect()
}

#[test]
fn sleepers_get_no_turn_and_a_busy_job_beside_them_is_left_alone() {
    let (mut host, [sleeper, _, busy]) = jobs("", 2);
    assert_eq!((turns(&mut host, 1000), host.running()), (vec![], vec![busy]));
    let account = host.engine.account(sleeper, host.world.now).unwrap();
    assert!(account.activity == Activity::Asleep && account.asleep > Duration::from_secs(1));
}

#[test]
fn the_last_sleeper_keeps_its_slots_until_another_wakes() {
    let (mut host, [first, last]) = jobs("", 2);
    assert_eq!(host.running(), [last]);
    host.run(Event::Woken(first));
    assert_eq!(host.settle(), [Seen::Turn(first)]);
}

#[test]
fn a_job_that_wakes_goes_before_those_that_are_busy() {
    let (mut host, [sleeper, ..]) = jobs::<8>("", 1);
    host.run(Event::Woken(sleeper));
    assert_eq!(turns(&mut host, 10)[0], sleeper);
}

#[test]
fn jobs_that_wake_each_other_without_end_starve_no_busy_one() {
    let (mut host, leases) = jobs::<6>("", 3);
    let mut served = Vec::new();
    for _ in 0..100 {
        leases[..3].iter().for_each(|&id| host.run(Event::Woken(id)));
        served.extend(turns(&mut host, 1));
    }
    assert!(leases.iter().all(|id| served.contains(id)), "{served:?}");
}

#[test]
fn a_time_out_brings_a_turn_and_what_is_not_watched_is_looked_at_more_often() {
    let (mut host, [timed, watched, unwatched, _]) = jobs("", 3);
    host.world.jobs.get_mut(&timed).unwrap().until = Some(host.world.now + 100 * MILLISECOND);
    host.world.jobs.get_mut(&unwatched).unwrap().is_unwatched = true;
    [timed, unwatched].into_iter().for_each(|id| host.run(Event::Woken(id)));
    turns(&mut host, 10);
    assert!(!turns(&mut host, 85).contains(&timed) && turns(&mut host, 10).contains(&timed));
    host.world.jobs.get_mut(&timed).unwrap().until = None;
    turns(&mut host, 31_000);
    let looks = |id| host.engine.account(id, host.world.now).unwrap().looks;
    assert!(looks(watched) == 1 && looks(unwatched) > 100, "{}", looks(unwatched));
}

#[test]
fn a_slice_that_the_config_gives_is_kept_to() {
    let (mut host, _) = jobs::<2>("slice_ms = 50", 0);
    assert_eq!(turns(&mut host, 1000).len(), 20);
}
