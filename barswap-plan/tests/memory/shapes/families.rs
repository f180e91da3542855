//! Makes up the blocks of the architectures that are not plain transformers.

use super::{Maker, SANDWICH_NORMS};

const BLOCK_EMBEDDING: u64 = 256;

/// The dimensions of a recurrent block.
#[derive(Clone, Copy)]
struct State {
    inner: u64,
    size: u64,
    heads: u64,
    groups: u64,
}

impl Maker<'_> {
    fn set_each(&mut self, key: &str, numbers: &[u64]) {
        self.file.numbers(&self.key(key), numbers);
    }

    pub(super) fn deci(&mut self) {
        let [mut heads, mut cache_heads, mut widths] = [(); 3].map(|()| Vec::new());
        self.each_block(|maker, index| {
            let hidden = maker.hidden;
            let is_whole = index == 0 || index + 1 == maker.blocks;
            let fewer = if maker.dice.one_in(3) {
                1
            } else {
                maker.cache_heads
            };
            let (own_heads, own_cache_heads) = match maker.dice.between(0, 5) {
                0 if !is_whole => (0, 0),
                1 if !is_whole => (maker.heads, 0),
                _ => (maker.heads, fewer),
            };
            if own_heads > 0 {
                maker.norms(&["attn_norm"], hidden);
            }
            if own_cache_heads > 0 {
                maker.attention(own_cache_heads, maker.head);
            } else if own_heads > 0 {
                maker.matrix("attn_output", &[hidden, hidden]);
            }
            let is_empty = own_heads == 0 && maker.dice.one_in(2);
            let width = if is_empty {
                0
            } else {
                maker.width * maker.dice.between(1, 4) / 4
            };
            if width > 0 {
                maker.norms(&["ffn_norm"], hidden);
                maker.network("", hidden, width, None);
            }
            heads.push(own_heads);
            cache_heads.push(own_cache_heads);
            widths.push(width);
        });
        self.set_each("attention.head_count", &heads);
        self.set_each("attention.head_count_kv", &cache_heads);
        self.set_each("feed_forward_length", &widths);
    }

    pub(super) fn deepseek(&mut self) {
        let Self { hidden, heads, .. } = *self;
        let (rank, rotated, query_rank) = (512, 64, self.dice.pick(&[768, 1536]));
        let (key, value) = self.dice.pick(&[(192, 128), (256, 256)]);
        let absorbed = !self.dice.one_in(4);
        // llama.cpp knows the Lite models by their depth.
        let is_lite =
            [26, 27].contains(&self.blocks) || (self.blocks, self.vocabulary) == (48, 128_256);
        self.set("attention.q_lora_rank", query_rank);
        self.set("attention.kv_lora_rank", rank);
        self.set("rope.dimension_count", rotated);
        self.set("attention.head_count_kv", if absorbed { 1 } else { heads });
        self.set(
            "attention.key_length",
            if absorbed { rank + rotated } else { key },
        );
        self.set(
            "attention.value_length",
            if absorbed { rank } else { value },
        );
        if absorbed {
            self.set("attention.key_length_mla", key);
            self.set("attention.value_length_mla", value);
        }
        self.each_block(|maker, index| {
            maker.norms(&["attn_norm", "ffn_norm"], hidden);
            if is_lite {
                maker.matrix("attn_q", &[hidden, heads * key]);
            } else {
                maker.norms(&["attn_q_a_norm"], query_rank);
                maker.matrix("attn_q_a", &[hidden, query_rank]);
                maker.matrix("attn_q_b", &[query_rank, heads * key]);
            }
            maker.norms(&["attn_kv_a_norm"], rank);
            maker.matrix("attn_kv_a_mqa", &[hidden, rank + rotated]);
            if absorbed {
                maker.matrix("attn_k_b", &[key - rotated, rank, heads]);
                maker.matrix("attn_v_b", &[rank, value, heads]);
            } else {
                maker.matrix("attn_kv_b", &[rank, heads * (key - rotated + value)]);
            }
            maker.matrix("attn_output", &[heads * value, hidden]);
            maker.feed_forward(index);
        });
    }

    fn block_embedding_tables(&mut self) {
        let width = BLOCK_EMBEDDING * self.blocks;
        self.matrix("per_layer_token_embd", &[width, self.vocabulary]);
        self.matrix("per_layer_model_proj", &[self.hidden, width]);
        self.norms(&["per_layer_proj_norm"], BLOCK_EMBEDDING);
    }

    fn block_embedding_gate(&mut self) {
        self.matrix("inp_gate", &[self.hidden, BLOCK_EMBEDDING]);
        self.matrix("proj", &[BLOCK_EMBEDDING, self.hidden]);
        self.norms(&["post_norm"], self.hidden);
    }

    pub(super) fn gemma3n(&mut self) {
        let hidden = self.hidden;
        self.block_embedding_tables();
        self.matrix("altup_proj", &[hidden, hidden, 3]);
        self.matrix("altup_unembd_proj", &[hidden, hidden, 3]);
        self.each_block(|maker, index| {
            maker.transformer_block(index);
            maker.block_embedding_gate();
            maker.norms(
                &[
                    "altup_correct_scale",
                    "altup_router_norm",
                    "laurel_post_norm",
                ],
                hidden,
            );
            maker.matrix("altup_correct_coef", &[4, 4]);
            maker.matrix("altup_predict_coef", &[4, 16]);
            maker.matrix("altup_router", &[hidden, 4]);
            maker.matrix("laurel_l", &[hidden, 64]);
            maker.matrix("laurel_r", &[64, hidden]);
        });
    }

    pub(super) fn gemma4(&mut self) {
        let Self { hidden, head, .. } = *self;
        // The small models share caches and have extra embeddings. The large ones have fewer
        // heads in their global blocks, whose keys are their values too.
        let is_small = self.experts == 0 && self.dice.one_in(2);
        let period = self.dice.between(5, 6);
        self.blocks = self.blocks.min(42).next_multiple_of(period);
        let shared = (self.blocks / period - 1).min(self.dice.between(1, 4)) * period;
        let windowed: Vec<_> = (1..=self.blocks).map(|count| count % period != 0).collect();
        let heads_of = |in_window| {
            if in_window || is_small {
                self.cache_heads
            } else {
                self.cache_heads.div_ceil(4)
            }
        };
        let cache_heads = [false, true].map(heads_of);
        let each: Vec<_> = windowed
            .iter()
            .map(|&flag| cache_heads[usize::from(flag)])
            .collect();
        self.set_each("attention.head_count_kv", &each);
        self.file
            .flags(&self.key("attention.sliding_window_pattern"), &windowed);
        self.set("block_count", self.blocks);
        self.set(
            "attention.shared_kv_layers",
            if is_small { shared } else { 0 },
        );
        self.set(
            "embedding_length_per_layer_input",
            if is_small { BLOCK_EMBEDDING } else { 0 },
        );
        for key in [
            "attention.key_length",
            "attention.value_length",
            "rope.dimension_count",
        ] {
            self.set(key, 2 * head);
            self.set(&format!("{key}_swa"), head);
        }
        self.norms(&["rope_freqs"], head);
        if is_small {
            self.block_embedding_tables();
        }
        self.each_block(|maker, index| {
            let in_window = (index + 1) % period != 0;
            maker.norms(&SANDWICH_NORMS, hidden);
            maker.norms(&["layer_output_scale"], 1);
            maker.attention(
                cache_heads[usize::from(in_window)],
                if in_window { head } else { 2 * head },
            );
            if is_small {
                maker.block_embedding_gate();
            } else if !in_window {
                maker.file.remove(&format!("blk.{index}.attn_v.weight"));
            }
            maker.feed_forward(index);
            if maker.experts > 0 {
                maker.network("", hidden, maker.width, None);
                maker.norms(
                    &["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"],
                    hidden,
                );
                maker.plain("ffn_gate_inp.scale", &[hidden]);
            }
        });
    }

    fn describe_state(&mut self, state: State) -> u64 {
        self.set("ssm.conv_kernel", 4);
        self.set("ssm.inner_size", state.inner);
        self.set("ssm.state_size", state.size);
        self.set("ssm.time_step_rank", state.heads);
        self.set("ssm.group_count", state.groups);
        state.inner + 2 * state.groups * state.size
    }

    pub(super) fn delta_hybrid(&mut self) {
        let hidden = self.hidden;
        let (size, groups) = (128, self.dice.pick(&[8, 16]));
        let heads = groups * self.dice.between(1, 4);
        let inner = heads * size;
        let channels = self.describe_state(State {
            inner,
            size,
            heads,
            groups,
        });
        let is_next = self.is(&["qwen3next"]);
        self.set("full_attention_interval", 4);
        if !is_next {
            self.set_each("rope.dimension_sections", &[11, 11, 10, 0]);
        }
        self.each_block(|maker, index| {
            maker.norms(&["attn_norm", "post_attention_norm"], hidden);
            maker.feed_forward(index);
            if index % 4 == 3 || index >= maker.blocks - maker.drafts {
                return maker.attention(maker.cache_heads, maker.head);
            }
            if is_next && maker.variant {
                maker.matrix("ssm_in", &[hidden, channels + inner]);
            } else {
                maker.matrix("attn_qkv", &[hidden, channels]);
                maker.matrix("attn_gate", &[hidden, inner]);
            }
            if is_next {
                maker.matrix("ssm_ba", &[hidden, 2 * heads]);
            } else {
                maker.matrix("ssm_alpha", &[hidden, heads]);
                maker.matrix("ssm_beta", &[hidden, heads]);
            }
            maker.plain("ssm_conv1d.weight", &[4, channels]);
            maker.plain("ssm_dt.bias", &[heads]);
            maker.plain("ssm_a", &[heads]);
            maker.norms(&["ssm_norm"], size);
            maker.matrix("ssm_out", &[inner, hidden]);
        });
    }

    pub(super) fn mamba_hybrid(&mut self) {
        let hidden = self.hidden;
        let (inner, groups) = (2 * hidden, self.dice.pick(&[1, 2]));
        let heads = inner / 32;
        let channels = self.describe_state(State {
            inner,
            size: 128,
            heads,
            groups,
        });
        let is_granite = self.is(&["granitehybrid"]);
        self.file
            .flag(&self.key("rope.scaling.finetuned"), self.variant);
        let [mut cache_heads, mut widths] = [(); 2].map(|()| Vec::new());
        self.each_block(|maker, index| {
            let attends = index % 9 == 5;
            let recurs = !attends && (is_granite || index == 0 || maker.dice.one_in(2));
            let feeds = is_granite || !(attends || recurs);
            maker.norms(
                if is_granite {
                    &["attn_norm", "ffn_norm"]
                } else {
                    &["attn_norm"]
                },
                hidden,
            );
            if attends {
                maker.attention(maker.cache_heads, maker.head);
            }
            if recurs {
                maker.matrix("ssm_in", &[hidden, inner + channels + heads]);
                maker.plain("ssm_conv1d.weight", &[4, channels]);
                maker.plain("ssm_conv1d.bias", &[channels]);
                maker.plain("ssm_dt.bias", &[heads]);
                maker.plain("ssm_a", &[1, heads]);
                maker.plain("ssm_d", &[1, heads]);
                maker.plain("ssm_norm.weight", &[inner / groups, groups]);
                maker.matrix("ssm_out", &[inner, hidden]);
            }
            if feeds {
                maker.feed_forward(index);
            }
            cache_heads.push(if attends { maker.cache_heads } else { 0 });
            widths.push(if feeds { maker.width } else { 0 });
        });
        self.set_each("attention.head_count_kv", &cache_heads);
        self.set_each("feed_forward_length", &widths);
    }
}
