//! What NVIDIA's driver leaves to a distribution's scripts, which run only when it loads.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::Result;
use barswap_protocol::PciAddress;
use nix::sys::stat::{major, minor};

use super::{nodes, sysfs, write};
use crate::linux::bpf::{NVIDIA_CONTROL_MINORS, NVIDIA_MAJOR};
use crate::linux::processes;
use crate::linux::tools::load_module;

pub const DRIVER: &str = "nvidia";
const UVM: &str = "nvidia-uvm";
/// Each node that CUDA opens beside a GPU's own, with its driver and its minor.
const CONTROL_NODES: [(&str, &str, u32); 3] = [
    ("/dev/nvidiactl", DRIVER, 255),
    ("/dev/nvidia-uvm", UVM, 0),
    ("/dev/nvidia-uvm-tools", UVM, 1),
];

pub fn prepare_for_cuda() -> Result<()> {
    // Tools such as nvidia-smi work without it.
    if !Path::new("/sys/module/nvidia_uvm").exists()
        && let Err(error) = load_module(UVM, None)
    {
        eprintln!("barswapd: CUDA will not work: {error:#}");
    }
    let majors = fs::read_to_string("/proc/devices")?;
    for (path, driver, minor) in CONTROL_NODES {
        if let Some(major) = nodes::major_of(driver, &majors) {
            publish(path.as_ref(), major, minor)?;
        }
    }
    Ok(())
}

/// Sends udev the events of the driver's loading again, for the rules of NVIDIA's packages.
pub fn announce() -> Result<()> {
    let senders = [
        "/sys/bus/pci/drivers/nvidia/uevent",
        "/sys/module/nvidia/uevent",
    ];
    senders
        .into_iter()
        .try_for_each(|file| write(file.as_ref(), "add"))
}

/// Makes a node that is missing, with the owner and mode that the driver's options ask for.
pub fn publish(path: &Path, major: u32, minor: u32) -> Result<()> {
    let options = fs::read_to_string("/proc/driver/nvidia/params").unwrap_or_default();
    let option = |name| {
        options
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
    };
    if nodes::create(path, major, minor)? {
        let [uid, gid] = ["DeviceFileUID:", "DeviceFileGID:"].map(|name| option(name).unwrap_or(0));
        nodes::set_access(path, uid, gid, option("DeviceFileMode:").unwrap_or(0o666))?;
    }
    Ok(())
}

/// Says whether nvidia-drm holds a die. That takes the GPUs that are bound when it loads, and no
/// process shows for it.
pub fn held_by_drm(die: PciAddress) -> Option<String> {
    let modeset = fs::read_to_string("/sys/module/nvidia_drm/parameters/modeset").ok()?;
    (modeset.trim() == "Y" && sysfs(die, "drm").exists()).then(|| {
        format!(
            "nvidia-drm holds {die}, as it was loaded with modeset=1 (run `sudo rmmod nvidia_drm`)"
        )
    })
}

/// An ioctl on /dev/nvidiactl can take hold of any GPU, and nothing shows which. So this names the
/// processes that have that node open, and no GPU's own.
pub fn held_through_control() -> Option<String> {
    let has_control_alone = |process: &procfs::process::Process| {
        let files = processes::open_devices(process);
        let devices = files
            .filter(|file| file.file_type().is_char_device())
            .map(|file| file.rdev());
        let mut own = devices
            .filter(|&device| major(device) == u64::from(NVIDIA_MAJOR))
            .peekable();
        let is_control = |device| {
            NVIDIA_CONTROL_MINORS
                .map(u64::from)
                .contains(&minor(device))
        };
        own.peek().is_some() && own.all(is_control)
    };
    let pids: Vec<_> = processes::all()
        .filter(has_control_alone)
        .map(|process| process.pid)
        .collect();
    let cure = pids
        .iter()
        .find_map(|&pid| cure_for(&processes::command(pid)))
        .unwrap_or_default();
    (!pids.is_empty()).then(|| {
        format!(
            "/dev/nvidiactl, which can hold any die, is open in {}{cure}",
            processes::names(&pids)
        )
    })
}

/// Returns how to stop a program of NVIDIA's that never lets go by itself. The kernel keeps 15
/// bytes of a name.
pub fn cure_for(command: &str) -> Option<&'static str> {
    (command == "nvidia-persiste").then_some(" (run `sudo systemctl stop nvidia-persistenced`)")
}
