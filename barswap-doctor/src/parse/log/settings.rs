//! The command line, lockdown and the IOMMU.

use barswap_core::machine::lines::fields::after;

/// The most `pci=` options that are kept, which is more than fit on a real command line.
const MAX_PCI_OPTIONS: usize = 1024;
const LOCKDOWN_MODES: [&str; 3] = ["none", "integrity", "confidentiality"];

#[derive(Default)]
pub struct Settings {
    pub pci_options: Option<Vec<String>>,
    pub lockdown: Option<&'static str>,
    pub iommu: Option<bool>,
}

impl Settings {
    pub fn take(&mut self, line: &str) {
        // X's logs repeat the command lines of other boots, so the kernel's own line comes first.
        let repeated = || {
            if self.pci_options.is_some() {
                return None;
            }
            let bare = line.starts_with("BOOT_IMAGE=").then_some(line);
            after(line, "Kernel command line:").or(bare)
        };
        let own = after(line, "Command line:").filter(|rest| rest.contains('='));
        if let Some(arguments) = own.or_else(repeated) {
            self.set_command_line(arguments);
        } else if line.contains("Kernel is locked down") || line.contains("kernel_lockdown") {
            self.lockdown.get_or_insert("integrity");
        } else if line.ends_with("confidentiality") || line.ends_with("[confidentiality]") {
            // This line is from /sys/kernel/security/lockdown.
            let chosen = LOCKDOWN_MODES
                .into_iter()
                .find(|m| line.contains(&format!("[{m}]")));
            self.lockdown = chosen.or(self.lockdown);
        } else if line.contains("Technology for Directed I/O") || line.contains("Found IOMMU") {
            self.iommu = Some(true);
        }
    }

    fn set_command_line(&mut self, arguments: &str) {
        let mut options = Vec::new();
        let words = arguments.split(' ').take_while(|&word| word != "--");
        for (name, value) in words.filter_map(|word| word.split_once('=')) {
            match (name, value) {
                ("pci", _) => {
                    let listed = value.split(',').filter(|option| !option.is_empty());
                    options.extend(
                        listed
                            .take(MAX_PCI_OPTIONS - options.len())
                            .map(String::from),
                    );
                }
                ("iommu" | "intel_iommu" | "amd_iommu", "off") => self.iommu = Some(false),
                ("lockdown", _) => self.lockdown = LOCKDOWN_MODES.into_iter().find(|&m| m == value),
                _ => {}
            }
        }
        self.pci_options = Some(options);
    }
}
