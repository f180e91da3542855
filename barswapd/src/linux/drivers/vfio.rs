//! Opening VFIO devices. The group and the container never leave this process, so a client gets
//! its device and no way to map memory for DMA.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::CString;
use std::fs::{self, File, OpenOptions};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use barswap_protocol::PciAddress;
use nix::request_code_none;

use crate::linux::tools::load_module;

pub const DRIVER: &str = "vfio-pci";
const IOMMU_MODULE: &str = "vfio_iommu_type1";

// These numbers are those of linux/vfio.h.
const TYPE1V2_IOMMU: i32 = 3;
nix::ioctl_write_int_bad!(set_iommu, request_code_none!(b';', 102));
nix::ioctl_write_ptr_bad!(set_container, request_code_none!(b';', 104), i32);
nix::ioctl_write_ptr_bad!(get_device, request_code_none!(b';', 106), libc::c_char);

/// Returns the number of a function's IOMMU group, and the group's functions.
pub fn iommu_group(function: PciAddress) -> Option<(String, Vec<PciAddress>)> {
    let group = fs::canonicalize(super::sysfs(function, "iommu_group")).ok()?;
    let members = fs::read_dir(group.join("devices")).ok()?.flatten();
    let members = members.filter_map(|member| PciAddress::from_path(&member.path()));
    Some((group.file_name()?.to_str()?.to_owned(), members.collect()))
}

/// Each descriptor keeps its group and container alive.
pub fn open_devices(functions: &[PciAddress]) -> Result<Vec<OwnedFd>> {
    let mut groups = BTreeMap::new();
    let mut devices = Vec::new();
    for &function in functions {
        let (number, _) =
            iommu_group(function).context("VFIO needs an IOMMU, and there is none")?;
        let group = match groups.entry(number) {
            Entry::Occupied(group) => group.into_mut(),
            Entry::Vacant(place) => {
                let group = open_group(place.key())?;
                place.insert(group)
            }
        };
        let name = CString::new(function.to_string())?;
        // SAFETY: the kernel only reads the name, which ends in a NUL.
        let device = unsafe { get_device(group.as_raw_fd(), name.as_ptr()) }
            .with_context(|| format!("VFIO will not open {function}"))?;
        // SAFETY: on success the ioctl returns a new descriptor, which nothing else owns.
        devices.push(unsafe { OwnedFd::from_raw_fd(device) });
    }
    Ok(devices)
}

fn open_group(number: &str) -> Result<File> {
    let open = |name: &str| {
        let path = Path::new("/dev/vfio").join(name);
        let file = OpenOptions::new().read(true).write(true).open(&path);
        file.with_context(|| format!("cannot open {}", path.display()))
    };
    // It is only a soft dependency of vfio, and not every modprobe follows those.
    if !Path::new("/sys/module").join(IOMMU_MODULE).exists() {
        load_module(IOMMU_MODULE, None)?;
    }
    let container = open("vfio")?;
    let group = open(number)?;
    // SAFETY: the kernel only reads the one integer.
    unsafe { set_container(group.as_raw_fd(), &container.as_raw_fd()) }.with_context(|| {
        format!("IOMMU group {number} is not free: another device in it has a driver")
    })?;
    // SAFETY: the argument is a plain number.
    unsafe { set_iommu(container.as_raw_fd(), TYPE1V2_IOMMU) }
        .context("VFIO cannot use this IOMMU; `dmesg` says why (it needs interrupt remapping)")?;
    Ok(group)
}
