//! What setup has changed, so that it can be taken back.
//!
//! A change is saved here before it is made, and forgotten only after it has been taken back. So
//! wherever a run stops, the next one knows all that is left.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use barswap_core::config::DEFAULT_CONFIG;
use serde::{Deserialize, Serialize};

use super::cmdline::{CMDLINE, without_arguments};
use super::config_text::ConfigText;
use super::containers::{DOCKER, EMPTY, with_runtime, without_runtime};
use super::disk;

pub const RECORD: &str = "/var/lib/barswap/setup.json";
const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(skip)]
    path: String,
    version: u32,
    pub files: BTreeMap<String, Edit>,
    /// An edit that is about to replace one of `files`. Until it is made, the older one is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    unfinished: Option<(String, Edit)>,
    /// The folders that were made for the files, outermost first.
    folders: Vec<String>,
    pub made_group: bool,
    pub members: BTreeSet<String>,
    /// The kernels for which setup had DKMS install the module.
    pub kernels: BTreeSet<String>,
    /// The commands that must follow changes already made.
    pub pending: BTreeSet<Vec<String>>,
}

/// A file's text before and after setup changed it. `None` stands for no file.
#[derive(Serialize, Deserialize)]
pub struct Edit {
    before: Option<String>,
    after: Option<String>,
}

impl Record {
    /// Loads the record, and clears up after a run that was killed.
    pub fn load(path: &str) -> Result<Self> {
        make_private(path)?;
        let mut record = match disk::read(path)? {
            None => Self {
                version: VERSION,
                ..Self::default()
            },
            Some(text) => serde_json::from_str(&text).with_context(|| {
                format!("{path} is damaged; delete it, and setup forgets what it changed")
            })?,
        };
        ensure!(
            record.version == VERSION,
            "{path} is from another barswap (version {}); run that one",
            record.version
        );
        path.clone_into(&mut record.path);
        record.settle()?;
        disk::delete_draft(path)?;
        for file in record.files.keys() {
            disk::delete_draft(file)?;
        }
        Ok(record)
    }

    pub fn save(&self) -> Result<()> {
        disk::write(
            &self.path,
            &serde_json::to_string_pretty(self)?,
            disk::PRIVATE,
        )
    }

    pub fn forget(mut self) -> Result<()> {
        self.remove_empty_folders();
        disk::delete(&self.path)
    }

    /// Turns a file that holds `before` into one that holds `after`.
    pub fn change_file(
        &mut self,
        path: &str,
        before: &Option<String>,
        after: &Option<String>,
    ) -> Result<()> {
        ensure!(
            disk::read(path)? == *before,
            "{path} has changed meanwhile; run setup again"
        );
        let original = self.without_setup(path, before.clone())?;
        let takes_back = original == *after;
        if !takes_back {
            self.note(
                path,
                Edit {
                    before: original,
                    after: after.clone(),
                },
            )?;
        }
        self.save()?;
        match after {
            Some(text) => disk::write(path, text, disk::PUBLIC)?,
            None => disk::delete(path)?,
        }
        if takes_back {
            self.files.remove(path);
        }
        self.settle()
    }

    fn note(&mut self, path: &str, mut edit: Edit) -> Result<()> {
        let folders = Path::new(path)
            .ancestors()
            .skip(1)
            .take_while(|folder| !folder.exists());
        self.folders.extend(BTreeSet::from_iter(
            folders.map(|folder| folder.display().to_string()),
        ));
        if path.ends_with(DOCKER) && edit.before.is_some() {
            // The user's settings may hold passwords, and taking the entry out needs none of them.
            edit = Edit {
                before: Some(EMPTY.to_owned()),
                after: Some(with_runtime(EMPTY)?),
            };
        } else if self.files.contains_key(path) {
            self.unfinished = Some((path.to_owned(), edit));
            return Ok(());
        }
        self.files.insert(path.to_owned(), edit);
        Ok(())
    }

    /// Keeps the unfinished edit if it was made.
    fn settle(&mut self) -> Result<()> {
        if let Some((path, edit)) = self.unfinished.take()
            && disk::read(&path)? == edit.after
        {
            self.files.insert(path, edit);
        }
        Ok(())
    }

