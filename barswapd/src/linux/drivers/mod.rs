//! Binding and unbinding. This runs in helper processes, since each step here can block.

mod after_bind;
pub mod nodes;
mod nvidia;
pub mod peers;
pub mod rescan;
pub mod start;
mod vfio;

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use barswap_core::lease::{Attachment, DeviceNode};
use barswap_core::machine::live::System;
use barswap_protocol::{DieIndex, PciAddress};
pub use nvidia::DRIVER as NVIDIA_DRIVER;
use serde::{Deserialize, Serialize};
pub use vfio::{DRIVER as VFIO_DRIVER, iommu_group};

use self::rescan::Card;
use crate::linux::clearing::{self, Progress};
use crate::linux::processes;
use crate::linux::setting::NO_DRIVER;
use crate::linux::tools::{load_module, system_tool};

/// How often an unbind that is waiting for handles looks again.
const HANDLE_POLL: Duration = Duration::from_millis(200);
/// An unbind that takes longer than this is waiting for someone.
const UNBIND_PATIENCE: Duration = Duration::from_secs(3);

/// A die and its driver.
#[derive(Clone, Serialize, Deserialize)]
pub struct Binding {
    pub index: DieIndex,
    /// The function that a driver must take.
    pub address: PciAddress,
    /// The functions that it is offered. With none, the die is left as it is, and only its nodes
    /// are found.
    pub functions: Vec<PciAddress>,
    pub driver: String,
    /// Whether its nodes are everyone's, as on any machine.
    pub is_resident: bool,
    /// Whether its driver must have peer-to-peer off.
    pub forbids_peers: bool,
    /// The owner's command to run once it is bound.
    pub after_bind: Option<String>,
}

impl Binding {
    /// Describes a die that has this driver already, and is offered nothing.
    pub fn found(index: DieIndex, address: PciAddress, driver: &str) -> Self {
        Self {
            index,
            address,
            functions: Vec::new(),
            driver: driver.to_owned(),
            is_resident: false,
            forbids_peers: false,
            after_bind: None,
        }
    }
}

/// Makes routed dies ready for their lease.
#[derive(Default, Serialize, Deserialize)]
pub struct Attach {
    /// The card that the kernel must find first.
    pub rescan: Option<Card>,
    pub dies: Vec<Binding>,
    pub clearing: clearing::Order,
}

/// Takes every way to some dies from their holder.
#[derive(Default, Serialize, Deserialize)]
pub struct Detach {
    pub dies: Vec<Binding>,
    /// The nodes that the journal knows of.
    pub nodes: Vec<DeviceNode>,
    /// What to remove from the kernel afterwards.
    pub remove: Vec<Card>,
    /// Cards to give back to the kernel, with no driver.
    pub bring_back: Vec<Card>,
    /// Whether to fail rather than wait, if a die is in use.
    pub only_if_idle: bool,
}

