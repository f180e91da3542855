//! Estimates beside published measurements. `docs/development/estimates.md` credits the sources.
//!
//! Every model's shape here is recalled, not read from its file.

use std::fmt::Write;

use barswap_plan::cost::{Estimate, TYPICAL_PROMPT, estimate_for_prompt};
use barswap_plan::rig::Rig;
use barswap_plan::settings::SplitMode::{self, Layer, Tensor};

use crate::support::*;
use Figure::*;

const DOCS: &str = include_str!("../../../docs/development/estimates.md");

const R1_1B: Model = model("deepseek-r1:1.5b", 28, 1536, 986, 1540);
const R1_8B: Model = model("deepseek-r1:8b", 36, 4096, 4870, 7570);
const R1_14B: Model = model("deepseek-r1:14b", 48, 5120, 8550, 14_000);
const R1_32B: Model = model("deepseek-r1:32b", 64, 5120, 19_410, 32_000);
const QWEN_27B: Model = model("qwen3.6:27b", 64, 5120, 16_000, 25_600);
const QWEN_35B: Model = model("qwen3.6:35b (MoE)", 40, 2048, 2000, 3000);
const GPT_OSS: Model = model("gpt-oss:20b (MoE)", 24, 2880, 3700, 3600);
const LLAMA_8B: Model = model("llama3.1:8b", 32, 4096, 4620, 7500);
const GEMMA_27B: Model = model("gemma3:27b", 62, 5376, 16_500, 27_000);
const GEMMA_12B: Model = model("gemma4:12b", 48, 3840, 7300, 11_900);

#[derive(Clone, Copy)]
enum Figure {
    Decode,
    /// The speed of reading a prompt of this many tokens.
    Prefill(u32),
    /// The traffic on a link in decode, in MB/s.
    Traffic,
}

#[derive(Clone, Copy, PartialEq)]
enum Host {
    K80,
    /// A K80 with the kernels that ollama37 has since written for it.
    TunedK80,
    Rtx3060,
    Rtx5060Ti,
}

/// The host, the model, its dies, the split, and what was measured.
type Row = (Host, Model, usize, SplitMode, Figure, f64);

/// The rows that the constants were fitted to, one for each constant.
const FITTED: [Row; 6] = [
    (Host::K80, R1_1B, 1, Layer, Decode, 34.4),
    (Host::K80, R1_32B, 3, Layer, Decode, 2.85),
    (Host::K80, GEMMA_12B, 2, Layer, Prefill(873), 71.4),
    (Host::Rtx3060, Q5_31B, 2, Layer, Decode, 14.0),
    (Host::Rtx3060, Q5_31B, 2, Layer, Prefill(512), 313.5),
    (Host::Rtx3060, Q5_31B, 2, Tensor, Decode, 20.0),
];

/// The rows that were held out of the fit. A published range of traffic is given by its middle.
const HELD_OUT: [Row; 17] = [
    (Host::K80, R1_8B, 1, Layer, Decode, 11.3),
    (Host::K80, LLAMA_8B, 1, Layer, Decode, 12.8),
    (Host::K80, GEMMA_12B, 2, Layer, Decode, 6.45),
    (Host::K80, R1_14B, 2, Layer, Decode, 5.9),
    (Host::K80, GEMMA_27B, 2, Layer, Decode, 4.45),
    (Host::K80, QWEN_27B, 2, Layer, Decode, 2.9),
    (Host::K80, GPT_OSS, 2, Layer, Decode, 16.7),
    (Host::K80, QWEN_35B, 3, Layer, Decode, 10.6),
    (Host::Rtx3060, Q5_31B, 2, Tensor, Prefill(512), 184.9),
    (Host::Rtx3060, Q5_31B, 2, Layer, Prefill(7600), 358.7),
    (Host::Rtx3060, Q5_31B, 2, Tensor, Prefill(7600), 226.5),
    (Host::Rtx3060, Q5_31B, 2, Tensor, Traffic, 410.0),
    (Host::Rtx5060Ti, IQ3_71B, 2, Layer, Decode, 11.7),
    (Host::Rtx5060Ti, IQ3_71B, 2, Tensor, Decode, 20.7),
    (
        Host::Rtx5060Ti,
        IQ3_71B,
        2,
        Layer,
        Prefill(TYPICAL_PROMPT),
        591.8,
    ),
    (
        Host::Rtx5060Ti,
        IQ3_71B,
        2,
        Tensor,
        Prefill(TYPICAL_PROMPT),
        464.4,
    ),
    (Host::Rtx5060Ti, IQ3_71B, 2, Tensor, Traffic, 100.0),
];

/// More rows that were held out. They were measured with kernels that the defaults do not describe.
const TUNED: [Row; 4] = [
    (Host::TunedK80, LLAMA_8B, 1, Layer, Decode, 18.0),
    (Host::TunedK80, GEMMA_12B, 2, Layer, Decode, 11.2),
    (Host::TunedK80, GEMMA_27B, 2, Layer, Decode, 5.16),
    (Host::TunedK80, QWEN_35B, 3, Layer, Decode, 21.75),
];

