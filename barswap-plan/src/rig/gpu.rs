//! A GPU's figures: those in the built-in table, and its owner's on top.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use barswap_core::rig::{GpuFigures, Rate, Seconds};
use barswap_protocol::PciId;
use barswap_protocol::size::Size;
use barswap_protocol::text::joined;
use serde::{Deserialize, Serialize};

const AMD: u16 = 0x1002;
/// The K80, which stands in for the speed of a GPU that has no figures.
pub(super) const K80: PciId = PciId {
    vendor: 0x10de,
    device: 0x102d,
};
/// The generation of a GPU that only its owner describes. The table has the old GPUs, so such a one
/// is likely recent.
const RECENT: &str = "ampere";
const TERA: f64 = 1e12;

/// One die of a GPU.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gpu {
    /// Its PCI vendor and device.
    pub id: PciId,
    /// Its product name.
    pub name: String,
    /// The bytes that a program can use. This is 0 if it is unknown, and then no plan uses the die.
    pub memory: u64,
    /// Whether flash attention helps.
    pub flash_attention: bool,
    /// What llama.cpp puts before a device's number.
    pub device_prefix: String,
    /// The peak bandwidth of its memory, in bytes a second.
    pub peak_bandwidth: f64,
    /// The bytes of weights that it gets through in a second of decode.
    pub decode_bandwidth: f64,
    /// The operations that it gets through in a second of prefill.
    pub prefill_flops: f64,
    /// The seconds that a block takes on top, whatever its size.
    pub block_overhead: f64,
    /// Whether its speed rests on a measurement of this GPU, published or its owner's.
    pub is_calibrated: bool,
    /// Whether neither its owner's figures nor published speeds of its generation bear its speed
    /// out.
    pub is_guess: bool,
    /// The latest PCIe generation that it supports, or `None` if it is not in the table.
    pub pcie_generation: Option<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    gpu: Vec<Entry>,
    kernels: BTreeMap<String, Kernels>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    id: PciId,
    memory: Size,
    larger: Option<Size>,
    bandwidth: Rate,
    tflops: f64,
    generation: u8,
    kernels: String,
    flash_attention: bool,
    #[serde(default)]
    calibrated: bool,
    #[serde(default)]
    guess: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Kernels {
    speedup: Option<f64>,
    decode_share: f64,
    prefill_share: f64,
    block_overhead: Seconds,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/gpus.toml")).expect("the built-in GPU table is valid")
});

fn find(id: PciId) -> Option<&'static Entry> {
    TABLE.gpu.iter().find(|entry| entry.id == id)
}

pub(super) fn is_in_table(id: PciId) -> bool {
    find(id).is_some()
}

/// Returns the larger memory of a GPU of two sizes, if its big BAR is more than the smaller one
/// would need. A small BAR proves nothing, since firmware can give one to either.
pub(super) fn larger_memory(id: PciId, big_bar: u64) -> Option<Size> {
    let entry = find(id)?;
    let is_larger = big_bar > entry.memory.0.next_power_of_two();
    entry.larger.filter(|_| is_larger)
}