    /// Removes the folders that setup made, except those that are still in use.
    pub fn remove_empty_folders(&mut self) {
        self.folders.reverse();
        self.folders
            .retain(|folder| fs::remove_dir(folder).is_err());
        self.folders.reverse();
    }

    /// Returns what a file that now holds `text` would hold without setup. The user's later edits
    /// stay.
    pub fn without_setup(&self, path: &str, text: Option<String>) -> Result<Option<String>> {
        let Some(Edit { before, after }) = self.files.get(path) else {
            return Ok(text);
        };
        match text {
            text if text == *after => Ok(before.clone()),
            Some(text) if path.ends_with(DEFAULT_CONFIG) => {
                let parse =
                    |text: &Option<String>| ConfigText::parse(text.as_deref().unwrap_or_default());
                let mut config = ConfigText::parse(&text)?;
                config
                    .revert(&parse(before)?, &parse(after)?)
                    .with_context(|| format!("mend {path} first"))?;
                Ok(Some(config.to_string()))
            }
            Some(text) if path.ends_with(DOCKER) => without_runtime(&text).map(Some),
            Some(text) if path.ends_with(CMDLINE) => {
                let [before, after] =
                    [before, after].map(|text| text.as_deref().unwrap_or_default());
                Ok(Some(without_arguments(&text, before, after)))
            }
            text => Ok(text),
        }
    }
}

