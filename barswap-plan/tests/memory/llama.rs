//! Asks the real llama.cpp. These run only on request: see docs/development/estimates.md.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use barswap_plan::model::{Model, known_architectures};
use barswap_protocol::size::MIB;
use barswap_protocol::text::joined;

use crate::recorded::{self, SEEDS};
use crate::shapes;
use crate::trial::{Figures, Trial, covers};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

struct Llama {
    prefix: PathBuf,
}

impl Llama {
    fn install() -> Self {
        let mut install = Command::new(Path::new(CRATE).join("../tests/llama/install"));
        let output = install
            .stderr(Stdio::inherit())
            .output()
            .expect("the installer starts");
        assert!(output.status.success(), "llama.cpp could not be installed");
        Self {
            prefix: String::from_utf8_lossy(&output.stdout).trim().into(),
        }
    }

    /// Returns the figures for each die, then for the host.
    fn measure(&self, model: &Path, trial: &Trial) -> Result<Vec<Figures>, String> {
        let devices = joined((0..trial.dies.len()).map(|die| format!("CUDA{die}")), ",");
        let output = Command::new(self.prefix.join("bin/llama-fit-params"))
            .env("GGML_BACKEND_PATH", self.prefix.join("dies.so"))
            .env("CUDA_VISIBLE_DEVICES", &devices)
            .args(["--fit", "off", "-fitp", "on", "-dev", &devices])
            .args(trial.flags().split(' '))
            .arg("-m")
            .arg(model)
            .output()
            .expect("llama-fit-params starts");
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into_owned());
        }
        let text = String::from_utf8_lossy(&output.stdout);
        let rows = text.lines().filter_map(|line| line.split_once(' '));
        let mut figures: Vec<_> = rows.map(|(_device, row)| recorded::figures(row)).collect();
        // This build's CPU and BLAS backends share one buffer, which it counts for each.
        figures.last_mut().expect("the host has a row")[2] /= 2;
        Ok(figures)
    }
}

#[test]
#[ignore = "needs llama.cpp, and rewrites recorded.txt"]
fn record() {
    let (llama, folder) = (Llama::install(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.gguf");
    let mut text = recorded::HEADING.to_owned();
    for architecture in known_architectures() {
        for seed in SEEDS {
            shapes::random(architecture, seed).write(&path);
            let trial = Trial::random(&Model::read(&path).unwrap(), seed);
            let figures = llama
                .measure(&path, &trial)
                .unwrap_or_else(|log| panic!("{log}"));
            let rows = joined(figures.iter().map(|row| joined(row, " ")), ", ");
            writeln!(text, "{architecture} {seed} {}: {rows}", trial.flags()).unwrap();
        }
    }
    fs::write(Path::new(CRATE).join("tests/memory/recorded.txt"), text).unwrap();
}

#[test]
#[ignore = "needs llama.cpp"]
fn experts_in_host_ram_leave_each_die_what_the_plan_says() {
    let llama = Llama::install();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let mut misses = Vec::new();
    for architecture in known_architectures() {
        for seed in 0..3 {
            shapes::random(architecture, seed).write(&path);
            let model = Model::read(&path).unwrap();
            if !model.is_moe() {
                continue;
            }
            let mut trial = Trial::random(&model, seed);
            trial.settings.n_cpu_moe = model.blocks() / (3 - usize::try_from(seed).unwrap());
            let footprint = model.footprint(&trial.settings).unwrap();
            let real = llama.measure(&path, &trial).unwrap();
            let mut copies = footprint.offload_copies(trial.units_on_host);
            let devices = trial.predict(&model).into_iter().zip(real);
            for (device, (ours, [weights, _, compute])) in devices.enumerate() {
                let room = (ours.compute + std::mem::take(&mut copies)) / MIB;
                let line =
                    format!("{architecture} {seed}: {ours:?} {room}, not {weights} {compute}");
                // The stand-in dies leave large batches of experts to the host, unlike CUDA.
                // A die then copies their results in, which can take a little of its margin.
                let is_short = device < trial.dies.len() && room + 8 < compute;
                if (ours.weights / MIB).abs_diff(weights) > 2 || is_short {
                    misses.push(line);
                }
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

/// Tries the seeds in `SEEDS` (such as 100..200) on each of `MODELS`: architectures or files,
/// with spaces between them.
#[test]
#[ignore = "needs llama.cpp, and takes minutes"]
fn sweep() {
    let (llama, folder) = (Llama::install(), tempfile::tempdir().unwrap());
    let models = env::var("MODELS").unwrap_or_else(|_| joined(known_architectures(), " "));
    let seeds = env::var("SEEDS").unwrap_or_else(|_| "100..140".into());
    let (first, end) = seeds
        .split_once("..")
        .expect("SEEDS is a range such as 100..200");
    let (mut runs, mut failed, mut loose, mut excesses) = (0, 0, 0, Vec::new());
    for name in models.split_whitespace() {
        for seed in first.parse().unwrap()..end.parse().unwrap() {
            let mut path = PathBuf::from(name);
            if !name.ends_with(".gguf") {
                path = folder.path().join("model.gguf");
                shapes::random(name, seed).write(&path);
            }
            let model = Model::read(&path).unwrap();
            let trial = Trial::random(&model, seed);
            let predicted = trial.predict(&model);
            let misses = match llama.measure(&path, &trial) {
                Ok(real) => {
                    let dies = predicted.iter().zip(&real).take(trial.dies.len());
                    excesses.extend(dies.map(|(ours, real)| {
                        (ours.compute / MIB).cast_signed() - real[2].cast_signed()
                    }));
                    let bounds = trial.bound(&model);
                    let mut misses = trial.misses(&predicted, &real);
                    if !covers(&bounds, &predicted) {
                        misses.push("`layers` is under `die`".into());
                    }
                    if misses.is_empty() {
                        for miss in trial.misses(&bounds, &real) {
                            loose += 1;
                            println!("loose bound: {name} {seed} {miss}");
                        }
                    }
                    misses
                }
                // Some graphs outgrow llama.cpp's own tables, which says nothing about barswap.
                Err(log) if log.contains("MAX_SPLIT_INPUTS") || log.contains("ggml-impl.h") => {
                    println!("llama.cpp aborts: {name} {seed} {}", trial.flags());
                    continue;
                }
                Err(log) => vec![log],
            };
            runs += 1;
            if !misses.is_empty() {
                failed += 1;
                println!("{name} {seed} {}: {}", trial.flags(), misses.join("; "));
            }
        }
    }
    excesses.sort_unstable();
    let dies = excesses.len();
    let [least, median, most] = [0, dies / 2, dies - 1].map(|rank| excesses[rank]);
    println!("{runs} runs, {dies} dies, {loose} loose bounds");
    println!("compute is over by {least} to {most} MiB, and by {median} at the median");
    assert_eq!(failed, 0, "runs that missed");
}
