//! What a model takes on each device, with given settings.

use std::ops::Range;
use std::sync::OnceLock;

use barswap_protocol::size::MIB;
use serde::Serialize;

use super::cache::{Cache, FLOAT};
use super::envelope::Envelope;
use super::replay::{Device, Replay, Scratch};
use super::shape::Shape;
use super::weights::{Weights, Work};
use super::{ModelError, graph};
use crate::settings::Settings;

/// With pipeline parallelism a die keeps this many of each tensor that it copies in.
const PIPELINE_COPIES: u64 = 4;

/// The bytes that a model takes on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Memory {
    /// The weights.
    pub weights: u64,
    /// The KV cache and any recurrent state.
    pub kv: u64,
    /// The buffer for intermediate results.
    pub compute: u64,
}

impl Memory {
    /// Returns the sum of the three.
    pub fn total(&self) -> u64 {
        self.weights + self.kv + self.compute
    }
}

/// The memory and work of any run of a model's units, with given settings.
///
/// A model with L blocks has L + 1 units, the last being the output layer. Units past that are
/// ignored.
#[derive(Debug)]
pub struct Footprint {
    shape: Shape,
    weights: Weights,
    /// The experts that stay in host RAM, which `weights` does not count in any unit.
    pub(crate) host_experts: Work,
    cache: Cache,
    /// The sums over the units before each one: of their work, and of their caches' bytes.
    before: Vec<(Work, u64)>,
    replay: Replay,
    /// The bounds for `layers` and for `layers_after_host`, each computed at its first use.
    envelopes: [OnceLock<Envelope>; 2],
}

impl Footprint {
    pub(super) fn new(
        shape: &Shape,
        weights: &Weights,
        settings: &Settings,
    ) -> Result<Self, ModelError> {
        let cache = Cache::new(shape, settings)?;
        let mut weights = weights.clone();
        let host_experts = weights.move_experts(settings.n_cpu_moe);
        let mut work = Work::default();
        let mut kv = 0;
        let mut before = vec![(work, kv)];
        for (index, unit) in weights.units.iter().enumerate() {
            work += unit.work;
            if let Some(block) = shape.blocks.get(index) {
                kv += cache.block_bytes(block);
                work.cache_bytes += cache.read(block);
            }
            before.push((work, kv));
        }
        let units = weights.units.len();
        Ok(Self {
            shape: shape.clone(),
            weights,
            host_experts,
            cache,
            before,
            replay: Replay::new(graph::build(shape, &cache, units - 1), units),
            envelopes: Default::default(),
        })
    }

    pub(crate) fn settings(&self) -> Settings {
        self.cache.settings
    }

    /// Returns an upper bound for a die that holds `units`, unless it directly follows layers on
    /// the host. The first call takes milliseconds, and later ones only look the answer up.
    ///
    /// No figure shrinks as the run grows, with one exception. Where late blocks share an early
    /// block's cache (Gemma 3n and 4), a die that lacks the early block needs room for copies.
    pub fn layers(&self, units: Range<usize>) -> Memory {
        self.bound(units, false)
    }

    /// Returns the bound of [`Self::layers`] for the first die, when all the units before its own
    /// are on the host. That die finishes the host's last block, which takes more room.
    pub fn layers_after_host(&self, units: Range<usize>) -> Memory {
        self.bound(units.clone(), units.start > 0)
    }

    /// Returns the memory of a die whose run is settled, which may be less than the bound of
    /// [`Self::layers`]. Each call replays the run's part of the graph.
    pub fn die(&self, units: Range<usize>, units_on_host: usize) -> Memory {
        let units = self.clamp(units);
        self.memory(units.clone(), self.peak(&Device::die(units, units_on_host)))
    }

    /// Returns the host RAM that is used when the first `units_on_host` stay there. The token
    /// embedding always does, and so do the experts of [`Settings::n_cpu_moe`].
    pub fn host(&self, units_on_host: usize) -> Memory {
        let peak = self.peak(&Device::host(units_on_host));
        let memory = self.memory(self.clamp(0..units_on_host), peak);
        Memory {
            weights: memory.weights + self.weights.on_host,
            ..memory
        }
    }

