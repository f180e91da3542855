//! The files of setup's own, and what each should hold on a machine.

use anyhow::Result;

use super::boot;
use super::choice::Choice;
use super::disk::HEADING;
use super::record::Record;

/// The file of module options. Its name sorts last, because modprobe reads files in order, and the
/// last value of an option counts.
pub const MODPROBE: &str = "/etc/modprobe.d/zz-barswap.conf";
/// The drop-in for nvidia-persistenced, which opens every GPU that is bound when it starts. That
/// keeps a resident die from powering down, but would keep a leased one from being unbound.
const PERSISTENCED: &str = "/etc/systemd/system/nvidia-persistenced.service.d/barswap.conf";
/// The drop-in for nvidia-cdi-refresh, which opens every GPU whenever the driver loads, and so
/// would hold leased dies open.
const CDI_REFRESH: &str = "/etc/systemd/system/nvidia-cdi-refresh.service.d/barswap.conf";

const DRIVER_OPTIONS: &str = "\
# A leased die's node is its lessee's alone, and must not be opened to all.
options nvidia NVreg_ModifyDeviceFiles=0
# With 1, a die could never be unbound.
options nvidia-drm modeset=0
";
const SHRUNK_OPTIONS: &str = "\
# A die that the driver powers down loses its shrunk BAR.
options nvidia NVreg_DynamicPowerManagement=0
# It takes a K80 for a much older card, and can hang the boot.
blacklist nvidiafb
";
const SKIP_UNIT: &str = "\
# It would touch dies that are parked, or another's.
[Unit]
ConditionKernelCommandLine=barswap=off
";

/// Returns what each file should hold, or `None` for a file that setup should leave as it first
/// found it.
pub fn wanted(
    choice: &Choice,
    record: &Record,
    notes: &mut Vec<String>,
) -> Result<Vec<(&'static str, Option<String>)>> {
    let leases_nvidia = choice.has_leased_dies() && choice.boards_of_nvidia().next().is_some();
    let has_options = leases_nvidia && !choice.has_other_nvidia_gpu();
    if leases_nvidia && !has_options {
        notes.push(
            "NVIDIA's driver has another GPU here, so its options stay as they are. Load \
             nvidia-drm only while no die is leased"
                .to_owned(),
        );
    }
    let text = |is_wanted: bool, text: &str| is_wanted.then(|| format!("{HEADING}{text}"));
    let mut options = String::new();
    if has_options {
        options += DRIVER_OPTIONS;
    }
    if choice.shrinks_nvidia() {
        options += SHRUNK_OPTIONS;
    }
    let mut files = vec![
        (MODPROBE, text(!options.is_empty(), &options)),
        (
            PERSISTENCED,
            text(leases_nvidia && !choice.has_resident_nvidia(), SKIP_UNIT),
        ),
        (CDI_REFRESH, text(leases_nvidia, SKIP_UNIT)),
    ];
    files.extend(boot::wanted(&choice.kernel_arguments, record, notes)?);
    Ok(files)
}
