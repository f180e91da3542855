//! `plan`.

pub mod args;
mod models;
mod render;
mod target;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use barswap_plan::model::Model;

pub use self::models::{Models, tell_notes};
pub use self::target::Found;
use crate::output::Output;

pub fn run(socket: &Path, args: &args::Plan, output: Output) -> Result<ExitCode> {
    let model = match &args.model {
        Some(path) => Model::read(path)?,
        None => Model::of_size(args.size.unwrap_or(0), args.layers.unwrap_or(0))?,
    };
    let found = Found::new(socket, &args.target)?;
    let mut plan = found.planner().plan(&model, &args.options.request())?;
    plan.notes.extend(found.notes);
    output.print(&plan, || render::plan(&plan))?;
    Ok(if plan.runs { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