impl Host {
    fn name_and_rig(self) -> (&'static str, Rig) {
        let k80 = || amended(&built_in("k80x8"), "measured.peer_to_peer = false");
        match self {
            Self::K80 => ("K80", k80()),
            Self::TunedK80 => ("K80, tuned", k80()),
            Self::Rtx3060 => ("RTX 3060", built_in("rtx3060x2-x1")),
            Self::Rtx5060Ti => ("RTX 5060 Ti", rtx5060ti_pair()),
        }
    }
}

impl Figure {
    fn name_and_value(self, estimate: impl Fn(u32) -> Estimate) -> (String, f64) {
        match self {
            Decode => ("decode".to_owned(), estimate(1).decode_tokens_per_s),
            Prefill(prompt) => (
                format!("prefill {prompt}"),
                estimate(prompt).prefill_tokens_per_s,
            ),
            Traffic => ("traffic".to_owned(), estimate(1).link_bytes_per_s / 1e6),
        }
    }
}

/// Returns a line of the table, and its error in percent.
fn compare(&(host, model, dies, split, figure, published): &Row) -> (String, f64) {
    let (host, rig) = host.name_and_rig();
    let workload = model.on(&(0..dies).collect::<Vec<_>>());
    let (figure, estimate) =
        figure.name_and_value(|prompt| estimate_for_prompt(&rig, &workload, split, prompt));
    let error = (estimate / published - 1.0) * 100.0;
    let split = if split == Tensor { "tensor" } else { "layer" };
    let (name, gigabytes) = (model.name, model.megabytes as f64 / 1000.0);
    let decimals = if published < 10.0 { 2 } else { 1 };
    let shown = if error.abs() < 0.5 {
        "0".to_owned()
    } else {
        format!("{error:+.0}")
    };
    let line = format!(
        "| {dies} x {host} | {name} | {gigabytes:.1} | {split} {figure} | {published} | \
         {estimate:.decimals$} | {shown}% |"
    );
    (line, error)
}

fn table(rows: &[Row]) -> String {
    let mut text = "| Dies | Model | GB a token | Figure | Published | Estimate | Error |\n\
                    |---|---|--:|---|--:|--:|--:|\n"
        .to_owned();
    rows.iter()
        .for_each(|row| writeln!(text, "{}", compare(row).0).unwrap());
    text
}

struct Score {
    count: usize,
    /// How many of the estimates are within 25%.
    within: usize,
    /// The median of the errors, in percent.
    median: f64,
}

fn score(rows: &[Row]) -> Score {
    let mut errors: Vec<_> = rows.iter().map(|row| compare(row).1.abs()).collect();
    errors.sort_by(f64::total_cmp);
    let within = errors.iter().filter(|&&error| error <= 25.0).count();
    Score {
        count: errors.len(),
        within,
        median: errors[errors.len() / 2],
    }
}

fn summary(rows: &[Row]) -> String {
    let Score {
        count,
        within,
        median,
    } = score(rows);
    format!("{within} of these {count} are within 25%, and the median error is {median:.0}%.")
}

#[test]
fn rows_that_no_constant_was_fitted_to_are_mostly_estimated_within_a_quarter() {
    let is_fitted = |row: &Row| {
        FITTED
            .iter()
            .any(|fitted| compare(fitted).0 == compare(row).0)
    };
    assert!(!HELD_OUT.iter().any(is_fitted));
    let Score {
        count,
        within,
        median,
    } = score(&HELD_OUT);
    assert!(
        within * 3 >= count * 2 && median <= 20.0,
        "{}",
        table(&HELD_OUT)
    );
}

#[test]
fn the_constants_reproduce_the_rows_that_they_were_fitted_to() {
    let is_exact = |row| compare(row).1.abs() < 1.0;
    assert!(FITTED.iter().all(is_exact), "{}", table(&FITTED));
}

#[test]
fn two_thirds_of_the_held_out_speeds_of_a_k80_and_of_an_rtx_3060_are_within_a_quarter() {
    for host in [Host::K80, Host::Rtx3060] {
        let speeds: Vec<_> = HELD_OUT
            .into_iter()
            .filter(|row| row.0 == host && !matches!(row.4, Traffic))
            .collect();
        let Score { count, within, .. } = score(&speeds);
        assert!(within * 3 >= count * 2, "{}", table(&speeds));
    }
}

#[test]
fn the_docs_show_what_the_model_estimates() {
    let parts = [table(&HELD_OUT), summary(&HELD_OUT), table(&TUNED)];
    let stale: Vec<_> = parts
        .into_iter()
        .filter(|part| !DOCS.contains(part))
        .collect();
    assert!(
        stale.is_empty(),
        "docs/development/estimates.md should have:\n\n{}",
        stale.join("\n")
    );
}
