//! Finds a model in Ollama's store, where a manifest names the blobs that make it up.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use barswap_core::file;
use barswap_protocol::text::joined;
use serde::Deserialize;

use super::error::{Defect, ModelError};

/// Where Ollama's own service keeps its models.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";
const LAYER: &str = "application/vnd.ollama.image.";

/// The layers that llama-server does not get, each with the flag that does the same.
const OMITTED: [(&str, &str); 6] = [
    ("system", "system prompt (send it with each request)"),
    ("messages", "messages (send them with each request)"),
    (
        "template",
        "template (--chat-template-file replaces the GGUF file's own)",
    ),
    ("params", "parameters (--temp and the like)"),
    ("projector", "projector for images (--mmproj)"),
    ("draft", "draft model (-md)"),
];

#[derive(Deserialize)]
pub(crate) struct Manifest {
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(skip)]
    blobs: PathBuf,
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// Returns the folders in which Ollama may keep its models, in the order of the search.
fn stores() -> impl Iterator<Item = PathBuf> {
    let named = env::var_os("OLLAMA_MODELS").map(PathBuf::from);
    let home = env::home_dir().map(|home| home.join(".ollama/models"));
    [named, home, Some(SERVICE_STORE.into())]
        .into_iter()
        .flatten()
}

/// Returns a store's folder as a message shows it.
fn describe(store: PathBuf) -> String {
    match fs::read_dir(store.join("manifests")) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            format!("{} (which you may not read)", store.display())
        }
        _ => store.display().to_string(),
    }
}

impl Manifest {
    /// Finds the manifest for a name as `ollama list` shows it, such as llama3.1:8b. Returns `None`
    /// for what can only be a file's path.
    pub fn find(name: &Path) -> Result<Option<Self>, ModelError> {
        let found = Self::named(name);
        let ending = name.extension().unwrap_or_default();
        let is_path =
            name.is_absolute() || name.starts_with(".") || ending.eq_ignore_ascii_case("gguf");
        if found.is_some() || is_path {
            return Ok(found);
        }
        let stores = joined(stores().map(describe), " or ");
        Err(ModelError::NotFound {
            name: name.to_owned(),
            stores,
        })
    }

    fn named(name: &Path) -> Option<Self> {
        if name.is_absolute() {
            return None;
        }
        let name = name.to_str()?;
        let (name, tag) = name.rsplit_once(':').unwrap_or((name, "latest"));
        stores().find_map(|store| {
            let manifests = store.join("manifests");
            // A name may leave out its registry, and then its namespace too.
            let registries = fs::read_dir(&manifests)
                .ok()?
                .flatten()
                .map(|entry| entry.path());
            let folders = registries.flat_map(|registry| [registry.join("library"), registry]);
            folders
                .chain([manifests])
                .find_map(|folder| Self::at(&folder.join(name).join(tag)))
        })
    }

    /// Reads the manifest at `path`, or returns `None` if that file is no manifest.
    pub fn at(path: &Path) -> Option<Self> {
        let path = fs::canonicalize(path).ok().filter(|path| path.is_file())?;
        let store = path
            .ancestors()
            .find(|folder| folder.ends_with("manifests"))?
            .parent()?;
        let parse =
            |text: &str| serde_json::from_str(text).map_err(|error| error.to_string().into());
        let Self { layers, .. } = file::load(&path, parse).ok()?;
        Some(Self {
            blobs: store.join("blobs"),
            path,
            layers,
        })
    }

    /// Returns the GGUF file, if that alone holds the model's weights.
    pub fn weights(&self) -> Result<PathBuf, Defect> {
        let model = self.blobs_of("model").next().ok_or(Defect::MadeForOllama)?;
        let adapters: Vec<_> = self.blobs_of("adapter").collect();
        if adapters.is_empty() {
            return Ok(model);
        }
        Err(Defect::HasAdapter {
            model,
            adapters: joined(adapters.iter().map(|path| path.display()), ","),
        })
    }

    /// Returns a warning of what else Ollama would use, if there is anything.
    pub fn omission(&self) -> Option<String> {
        let omitted = OMITTED
            .iter()
            .filter(|(kind, _)| self.blobs_of(kind).next().is_some());
        let omitted = joined(omitted.map(|(_, words)| words), ", ");
        (!omitted.is_empty())
            .then(|| format!("llama-server gets only the weights, and not Ollama's {omitted}"))
    }

    fn blobs_of(&self, kind: &str) -> impl Iterator<Item = PathBuf> {
        let layers = self.layers.iter();
        let layers = layers.filter(move |layer| layer.media_type.strip_prefix(LAYER) == Some(kind));
        layers.map(|layer| self.blobs.join(layer.digest.replace(':', "-")))
    }
}
