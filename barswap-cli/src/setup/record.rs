//! What setup has changed, so that it can be taken back. It is saved before each change is made.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use barswap_core::config::DEFAULT_CONFIG;
use serde::{Deserialize, Serialize};

use super::config_text::ConfigText;
use super::containers::{DOCKER, without_runtime};
use super::tools;

const FILE: &str = "/var/lib/barswap/setup.json";
const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    version: u32,
    pub files: BTreeMap<String, Edit>,
    /// Those that were made for the files, outermost first.
    pub folders: Vec<String>,
    pub made_group: bool,
    pub members: BTreeSet<String>,
    /// The kernels for which it had DKMS install the module.
    pub kernels: BTreeSet<String>,
    /// The commands that must follow changes already made.
    pub pending: BTreeSet<Vec<String>>,
}

/// `None` stands for no file.
#[derive(Serialize, Deserialize)]
pub struct Edit {
    pub before: Option<String>,
    pub after: Option<String>,
}

impl Record {
    pub fn load() -> Result<Self> {
        let Some(text) = tools::read(FILE)? else {
            return Ok(Self { version: VERSION, ..Self::default() });
        };
        let record: Self = serde_json::from_str(&text).with_context(|| {
            format!("{FILE} is damaged; delete it, and setup forgets what it changed")
        })?;
        ensure!(
            record.version == VERSION,
            "{FILE} is from another barswap (version {}); run that one",
            record.version
        );
        Ok(record)
    }

    pub fn save(&self) -> Result<()> {
        tools::write(FILE, Some(&serde_json::to_string_pretty(self)?))
    }

    pub fn forget() -> Result<()> {
        tools::write(FILE, None)
    }

    /// What a file that now holds `text` would hold without setup. The user's later edits stay.
    pub fn without_setup(&self, path: &str, text: Option<String>) -> Result<Option<String>> {
        let Some(Edit { before, after }) = self.files.get(path) else { return Ok(text) };
        match text {
            text if text == *after => Ok(before.clone()),
            Some(text) if path == DEFAULT_CONFIG => {
                let parse =
                    |text: &Option<String>| ConfigText::parse(text.as_deref().unwrap_or_default());
                let mut config = ConfigText::parse(&text)?;
                config
                    .revert(&parse(before)?, &parse(after)?)
                    .with_context(|| format!("mend {path} first"))?;
                Ok(Some(config.to_string()))
            }
            Some(text) if path == DOCKER => without_runtime(&text).map(Some),
            text => Ok(text),
        }
    }
}
