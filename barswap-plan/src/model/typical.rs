//! The shape of a typical dense model, for planning without a file.

use super::shape::{Attention, Block, Dense, Gating, Shape};
use super::shards::{Cut, Shards};
use super::weights::{Unit, Weights, Work};

pub const CONTEXT: u32 = 131_072;
/// The bits for each weight, which are about what Q4_K_M takes.
const BITS_PER_WEIGHT: f64 = 4.8;
const HEAD: u64 = 128;
const CACHE_HEADS: u64 = 8;
const VOCABULARY: u64 = 128_256;
const MAX_TYPICAL_HEADS: u64 = 256;

/// Returns a model of Llama 3's proportions at the width that comes closest to `bytes`, and a
/// sentence that says so.
pub fn typical(bytes: u64, blocks: usize) -> (Shape, Weights, String) {
    let wanted = bytes as f64 * 8.0 / BITS_PER_WEIGHT;
    let miss = |heads: &u64| (Sizes::with(*heads).total(blocks) as f64 - wanted).abs();
    let widths = (1..=MAX_TYPICAL_HEADS / CACHE_HEADS).map(|groups| groups * CACHE_HEADS);
    let heads = widths
        .min_by(|a, b| miss(a).total_cmp(&miss(b)))
        .unwrap_or(CACHE_HEADS);
    let sizes = Sizes::with(heads);

    let attention = Attention {
        heads,
        cache_heads: CACHE_HEADS,
        key: HEAD,
        value: HEAD,
        rope: true,
        ..Attention::default()
    };
    let dense = Dense {
        width: sizes.width,
        gating: Gating::Separate,
    };
    let block = Block {
        attention: Some(attention),
        dense: Some(dense),
        ..Block::default()
    };
    let shape = Shape {
        hidden: sizes.hidden,
        vocabulary: VOCABULARY,
        position_axes: 1,
        blocks: vec![block; blocks],
        ..Shape::default()
    };

    let cut = |parameters: u64, length| {
        let share = u128::from(bytes) * u128::from(parameters) / u128::from(sizes.total(blocks));
        Cut {
            bytes: u64::try_from(share).unwrap_or(bytes),
            length,
            step: 1,
        }
    };
    let unit = |mixer: u64, dense: u64, matrices: u64| {
        let shards = Shards {
            mixer: cut(mixer, CACHE_HEADS),
            dense: cut(dense, sizes.width),
            experts: Cut::default(),
        };
        let bytes = shards.mixer.bytes + shards.dense.bytes;
        let largest_tensor = shards.dense.bytes / matrices;
        let work = Work {
            weights: bytes,
            read_bytes: bytes,
            parameters: mixer + dense,
            cache_bytes: 0,
        };
        Unit {
            work,
            largest_tensor,
            shards,
        }
    };
    let mut units = vec![unit(sizes.attention, sizes.feed_forward, 3); blocks];
    units.push(unit(0, sizes.table, 1));
    let on_host = bytes - units.iter().map(|unit| unit.work.weights).sum::<u64>();

    let assumed = format!(
        "without a file the shape is a guess: dense, {BITS_PER_WEIGHT} bits a weight, {} wide, \
         {heads} heads with {CACHE_HEADS} KV heads of {HEAD}, and {VOCABULARY} tokens; a real \
         model's cache can be several times larger or smaller",
        sizes.hidden
    );
    let weights = Weights {
        experts: Vec::new(),
        stored: bytes,
        on_host,
        units,
    };
    (shape, weights, assumed)
}

/// Two widths, and the parameters of each part.
struct Sizes {
    hidden: u64,
    width: u64,
    attention: u64,
    feed_forward: u64,
    table: u64,
}

impl Sizes {
    fn with(heads: u64) -> Self {
        let hidden = heads * HEAD;
        let width = hidden * 7 / 2;
        let attention = 2 * hidden * (hidden + CACHE_HEADS * HEAD);
        Self {
            hidden,
            width,
            attention,
            feed_forward: 3 * hidden * width,
            table: hidden * VOCABULARY,
        }
    }

    fn total(&self, blocks: usize) -> u64 {
        blocks as u64 * (self.attention + self.feed_forward) + 2 * self.table
    }
}