/// Makes the record private, and deletes its old drafts. A record that an earlier release stored
/// was open to all, and may hold a copy of daemon.json with passwords.
fn make_private(path: &str) -> Result<()> {
    let path = Path::new(path);
    if path
        .metadata()
        .is_ok_and(|file| file.permissions().mode() & 0o077 != 0)
    {
        fs::set_permissions(path, Permissions::from_mode(disk::PRIVATE))
            .with_context(|| format!("cannot make {} private", path.display()))?;
    }
    let beside = path
        .parent()
        .and_then(|folder| folder.read_dir().ok())
        .into_iter()
        .flatten();
    let mut drafts = beside
        .flatten()
        .filter(|file| file.file_name().as_encoded_bytes().starts_with(b".tmp"));
    drafts.try_for_each(|draft| disk::delete(draft.path()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::super::changes::{make, to_undo};
    use super::*;

    const SECRET: &str = r#"{"proxies": {"https-proxy": "http://me:SECRET@proxy"}}"#;
    const OWN: &str = "/etc/modprobe.d/own.conf";

    /// A folder that stands for a machine's root.
    struct Root(tempfile::TempDir);

    impl Root {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn path(&self, path: &str) -> String {
            format!("{}{path}", self.0.path().display())
        }

        fn read(&self, path: &str) -> Option<String> {
            disk::read(&self.path(path)).unwrap()
        }

        fn write(&self, path: &str, text: &str) {
            disk::write(&self.path(path), text, disk::PUBLIC).unwrap();
        }

        fn mode(&self, path: &str) -> u32 {
            fs::metadata(self.path(path)).unwrap().permissions().mode() & 0o777
        }

        fn record(&self) -> Record {
            Record::load(&self.path(RECORD)).unwrap()
        }

        fn set_up(&self, path: &str, text: &str) -> Result<()> {
            let mut record = self.record();
            record.change_file(&self.path(path), &self.read(path), &Some(text.to_owned()))?;
            record.save()
        }

        fn undo(&self) {
            let mut record = self.record();
            make(&to_undo(&record).unwrap(), &mut record).unwrap();
            record.forget().unwrap();
        }

        /// Has a change fail at its write, as a folder in the draft's place makes it do.
        fn fail_to_change(&self, path: &str, text: &str) {
            let mut record = self.record();
            let (folder, name) = path.rsplit_once('/').unwrap();
            let obstacle = self.path(&format!("{folder}/.{name}.barswap-draft"));
            fs::create_dir(&obstacle).unwrap();
            let after = Some(text.to_owned());
            record
                .change_file(&self.path(path), &self.read(path), &after)
                .unwrap_err();
            // A kill would have left a draft.
            fs::remove_dir(&obstacle).unwrap();
            fs::write(&obstacle, text).unwrap();
        }

        fn names_in(&self, folder: &str) -> Vec<String> {
            let files = fs::read_dir(self.path(folder)).unwrap();
            files
                .map(|file| file.unwrap().file_name().into_string().unwrap())
                .collect()
        }
    }

    #[test]
    fn the_record_is_private_and_holds_none_of_dockers_settings() {
        let root = Root::new();
        disk::write(&root.path("/etc/docker/real.json"), SECRET, 0o640).unwrap();
        symlink("real.json", root.path(DOCKER)).unwrap();
        root.set_up(DOCKER, &with_runtime(SECRET).unwrap()).unwrap();
        assert!(
            root.read("/etc/docker/real.json")
                .unwrap()
                .contains("barswap-runtime")
        );
        assert!(!root.read(RECORD).unwrap().contains("SECRET"));
        assert_eq!([root.mode(RECORD), root.mode(DOCKER)], [0o600, 0o640]);

        root.undo();
        assert_eq!(
            (root.read(DOCKER).unwrap().as_str(), root.mode(DOCKER)),
            (SECRET, 0o640)
        );
    }

    #[test]
    fn a_change_or_an_undo_that_stops_at_its_write_can_still_be_undone() {
        for path in [DEFAULT_CONFIG, OWN] {
            for attempt in ["# mine\n", "# mine\nresident = false\n"] {
                let root = Root::new();
                root.write(path, "# mine\n");
                root.set_up(path, "# mine\nresident = true\nshrink = true\n")
                    .unwrap();
                root.fail_to_change(path, attempt);
                root.undo();
                assert_eq!(root.read(path).unwrap(), "# mine\n", "{path}: {attempt}");
                assert_eq!(root.names_in(path.rsplit_once('/').unwrap().0).len(), 1);
            }
        }
    }

    #[test]
    fn a_second_edit_counts_though_the_run_stops_just_after_its_write() {
        let root = Root::new();
        root.set_up(OWN, "first").unwrap();
        let before = Some("first".to_owned());
        let after = Some("second".to_owned());
        root.record()
            .change_file(&root.path(OWN), &before, &after)
            .unwrap();
        root.undo();
        assert_eq!(root.names_in("/"), ["var"]);
    }

    #[test]
    fn a_file_that_changed_while_setup_asked_is_left_alone() {
        let root = Root::new();
        root.write(OWN, "newer");
        let error = root
            .record()
            .change_file(&root.path(OWN), &None, &Some(String::new()));
        assert!(
            error
                .unwrap_err()
                .to_string()
                .contains("has changed meanwhile")
        );
        assert_eq!(root.read(OWN).unwrap(), "newer");
    }

    #[test]
    fn a_released_record_opens_whole_becomes_private_and_is_undone_exactly() {
        let root = Root::new();
        let text = include_str!("../../../tests/fixtures/setup-v1.json")
            .replace("\"/etc/", &format!("\"{}", root.path("/etc/")));
        root.write(RECORD, &text);
        root.write("/var/lib/barswap/.tmpAb12Cd", &text);
        let mut record = root.record();
        let released: serde_json::Value = serde_json::from_str(&text).unwrap();
        assert_eq!(serde_json::to_value(&record).unwrap(), released);
        assert_eq!(root.mode(RECORD), 0o600);
        assert_eq!(root.names_in("/var/lib/barswap"), ["setup.json"]);

        for (path, edit) in &record.files {
            disk::write(path, edit.after.as_ref().unwrap(), disk::PUBLIC).unwrap();
        }
        // These entries are cleared, or they would be taken back on the machine that runs the test.
        record.made_group = false;
        record.members.clear();
        record.kernels.clear();
        record.pending.clear();
        record.save().unwrap();
        root.undo();
        assert_eq!(root.read(DOCKER).unwrap().trim_end(), SECRET);
        assert!(
            root.read(DEFAULT_CONFIG)
                .unwrap()
                .starts_with("# mine\n[[board]]")
        );
        assert!(
            !Path::new(&root.path("/etc/systemd/system/nvidia-cdi-refresh.service.d")).exists()
        );
    }
}
