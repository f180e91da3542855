//! The batch and the caches that llama.cpp sets up for a model.

use super::architecture::Wiring;
use super::shape::{Attention, Block, Shape};
use super::{MAX_CONTEXT, MAX_SEQUENCES, ModelError};
use crate::gguf::Encoding;
use crate::settings::{CacheType, Settings};

/// The default of `-b`, which caps `-ub`.
const BATCH: u32 = 2048;
const CELL_PADDING: u64 = 256;
/// Quantised heads of a multiple of this size are rotated first, to spread their outliers.
const ROTATION: u64 = 64;
pub const FLOAT: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Cache {
    pub settings: Settings,
    pub sequences: u64,
    /// The tokens of the largest batch.
    pub tokens: u64,
    cells: u64,
    window_cells: u64,
    /// The width of V's rows if flash attention is off. V is then stored transposed, and padded in
    /// every block to the width of the widest.
    pub transposed_values: Option<u64>,
    /// The bytes that this padding gives to a block with no mixer, which llama.cpp does not leave
    /// out.
    idle_bytes: u64,
}

impl Cache {
    pub fn new(shape: &Shape, settings: &Settings) -> Result<Self, ModelError> {
        check(shape, settings)?;
        let sequences = u64::from(settings.sequences);
        let ubatch = u64::from(settings.ubatch.min(BATCH).min(settings.context));
        let context = u64::from(settings.context).next_multiple_of(CELL_PADDING);
        let cells = (context / sequences).next_multiple_of(CELL_PADDING);
        let widest = shape
            .attentions()
            .map(|attention| attention.cache_heads * attention.value)
            .max()
            .unwrap_or(0);
        let pads_idle = !settings.flash_attention && shape.architecture.wiring != Wiring::Single;
        let idle_width = if pads_idle { widest } else { 0 };
        Ok(Self {
            settings: *settings,
            idle_bytes: Encoding::from(settings.value_type).bytes(idle_width) * cells * sequences,
            sequences,
            tokens: ubatch.next_multiple_of(sequences),
            cells,
            window_cells: cells
                .min(shape.window + ubatch)
                .next_multiple_of(CELL_PADDING),
            transposed_values: (!settings.flash_attention).then_some(widest),
        })
    }

    /// Returns how many tokens a block's cache holds for one sequence.
    pub fn cells(&self, windowed: bool) -> u64 {
        if windowed {
            self.window_cells
        } else {
            self.cells
        }
    }

    pub fn key_bytes(&self, attention: &Attention) -> u64 {
        let width = attention.cache_heads * attention.key;
        self.bytes_of(attention, self.settings.key_type, width)
    }

    pub fn value_bytes(&self, attention: &Attention) -> u64 {
        if !attention.caches_values() {
            return 0;
        }
        let own = attention.cache_heads * attention.value;
        let width = self.transposed_values.unwrap_or(own);
        self.bytes_of(attention, self.settings.value_type, width)
    }

    /// Returns the bytes of `width` numbers for each cell of each sequence.
    pub fn bytes_of(&self, attention: &Attention, kind: CacheType, width: u64) -> u64 {
        Encoding::from(kind).bytes(width) * self.cells(attention.windowed) * self.sequences
    }

    /// Returns the bytes that a block keeps for all sequences.
    pub fn block_bytes(&self, block: &Block) -> u64 {
        if block.attention.is_none() && block.recurrence.is_none() {
            return self.idle_bytes;
        }
        let own = block
            .attention
            .filter(|attention| attention.borrows_from.is_none());
        own.map_or(0, |own| self.kv_bytes(&own)) + state_bytes(block) * self.sequences
    }

    fn kv_bytes(&self, attention: &Attention) -> u64 {
        self.key_bytes(attention) + self.value_bytes(attention)
    }

    /// Returns the bytes that a block reads for one token of a sequence whose cache is full.
    pub fn read(&self, block: &Block) -> u64 {
        let unpadded = Self {
            transposed_values: None,
            sequences: 1,
            ..*self
        };
        block.attention.map_or(0, |own| unpadded.kv_bytes(&own)) + state_bytes(block)
    }

    /// Returns the side of the matrix that rotates the keys, if they are rotated.
    pub fn key_rotation(&self, attention: &Attention) -> Option<u64> {
        rotates(self.settings.key_type, attention.key).then(|| 1 << attention.key.trailing_zeros())
    }

    pub fn value_rotation(&self, attention: &Attention) -> Option<u64> {
        rotates(self.settings.value_type, attention.value).then_some(ROTATION)
    }
}

fn rotates(kind: CacheType, head: u64) -> bool {
    kind.is_quantised() && head.is_multiple_of(ROTATION)
}

fn state_bytes(block: &Block) -> u64 {
    block
        .recurrence
        .map_or(0, |state| FLOAT * (state.history() + state.memory()))
}

fn check(shape: &Shape, settings: &Settings) -> Result<(), ModelError> {
    ModelError::check_range("the context", settings.context, 1, MAX_CONTEXT)?;
    ModelError::check_range("the batch (-ub)", settings.ubatch, 1, MAX_CONTEXT)?;
    let most = MAX_SEQUENCES.min(settings.context);
    ModelError::check_range("the number of sequences", settings.sequences, 1, most)?;
    if settings.value_type.is_quantised() && !settings.flash_attention {
        return Err(ModelError::QuantisedValues(settings.value_type));
    }
    for attention in shape.attentions() {
        let keys = ('K', settings.key_type, attention.key);
        let values = ('V', settings.value_type, attention.value);
        for (cache, kind, head) in [keys, values] {
            let block = Encoding::from(kind).block_elements;
            if !head.is_multiple_of(block) {
                return Err(ModelError::IndivisibleHead {
                    cache,
                    kind,
                    block,
                    head,
                });
            }
        }
    }
    Ok(())
}
