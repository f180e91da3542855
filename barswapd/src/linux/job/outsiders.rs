//! Processes that have a shared job's die open, and that its freezer does not reach.
//!
//! Finding them means reading every process's descriptors, which takes far longer than a turn. So a
//! finding of none stands while the job has the same processes, and its driver as many open files.

use std::fs;
use std::time::Duration;

use barswap_core::schedule::DeviceNode;
use serde::{Deserialize, Serialize};

use super::cgroup;
use crate::linux::clock::now;
use crate::linux::drivers::nodes::{self, Uses};

/// Neither changes when a descriptor is passed over a socket.
const LONGEST_TRUST: Duration = Duration::from_secs(30);

#[derive(Default, Serialize, Deserialize)]
pub struct Dies {
    pub nodes: Vec<DeviceNode>,
    pub drivers: Vec<String>,
}

#[derive(Default)]
pub struct Outsiders {
    /// How things stood when there were none, and when.
    clear: Option<(Vec<i32>, Vec<String>, Duration)>,
}

impl Outsiders {
    pub fn find(&mut self, dies: &Dies, members: &[i32], uses: Uses) -> Vec<i32> {
        let count = |driver: &String| {
            fs::read_to_string(format!("/sys/module/{}/refcnt", driver.replace('-', "_")))
        };
        let counts: Vec<_> =
            dies.drivers.iter().map(|driver| count(driver).unwrap_or_default()).collect();
        let is_unchanged = |(earlier, earlier_counts, at): &(Vec<i32>, Vec<String>, Duration)| {
            earlier == members && *earlier_counts == counts && now() < *at + LONGEST_TRUST
        };
        if self.clear.as_ref().is_some_and(is_unchanged) {
            return Vec::new();
        }
        let users = nodes::users(&dies.nodes, uses, |pid| !members.contains(&pid));
        let found: Vec<_> =
            users.into_iter().map(|(pid, _)| pid).filter(|&pid| !cgroup::is_keeper(pid)).collect();
        self.clear = found.is_empty().then(|| (members.to_vec(), counts, now()));
        found
    }
}
