//! Makes up headers that llama.cpp accepts, with dimensions around those of real models.

mod families;

use crate::dice::Dice;
use crate::writer::{F16, F32, Gguf, MATRIX_TYPES, Q4_K, Q8_0, Type};

const SANDWICH_NORMS: [&str; 4] = [
    "attn_norm",
    "post_attention_norm",
    "ffn_norm",
    "post_ffw_norm",
];

/// Returns a model of this architecture, which is the same for the same seed.
pub fn random(architecture: &str, seed: u64) -> Gguf {
    let mut maker = Maker::new(architecture, seed);
    maker.roll();
    maker.finish()
}

/// Returns Llama 3's shape at one of its widths: 32 blocks and heads for 8B, 80 and 64 for 70B.
pub fn llama(blocks: u64, heads: u64) -> Gguf {
    let maker = Maker::new("llama", 0);
    Maker {
        blocks,
        heads,
        hidden: heads * 128,
        width: heads * 448,
        ..maker
    }
    .finish()
}

/// Returns Qwen3 30B-A3B's shape.
pub fn mixture() -> Gguf {
    let mut file = Maker {
        blocks: 48,
        heads: 32,
        cache_heads: 4,
        hidden: 2048,
        width: 6144,
        vocabulary: 151_936,
        experts: 128,
        expert_width: 768,
        shared_width: 768,
        ..Maker::new("qwen3moe", 0)
    }
    .finish();
    file.number("qwen3moe.expert_used_count", 8);
    file
}

struct Maker<'a> {
    name: &'a str,
    dice: Dice,
    file: Gguf,
    /// What tensors' names start with.
    prefix: String,
    types: [Type; 2],
    blocks: u64,
    /// How many of the last blocks are for multi-token prediction.
    drafts: u64,
    hidden: u64,
    heads: u64,
    cache_heads: u64,
    head: u64,
    width: u64,
    vocabulary: u64,
    tied: bool,
    experts: u64,
    expert_width: u64,
    shared_width: u64,
    /// Whether it has the less usual of an architecture's two layouts.
    variant: bool,
}

impl<'a> Maker<'a> {
    fn new(name: &'a str, seed: u64) -> Self {
        Self {
            name,
            dice: Dice::new(name, seed),
            file: Gguf::default(),
            prefix: String::new(),
            types: [Q4_K; 2],
            blocks: 0,
            drafts: 0,
            hidden: 0,
            heads: 0,
            cache_heads: 8,
            head: 128,
            width: 0,
            vocabulary: 128_256,
            tied: false,
            experts: 0,
            expert_width: 0,
            shared_width: 0,
            variant: false,
        }
    }

    fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name)
    }

    fn roll(&mut self) {
        let square = self.is(&["qwen2", "qwen2moe", "phi3", "command-r", "cohere2"]);
        let needs_output = self.is(&["qwen2moe", "gpt-oss"]);
        let never_output = self.is(&["gemma", "gemma2", "command-r", "cohere2"]);
        let drafts = self.is(&["glm4", "glm4moe", "qwen35", "qwen35moe"]);
        let moe = self.name.contains("moe") || self.is(&["gpt-oss", "qwen3next", "deepseek2"]);
        let maybe_moe = self.is(&["llama", "mistral3", "gemma4", "granitehybrid"]);
        let dice = &mut self.dice;
        self.types = [(); 2].map(|()| dice.pick(&MATRIX_TYPES));
        self.blocks = if dice.one_in(4) {
            dice.between(6, 16)
        } else {
            dice.between(17, 80)
        };
        self.drafts = u64::from(drafts && dice.one_in(2));
        self.cache_heads = dice.pick(&[1, 2, 4, 4, 8, 8, 8, 16]);
        self.heads = (self.cache_heads * dice.pick(&[1, 2, 3, 4, 4, 5, 7, 8, 16])).clamp(4, 128);
        self.heads = self.heads.next_multiple_of(self.cache_heads);
        self.head = dice.pick(&[64, 64, 96, 128, 128, 128, 128, 256]);
        let square = square || dice.one_in(2);
        self.hidden = if square {
            self.heads * self.head
        } else {
            128 * dice.between(6, 64)
        };
        if self.name.starts_with("nemotron") || self.name == "granitehybrid" {
            // Twice the width must be whole states.
            self.hidden = self.hidden.next_multiple_of(64);
        }
        self.width = (self.hidden * dice.between(4, 16) / 2).next_multiple_of(256);
        self.vocabulary = dice.pick(&[32_000, 49_152, 100_352, 128_256, 151_936, 201_088, 262_144]);
        self.tied = never_output || (!needs_output && dice.one_in(3));
        self.variant = dice.one_in(3);
        if moe || (maybe_moe && dice.one_in(2)) {
            self.experts = dice.pick(&[8, 16, 32, 64, 128, 256]);
            self.expert_width = 128 * dice.between(3, 24);
            self.shared_width = self.expert_width * dice.pick(&[1, 1, 2, 4]);
        }
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    fn set(&mut self, key: &str, number: u64) {
        self.file.number(&self.key(key), number);
    }

    fn plain(&mut self, name: &str, dimensions: &[u64]) {
        self.file
            .tensor(&format!("{}{name}", self.prefix), dimensions, F32);
    }

    fn norms(&mut self, stems: &[&str], width: u64) {
        for stem in stems {
            self.plain(&format!("{stem}.weight"), &[width]);
        }
    }

    fn matrix(&mut self, stem: &str, dimensions: &[u64]) {
        let wanted = self.types[usize::from(self.dice.one_in(4))];
        let kind = [wanted, Q8_0]
            .into_iter()
            .find(|kind| dimensions[0].is_multiple_of(kind.1));
        self.file.tensor(
            &format!("{}{stem}.weight", self.prefix),
            dimensions,
            kind.unwrap_or(F16),
        );
    }

    fn finish(mut self) -> Gguf {
        self.file.text("general.architecture", self.name);
        self.file.text("tokenizer.ggml.model", "no_vocab");
        for key in [
            "attention.layer_norm_rms_epsilon",
            "attention.layer_norm_epsilon",
            "logit_scale",
        ] {
            self.file.float(&self.key(key), 1e-5);
        }
        if self.name.starts_with("granite") {
            self.file.float(&self.key("residual_scale"), 0.22);
        }
        if self.is(&["gemma3n"]) {
            self.blocks = self.dice.pick(&[30, 35]);
        }
        if self.experts > 0 {
            self.describe_experts();
        }
        for (key, number) in [
            ("block_count", self.blocks),
            ("context_length", 262_144),
            ("vocab_size", self.vocabulary),
            ("embedding_length", self.hidden),
            ("feed_forward_length", self.width),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.cache_heads),
            ("attention.key_length", self.head),
            ("attention.value_length", self.head),
            ("rope.dimension_count", self.head),
        ] {
            self.set(key, number);
        }
        if self.drafts > 0 {
            self.set("nextn_predict_layers", self.drafts);
        }
        if self.is(&[
            "gemma2", "gemma3", "gemma3n", "gemma4", "gpt-oss", "cohere2", "phi3",
        ]) {
            let window = self.dice.pick(&[128, 512, 1024, 4096]);
            self.set("attention.sliding_window", window);
        }
        self.matrix("token_embd", &[self.hidden, self.vocabulary]);
        self.norms(&["output_norm"], self.hidden);
        if !self.tied {
            self.matrix("output", &[self.hidden, self.vocabulary]);
        }
        match self.name {
            "deci" => self.deci(),
            "deepseek2" => self.deepseek(),
            "gemma3n" => self.gemma3n(),
            "gemma4" => self.gemma4(),
            "granitehybrid" | "nemotron_h" | "nemotron_h_moe" => self.mamba_hybrid(),
            "qwen35" | "qwen35moe" | "qwen3next" => self.delta_hybrid(),
            _ => self.each_block(Self::transformer_block),
        }
        self.file
    }

    fn each_block(&mut self, mut fill: impl FnMut(&mut Self, u64)) {
        for index in 0..self.blocks {
            self.prefix = format!("blk.{index}.");
            fill(self, index);
            if index >= self.blocks - self.drafts {
                self.matrix("nextn.eh_proj", &[2 * self.hidden, self.hidden]);
                self.norms(&["nextn.enorm", "nextn.hnorm"], self.hidden);
            }
        }
    }

    fn describe_experts(&mut self) {
        let used = self.dice.pick(&[1, 2, 2, 4, 6, 8, 8]);
        self.set("expert_count", self.experts);
        self.set("expert_used_count", used);
        self.set("expert_feed_forward_length", self.expert_width);
        if self.is(&["llama", "mistral3", "granitemoe", "granitehybrid"]) {
            self.width = self.expert_width;
        }
        if !self.is(&["llama", "mistral3", "granitemoe"]) {
            self.set("expert_shared_feed_forward_length", self.shared_width);
            self.set("expert_shared_count", self.shared_width / self.expert_width);
        }
        if self.is(&["deepseek2", "glm4moe", "nemotron_h_moe"]) {
            self.set("leading_dense_block_count", 2);
            let normalised = self.dice.one_in(2);
            self.file.flag(&self.key("expert_weights_norm"), normalised);
            if self.experts >= 64 && self.dice.one_in(2) {
                self.set("expert_group_count", 8);
                self.set("expert_group_used_count", 4);
            }
        }
    }

    fn attention(&mut self, cache_heads: u64, head: u64) {
        let (hidden, queries, keys) = (self.hidden, self.heads * head, cache_heads * head);
        if self.is(&["phi3"]) {
            self.matrix("attn_qkv", &[hidden, queries + 2 * keys]);
        } else {
            let gated = self.is(&["qwen35", "qwen35moe", "qwen3next"]);
            self.matrix(
                "attn_q",
                &[hidden, if gated { 2 * queries } else { queries }],
            );
            self.matrix("attn_k", &[hidden, keys]);
            self.matrix("attn_v", &[hidden, keys]);
        }
        self.matrix("attn_output", &[queries, hidden]);
        if self.name.starts_with("qwen3") || self.is(&["gemma3", "gemma3n", "gemma4"]) {
            self.norms(&["attn_q_norm", "attn_k_norm"], head);
        } else if self.is(&["command-r"]) && self.blocks >= 64 {
            self.plain("attn_q_norm.weight", &[head, self.heads]);
            self.plain("attn_k_norm.weight", &[head, cache_heads]);
        }
    }

    /// Adds the matrices of a network, or of `experts` of them.
    fn network(&mut self, suffix: &str, outer: u64, width: u64, experts: Option<u64>) {
        let matrix = |maker: &mut Self, role: &str, rows: [u64; 2]| {
            let dimensions: Vec<_> = rows.into_iter().chain(experts).collect();
            maker.matrix(&format!("ffn_{role}{suffix}"), &dimensions);
        };
        if experts.is_some() && self.variant && self.is(&["gemma4", "qwen35moe", "deepseek2"]) {
            matrix(self, "gate_up", [outer, 2 * width]);
        } else if self.is(&["phi3", "glm4"]) {
            matrix(self, "up", [outer, 2 * width]);
        } else {
            if !self.name.starts_with("nemotron") {
                matrix(self, "gate", [outer, width]);
            }
            matrix(self, "up", [outer, width]);
        }
        matrix(self, "down", [width, outer]);
    }

    fn feed_forward(&mut self, index: u64) {
        let Self {
            hidden,
            experts,
            expert_width,
            ..
        } = *self;
        if experts == 0 || (index < 2 && self.is(&["deepseek2", "glm4moe"])) {
            return self.network("", hidden, self.width, None);
        }
        self.plain("ffn_gate_inp.weight", &[hidden, experts]);
        let mut outer = hidden;
        if self.variant && self.is(&["nemotron_h_moe"]) {
            outer = 1024;
            self.set("moe_latent_size", outer);
            self.matrix("ffn_latent_down", &[hidden, outer]);
            self.matrix("ffn_latent_up", &[outer, hidden]);
        }
        self.network("_exps", outer, expert_width, Some(experts));
        let gates_shared = self.is(&["qwen2moe", "qwen35moe", "qwen3next"]);
        let biased = self.is(&["deepseek2", "glm4moe", "nemotron_h_moe"]);
        if gates_shared || biased || self.is(&["granitehybrid"]) {
            self.network("_shexp", hidden, self.shared_width, None);
        }
        if gates_shared {
            self.norms(&["ffn_gate_inp_shexp"], hidden);
        }
        if biased {
            self.plain("exp_probs_b.bias", &[experts]);
        }
    }

    fn transformer_block(&mut self, index: u64) {
        let Self {
            hidden,
            experts,
            expert_width,
            ..
        } = *self;
        let norms: &[&str] = match self.name {
            "command-r" | "cohere2" => &["attn_norm"],
            "gpt-oss" | "glm4moe" => &["attn_norm", "post_attention_norm"],
            "gemma2" | "gemma3" | "gemma3n" | "glm4" => &SANDWICH_NORMS,
            _ => &["attn_norm", "ffn_norm"],
        };
        self.norms(norms, hidden);
        self.attention(self.cache_heads, self.head);
        self.feed_forward(index);
        if self.is(&["gpt-oss"]) {
            self.plain("attn_sinks.weight", &[self.heads]);
            self.plain("attn_output.bias", &[hidden]);
            self.plain("ffn_gate_inp.bias", &[experts]);
            for (role, width) in [
                ("gate", expert_width),
                ("up", expert_width),
                ("down", hidden),
            ] {
                self.plain(&format!("ffn_{role}_exps.bias"), &[width, experts]);
            }
        }
    }
}
