//! One way to run a model, and how barswap's figures for it compare with llama.cpp's.

use std::ops::Range;

use barswap_plan::model::{Memory, Model};
use barswap_plan::settings::{CacheType, Settings};
use barswap_protocol::size::MIB;
use barswap_protocol::text::joined;
use strum::VariantArray;

use crate::dice::Dice;

/// Weights, cache and compute buffer in whole MiB, rounded down.
pub type Figures = [u64; 3];

pub struct Trial {
    pub settings: Settings,
    pub units_on_host: usize,
    pub dies: Vec<Range<usize>>,
}

impl Trial {
    pub fn random(model: &Model, seed: u64) -> Self {
        let dice = &mut Dice::new(model.architecture.as_str(), !seed);
        let power = 1 << dice.between(8, 18);
        let context = if dice.one_in(3) {
            dice.between(256, power)
        } else {
            power
        };
        let mut settings = Settings::new(u32::try_from(context).expect("at most 256k"));
        settings.ubatch = dice.pick(&[32, 64, 128, 256, 300, 512, 512, 512, 1024, 2048]);
        settings.sequences = dice.pick(&[1, 1, 1, 1, 2, 3, 4, 5, 8]);
        settings.flash_attention = dice.one_in(2);
        if dice.one_in(2) {
            settings.key_type = dice.pick(CacheType::VARIANTS);
            settings.value_type = dice.pick(CacheType::VARIANTS);
        }
        if !settings.flash_attention && settings.value_type.is_quantised() {
            settings.value_type = CacheType::F16;
        }

        let units = model.blocks() + 1;
        let units_on_host = if dice.one_in(4) { dice.below(units) } else { 0 };
        let count = dice.pick(&[1, 1, 2, 2, 2, 3, 4, 6, 8]);
        let mut edges = vec![units_on_host, units];
        edges.extend((1..count).map(|_| units_on_host + dice.below(units - units_on_host)));
        if count > 1 && dice.one_in(5) {
            edges[2] = units - 1;
        }
        edges.sort_unstable();
        edges.dedup();
        let dies = edges.windows(2).map(|pair| pair[0]..pair[1]).collect();
        Self {
            settings,
            units_on_host,
            dies,
        }
    }

    pub fn flags(&self) -> String {
        let Settings {
            context,
            ubatch,
            sequences,
            key_type,
            value_type,
            n_cpu_moe,
            ..
        } = self.settings;
        let experts = match n_cpu_moe {
            0 => String::new(),
            count => format!(" -ncmoe {count}"),
        };
        format!(
            "-ngl {} -ts {} -c {context} -ub {ubatch} -np {sequences} -fa {} \
             -ctk {key_type} -ctv {value_type}{experts}",
            self.dies.iter().map(Range::len).sum::<usize>(),
            joined(self.dies.iter().map(Range::len), ","),
            if self.settings.flash_attention {
                "on"
            } else {
                "off"
            },
        )
    }

    /// Returns barswap's figures for each die, then for the host.
    pub fn predict(&self, model: &Model) -> Vec<Memory> {
        let footprint = model
            .footprint(&self.settings)
            .expect("the settings are valid");
        let dies = self
            .dies
            .iter()
            .map(|units| footprint.die(units.clone(), self.units_on_host));
        dies.chain([footprint.host(self.units_on_host)]).collect()
    }

    /// Returns the figures that a search for a split sees, in the same order.
    pub fn bound(&self, model: &Model) -> Vec<Memory> {
        let footprint = model
            .footprint(&self.settings)
            .expect("the settings are valid");
        let dies = self.dies.iter().cloned().map(|units| {
            if units.start == self.units_on_host {
                footprint.layers_after_host(units)
            } else {
                footprint.layers(units)
            }
        });
        dies.chain([footprint.host(self.units_on_host)]).collect()
    }

    /// Returns a sentence for each figure that breaks the promise in docs/development/estimates.md.
    pub fn misses(&self, predicted: &[Memory], real: &[Figures]) -> Vec<String> {
        assert_eq!(
            predicted.len(),
            real.len(),
            "llama.cpp used other devices: {}",
            self.flags()
        );
        let mut misses = Vec::new();
        for (index, (ours, &[weights, kv, compute])) in predicted.iter().zip(real).enumerate() {
            let device = self
                .dies
                .get(index)
                .map_or("host".into(), |units| format!("{units:?}"));
            let near = |real: u64| real.saturating_sub(1) * MIB..=(real + 2) * MIB;
            let above = compute * MIB + compute.min(1) * MIB..=compute * MIB * 11 / 10 + 64 * MIB;
            for (what, bytes, real, allowed) in [
                ("weights", ours.weights, weights, near(weights)),
                ("cache", ours.kv, kv, near(kv)),
                ("compute", ours.compute, compute, above),
            ] {
                if !allowed.contains(&bytes) {
                    misses.push(format!("{device} {what}: {} MiB, not {real}", bytes / MIB));
                }
            }
        }
        misses
    }
}

/// Returns whether each bound has its die's weights and cache, and at least its compute buffer.
pub fn covers(bounds: &[Memory], dies: &[Memory]) -> bool {
    let same = |a: &Memory, b: &Memory| (a.weights, a.kv) == (b.weights, b.kv);
    bounds
        .iter()
        .zip(dies)
        .all(|(bound, die)| same(bound, die) && bound.compute >= die.compute)
}
