//! Running programs that poll every GPU, and so would hold leased dies open.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::{System, read};

impl System {
    /// Returns their names, or `None` if processes are hidden. Their arguments may be private.
    pub(super) fn watchers(&self) -> Option<BTreeSet<String>> {
        let proc = self.root.join("proc");
        if !proc.join("1/comm").exists() {
            return None;
        }
        let processes = fs::read_dir(&proc).ok()?;
        Some(
            processes
                .flatten()
                .filter_map(|p| watcher(&p.path()))
                .map(str::to_owned)
                .collect(),
        )
    }
}

fn watcher(process: &Path) -> Option<&'static str> {
    let has_argument = |test: fn(&str) -> bool| {
        let line = fs::read(process.join("cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&line).split('\0').skip(1).any(test)
    };
    match read(&process.join("comm")).ok()?.as_str() {
        // The kernel keeps 15 bytes of a name.
        "nvidia-persiste" => Some("nvidia-persistenced"),
        "nvtop" => Some("nvtop"),
        "nv-hostengine" => Some("nv-hostengine"),
        "nvidia-smi" if has_argument(makes_it_loop) => Some("nvidia-smi"),
        "watch" if has_argument(|word| word.contains("nvidia-smi")) => Some("nvidia-smi"),
        _ => None,
    }
}

/// Options such as `-lgc`, which locks clocks, only look like `-l`.
fn makes_it_loop(argument: &str) -> bool {
    let name = argument.trim_end_matches(|c: char| c.is_ascii_digit() || c == '=');
    matches!(
        name,
        "-l" | "-lms" | "--loop" | "--loop-ms" | "dmon" | "pmon"
    )
}
