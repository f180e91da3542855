//! Every benchmark, each as a ratio to a baseline of the same run.
//!
//! `cargo bench -p barswap-tests -- FILTER` runs those whose names contain FILTER.

mod containers;
mod copies;
mod crowd;
mod engines;
mod gates;
mod idle;
mod model;
mod paging;
mod prefetch;
mod queues;
mod requests;
mod scale;
mod serving;
mod shrinking;
mod simulator;
mod swap_time;
mod swaps;
mod table;
mod trials;

use std::process::ExitCode;
use std::sync::LazyLock;

use table::Row;

type Benchmark = fn() -> Vec<Row>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("sim-requests", requests::run),
    ("sim-scale", scale::run),
    ("sim-queues", queues::run),
    ("sim-idle", idle::run),
    ("vm-swap-time", swap_time::run),
    ("sim-swaps", swaps::run),
    ("sim-serve", serving::run),
    ("sim-prefetch", prefetch::run),
    ("sim-copies", copies::on_the_simulator),
    ("host-copies", copies::streaming_on_the_host),
    ("vm-copies", copies::in_the_vm),
    ("vm-paging", paging::run),
    ("vm-engines", engines::run),
    ("vm-model", model::run),
    ("vm-shrunk-start", shrinking::start),
    ("vm-shrunk-token", shrinking::token),
    ("vm-trials", trials::run),
    ("vm-containers", containers::run),
];

/// The parts that a benchmark has a second copy of this program play.
const ROLES: &[(&str, fn())] = &[
    (copies::AS_GUEST, copies::as_guest),
    (requests::AS_ECHO, requests::as_echo),
    (swap_time::AS_GUEST, swap_time::as_guest),
];

fn main() -> ExitCode {
    let mut filters: Vec<_> = std::env::args().skip(1).collect();
    if let Some((_, play)) = ROLES.iter().find(|(name, _)| filters == [*name]) {
        play();
        return ExitCode::SUCCESS;
    }
    // Cargo passes `--bench`.
    filters.retain(|word| !word.starts_with('-'));
    let mut rows = Vec::new();
    for (name, run) in BENCHMARKS {
        if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
            eprintln!("running {name}");
            rows.extend(run());
        }
    }
    if rows.is_empty() {
        let names: Vec<_> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
        eprintln!("no benchmark matches; there are {}", names.join(", "));
        return ExitCode::from(2);
    }
    println!("{}", table::of(&rows));
    ExitCode::SUCCESS
}

/// New for each run unless `BARSWAP_SEED` gives it, so that no default can be fitted to it.
fn seed() -> u32 {
    static SEED: LazyLock<u32> = LazyLock::new(|| {
        let given = std::env::var("BARSWAP_SEED").map(|seed| seed.parse().expect("it is a number"));
        let seed = given.unwrap_or_else(|_| fastrand::u32(..1_000_000));
        eprintln!("BARSWAP_SEED={seed}");
        seed
    });
    *SEED
}

/// Unlike a mean, it ignores the repeats that another process disturbed.
fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 50)
}

fn seconds(work: impl FnOnce()) -> f64 {
    let began = std::time::Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn percentile(values: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) * percent / 100]
}
