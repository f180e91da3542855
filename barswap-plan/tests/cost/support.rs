//! Short ways to write rigs and workloads.

use barswap_core::config::Config;
use barswap_plan::cost::{Stage, Workload};
use barswap_plan::model::Work;
use barswap_plan::rig::{Rig, RigError, Route};
use barswap_protocol::DieIndex;
use tempfile::NamedTempFile;

/// The start of a rig file whose BARs all fit.
pub const SERVER: &str = "address_bits = 46\nram = '64GiB'\n";
pub const K80: &str = "[[card]]\nid = '10de:102d'\n";
pub const A100: &str = "[[card]]\nid = '10de:20b5'\nbig_bar = '128G'\n";
pub const GEN4: &str = "link = { generation = 4, width = 16 }\n";
pub const RISER: &str = "link = { generation = 2, width = 1 }\n";

pub fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

pub fn built_in(name: &str) -> Rig {
    Rig::load(name.as_ref(), &Config::default()).unwrap()
}

pub fn try_server(rest: &str) -> Result<Rig, RigError> {
    Rig::load(file(&format!("{SERVER}{rest}")).path(), &Config::default())
}

pub fn server(rest: &str) -> Rig {
    try_server(rest).unwrap()
}

pub fn amended(rig: &Rig, figures: &str) -> Rig {
    rig.with_measured(file(figures).path()).unwrap()
}

pub fn rtx5060ti_pair() -> Rig {
    server(
        "board = [{ id = '10de:2d04', big_bar = '16G' }]\n\
         gpu = [{ id = '10de:2d04', memory = '15840MiB' }]\n\
         [[card]]\nid = '10de:2d04'\ncount = 2\nlink = { generation = 3, width = 8 }",
    )
}

pub fn route(rig: &Rig, a: usize, b: usize) -> Route {
    rig.route(DieIndex(a), DieIndex(b))
}

/// A model's shape.
#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    pub blocks: usize,
    pub hidden: u64,
    /// What one token reads, in MB.
    pub megabytes: u64,
    /// What one token is multiplied by, in millions.
    pub parameters: u64,
}

pub const fn model(
    name: &'static str,
    blocks: usize,
    hidden: u64,
    megabytes: u64,
    parameters: u64,
) -> Model {
    Model {
        name,
        blocks,
        hidden,
        megabytes,
        parameters,
    }
}

pub const DENSE_16GB: Model = model("16 GB", 64, 5120, 16_000, 32_000);
pub const Q5_31B: Model = model("31B Q5", 60, 5376, 21_700, 30_700);
pub const IQ3_71B: Model = model("71B IQ3_XS", 80, 8192, 28_800, 69_500);

impl Model {
    /// Returns its workload, divided evenly between the dies, with an empty cache and llama.cpp's
    /// own batch.
    pub fn on(self, dies: &[usize]) -> Workload {
        let share = |millions: u64| millions * 1_000_000 / dies.len() as u64;
        let stages = dies.iter().enumerate().map(|(position, &die)| {
            let blocks = (self.blocks + position) / dies.len();
            dense_stage(
                Some(DieIndex(die)),
                blocks,
                share(self.megabytes),
                share(self.parameters),
            )
        });
        dense_workload(stages.collect(), self.hidden, 512)
    }
}

/// Asserts that two figures are within half a percent, which allows for rounding to three digits.
#[track_caller]
pub fn assert_near(found: f64, expected: f64) {
    assert!(
        (found / expected - 1.0).abs() < 0.005,
        "{found} is not {expected}"
    );
}

/// Asserts that there is exactly one warning, and that it has all these words.
#[track_caller]
pub fn assert_warns(rig: &Rig, words: &[&str]) {
    let [warning] = rig.warnings() else {
        panic!("{:?}", rig.warnings())
    };
    assert!(
        words.iter().all(|words| warning.contains(words)),
        "{warning}"
    );
}

/// Returns a stage whose tokens read all its weights, and no cache.
pub fn dense_stage(die: Option<DieIndex>, blocks: usize, weights: u64, parameters: u64) -> Stage {
    let work = Work {
        weights,
        read_bytes: weights,
        parameters,
        cache_bytes: 0,
    };
    Stage { die, blocks, work }
}

/// Returns the workload of a dense model that needs no swaps.
pub fn dense_workload(stages: Vec<Stage>, hidden: u64, ubatch: u32) -> Workload {
    Workload {
        stages,
        hidden,
        ubatch,
        ..Workload::default()
    }
}