impl Attach {
    /// Clears and binds the dies. Returns their VFIO device descriptors too, in die order.
    pub fn run(&self, progress: &mut Progress) -> Result<(Attachment, Vec<OwnedFd>)> {
        let mut attached = Attachment::default();
        if let Some(card) = &self.rescan {
            let wanted = self.dies.iter().flat_map(|die| &die.functions).copied();
            attached.windows = card.bring_in(&wanted.collect::<Vec<_>>())?;
        }
        let uncleared = self.clearing.by_cpu(&attached.windows, progress)?;
        offer(&self.dies)?;
        self.dies.iter().try_for_each(bind)?;
        if self.dies.iter().any(|die| die.driver == nvidia::DRIVER) {
            nvidia::prepare_for_cuda()?;
        }
        // udev resets the owner of a new node, so it must be done before the lessee is given it.
        if self.rescan.is_some() || !self.dies.is_empty() {
            settle_udev()?;
        }
        let mut fresh = Vec::new();
        for die in &self.dies {
            let nodes = bound_nodes(die)?;
            if die.is_resident {
                nodes
                    .iter()
                    .try_for_each(|node| nvidia::publish(&node.path, node.major, node.minor))?;
            }
            if die.after_bind.is_some() && !die.functions.is_empty() {
                if !die.is_resident {
                    nodes
                        .iter()
                        .try_for_each(|node| nodes::hand_over(node, 0))?;
                }
                fresh.push((die, nodes.clone()));
            }
            attached.nodes.extend(nodes);
        }
        // A die is not lent without its power limit, and clearing it is the first heavy work.
        after_bind::run(&fresh)
            .into_iter()
            .collect::<Result<()>>()?;
        // CUDA needs their nodes, which are root's until the lessee is given them.
        let mut theirs = attached
            .nodes
            .iter()
            .filter(|node| uncleared.contains(&node.die));
        theirs.try_for_each(|node| nodes::hand_over(node, 0))?;
        clearing::by_gpu(&uncleared, &attached.nodes, progress)?;
        let for_vfio = self.dies.iter().filter(|die| die.driver == VFIO_DRIVER);
        let devices = vfio::open_devices(&for_vfio.map(|die| die.address).collect::<Vec<_>>())?;
        Ok((attached, devices))
    }
}

/// Unbinds the dies, and returns once the kernel has confirmed it. Meanwhile `blocked` hears who is
/// in the way.
pub fn detach(task: &Detach, mut blocked: impl FnMut(String) -> Result<()>) -> Result<()> {
    let mut nodes = task.nodes.clone();
    for die in &task.dies {
        // A die that is unbound already may have lost its minor to another lease's.
        let taken = nodes::of_other_devices(die);
        nodes.retain(|node| node.die != die.index || !taken.contains(&(node.major, node.minor)));
        nodes.extend(
            nodes::find(die)?
                .into_iter()
                .filter(|node| !task.nodes.contains(node)),
        );
    }
    if task.only_if_idle
        && let Some(reason) = obstacle(&task.dies, &nodes).or_else(|| unseen_holder(&task.dies))
    {
        bail!(reason);
    }
    nodes.iter().try_for_each(nodes::withdraw)?;

    let mut known = String::new();
    while let Some(reason) = obstacle(&task.dies, &nodes) {
        if reason != known {
            blocked(reason.clone())?;
            known = reason;
        }
        std::thread::sleep(HANDLE_POLL);
    }
    unbind_all(&task.dies, blocked)?;
    task.remove.iter().try_for_each(Card::remove)?;
    rescan::bring_back(&task.bring_back)
}

/// An unbind cannot be interrupted, so a thread does it while this one looks for the cause of a
/// wait.
fn unbind_all(dies: &[Binding], mut blocked: impl FnMut(String) -> Result<()>) -> Result<()> {
    let functions: Vec<_> = dies.iter().flat_map(|die| die.functions.clone()).collect();
    if functions.is_empty() {
        return Ok(());
    }
    let (finish, finished) = mpsc::channel();
    std::thread::spawn(move || finish.send(functions.into_iter().try_for_each(unbind)));
    let mut known = None;
    loop {
        match finished.recv_timeout(UNBIND_PATIENCE) {
            Err(RecvTimeoutError::Timeout) => {}
            unbound => return unbound?,
        }
        if let Some(reason) = unseen_holder(dies).filter(|reason| known.as_ref() != Some(reason)) {
            blocked(known.insert(reason).clone())?;
        }
    }
}

fn unseen_holder(dies: &[Binding]) -> Option<String> {
    dies.iter()
        .any(|die| die.driver == nvidia::DRIVER)
        .then(nvidia::held_through_control)
        .flatten()
}

