//! `barswap export`, which writes other programs' configs.

mod secrets;
mod slurm;
mod systemd;
mod unit;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use barswap_plan::llama_swap::{self, SwapConfig};
use serde::Serialize;

use crate::output::{Output, named_file, write_file};
use crate::plan::args::Target;
use crate::plan::{Models, Survey, tell_notes};

#[derive(Debug, clap::Subcommand)]
pub enum Export {
    /// Write a llama-swap config that puts every instance of some models behind one endpoint
    LlamaSwap {
        /// A list of [[model]] tables, each with a path
        #[arg(value_name = "MODELS.toml")]
        models: PathBuf,

        /// Save it here [default: standard output]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,

        #[command(flatten)]
        target: Box<Target>,
    },
    /// Write a systemd unit that runs `barswap serve` with these arguments from boot on
    Systemd(Box<systemd::Args>),
    /// Print the lines with which Slurm counts this machine's dies
    Slurm(slurm::Args),
}

pub fn run(socket: &Path, export: &Export, output: Output) -> Result<()> {
    match export {
        Export::LlamaSwap {
            models,
            output: file,
            target,
        } => {
            let config = swap_config(socket, models, target)?;
            let yaml = config.to_yaml()?;
            save(file.as_deref(), &config, yaml, output)
        }
        Export::Slurm(args) => slurm::run(socket, args, output),
        Export::Systemd(args) => {
            let unit = systemd::unit(socket, args)?.text()?;
            let value = serde_json::json!({ "unit": unit });
            save(args.output.as_deref(), &value, unit, output)
        }
    }
}

fn swap_config(socket: &Path, file: &Path, target: &Target) -> Result<SwapConfig> {
    let entries = llama_swap::load(file)?;
    for entry in &entries {
        secrets::refuse(&entry.request.extra_args)
            .with_context(|| format!("model {:?}", entry.name))?;
    }
    let models = Models::listed(&entries)?;
    let survey = Survey::new(socket, target)?;
    let mut planner = survey.planner();
    let plans = models.plan(|requests| planner.plan_in_sets(requests))?;
    let config = SwapConfig::new(&entries, &plans)?;
    tell_notes(&plans, &survey.notes);
    Ok(config)
}

fn save(file: Option<&Path>, value: &impl Serialize, text: String, output: Output) -> Result<()> {
    match named_file(file) {
        Some(file) => write_file(file, text),
        None => output.print(value, || text),
    }
}
