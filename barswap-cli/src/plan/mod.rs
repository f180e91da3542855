//! `barswap plan`, and the parts of it that `serve` and `export` use too.

pub mod args;
mod before_setup;
mod daemon;
mod list;
mod models;
mod render;
mod target;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use barswap_plan::model::Model;

use self::list::ListPlan;
pub use self::models::{Models, TOO_FEW_SLOTS, read_list, tell_notes};
pub use self::target::Survey;
use crate::output::Output;

pub fn run(socket: &Path, args: &args::Plan, output: Output) -> Result<ExitCode> {
    let request = args.options.request();
    if let Some(path) = &args.model
        && let Some(entries) = read_list(path, &request)?
    {
        let list = ListPlan::new(entries, &Survey::new(socket, &args.target)?)?;
        output.print(&list, || list.text())?;
        return Ok(exit_code(list.runs));
    }
    let model = match &args.model {
        Some(path) => Model::read(path)?,
        None => Model::of_size(args.size.unwrap_or(0), args.layers.unwrap_or(0))?,
    };
    let survey = Survey::new(socket, &args.target)?;
    let mut plan = survey.planner().plan(&model, &request)?;
    survey.check(&mut plan)?;
    for note in survey.notes {
        if !plan.verdict.contains(&note) {
            plan.notes.push(note);
        }
    }
    output.print(&plan, || render::plan(&plan))?;
    Ok(exit_code(plan.runs))
}

fn exit_code(runs: bool) -> ExitCode {
    if runs {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Returns a path as text that names the same file from any folder.
pub fn absolute(path: impl AsRef<Path>) -> Result<String> {
    let path = std::path::absolute(path)?;
    let text = path.to_str().map(str::to_owned);
    text.with_context(|| format!("{} is not UTF-8; rename it", path.display()))
}