/// Returns what would make NVIDIA's unbind hang, which says nothing of why.
fn obstacle(dies: &[Binding], nodes: &[DeviceNode]) -> Option<String> {
    let users = nodes::users(nodes);
    let Some((_, node)) = users.first() else {
        return dies.iter().find_map(|die| nvidia::held_by_drm(die.address));
    };
    let pids: Vec<_> = users.iter().map(|&(pid, _)| pid).collect();
    let cure = pids
        .iter()
        .find_map(|&pid| nvidia::cure_for(&processes::command(pid)));
    Some(format!(
        "{} is open in {}{}",
        node.path.display(),
        processes::names(&pids),
        cure.unwrap_or_default()
    ))
}

/// NVIDIA's driver refuses to load unless it can take a device, so this comes before any [`bind`].
fn offer(dies: &[Binding]) -> Result<()> {
    for die in dies {
        for &function in &die.functions {
            if System::default()
                .driver(function)
                .is_some_and(|bound| bound != die.driver)
            {
                unbind(function)?;
            }
            write(&sysfs(function, "driver_override"), &die.driver)?;
        }
    }
    // udev may have begun to load the driver before the offer. A load that meets that one fails with
    // it, so the first load counts for nothing, and `bind` makes another if need be.
    if let Some(first) = dies.iter().find(|die| !die.functions.is_empty()) {
        _ = load_driver(first);
    }
    Ok(())
}

fn settle_udev() -> Result<()> {
    if Path::new("/run/udev/control").exists() {
        system_tool("udevadm")
            .args(["settle", "--timeout=5"])
            .status()?;
    }
    Ok(())
}

/// Fails unless the die still has its driver.
fn bound_nodes(die: &Binding) -> Result<Vec<DeviceNode>> {
    let Binding {
        address, driver, ..
    } = die;
    let nodes = nodes::find(die)?;
    ensure!(
        System::default().driver(*address).as_ref() == Some(driver)
            && (driver != nvidia::DRIVER || !nodes.is_empty()),
        "the {driver} driver took {address} and lost it again, or has hung on it. If a udev rule \
         unloads it, install 99-zz-barswap.rules"
    );
    Ok(nodes)
}

fn bind(die: &Binding) -> Result<()> {
    let Binding {
        address, driver, ..
    } = die;
    if die.functions.is_empty() {
        return Ok(());
    }
    load_driver(die)?;
    die.functions
        .iter()
        .try_for_each(|&function| probe(function))?;
    ensure!(
        System::default().driver(*address).as_ref() == Some(driver),
        "the {driver} driver would not take {address}; `dmesg` says why"
    );
    Ok(())
}

fn load_driver(
    Binding {
        driver,
        forbids_peers,
        ..
    }: &Binding,
) -> Result<()> {
    if *forbids_peers && driver == nvidia::DRIVER {
        return peers::load_driver();
    }
    if driver_dir(driver).exists() {
        return Ok(());
    }
    // Idle, vfio-pci would put its device to sleep, and some forget their BARs when they wake.
    load_module(
        driver,
        (driver == VFIO_DRIVER).then_some("disable_idle_d3=1"),
    )
}

/// Leaves a function, if it is there, with no driver and closed to all.
fn unbind(function: PciAddress) -> Result<()> {
    if !sysfs(function, "").exists() {
        return Ok(());
    }
    write(&sysfs(function, "driver_override"), NO_DRIVER)?;
    if System::default().driver(function).is_some() {
        write(&sysfs(function, "driver/unbind"), &function.to_string())?;
    }
    // The driver's link goes when an unbind begins, so an earlier daemon's may still be hanging.
    // A probe takes the device's lock, and so waits for that.
    probe(function)
}

fn probe(function: PciAddress) -> Result<()> {
    write(
        Path::new("/sys/bus/pci/drivers_probe"),
        &function.to_string(),
    )
}

/// Returns a driver's folder in sysfs, which is there while it is loaded.
fn driver_dir(driver: &str) -> PathBuf {
    Path::new("/sys/bus/pci/drivers").join(driver)
}

fn sysfs(function: PciAddress, name: &str) -> PathBuf {
    System::default().device_dir(function).join(name)
}

fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {text} to {}", path.display()))
}