impl Gpu {
    /// Describes one kind of die. `shown` is the memory that its BAR shows it to have.
    pub(super) fn of(
        id: PciId,
        name: &str,
        shown: Option<Size>,
        owners: &[GpuFigures],
        warnings: &mut Vec<String>,
    ) -> Self {
        // For each key, the last entry that gives it counts.
        let owners = || owners.iter().rev().filter(|own| own.id == id);
        let memory = owners().find_map(|own| own.memory).or(shown);
        let peak_bandwidth = owners().find_map(|own| own.peak_bandwidth);
        let peak_tflops = owners().find_map(|own| own.peak_tflops);
        let decode = owners().find_map(|own| own.decode_bandwidth);
        let prefill = owners().find_map(|own| own.prefill_tflops);
        let overhead = owners().find_map(|own| own.block_overhead);
        let flash_attention = owners().find_map(|own| own.flash_attention);
        let prefix = owners().find_map(|own| own.device_prefix.as_deref());

        let listed = find(id);
        let entry = listed.or(find(K80)).expect("the K80 is in the table");
        let is_described = listed.is_none() && peak_bandwidth.or(decode).is_some();
        let kernels = &TABLE.kernels[if is_described { RECENT } else { &entry.kernels }];

        let mut lacking = Vec::new();
        if peak_bandwidth.or(decode).is_none() {
            lacking.push("peak_bandwidth");
        }
        if peak_tflops.or(prefill).is_none() {
            lacking.push("peak_tflops");
        }
        let remedy = format!("in a [[gpu]] with id = \"{id}\", in the rig file or --measured FILE");
        let memory_of_die = memory.or(listed.map(|entry| entry.memory));
        if memory_of_die.is_none() {
            warnings.push(format!(
                "{name} is left out, since it is not in the GPU table; give its memory {remedy}"
            ));
        } else if listed.is_none() && !lacking.is_empty() {
            let keys = joined(lacking, ", ");
            warnings.push(format!(
                "{name} is not in the GPU table, so a K80 die stands in for its {keys}; give the \
                 real figures {remedy}"
            ));
        }
        if let (None, Some(larger)) = (memory, entry.larger) {
            warnings.push(format!(
                "{name} comes in two sizes, and the smaller is assumed ({}); for the larger, set \
                 memory = \"{}MiB\" {remedy}",
                entry.memory,
                larger.0 >> 20,
            ));
        }

        let bandwidth_ceiling = peak_bandwidth
            .or(listed.map(|entry| entry.bandwidth))
            .map(|rate| rate.0);
        let tflops_ceiling = peak_tflops
            .or(listed.map(|entry| entry.tflops))
            .map(|tflops| tflops * kernels.speedup.unwrap_or(1.0));
        let mut cap = |key: &str, given: f64, ceiling: Option<f64>, show: fn(f64) -> String| {
            let capped = ceiling.map_or(given, |ceiling| given.min(ceiling));
            if capped < given {
                let given = show(given);
                let capped = show(capped);
                warnings.push(format!(
                    "{key} of {given} is past the peak of {name}, so estimates use {capped}; \
                     measure it again"
                ));
            }
            capped
        };
        let show_rate = |rate| Rate(rate).to_string();
        let decode =
            decode.map(|rate| cap("decode_bandwidth", rate.0, bandwidth_ceiling, show_rate));
        let show_tflops = |tflops: f64| tflops.to_string();
        let prefill =
            prefill.map(|tflops| cap("prefill_tflops", tflops, tflops_ceiling, show_tflops));

        let peak_bandwidth = bandwidth_ceiling.or(decode).unwrap_or(entry.bandwidth.0);
        let peak_tflops = tflops_ceiling.unwrap_or(entry.tflops);
        let is_measured = decode.is_some() && prefill.is_some();
        Self {
            id,
            name: name.to_owned(),
            memory: memory_of_die.map_or(0, |size| size.0),
            flash_attention: flash_attention.unwrap_or(is_described || entry.flash_attention),
            device_prefix: prefix
                .unwrap_or(if id.vendor == AMD { "ROCm" } else { "CUDA" })
                .into(),
            peak_bandwidth,
            decode_bandwidth: decode.unwrap_or(peak_bandwidth * kernels.decode_share),
            prefill_flops: prefill.unwrap_or(peak_tflops * kernels.prefill_share) * TERA,
            block_overhead: overhead.unwrap_or(kernels.block_overhead).0,
            is_calibrated: decode.is_some() || listed.is_some_and(|entry| entry.calibrated),
            is_guess: !is_measured && listed.is_none_or(|entry| entry.guess),
            pcie_generation: listed.map(|entry| entry.generation),
        }
    }
}
