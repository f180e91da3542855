//! Keeping peer-to-peer off in NVIDIA's driver, which would have one die write to another's far
//! address.

use std::fs;

use anyhow::{Result, ensure};

use super::driver_dir;
use super::nvidia::DRIVER;
use crate::linux::tools::{load_module, system_tool};

const OPTION: &str = "NVreg_RegistryDwords=";
const KEY: &str = "ForceP2P";

fn is_loaded() -> bool {
    driver_dir(DRIVER).exists()
}

/// Returns the driver's registry keys, as it has them or would be given them, unless nobody has
/// set any.
fn registry_keys() -> Option<String> {
    if is_loaded() {
        let parameters = fs::read_to_string("/proc/driver/nvidia/params").unwrap_or_default();
        let keys = parameters
            .lines()
            .find_map(|line| line.strip_prefix("RegistryDwords:"));
        return Some(keys.unwrap_or_default().to_owned());
    }
    let config = system_tool("modprobe")
        .arg("--showconfig")
        .output()
        .ok()?
        .stdout;
    configured_keys(&String::from_utf8_lossy(&config))
}

/// The last value of an option counts.
fn configured_keys(config: &str) -> Option<String> {
    let mut options = config
        .lines()
        .filter(|line| line.starts_with("options nvidia"));
    let (_, value) = options
        .rfind(|line| line.contains(OPTION))?
        .rsplit_once(OPTION)?;
    let end = if value.starts_with('"') { '"' } else { ' ' };
    value
        .trim_start_matches('"')
        .split(end)
        .next()
        .map(str::to_owned)
}

fn turn_peers_off(keys: &str) -> bool {
    let mut pairs = keys
        .split([';', '"'])
        .filter_map(|pair| pair.split_once('='));
    let value = pairs.rfind(|(key, _)| key.trim().eq_ignore_ascii_case(KEY));
    value.is_some_and(|(_, value)| ["0", "0x0"].contains(&value.trim()))
}

/// Fails unless peer-to-peer is off, or [`load_driver`] will turn it off.
pub fn check_are_off() -> Result<()> {
    ensure!(
        registry_keys().is_none_or(|keys| turn_peers_off(&keys)),
        "NVIDIA's driver has peer-to-peer on, and a write to a paged die would be lost. Put \
         {KEY}=0 in `options nvidia {OPTION}...` in /etc/modprobe.d, and reboot"
    );
    Ok(())
}

/// An option given here would replace the owner's keys, so it is given only if there are none.
pub fn load_driver() -> Result<()> {
    if !is_loaded() {
        let option = format!("{OPTION}{KEY}=0");
        load_module(DRIVER, registry_keys().is_none().then_some(&option))?;
    }
    check_are_off()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_last_value_of_zero_turns_peers_off() {
        let is_off = |config: &str| configured_keys(config).map(|keys| turn_peers_off(&keys));
        let option = "options nvidia NVreg_RegistryDwords=";
        assert_eq!(is_off("options nvidia NVreg_ModifyDeviceFiles=0"), None);
        assert_eq!(
            is_off(&format!("{option}ForceP2P=0 NVreg_Other=1")),
            Some(true)
        );
        assert_eq!(
            is_off(&format!("{option}\"RmA=1; ForceP2P=0x0\"")),
            Some(true)
        );
        assert_eq!(
            is_off(&format!("{option}ForceP2P=0;ForceP2P=0x11")),
            Some(false)
        );
        assert_eq!(
            is_off(&format!("{option}ForceP2P=0\n{option}RmA=1")),
            Some(false)
        );
        assert!(turn_peers_off(" \"ForceP2P=0\"") && !turn_peers_off(" \"\""));
    }
}
