//! How much address space GPUs need.

use barswap_protocol::Range;
use barswap_protocol::size::GIB;

use crate::gpus::Gpu;

/// Whether a GPU needs a place above 4 GiB.
pub fn is_big(gpu: &Gpu) -> bool {
    gpu.assigned == Some(false) || gpu.big_bar.is_some_and(|size| size >= 4 * GIB)
}

/// Returns what Linux, up to 6.12 at least, asks for to hold some GPUs. It rounds each bridge's
/// window up to half of the largest BAR in it.
pub fn kernel_demand<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> u64 {
    let demand = |gpu: &Gpu| {
        let big = gpu.big_bar.unwrap_or(0);
        let has_companion = gpu.bars.iter().filter(|bar| bar.goes_high).count() > 1;
        big.saturating_add(if has_companion { big / 2 } else { 0 })
    };
    total(gpus.into_iter().filter(|gpu| is_big(gpu)).map(demand))
}

pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

pub fn size_of(ranges: &[Range]) -> u64 {
    total(ranges.iter().map(|range| range.size()))
}
