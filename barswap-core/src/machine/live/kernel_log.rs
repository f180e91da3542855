//! BAR sizes from the kernel's log, where it prints each BAR as it finds it.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;

use super::System;
use crate::machine::lines::log;
use crate::pci::PciAddress;

impl System {
    /// Empty if the log cannot be read, or its start has been overwritten.
    pub(super) fn logged_bar_sizes(&self) -> BTreeMap<(PciAddress, u8), u64> {
        let mut options = OpenOptions::new();
        let log =
            options.read(true).custom_flags(libc::O_NONBLOCK).open(self.root.join("dev/kmsg"));
        let lines =
            log.into_iter().flat_map(|log| BufReader::new(log).lines().map_while(Result::ok));
        lines.filter_map(|line| bar_size(&line)).collect()
    }
}

/// Reads `pci 0000:03:00.0: BAR 1 [mem 0x0-0x3ffffffff 64bit pref]`, or before 6.8 `reg 0x14: [...]`.
fn bar_size(line: &str) -> Option<((PciAddress, u8), u64)> {
    let (device, message) = log::device_message(line.split_once("pci ")?.1)?;
    let resource = log::resource(message).filter(|resource| !resource.has_verb)?;
    let size = resource.range?.size();
    size.is_power_of_two().then_some(((device, resource.number?), size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_and_new_wordings_give_the_size() {
        let expected = Some((("03:00.0".parse().unwrap(), 1), 16 << 30));
        for words in ["reg 0x14: [mem 0x00000000-0x3ffffffff", "BAR 1 [mem 0x400000000-0x7ffffffff"]
        {
            let line = format!("6,350,1135458,-;pci 0000:03:00.0: {words} 64bit pref]");
            assert_eq!(bar_size(&line), expected);
        }
        assert_eq!(bar_size("pci 0000:03:00.0: VF BAR 1 [mem 0x0-0x3ffffffff 64bit pref]"), None);
    }
}
