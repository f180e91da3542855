//! Compares with the figures that the real llama.cpp gave, without needing it here.

use std::ops::Range;

use barswap_plan::model::known_architectures;

use crate::trial::{Figures, Trial, covers};
use crate::{load, shapes};

pub const SEEDS: Range<u64> = 0..12;
pub const HEADING: &str = "\
# Written by tests/llama/record from llama.cpp b9222. Do not edit.
# ARCHITECTURE SEED FLAGS: MiB of weights, cache and compute on each die, then on the host
";

pub fn figures(row: &str) -> Figures {
    let numbers = row
        .split_whitespace()
        .map(|number| number.parse().expect("a whole number"));
    numbers
        .collect::<Vec<_>>()
        .try_into()
        .expect("three figures for a device")
}

#[test]
fn every_known_architecture_matches_llama_cpp() {
    let mut lines = include_str!("recorded.txt")
        .lines()
        .filter(|line| !line.starts_with('#'));
    let mut misses = Vec::new();
    for architecture in known_architectures() {
        for seed in SEEDS {
            let model = load(&shapes::random(architecture, seed)).unwrap();
            assert!(model.is_exact());
            let trial = Trial::random(&model, seed);
            let label = format!("{architecture} {seed} {}: ", trial.flags());
            let rows = lines.next().and_then(|line| line.strip_prefix(&label));
            let rows = rows.unwrap_or_else(|| panic!("run tests/llama/record: it lacks {label}"));
            let real: Vec<_> = rows.split(',').map(figures).collect();
            let predicted = trial.predict(&model);
            assert!(
                covers(&trial.bound(&model), &predicted),
                "{label}`layers` is under `die`"
            );
            let missed = trial.misses(&predicted, &real).into_iter();
            misses.extend(missed.map(|miss| format!("{label}{miss}")));
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn the_search_bound_holds_where_like_blocks_have_like_neighbours_but_differ() {
    let model = load(&shapes::random("nemotron_h", 103)).unwrap();
    let trial = Trial::random(&model, 103);
    assert!(covers(&trial.bound(&model), &trial.predict(&model)));
}
