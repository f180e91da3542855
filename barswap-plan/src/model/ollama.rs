//! Finding a model in Ollama's store, where a manifest names the blob that is the GGUF file.

use std::path::{Path, PathBuf};
use std::{env, fs};

use barswap_core::file;
use serde::Deserialize;

/// Where Ollama's own service keeps its models.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";
const MODEL_LAYER: &str = "application/vnd.ollama.image.model";

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// The blob of a name as `ollama list` shows it, such as llama3.1:8b.
pub(crate) fn blob_named(name: &Path) -> Option<PathBuf> {
    let name = name.to_str().filter(|_| name.is_relative())?;
    let (name, tag) = name.rsplit_once(':').unwrap_or((name, "latest"));
    let home = env::home_dir().map(|home| home.join(".ollama/models"));
    let stores =
        [env::var_os("OLLAMA_MODELS").map(PathBuf::from), home, Some(SERVICE_STORE.into())];
    stores.into_iter().flatten().find_map(|store| {
        let manifests = store.join("manifests");
        // A name may leave out its registry, and then its namespace too.
        let registries = fs::read_dir(&manifests).ok()?.flatten().map(|entry| entry.path());
        let folders = registries.flat_map(|registry| [registry.join("library"), registry]);
        folders.chain([manifests]).find_map(|folder| blob_of(&folder.join(name).join(tag)))
    })
}

/// The blob that a manifest names, if this is one.
pub(crate) fn blob_of(manifest: &Path) -> Option<PathBuf> {
    let manifest = fs::canonicalize(manifest).ok().filter(|path| path.is_file())?;
    let store = manifest.ancestors().find(|folder| folder.ends_with("manifests"))?.parent()?;
    let parse = |text: &str| serde_json::from_str(text).map_err(|error| error.to_string());
    let Manifest { layers } = file::load(&manifest, parse).ok()?;
    let layer = layers.into_iter().find(|layer| layer.media_type == MODEL_LAYER)?;
    Some(store.join("blobs").join(layer.digest.replace(':', "-")))
}
