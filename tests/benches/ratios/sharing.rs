//! Eight engines on eight emulated cards, sharing three slots, against one alone.

use barswap_tests::vm::{Card, Engine, Rig};
use fastrand::Rng;

use crate::seed;
use crate::table::{Row, Setting, Target};

const CARDS: usize = 8;
/// One step time is drawn from each span between these milliseconds. The shortest is the hardest.
const SPANS: [u32; 6] = [120, 120, 200, 350, 600, 1000];

fn steps_a_second(engine: &Engine) -> f64 {
    let counts = engine.counts();
    assert_eq!(counts["wrong_reads"], 0);
    let number = |name: &str| counts[name].as_f64().expect("the engine prints numbers");
    number("steps") / number("seconds")
}

pub fn run() -> Vec<Row> {
    let rig = Rig::new().cpus(2).cards(CARDS, Card::PAIR).test_driver();
    let vm = rig.setting("allow_shared = true").boot();
    vm.sh("daemon start");
    let (mut rows, mut random) = (Vec::new(), Rng::with_seed(seed().into()));
    let row = |what: String, baseline: String, ratio, least| Row {
        what,
        baseline,
        ratio,
        target: Target::AtLeast(least),
        setting: Setting::Emulated,
    };
    let mut least_share: f64 = 1.0;
    for step in SPANS.windows(2).map(|span| random.u32(span[0]..=span[1])) {
        for wait in ["sleep", "spin"] {
            let command = |seconds| format!("engine --step {step} --for {seconds} --wait {wait}");
            let alone = [vm.engine(0, "", &command(2))];
            Engine::go(&alone);
            let alone = steps_a_second(&alone[0]);

            let engines: Vec<_> =
                (0..CARDS).map(|card| vm.engine(card, "--share", &command(8))).collect();
            Engine::go(&engines);
            let mut rates: Vec<_> = engines.iter().map(steps_a_second).collect();
            rates.sort_by(f64::total_cmp);
            least_share = least_share.min(rates[0] / rates[CARDS - 1]);
            let what = format!("{CARDS} shared engines that {wait}, at a step of {step} ms");
            rows.push(row(
                what,
                format!("one, {alone:.2} steps/s"),
                rates.iter().sum::<f64>() / alone,
                6.0,
            ));
        }
    }
    let mean = rows.iter().map(|row| row.ratio).sum::<f64>() / rows.len() as f64;
    rows.push(row("the mean of those".into(), "one".into(), mean, 7.0));
    rows.push(row(
        "the slowest engine, in the least even run".into(),
        "the fastest".into(),
        least_share,
        0.8,
    ));
    vm.assert_each_die_was_used_only_as_itself();
    rows
}
