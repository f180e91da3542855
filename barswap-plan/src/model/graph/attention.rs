//! Attention's part of the graph.

use super::builder::{Builder, CacheInputs};
use super::{Affinity, Kind, Tensor};
use crate::model::architecture::Gate;
use crate::model::cache::FLOAT;
use crate::model::shape::{Attention, Latent, Projection};
use crate::settings::CacheType;

const INDEX: u64 = 8;

impl Builder<'_> {
    pub fn attention(&mut self, attention: &Attention, input: Tensor) -> Tensor {
        let Attention {
            heads,
            cache_heads,
            key,
            value,
            ..
        } = *attention;
        let widths = [heads * key, cache_heads * key, cache_heads * value];
        let gate = self.shape.architecture.gate;
        let mut gate_source = None;
        let made = match attention.projection {
            Projection::Latent(latent) => {
                let made = self.latent(attention, &latent, input);
                let attended = self.attend(attention, made);
                return self.project(attended, self.shape.hidden);
            }
            Projection::Fused => [self.project(input, widths.iter().sum()); 3],
            Projection::KeysOnly => {
                let keys = self.project(input, widths[1]);
                [self.project(input, widths[0]), keys, keys]
            }
            Projection::Separate => {
                let queries = self.project(input, widths[0] * if gate.is_some() { 2 } else { 1 });
                gate_source = gate.map(|_| queries);
                [
                    queries,
                    self.project(input, widths[1]),
                    self.project(input, widths[2]),
                ]
            }
        };
        let [queries, keys, mut values] =
            [0, 1, 2].map(|index| self.slice(made[index], widths[index]));
        let [queries, keys] = [queries, keys].map(|mut heads| {
            if attention.head_norms {
                heads = self.norm(heads);
            }
            if attention.rope {
                self.graph.update(&[heads, self.positions])
            } else {
                heads
            }
        });
        if self.shape.architecture.normalises_values {
            values = self.graph.update(&[values]);
        }
        let mut attended = self.attend(attention, [queries, keys, values]);
        if let Some(source) = gate_source {
            let mut opening = self.derive(widths[0], &[source]);
            if gate == Some(Gate::Late) {
                opening = self.graph.view(opening);
            }
            attended = self.graph.update(&[attended, opening]);
        }
        self.project(attended, self.shape.hidden)
    }

    /// Returns the queries, keys and values of latent attention.
    fn latent(&mut self, attention: &Attention, latent: &Latent, input: Tensor) -> [Tensor; 3] {
        let Latent {
            rank,
            rotated,
            head_key,
            head_value,
            ..
        } = *latent;
        let heads = attention.heads;
        let mut narrow = input;
        if latent.query_rank > 0 {
            narrow = self.project(input, latent.query_rank);
            narrow = self.norm(narrow);
        }
        let queries = self.project(narrow, heads * head_key);
        let query_places = self.derive(heads * rotated, &[queries, self.positions]);
        let packed = self.project(input, rank + rotated);
        let key_places = self.derive(rotated, &[packed, self.positions]);
        let compressed = self.slice(packed, rank);
        let compressed = self.norm(compressed);
        if latent.absorbed {
            let queries = self.project(queries, heads * rank);
            let queries = self.derive(heads * (rank + rotated), &[queries, query_places]);
            let keys = self.derive(rank + rotated, &[compressed, key_places]);
            return [queries, keys, compressed];
        }
        let expanded = self.project(compressed, heads * (head_key - rotated + head_value));
        let repeated = self.derive(heads * rotated, &[key_places]);
        [
            self.derive(heads * head_key, &[queries, query_places]),
            self.derive(heads * head_key, &[expanded, repeated]),
            self.derive(heads * head_value, &[expanded]),
        ]
    }

    /// Stores the batch's keys and values, and weighs the whole cache.
    fn attend(&mut self, attention: &Attention, [queries, keys, values]: [Tensor; 3]) -> Tensor {
        let inputs = self.inputs_for(attention);
        let queries = self.rotate(queries, inputs.key_rotation);
        self.graph.schedule(queries);
        if attention.borrows_from.is_none() {
            self.store_batch(attention, &inputs, keys, values);
        }
        let [keys, mut values] = self.cached(attention);
        let heads = attention.heads;
        let width = self.floats(heads * attention.value);
        let mut result = if self.cache.settings.flash_attention {
            self.graph
                .fresh(width, &[queries, keys, values, inputs.mask])
        } else {
            let cells = self.cache.cells(attention.windowed);
            let scores = self.derive(heads * cells, &[keys, queries]);
            let scores = self.graph.update(&[scores, inputs.mask]);
            if !attention.caches_values() {
                // The values are part of the keys, and so must be transposed first.
                let kind = self.cache.settings.key_type;
                let bytes = self.cache.bytes_of(attention, kind, attention.value);
                values = self.graph.fresh(bytes, &[values]);
            }
            self.graph.fresh(width, &[values, scores])
        };
        if let Some(latent) = attention.absorbed() {
            result = self.project(result, heads * latent.head_value);
        }
        if attention.absorbed().is_some() || !self.cache.settings.flash_attention {
            result = self.graph.like(&[result]);
        }
        if self.cache.settings.flash_attention {
            result = self.graph.view(result);
        }
        self.graph.schedule(result);
        self.rotate(result, inputs.value_rotation)
    }

    fn store_batch(
        &mut self,
        attention: &Attention,
        inputs: &CacheInputs,
        keys: Tensor,
        mut values: Tensor,
    ) {
        // Fused values lie between the other two, and must be gathered to be used as one run.
        let mut scattered = attention.projection == Projection::Fused;
        if scattered && inputs.value_rotation.is_some() {
            values = self.graph.like(&[values]);
            scattered = false;
        }
        let keys = self.rotate(keys, inputs.key_rotation);
        values = self.rotate(values, inputs.value_rotation);
        let order = if self.shape.attentions().any(|other| other.windowed) {
            [keys, values]
        } else {
            [values, keys]
        };
        for tensor in order {
            self.graph.schedule(tensor);
        }
        self.store(&[keys, inputs.key_cells]);
        if !attention.caches_values() {
            return;
        }
        if let Some(widest) = self.cache.transposed_values {
            if scattered {
                values = self.graph.like(&[values]);
            }
            if attention.cache_heads * attention.value < widest {
                values = self.derive(widest, &[values]);
            }
        }
        self.store(&[values, inputs.value_cells]);
    }

    /// Returns the keys and values of the whole cache.
    fn cached(&mut self, attention: &Attention) -> [Tensor; 2] {
        let settings = self.cache.settings;
        let key_bytes = self.cache.key_bytes(attention);
        let value_bytes = self.cache.value_bytes(attention);
        let keys = (settings.key_type, key_bytes, attention.key);
        let values = if attention.caches_values() {
            (settings.value_type, value_bytes, attention.value)
        } else {
            (settings.key_type, key_bytes, attention.value)
        };
        let holder = attention.borrows_from.unwrap_or(self.unit);
        [keys, values].map(|(kind, bytes, head)| {
            let stored = self
                .graph
                .add(Kind::Cache(holder), Affinity::Free, bytes, &[]);
            if kind != CacheType::F32 || !settings.flash_attention {
                return stored;
            }
            let halved =
                self.cache
                    .bytes_of(attention, CacheType::F16, attention.cache_heads * head);
            self.graph.fresh(halved, &[stored])
        })
    }

    fn rotate(&mut self, heads: Tensor, rotation: Option<Tensor>) -> Tensor {
        let Some(rotation) = rotation else {
            return heads;
        };
        let rotated = self
            .graph
            .fresh(self.graph.node(heads).bytes, &[rotation, heads]);
        self.graph.view(rotated)
    }

    fn inputs_for(&mut self, attention: &Attention) -> CacheInputs {
        let kind = usize::from(attention.windowed);
        if let Some(inputs) = self.cache_inputs[kind] {
            return inputs;
        }
        let cache = self.cache;
        let mask_bytes = self.floats(cache.cells(attention.windowed));
        let mut mask = self.graph.input(mask_bytes);
        if cache.settings.flash_attention {
            mask = self.graph.fresh(mask_bytes / 2, &[mask]);
        }
        let [key_rotation, value_rotation] = [
            cache.key_rotation(attention),
            cache.value_rotation(attention),
        ]
        .map(|side| match side {
            Some(side) if attention.caches_values() => Some(self.graph.input(FLOAT * side * side)),
            _ => None,
        });
        let inputs = CacheInputs {
            key_cells: self.graph.input(INDEX * cache.tokens),
            value_cells: self
                .graph
                .input(INDEX * cache.tokens * cache.transposed_values.unwrap_or(1)),
            mask,
            key_rotation,
            value_rotation,
        };
        *self.cache_inputs[kind].insert(inputs)
    }
}
