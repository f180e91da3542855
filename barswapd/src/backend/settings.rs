//! The settings that barswap gave a function are lost in a rescan, and udev's rules may change them.

use anyhow::Result;
use barswap_core::layout::Layout;

use super::host::Host;
use crate::linux::setting::{Attribute, NO_DRIVER, Setting};

/// Keeps every managed function awake again, and drivers off the dies that no lease has opened.
pub fn hold_again(host: &dyn Host, layout: &Layout) -> Result<()> {
    let awake = layout.managed().into_iter().map(|it| (it, Attribute::PowerControl, "auto", "on"));
    let functions = layout.swapped_dies().flat_map(|die| &die.functions);
    let unbound = functions.map(|&it| (it, Attribute::DriverOverride, "", NO_DRIVER));
    for (device, attribute, fresh, held) in awake.chain(unbound) {
        // One that cannot be read has not come back yet.
        if host.get(device, attribute).is_ok_and(|value| value == fresh) {
            host.set(&Setting { device, attribute, value: held.to_owned() })?;
        }
    }
    Ok(())
}
