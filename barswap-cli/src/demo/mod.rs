//! `demo`: both ways of using 16 big-BAR dies, on simulated rigs inside this process.

mod shrinking;
mod swapping;

use anyhow::{Result, ensure};
use barswap_core::sim::{Fabric, SparseMemory};
use barswap_protocol::{DieIndex, Range};
use serde_json::json;

use crate::output::Output;

const PATTERN_BYTES: u64 = 4096;

pub fn run(output: Output) -> Result<()> {
    let shrunk = shrinking::run()?;
    let swapped = swapping::run()?;
    let mut result = json!(swapped.status);
    result["verified_dies"] = swapped.verified.into();
    result["writes_per_card_swap"] = swapped.writes_per_swap.into();
    result["verified_shrunk_dies"] = shrunk.verified.into();
    output.print(&result, || {
        format!(
            "This is a simulation: no hardware is touched.\n{}\n\n\
             1. Shrinking, for boards that allow it\n\n{}\n\n\
             2. Swapping, for any board\n\n{}",
            swapped.problem, shrunk.text, swapped.text
        )
    })
}

/// Returns data for each end of a die's window that no other die or end has, with its CPU address.
fn patterns(die: DieIndex, window: Range) -> [(u64, Vec<u8>); 2] {
    [0, window.size() - PATTERN_BYTES].map(|offset| {
        let text = format!("die {die} at offset {offset:#x}; ");
        let bytes = text
            .bytes()
            .cycle()
            .zip(0..PATTERN_BYTES)
            .map(|(byte, _)| byte);
        (window.start() + offset, bytes.collect())
    })
}

/// The memory of the simulated dies, into which each die's patterns go.
#[derive(Default)]
struct Patterns(SparseMemory);

impl Patterns {
    fn write(&mut self, fabric: &Fabric, die: DieIndex, window: Range) -> Result<()> {
        for (address, pattern) in patterns(die, window) {
            self.0.write(fabric, address, &pattern)?;
        }
        Ok(())
    }

    fn check(&self, fabric: &Fabric, die: DieIndex, window: Range) -> Result<()> {
        for (address, pattern) in patterns(die, window) {
            let mut found = vec![0; pattern.len()];
            self.0.read(fabric, address, &mut found)?;
            ensure!(found == pattern, "die {die} gave back the wrong data");
        }
        Ok(())
    }
}
