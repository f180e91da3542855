//! The kernel's arguments and the initramfs, under each boot loader and tool that setup knows.

use std::fs;
use std::path::Path;

use anyhow::Result;
use barswap_core::machine::live::System;

use super::cmdline::{ARGUMENTS, CMDLINE, GRUB, lists, with_arguments};
use super::disk::HEADING;
use super::record::Record;
use super::{disk, reasons, tools};

/// Returns what each boot loader's file should hold. A machine may have both, and nothing says
/// which is read.
pub fn wanted(
    needed: &[&str],
    record: &Record,
    notes: &mut Vec<String>,
) -> Result<[(&'static str, Option<String>); 2]> {
    let cmdline = disk::read(CMDLINE)?;
    let users_own = record.without_setup(CMDLINE, cmdline.clone())?;
    let grub = disk::read(GRUB)?.unwrap_or_default();
    let has =
        |text: &Option<String>, argument| text.as_deref().is_some_and(|text| lists(text, argument));
    let was_written =
        |argument| grub.contains(argument) || has(&cmdline, argument) && !has(&users_own, argument);
    let is_in_effect = |argument| System::default().was_booted_with(argument);

    for argument in ARGUMENTS
        .into_iter()
        .filter(|&argument| was_written(argument) && !is_in_effect(argument))
    {
        notes.push(format!(
            "setup has written {argument}, but it is not in /proc/cmdline. Reboot; if you have, \
             your boot loader reads neither {GRUB} nor {CMDLINE}, so add it there yourself"
        ));
    }
    // Once an argument is in effect, the need for it no longer shows.
    let is_wanted = |&argument: &&'static str| {
        needed.contains(&argument) && !is_in_effect(argument) || was_written(argument)
    };
    let arguments: Vec<_> = ARGUMENTS.into_iter().filter(is_wanted).collect();
    if arguments.is_empty() {
        return Ok([(GRUB, None), (CMDLINE, None)]);
    }
    let line = arguments.join(" ");
    let has_grub = tools::exists("update-grub");
    let users_own = refresh_entries().and(users_own);
    if !has_grub && users_own.is_none() {
        notes.push(format!(
            "there is no update-grub or {CMDLINE} here, so add {line} to the kernel's command line \
             yourself"
        ));
        let reasons = reasons::of(GRUB, "", &line)?;
        notes.extend(
            reasons
                .iter()
                .map(|reason| reason.trim_end_matches('.').to_owned()),
        );
    }
    let for_grub = format!("{HEADING}GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX {line}\"\n");
    Ok([
        (GRUB, has_grub.then_some(for_grub)),
        (
            CMDLINE,
            users_own.map(|text| with_arguments(&text, &arguments)),
        ),
    ])
}

pub fn kernel_release() -> Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/osrelease")?
        .trim()
        .to_owned())
}

fn if_installed(command: &[&str]) -> Option<Vec<String>> {
    tools::exists(command[0]).then(|| command.iter().map(ToString::to_string).collect())
}

pub fn update_grub() -> Option<Vec<String>> {
    if_installed(&["update-grub"])
}

/// Returns the command that takes [`CMDLINE`] into the boot entries.
pub fn refresh_entries() -> Option<Vec<String>> {
    if_installed(&["proxmox-boot-tool", "refresh"]).or_else(|| {
        let kernel = kernel_release().ok()?;
        let exists = |path: &String| Path::new(path).exists();
        let images = [
            format!("/boot/vmlinuz-{kernel}"),
            format!("/lib/modules/{kernel}/vmlinuz"),
        ];
        let image = images.into_iter().find(exists)?;
        let mut command = if_installed(&["kernel-install", "add", &kernel, &image])?;
        // Debian's kernel-install makes no initramfs of its own.
        let initrd = format!("/boot/initrd.img-{kernel}");
        if exists(&initrd) {
            command.push(initrd);
        }
        Some(command)
    })
}

pub fn update_initramfs() -> Option<Vec<String>> {
    if_installed(&["update-initramfs", "-u", "-k", "all"])
        .or_else(|| if_installed(&["dracut", "--force", "--regenerate-all"]))
}
