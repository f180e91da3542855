//! One model on 15 emulated dies through three slots, against a machine that needs no swaps.

use std::time::Duration;

use barswap_tests::vm::{Generation, Model, Servers};

use crate::median;
use crate::table::{Row, Setting, Target};

const RUNS: usize = 5;

pub fn run() -> Vec<Row> {
    let machines = [36, 39].map(|bits| Servers::start(Model::Tiny, 8, bits));
    let runs: Vec<_> = (0..RUNS)
        .map(|_| machines.each_ref().map(|it| it.generate("The capital of France is", 16)))
        .collect();
    assert!(runs.iter().all(|[swapped, direct]| swapped.tokens == direct.tokens));
    let row = |what: &str, most, time: fn(&Generation) -> Duration| {
        let [swapped, direct] =
            [0, 1].map(|which| median(runs.iter().map(|run| time(&run[which]).as_secs_f64())));
        Row {
            what: format!("one model on 15 dies: {what}, {:.0} ms", swapped * 1e3),
            baseline: format!("with 39 address bits, {:.0} ms", direct * 1e3),
            ratio: swapped / direct,
            target: Target::AtMost(most),
            setting: Setting::Emulated,
        }
    };
    vec![row("a token", 1.5, |it| it.token_time), row("its load", 2.0, |it| it.load_time)]
}
