//! What the fuzz targets share. Run one with `cargo +nightly fuzz run lspci` in `barswap-doctor`.

use barswap_doctor::parse;

/// Parses `text`, and checks what holds of every report.
pub fn check(text: String) {
    let Ok(report) = parse::report(&[text]) else { return };
    let devices = &report.machine.devices;
    assert!(devices.is_sorted_by(|a, b| a.address < b.address));
    for device in devices {
        assert!(device.parent.is_none_or(|parent| parent.bus < device.address.bus));
        for bar in &device.bars {
            assert!(bar.index < 6 && bar.size.is_none_or(u64::is_power_of_two));
        }
    }
}

/// Puts `input` into `sample`, where the sample's parser is at work. The first two bytes say where.
pub fn check_within(sample: &str, input: &[u8]) {
    let Some((place, inserted)) = input.split_first_chunk() else { return };
    let place = usize::from(u16::from_le_bytes(*place)) % (sample.len() + 1);
    let (before, after) = sample.as_bytes().split_at(place);
    check(String::from_utf8_lossy(&[before, inserted, after].concat()).into_owned());
}
