//! The reasons that NVIDIA's driver gives for not starting a GPU, and the fix for each.
//!
//! A new reason is an entry in [`RULES`], and a paste in `tests/pastes`.

pub struct Rule {
    /// The name that scripts know the reason and its fix by.
    pub name: &'static str,
    /// Any one of these in a driver's line gives the reason. Spaces and letter case do not count.
    pub words: &'static [&'static str],
    /// Whether the driver refuses the GPU outright, so that one which has the driver is mended.
    pub prevents_binding: bool,
    /// What it means. Here and in the fix, `{}` stands for the number that follows the words.
    pub meaning: &'static str,
    pub fix: &'static str,
    pub commands: &'static [&'static str],
}

pub const POWER_CABLE: &str = "power-cable";
pub const ANOTHER_DRIVER: &str = "another-driver";
/// The reason that is only a code, which many causes share.
pub const INIT_FAILED: &str = "init-failed";
pub const NVIDIAFB: &str = "nvidiafb";
/// The words with which nvidiafb gives up a GPU, which take that reason back.
pub const NVIDIAFB_LETS_GO: &str = "unknown NV_ARCH";

/// The command that puts a change to a module's settings into effect.
const REBOOT: &str = "sudo update-initramfs -u && sudo reboot";

/// The log's lines are from the source of NVIDIA's kernel modules and of Linux. The last three
/// fixes before the code's are those of the real rig's owner (dcherrera/Foundry).
pub const RULES: &[Rule] = &[
    Rule {
        name: POWER_CABLE,
        words: &["necessary power cables"],
        prevents_binding: false,
        meaning: "The card has no auxiliary power.",
        fix: "Switch off, and connect the card's power cable. A Tesla K80, M40, M60, P40, P100 or \
              V100 takes an 8-pin CPU (EPS) cable or an adapter. Do not force a PCIe cable in, \
              since its pins are the other way round.",
        commands: &[],
    },
    Rule {
        name: "driver-too-new",
        words: &["supported through the NVIDIA"],
        prevents_binding: true,
        meaning: "The driver is too new for the card, and ignores it.",
        fix: "Install the {} branch of NVIDIA's driver in place of this one.",
        commands: &["apt search --names-only 'nvidia.*{}'"],
    },
    Rule {
        name: "open-module",
        words: &[
            "not supported by open",
            "does not include the required GPU",
            "only ready for use on Data Center",
        ],
        prevents_binding: true,
        meaning: "NVIDIA's open kernel module does not drive this card. It needs a GPU System \
                  Processor (GSP), which no card before Turing has.",
        fix: "Install the proprietary module, whose package has no `open` in its name. Take \
              branch 470 for a K80, and no later than 580 for Maxwell, Pascal or Volta.",
        commands: &[],
    },
    Rule {
        name: "closed-module",
        words: &["requires use of the NVIDIA open kernel"],
        prevents_binding: false,
        meaning: "The card is too new for NVIDIA's proprietary kernel module.",
        fix: "Install the open module, whose package has `open` in its name.",
        commands: &[],
    },
    Rule {
        name: ANOTHER_DRIVER,
        words: &[
            "probe routine was not called for",
            "obtained ownership of the NVIDIA",
            "is already bound to",
        ],
        prevents_binding: true,
        meaning: "Another driver, most often nouveau or vfio-pci, holds the GPU.",
        fix: "See which driver is in use, and blacklist or unbind it. For nouveau:",
        commands: &[
            "lspci -k -d 10de:",
            "echo blacklist nouveau | sudo tee /etc/modprobe.d/no-nouveau.conf",
            REBOOT,
        ],
    },
    Rule {
        name: "no-interrupt",
        words: &[
            "find an IRQ for your NVIDIA",
            "No interrupts of any type are available",
        ],
        prevents_binding: false,
        meaning: "The card has no interrupt line.",
        fix: "In a virtual machine, use a hypervisor that passes on INTx interrupts, as QEMU \
              does. Otherwise boot without acpi=off and noapic, have the firmware assign an IRQ \
              to VGA, or try another socket.",
        commands: &[],
    },
    Rule {
        name: NVIDIAFB,
        words: &[
            "nvidiafb 0000:",
            "nvidiafb: Device ID",
            "nvidiafb: PCI nVidia",
        ],
        prevents_binding: true,
        meaning: "nvidiafb has taken the GPU. It mistakes a K80 for a RIVA TNT, which can hang \
                  the boot.",
        fix: "Boot once with module_blacklist=nvidiafb, and blacklist it for good.",
        commands: &[
            "echo blacklist nvidiafb | sudo tee /etc/modprobe.d/no-nvidiafb.conf",
            REBOOT,
        ],
    },
    Rule {
        name: "msi",
        words: &["request_irq() failed (-22)"],
        prevents_binding: false,
        meaning: "The kernel refuses the driver its interrupt, and cuInit then gives 101.",
        fix: "Have the driver do without message-signalled interrupts (MSI).",
        commands: &[
            "echo options nvidia NVreg_EnableMSI=0 | sudo tee /etc/modprobe.d/nvidia-msi.conf",
            REBOOT,
        ],
    },
    Rule {
        name: "d3cold",
        words: &["power state from D3cold"],
        prevents_binding: false,
        meaning: "The GPU does not wake from D3cold, its deepest sleep, and so falls off the bus.",
        fix: "Keep it awake, with this option and with persistence mode (`nvidia-smi -pm 1`) \
              after each boot. If it still falls off, check its power, cooling and riser.",
        commands: &[
            "echo options nvidia NVreg_DynamicPowerManagement=0 | sudo tee /etc/modprobe.d/nvidia-awake.conf",
            REBOOT,
        ],
    },
    Rule {
        name: INIT_FAILED,
        words: &["RmInitAdapter failed! ("],
        prevents_binding: false,
        meaning: "The driver could not start the GPU, and gave only the code {}.",
        fix: "Try the card in another socket, and with another branch of the driver. One that \
              starts in no machine has failed.",
        commands: &[],
    },
];