    /// Returns the memory of the fullest of `dies` dies under `-sm tensor` with an even split.
    /// That split keeps no experts in host RAM, so the settings must not either.
    pub fn tensor_share(&self, dies: usize) -> Memory {
        let dies = dies.max(1);
        // Every die gets a compute buffer of the size that one die alone would need.
        let compute = padded(self.peak(&Device::die(0..self.units(), 0)));
        let empty = Memory {
            compute,
            ..Memory::default()
        };
        let mut shares = vec![empty; dies];
        // Blocks of one kind take turns to give the larger pieces to each die.
        let mut turns = [0; 3];
        for (index, unit) in self.weights.units.iter().enumerate() {
            let block = self.shape.blocks.get(index);
            let kind = match block {
                Some(block) if block.recurrence.is_some() => 1,
                Some(block) if block.attention.is_some_and(|own| own.windowed) => 2,
                _ => 0,
            };
            let turn = if index + 1 == self.units() {
                index
            } else {
                turns[kind]
            };
            turns[kind] += 1;
            let kv = block.map_or(0, |block| self.cache.block_bytes(block));
            for piece in 0..dies {
                let share = &mut shares[(piece + turn) % dies];
                share.weights += unit.work.weights;
                for cut in unit.shards.cuts() {
                    share.weights -= cut.bytes - cut.piece_of(cut.bytes, piece, dies);
                }
                share.kv += unit.shards.mixer.piece_of(kv, piece, dies);
            }
        }
        shares
            .into_iter()
            .max_by_key(Memory::total)
            .unwrap_or_default()
    }

    /// Returns the most that CUDA adds to a die's compute buffer when every layer is on one of
    /// several dies. It then overlaps batches, with four lasting copies of all that a die copies
    /// in.
    pub fn pipeline_copies(&self) -> u64 {
        let whole = Device::die(0..self.units(), 0);
        PIPELINE_COPIES * self.replay.copied_in(&whole)
    }

    /// Returns what builds after b9222 add to [`Self::pipeline_copies`] on the first die: as much
    /// as two more inputs of the hidden state's size.
    pub fn first_die_copies(&self) -> u64 {
        2 * PIPELINE_COPIES * FLOAT * self.shape.hidden * u64::from(self.settings().ubatch)
    }

    /// Returns an allowance for what CUDA adds to the first die when `units_on_host`, or any
    /// experts, stay on the host. It runs their large batches there, copying in a block's cache and
    /// a matrix at a time. The matrices of a block's experts may each get a place of their own.
    pub fn offload_copies(&self, units_on_host: usize) -> u64 {
        let experts = |index: usize| self.weights.experts.get(index).map_or(0, |own| own.weights);
        let copies = self.clamp(0..units_on_host).map(|index| {
            let block = self.shape.blocks.get(index);
            let cache = block.map_or(0, |block| self.cache.block_bytes(block));
            self.weights.units[index].largest_tensor.max(experts(index)) + cache
        });
        let moved = self.clamp(0..self.settings().n_cpu_moe).map(experts);
        copies.chain(moved).max().unwrap_or(0)
    }

    /// Returns the weights of these units, and what one token costs in them.
    pub fn work(&self, units: Range<usize>) -> Work {
        let units = self.clamp(units);
        self.before[units.end].0 - self.before[units.start].0
    }

    fn bound(&self, units: Range<usize>, after_host: bool) -> Memory {
        let units = self.clamp(units);
        let new = || Envelope::new(&self.replay, &self.shape, self.units(), after_host);
        let envelope = self.envelopes[usize::from(after_host)].get_or_init(new);
        self.memory(units.clone(), envelope.peak(units))
    }

    fn memory(&self, units: Range<usize>, peak: u64) -> Memory {
        let kv = self.before[units.end].1 - self.before[units.start].1;
        Memory {
            weights: self.work(units).weights,
            kv,
            compute: padded(peak),
        }
    }

    fn peak(&self, device: &Device) -> u64 {
        self.replay.peak(device, &mut Scratch::default())
    }

    fn units(&self) -> usize {
        self.weights.units.len()
    }

    fn clamp(&self, units: Range<usize>) -> Range<usize> {
        let end = units.end.min(self.units());
        units.start.min(end)..end
    }
}

/// Returns a replayed peak, and room for the small tensors that the graph leaves out.
fn padded(peak: u64) -> u64 {
    if peak == 0 {
        0
    } else {
        peak + peak / 50 + 8 * MIB
    }
}
