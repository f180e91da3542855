//! Reading models, and their memory.

mod dice;
mod figures;
mod files;
mod llama;
mod recorded;
mod rpc;
mod shapes;
mod trial;
mod writer;

use barswap_plan::model::{Model, ModelError};

fn load(file: &writer::Gguf) -> Result<Model, ModelError> {
    let folder = tempfile::tempdir().expect("there is room for a scratch folder");
    let path = folder.path().join("model.gguf");
    file.write(&path);
    Model::read(&path)
}
