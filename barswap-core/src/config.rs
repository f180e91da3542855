//! The config file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use barswap_protocol::size::GIB;
use barswap_protocol::{Backend, DieIndex, Range};
use serde::{Deserialize, Serialize};
use serde_with::{As, DisplayFromStr};

use crate::file::{self, FileError, FormatError, require};
use crate::machine::boards::{self, Board, Boards};

/// Where the config is, unless another file is named.
pub const DEFAULT_CONFIG: &str = "/etc/barswap/config.toml";
/// A file that is there from just before barswapd's first write until the daemon is ready.
pub const ATTEMPT_FILE: &str = "/var/lib/barswap/attempt";

const DEFAULT_RECALL_MS: u64 = 10_000;
const DEFAULT_GROUP_MS: u64 = 100;
const MAX_AVOIDED: usize = 256;

/// People write a range as barswap prints it.
pub(crate) type RangesAsText = As<Vec<DisplayFromStr>>;

/// The keys of the config file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(skip_serializing)]
    version: Option<u32>,
    /// How dies get their addresses.
    pub backend: Backend,
    /// Whether slots may lie outside the root windows that firmware declares.
    pub allow_undeclared_space: bool,
    /// Addresses that no die is given.
    #[serde(with = "RangesAsText")]
    pub avoid: Vec<Range>,
    /// Whether to page, unless the backend is `rescan`. It is an older name for `backend =
    /// "paging"`.
    pub allow_shared: bool,
    /// Whether to shrink the big BARs that the kernel could not place, on the boards that are known
    /// to allow it.
    pub shrink: Option<bool>,
    /// The dies that are routed and bound from the start.
    pub resident: Option<Resident>,
    /// This has no effect, but stored configs have it.
    slice_ms: Option<u64>,
    /// How long a kept lease may stay in use once it is recalled.
    recall_ms: Option<u64>,
    /// How long a waiter may be passed by requests for dies that are routed already.
    group_ms: Option<u64>,
    max_connections_per_user: Option<usize>,
    max_leases_per_user: Option<usize>,
    max_waiting_per_user: Option<usize>,
    max_dies_per_user: Option<usize>,
    /// The kernel driver to bind for a lease, on boards that name none of their own.
    pub driver: Option<String>,
    /// A shell command that root runs for each die that has just got its driver.
    pub after_bind: Option<String>,
    /// What barswap-runtime hands a container with dies to.
    pub oci_runtime: Option<PathBuf>,
    /// Whether a container may ask for dies by its variables, which an image can set.
    pub container_variables: Option<bool>,
    /// The boards that are added to the built-in table, or changed in it.
    #[serde(rename = "board")]
    pub boards: Vec<Board>,
}

/// The dies that the config keeps routed and bound.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "resident is true, false or a list of die numbers, such as [0, 1]"
)]
pub enum Resident {
    /// Every die, or none.
    All(bool),
    /// Just these dies.
    Dies(Vec<DieIndex>),
}

/// The most that one user may have at once. Root has no limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// The most connections.
    pub connections: usize,
    /// The most leases, counting the requests that are waiting to become leases.
    pub leases: usize,
    /// The most requests in the queue.
    pub waiting: usize,
    /// The most dies, held or waited for.
    pub dies: Option<usize>,
}

