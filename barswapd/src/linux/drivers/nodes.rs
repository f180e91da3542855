//! The device nodes of a bound die: finding them, handing them over, and seeing who has them open.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use barswap_core::lease::DeviceNode;
use barswap_protocol::PciAddress;
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::{Binding, VFIO_DRIVER, driver_dir, sysfs};
use crate::linux::processes;

/// Returns the nodes that a die has now. A driver's minors change from one bind to the next.
pub fn find(die: &Binding) -> Result<Vec<DeviceNode>> {
    if die.driver == VFIO_DRIVER {
        return Ok(Vec::new());
    }
    let listing = format!(
        "/proc/driver/{}/gpus/{}/information",
        die.driver, die.address
    );
    match fs::read_to_string(listing) {
        Ok(information) => {
            let node = listed_node(die, &information, &fs::read_to_string("/proc/devices")?);
            Ok(vec![node.with_context(|| {
                format!("{} gives no device number for {}", die.driver, die.address)
            })?])
        }
        Err(_) => Ok(class_nodes(die)),
    }
}

/// Returns the major and minor of each node that a die's driver has for some other device.
pub fn of_other_devices(die: &Binding) -> Vec<(u32, u32)> {
    let bound = fs::read_dir(driver_dir(&die.driver));
    (bound.into_iter().flatten().flatten())
        .filter_map(|entry| PciAddress::from_path(&entry.path()))
        .filter(|address| !die.functions.contains(address))
        .filter_map(|address| find(&Binding::found(die.index, address, &die.driver)).ok())
        .flatten()
        .map(|node| (node.major, node.minor))
        .collect()
}

/// NVIDIA's driver lists its devices under /proc, and leaves the nodes to others.
fn listed_node(die: &Binding, information: &str, majors: &str) -> Option<DeviceNode> {
    let field = |name| {
        information
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .map(str::trim)
    };
    let minor = field("Device Minor:")?.parse().ok()?;
    Some(DeviceNode {
        die: die.index,
        path: format!("/dev/{}{minor}", die.driver).into(),
        major: major_of(&die.driver, majors)?,
        minor,
        // It shows question marks until it has read the UUID.
        uuid: field("GPU UUID:")
            .filter(|uuid| !uuid.contains('?'))
            .map(str::to_owned),
    })
}

/// `majors` is the text of /proc/devices.
pub(super) fn major_of(driver: &str, majors: &str) -> Option<u32> {
    let character_devices = majors.lines().take_while(|line| !line.starts_with("Block"));
    let (major, _) = (character_devices.filter_map(|line| line.trim().split_once(' ')))
        .find(|(_, name)| name.strip_suffix("-frontend").unwrap_or(name) == driver)?;
    major.parse().ok()
}

/// Other drivers have class devices, in CLASS/NAME below the function.
fn class_nodes(die: &Binding) -> Vec<DeviceNode> {
    let folders = |dir: PathBuf| {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        entries
            .filter(|e| e.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|e| e.path())
    };
    let node = |device: PathBuf| {
        let uevent = fs::read_to_string(device.join("uevent")).ok()?;
        let field = |name| uevent.lines().find_map(|line| line.strip_prefix(name));
        let major = field("MAJOR=")?.parse().ok()?;
        let minor = field("MINOR=")?.parse().ok()?;
        let path = Path::new("/dev").join(field("DEVNAME=")?);
        Some(DeviceNode {
            die: die.index,
            path,
            major,
            minor,
            uuid: None,
        })
    };
    let functions =
        std::iter::once(&die.address).chain(die.functions.iter().filter(|&&f| f != die.address));
    let classes = functions.flat_map(|&function| folders(sysfs(function, "")));
    classes.flat_map(folders).filter_map(node).collect()
}

/// Makes a node the user's alone, and creates it if the driver has not.
pub fn hand_over(node: &DeviceNode, uid: u32) -> Result<()> {
    create(&node.path, node.major, node.minor)?;
    set_access(&node.path, uid, 0, 0o600)
}

/// Creates a node that is closed to all but root. Returns false if it was there.
pub(super) fn create(path: &Path, major: u32, minor: u32) -> Result<bool> {
    let number = makedev(major.into(), minor.into());
    let create = || -> Result<bool> {
        match path.symlink_metadata() {
            Ok(file) if file.file_type().is_char_device() && file.rdev() == number => {
                return Ok(false);
            }
            Ok(_) => fs::remove_file(path)?,
            Err(_) => {}
        }
        match mknod(path, SFlag::S_IFCHR, Mode::empty(), number) {
            // Another helper was first.
            Err(Errno::EEXIST) => Ok(false),
            made => Ok(made.map(|()| true)?),
        }
    };
    create().with_context(|| format!("cannot make {}", path.display()))
}

/// It changes nothing that is right, since the daemon hears of each change.
pub(super) fn set_access(path: &Path, uid: u32, gid: u32, mode: u32) -> Result<()> {
    let set = || {
        let file = path.metadata()?;
        if (file.uid(), file.gid(), file.mode() & 0o777) == (uid, gid, mode) {
            return Ok(());
        }
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        chown(path, Some(uid), Some(gid))
    };
    set().with_context(|| format!("cannot set the owner of {}", path.display()))
}

/// Stops a node from being opened. Its minor may go to another die, and another user, next.
pub fn withdraw(node: &DeviceNode) -> Result<()> {
    if is_there(node) {
        fs::remove_file(&node.path)
            .with_context(|| format!("cannot remove {}", node.path.display()))?;
    }
    Ok(())
}

/// Returns the processes that use one of `nodes`. Only a helper may call this, since reading their
/// mappings can wait for a driver.
pub fn users(nodes: &[DeviceNode]) -> Vec<(i32, &DeviceNode)> {
    let user = |process| {
        let open: Vec<_> = processes::open_devices(&process).collect();
        let is_used = |node: &&DeviceNode| {
            open.iter().any(|file| is_same(node, file))
                || processes::has_mapped(&process, &node.path)
        };
        Some((process.pid, nodes.iter().find(is_used)?))
    };
    if nodes.is_empty() {
        Vec::new()
    } else {
        processes::all().filter_map(user).collect()
    }
}

fn is_there(node: &DeviceNode) -> bool {
    node.path
        .symlink_metadata()
        .is_ok_and(|file| is_same(node, &file))
}

fn is_same(node: &DeviceNode, file: &fs::Metadata) -> bool {
    file.file_type().is_char_device()
        && file.rdev() == makedev(node.major.into(), node.minor.into())
}

#[cfg(test)]
mod tests {
    use barswap_protocol::DieIndex;

    use super::*;

    #[test]
    fn a_listing_gives_the_node_and_only_a_known_uuid() {
        let address = "0000:0f:00.0".parse().unwrap();
        let die = Binding::found(DieIndex(6), address, "nvidia");
        let majors = "Character devices:\n  1 mem\n234 nvidia-uvm\n195 nvidia-frontend\n";
        for (listed, uuid) in [("GPU-1f2e", Some("GPU-1f2e")), ("GPU-????", None)] {
            let information =
                format!("Model: \t Tesla K80\nGPU UUID: \t {listed}\nDevice Minor: \t 2\n");
            let node = listed_node(&die, &information, majors).unwrap();
            assert_eq!(
                (node.path.to_str(), node.major, node.minor),
                (Some("/dev/nvidia2"), 195, 2)
            );
            assert_eq!(node.uuid.as_deref(), uuid);
        }
    }
}
