//! BAR sizes from the kernel's log, where it prints each BAR as it finds it.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use barswap_protocol::PciAddress;

use super::System;
use crate::machine::Machine;
use crate::machine::lines::log;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LoggedBar {
    pub size: u64,
    /// Whether it is 32 bits wide and not prefetchable.
    pub is_plain: bool,
}

pub(super) type LoggedBars = BTreeMap<(PciAddress, u8), LoggedBar>;

impl System {
    /// Returns the lines that the kernel still has. There are none if they cannot be read.
    pub fn kernel_log(&self) -> impl Iterator<Item = String> {
        let mut options = OpenOptions::new();
        let log = options
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.root.join("dev/kmsg"));
        log.into_iter()
            .flat_map(|log| BufReader::new(log).lines().map_while(Result::ok))
    }

    /// Returns the BARs in the kernel's own log. There are none if it cannot be read, or its start
    /// has been overwritten.
    pub(super) fn bars_in_ring(&self) -> LoggedBars {
        self.kernel_log().filter_map(|line| bar(&line)).collect()
    }

    /// Returns the logged BARs. It also reads systemd's copy of the log, if the kernel's own has
    /// lost a size that `machine` lacks.
    pub(super) fn logged_bars(&self, machine: &Machine) -> LoggedBars {
        let mut logged = self.bars_in_ring();
        let is_lost = machine.devices.iter().any(|device| {
            let is_logged = |index| logged.contains_key(&(device.address, index));
            device
                .bars
                .iter()
                .any(|bar| bar.size.is_none() && !is_logged(bar.index))
        });
        if is_lost
            && self.root == Path::new("/")
            && let Ok(journal) = Command::new("journalctl").args(["-kbq", "-ocat"]).output()
        {
            logged.extend(
                String::from_utf8_lossy(&journal.stdout)
                    .lines()
                    .filter_map(bar),
            );
        }
        logged
    }
}

/// Reads `pci 0000:03:00.0: BAR 1 [mem 0x0-0x3ffffffff 64bit pref]`, or before 6.8 `reg 0x14:
/// [...]`.
fn bar(line: &str) -> Option<((PciAddress, u8), LoggedBar)> {
    let (device, message) = log::device_message(line.split_once("pci ")?.1)?;
    let resource = log::resource(message).filter(|resource| !resource.has_verb)?;
    let size = resource.range?.size();
    let is_plain =
        message.contains("[mem") && !["64bit", "pref"].iter().any(|word| message.contains(word));
    size.is_power_of_two()
        .then_some(((device, resource.number?), LoggedBar { size, is_plain }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_and_new_wordings_give_the_size() {
        let logged = LoggedBar {
            size: 16 << 30,
            is_plain: false,
        };
        let expected = Some((("03:00.0".parse().unwrap(), 1), logged));
        for words in [
            "reg 0x14: [mem 0x00000000-0x3ffffffff",
            "BAR 1 [mem 0x400000000-0x7ffffffff",
        ] {
            let line = format!("6,350,1135458,-;pci 0000:03:00.0: {words} 64bit pref]");
            assert_eq!(bar(&line), expected);
        }
        assert_eq!(
            bar("pci 0000:03:00.0: VF BAR 1 [mem 0x0-0x3ffffffff 64bit pref]"),
            None
        );
    }
}