impl Config {
    /// Reads the text of a config.
    ///
    /// # Errors
    /// If the text is not TOML, or has an unknown key or an impossible value.
    pub fn parse(text: &str) -> Result<Self, FormatError> {
        let config = Self {
            version: None,
            ..file::parse_toml(text)?
        };
        let is_recall_time = |ms| (1..=3_600_000).contains(&ms);
        require(
            config.recall_ms.is_none_or(is_recall_time),
            "recall_ms must be 1 to 3600000",
        )?;
        require(
            config.group_ms.is_none_or(|ms| ms <= 60_000),
            "group_ms must be 0 to 60000",
        )?;
        if config.backend == Backend::Rescan {
            require(
                !config.has_residents(),
                "resident dies need backend = \"direct\"",
            )?;
            require(!config.shrinks(), "shrink needs backend = \"direct\"")?;
            require(config.avoid.is_empty(), "avoid needs backend = \"direct\"")?;
        }
        require(
            config.avoid.len() <= MAX_AVOIDED,
            "avoid has at most 256 ranges",
        )?;
        if let Some(range) = config.avoid.iter().find(|range| range.start() < 4 * GIB) {
            return Err(
                format!("avoid takes addresses from 0x100000000 up, which {range} is not").into(),
            );
        }
        let Quota {
            connections,
            leases,
            waiting,
            dies,
        } = config.quota();
        let mut limits = [connections, leases, waiting].into_iter().chain(dies);
        require(
            limits.all(|most| most > 0),
            "a limit for each user must be 1 or more",
        )?;
        // The name goes into sysfs paths, and to modprobe.
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_lowercase())
                && name
                    .chars()
                    .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '_'))
        };
        let drivers = config
            .boards
            .iter()
            .map(|board| &board.driver)
            .chain([&config.driver]);
        if let Some(name) = drivers.flatten().find(|name| !is_name(name)) {
            return Err(format!(
                "driver {name:?} is not a module's name in lower case, such as \"nvidia\""
            )
            .into());
        }
        boards::check(&config.boards)?;
        Ok(config)
    }

    /// Reads `path`, or else the default file, which may be missing.
    ///
    /// # Errors
    /// If the file cannot be read, or as [`Config::parse`].
    pub fn load(path: Option<&Path>) -> Result<Self, FileError> {
        match path {
            Some(path) => file::load(path, Self::parse),
            None => file::load_or_default(DEFAULT_CONFIG.as_ref(), Self::parse),
        }
    }

    /// Whether it asks for any board to be shrunk.
    pub fn shrinks(&self) -> bool {
        self.shrink == Some(true) || self.boards.iter().any(|board| board.shrink == Some(true))
    }

    /// Whether it asks for the same boards to be shrunk as `other` does.
    pub fn shrinks_like(&self, other: &Self) -> bool {
        let own_keys = |config: &Self| -> BTreeMap<_, _> {
            config
                .boards
                .iter()
                .filter_map(|board| Some((board.id, board.shrink?)))
                .collect()
        };
        self.shrink.unwrap_or(false) == other.shrink.unwrap_or(false)
            && own_keys(self) == own_keys(other)
    }

    /// Whether it asks for any die to be resident.
    pub fn has_residents(&self) -> bool {
        match &self.resident {
            Some(Resident::All(all)) => *all,
            Some(Resident::Dies(dies)) => !dies.is_empty(),
            None => false,
        }
    }

    pub(crate) fn wants_resident(&self, die: DieIndex) -> bool {
        match &self.resident {
            Some(Resident::Dies(dies)) => dies.contains(&die),
            _ => self.has_residents(),
        }
    }

    /// Whether it asks for dies that do not all fit at once to be paged.
    pub fn pages(&self) -> bool {
        self.backend == Backend::Paging || self.allow_shared && self.backend == Backend::Direct
    }

    /// Returns how long a kept lease may stay in use once it is recalled.
    pub fn recall(&self) -> Duration {
        Duration::from_millis(self.recall_ms.unwrap_or(DEFAULT_RECALL_MS))
    }

    /// Returns how long a waiter may be passed by requests for dies that are routed already.
    pub fn group(&self) -> Duration {
        Duration::from_millis(self.group_ms.unwrap_or(DEFAULT_GROUP_MS))
    }

    /// Returns the limits for each user.
    pub fn quota(&self) -> Quota {
        Quota {
            connections: self.max_connections_per_user.unwrap_or(256),
            leases: self.max_leases_per_user.unwrap_or(256),
            waiting: self.max_waiting_per_user.unwrap_or(128),
            dies: self.max_dies_per_user,
        }
    }

    /// Returns the built-in boards, with the config's own on top.
    pub fn board_table(&self) -> Boards {
        Boards::with(&self.boards)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "allow_undeclared_space = true\n[[board]]\nid = \"1af4:1110\"\ndies = 2\n";

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let saved = format!("\u{feff}version = 1\n\n{}", CLEAN.replace("1af4", "1AF4"));
        let config = Config::parse(&saved.replace('\n', "\r\n")).unwrap();
        assert_eq!(config, Config::parse(CLEAN).unwrap());
        assert!(config.allow_undeclared_space);
    }

    #[test]
    fn a_config_extends_the_board_table_and_keeps_what_it_leaves_out() {
        let config = Config::parse(&format!("{CLEAN}[[board]]\nid = '10de:102d'")).unwrap();
        let dies = |id: &str| {
            config
                .board_table()
                .get(id.parse().unwrap())
                .unwrap()
                .dies()
        };
        assert_eq!(
            [dies("1af4:1110"), dies("10de:102d"), dies("10de:13bd")],
            [2, 2, 4]
        );
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, words) in [
            (
                "allow_undeclard_space = true",
                "unknown field `allow_undeclard_space`",
            ),
            ("backend = 'Direct'", "unknown variant `Direct`"),
            ("driver = '../nvidia'", "not a module's name"),
            ("recall_ms = 0", "recall_ms must be"),
            ("group_ms = 60001", "group_ms must be"),
            ("max_leases_per_user = 0", "must be 1 or more"),
            ("resident = 'yes'", "a list of die numbers"),
            ("resident = [0]\nbackend = 'rescan'", "need backend"),
            ("shrink = true\nbackend = 'rescan'", "shrink needs backend"),
            ("avoid = ['32G']", "is not a range such as"),
            ("avoid = ['0xc0000000-0xcfffffff']", "from 0x100000000 up"),
            (
                "avoid = ['800000000-bffffffff']\nbackend = 'rescan'",
                "avoid needs backend",
            ),
            ("version = 2\nnew_key = 1", "reads only version 1"),
            ("[[board]]\nid = '10de102d'", "not a PCI id"),
            (
                "[[board]]\nid = '10de:102d'\ndies = 0",
                "dies must be 1 to 4",
            ),
            (
                "[[board]]\nid = '10de:102d'\nbig_bar = '12G'",
                "power of two",
            ),
            (
                "[[board]]\nid = '10de:102d'\n[[board]]\nid = '10DE:102D'",
                "listed twice",
            ),
        ] {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(error.contains(words), "{text}: {error}");
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = Config::load(Some(Path::new("/dev/zero"))).unwrap_err();
        assert!(error.to_string().contains("limit of 1 MiB"), "{error}");
    }
}
