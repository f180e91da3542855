//! Tests how models are read, and how much memory they are given.

mod builds;
mod dice;
mod experts;
mod figures;
mod files;
mod llama;
mod recorded;
mod rpc;
mod shapes;
mod trial;
mod writer;

use barswap_core::config::Config;
use barswap_plan::model::{Model, ModelError};
use barswap_plan::rig::Rig;
use barswap_plan::{Launch, Plan, PlanError, Planner, Request};

/// Plans for a rig with these cards and this much RAM.
fn plan(
    cards: &str,
    ram: &str,
    model: &Model,
    request: &Request,
    launch: Launch,
) -> Result<Plan, PlanError> {
    let file = tempfile::NamedTempFile::new().expect("there is room for a scratch file");
    let text = format!("address_bits = 46\nram = '{ram}'\ncard = [{{ {cards} }}]");
    std::fs::write(&file, text).expect("there is room for a rig");
    let rig = Rig::load(file.path(), &Config::default()).expect("the rig is sound");
    Planner::new(&rig, &[], launch).plan(model, request)
}

/// Returns a llama-server whose `--help` has the flags that every plan needs, and `more`.
fn server_with(more: &str) -> Launch {
    let help = format!("-m\n-ngl\n-ts\n-c\n-ub\n-np\n-fa auto\n-ctk\n-ctv\n--fit\n{more}");
    Launch {
        server_help: Some(help),
        ..Launch::default()
    }
}

fn load(file: &writer::Gguf) -> Result<Model, ModelError> {
    let folder = tempfile::tempdir().expect("there is room for a scratch folder");
    let path = folder.path().join("model.gguf");
    file.write(&path);
    Model::read(&path)
}
