//! What llama-server reads besides its flags: two config files, and then its variables.

use std::path::{Path, PathBuf};
use std::{env, fs};

use barswap_protocol::text::printable;

const SYSTEM_FOLDER: &str = "/etc";
const CONFIG_FILE: &str = "llama.cpp/config.ini";
/// The variables that are not named after their flags, as far as barswap cares about them.
const RENAMED: [(&str, &str); 5] = [
    ("batch", "batch-size"),
    ("ubatch", "ubatch-size"),
    ("n-parallel", "parallel"),
    ("hfd-repo", "hf-repo-draft"),
    ("spec-draft-hf-repo", "hf-repo-draft"),
];

/// One of llama.cpp's options, set outside its command line.
#[derive(Clone, Debug)]
pub struct Setting {
    /// The option's flag, without its leading hyphens.
    pub name: String,
    /// The value that it is set to.
    pub value: String,
    /// Where it is set, in words for the user.
    pub source: String,
}

impl Setting {
    /// Returns all the settings that a llama-server would find if this process started it. Later
    /// ones overrule earlier ones.
    pub fn all() -> Vec<Self> {
        let named = env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty());
        let own = named
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".config")));
        let mut settings = Vec::new();
        for folder in [Some(SYSTEM_FOLDER.into()), own].into_iter().flatten() {
            let path = folder.join(CONFIG_FILE);
            // What this user cannot read, llama-server cannot either.
            if let Ok(bytes) = fs::read(&path) {
                settings.extend(Self::of_config(&String::from_utf8_lossy(&bytes), &path));
            }
        }
        let variables = env::vars_os().filter_map(|(name, value)| {
            Self::of_variable(name.to_str()?, &value.to_string_lossy())
        });
        settings.extend(variables);
        settings
    }

    fn of_variable(variable: &str, value: &str) -> Option<Self> {
        let name = match variable {
            "LLAMA_API_KEY" => "API_KEY",
            "GGML_CUDA_DEVICES" => variable,
            _ => variable.strip_prefix("LLAMA_ARG_")?,
        };
        let name = name.to_lowercase().replace('_', "-");
        let name = RENAMED
            .iter()
            .find(|(old, _)| *old == name)
            .map_or(&*name, |(_, new)| new);
        // A variable that turns something off does so whatever its value.
        let value = if name.starts_with("no-") { "1" } else { value };
        Some(Self {
            name: name.to_owned(),
            value: value.to_owned(),
            source: printable(variable),
        })
    }

    /// Parses a config file, whose keys are flags or variables. Sections that are named after a
    /// model are skipped, since only llama-server's router reads them.
    fn of_config(text: &str, path: &Path) -> Vec<Self> {
        let mut settings = Vec::new();
        let mut applies = true;
        for line in text.split(['\r', '\n']) {
            let line = line.split([';', '#']).next().unwrap_or_default().trim();
            if let Some(section) = line.strip_prefix('[') {
                applies = matches!(section.trim_end_matches(']').trim(), "*" | "default" | "");
            } else if applies && let Some((key, value)) = line.split_once('=') {
                let key = key.trim();
                let value = value.trim();
                settings.push(Self {
                    name: Self::of_variable(key, value)
                        .map_or(key.to_owned(), |setting| setting.name),
                    value: value.to_owned(),
                    source: printable(&format!("`{key}` in {}", path.display())),
                });
            }
        }
        settings
    }

    /// Returns whether it is one of these flags, which spaces separate.
    pub fn is_among(&self, flags: &str) -> bool {
        flags
            .split(' ')
            .any(|flag| flag.trim_start_matches('-') == self.name)
    }

    /// Returns whether its value turns it off.
    pub fn is_off(&self) -> bool {
        matches!(&*self.value, "" | "0" | "off" | "false" | "disabled")
    }
}
