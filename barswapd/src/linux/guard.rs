//! Keeping everyone else off a leased die's nodes, whatever their files say.
//!
//! NVIDIA's tools open every node to all, so a file's mode is no guard. This one is a program on
//! the root cgroup. The kernel asks it at each open, and keeps it while barswapd is down.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use barswap_core::lease::DeviceNode;
use barswap_protocol::{DieIndex, PciAddress};

use super::bpf::{self, DRM_MAJOR, NVIDIA_CONTROL_MINORS, NVIDIA_MAJOR, Rule, Who};
use super::drivers::{Binding, NVIDIA_DRIVER, nodes};

const ROOT: Who = Who::User(0);
/// Where systemd mounts cgroup v2: alone, or beside v1.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

/// Returns a rule that lets only root and `lessees` open a node.
pub fn reserve(node: &DeviceNode, lessees: &[Who]) -> Rule {
    Rule {
        major: node.major,
        minor: Some(node.minor),
        allowed: [&[ROOT], lessees].concat(),
    }
}

/// Returns rules that shut a driver's new nodes during a bind, since nobody knows which minors it
/// will give out. They leave open the nodes of every device that is not among `leased`.
pub fn shut_new_nodes(driver: &str, leased: &[PciAddress]) -> Vec<Rule> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let (major, others): (_, Vec<u32>) = if driver == NVIDIA_DRIVER {
        let bound = entries("/proc/driver/nvidia/gpus");
        let others = bound.filter_map(|entry| PciAddress::from_path(&entry.path()));
        let others = others
            .filter(|address| !leased.contains(address))
            .map(|address| Binding::found(DieIndex(0), address, driver));
        let minors = others
            .filter_map(|other| nodes::find(&other).ok())
            .flatten()
            .map(|node| node.minor);
        (NVIDIA_MAJOR, minors.chain(NVIDIA_CONTROL_MINORS).collect())
    } else {
        let minor = |node: &Path| {
            let device = node.join("device").canonicalize().ok();
            let address = device.and_then(|device| PciAddress::from_path(&device));
            let number = fs::read_to_string(node.join("dev")).ok()?;
            let minor = number.trim().split_once(':')?.1.parse().ok()?;
            address
                .is_none_or(|address| !leased.contains(&address))
                .then_some(minor)
        };
        (
            DRM_MAJOR,
            entries("/sys/class/drm")
                .filter_map(|entry| minor(&entry.path()))
                .collect(),
        )
    };
    let open = others.into_iter().map(|other| Rule {
        major,
        minor: Some(other),
        allowed: vec![Who::Anyone],
    });
    open.chain([Rule {
        major,
        minor: None,
        allowed: vec![ROOT],
    }])
    .collect()
}

fn root_cgroup() -> Result<File> {
    let mount = MOUNTS
        .into_iter()
        .find(|path| Path::new(path).join("cgroup.controllers").exists());
    Ok(File::open(mount.context("cgroup v2 is not mounted")?)?)
}

pub fn is_possible() -> bool {
    root_cgroup().is_ok_and(|root| bpf::attached(&root).is_ok())
}

/// Replaces the rules that any barswapd has set.
pub fn set(rules: &[Rule]) -> Result<()> {
    let replace = || {
        let root = root_cgroup()?;
        let mut programs = bpf::attached(&root)?.into_iter();
        let old = programs.find(|program| bpf::is_ours(program).unwrap_or(false));
        bpf::replace(&root, old.as_ref(), rules).or_else(|_| {
            // Before Linux 6.1 a program cannot ask for a cgroup, so only the user counts.
            let mut rules = rules.to_vec();
            for rule in &mut rules {
                rule.allowed
                    .retain(|who| !matches!(who, Who::Cgroup { .. }));
            }
            bpf::replace(&root, old.as_ref(), &rules)
        })?;
        anyhow::Ok(())
    };
    replace().context(
        "cannot keep other users off leased dies; that takes cgroup v2 and CONFIG_CGROUP_BPF",
    )
}
