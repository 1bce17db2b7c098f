//! A transformer block, for each phase of generation.

use anyhow::{Result, ensure};
use mlkiln_tpu::Chip;

use super::builder::{Builder, Model, Net};
use super::linear::Bias;
use crate::native::mlir::{self, NONE, Value};
use crate::native::packing::{Format, Packing};
use crate::native::values::Values;

/// What a block is run on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// A prompt: `block_N`.
    Prefill,
    /// A prompt that follows cached tokens: `block_kv_N`.
    PrefillWithHistory,
    /// One token that follows up to this many cached ones: `block_cache_N`.
    Decode(u64),
}

impl Model<'_> {
    /// The block of one layer. The last one holds the final norm, unless lm_head does.
    pub fn block(self, layer: u64, phase: Phase) -> Result<Net> {
        let (config, options, family) = (self.config, self.options, self.config.family);
        let (stem, tokens, history) = match phase {
            Phase::Prefill => ("block", options.max_input_length, None),
            Phase::PrefillWithHistory => {
                ("block_kv", options.max_input_length, Some(options.seq_length))
            }
            Phase::Decode(history) => ("block_cache", 1, Some(history)),
        };
        let mut net = Builder::new(self, &format!("{stem}_{layer}"));
        net.shaped_by("seq_length", options.seq_length);
        net.shaped_by("lora_max_rank", options.lora_max_rank);
        if !matches!(phase, Phase::Decode(_)) {
            net.shaped_by("max_input_length", tokens);
        }
        let states = net.input("input_states", &[1, tokens, config.hidden]);
        let positions = net.index_input("position_ids", &[config.position_axes(), tokens]);
        let keys = history.unwrap_or(0) + tokens;
        let mask = (matches!(phase, Phase::Decode(_)) || !options.dynamic)
            .then(|| net.input("attention_mask", &[1, 1, tokens, keys]));
        let history = history.map(|length| {
            ["history_k", "history_v"]
                .map(|name| net.input(name, &[1, length, config.kv_heads, config.head_dim]))
        });

        let mut block = Block { net, prefix: format!("{}.{layer}.", family.layers), phase };
        let normed = block.norm(&states, family.attention_norm)?;
        let [query, key, value] = block.heads(&normed)?;
        let [query, key] = block.rotate([query, key], &positions);
        let mixed = block.attend(&query, [&key, &value], history, mask);
        let projected = block.linear(&mixed, family.output, config.hidden, Bias::IfPresent)?;
        let states = block.add(&states, &projected, &block.path(family.output, ".add"));
        let change = block.mlp(&states)?;

        let last = layer + 1 == config.layers;
        let name = if last { block.path(family.down, ".add") } else { "output_states".to_owned() };
        let mut states = block.add(&states, &change, &name);
        if last && options.devices_per_net() == 1 {
            states = block.net.norm(&states, family.final_norm, "output_states")?;
        }
        Ok(block.net.finish(&[&states, &key, &value], options.lora_max_rank))
    }

    /// Whether the MLP is a single operation.
    pub fn fuses_mlp(self) -> bool {
        let fits = |p: Packing| p.bits == 4 && !matches!(p.format, Format::Compressed { .. });
        self.options.chip == Chip::Bm1690 && self.config.packing.is_none_or(fits)
    }
}

struct Block<'a> {
    net: Builder<'a>,
    prefix: String,
    phase: Phase,
}

impl Block<'_> {
    fn path(&self, role: &str, suffix: &str) -> String {
        [&self.prefix, role, suffix].concat()
    }

    fn norm(&mut self, x: &Value, role: &str) -> Result<Value> {
        let path = self.path(role, "");
        self.net.norm(x, &path, &path)
    }

    fn linear(&mut self, x: &Value, role: &str, outputs: u64, bias: Bias) -> Result<Value> {
        self.net.linear(x, &self.path(role, ""), outputs, bias)
    }

    fn add(&mut self, a: &Value, b: &Value, name: &str) -> Value {
        self.net.module.map("Add", name, &[a, b], "")
    }

    /// Query, key and value, split into heads.
    fn heads(&mut self, x: &Value) -> Result<[Value; 3]> {
        let config = self.net.model.config;
        let (family, width) = (config.family, config.head_dim);
        let bias = Bias::needed_if(family.always_biased || config.attention_bias);
        let query = self.linear(x, family.query, config.heads * width, bias)?;
        let key = self.linear(x, family.key, config.kv_heads * width, bias)?;
        let value = self.linear(x, family.value, config.kv_heads * width, bias)?;
        let names = [self.path(family.query, ".reshape"), self.path(family.key, ".reshape")];
        let [mut query, mut key, value] =
            [(query, &*names[0]), (key, &*names[1]), (value, "v_cache")].map(|(flat, name)| {
                let heads = flat.width() / width;
                let any_length = match self.phase {
                    Phase::Decode(_) => String::new(),
                    _ => format!("shape = [1, -1, {heads}, {width}]"),
                };
                self.net.module.op(
                    "Reshape",
                    name,
                    &[&flat],
                    &any_length,
                    &[1, flat.shape[1], heads, width],
                )
            });
        if let Some([query_norm, key_norm]) = family.head_norms {
            query = self.norm(&query, query_norm)?;
            key = self.norm(&key, key_norm)?;
        }
        Ok([query, key, value])
    }

    fn rotate(&mut self, [query, key]: [Value; 2], positions: &Value) -> [Value; 2] {
        let [cos, sin] = self.net.angles(positions);
        [("q_proj", query), ("k_cache", key)].map(|(name, heads)| {
            self.net.module.map(
                "Rope",
                name,
                &[&heads, &sin, &cos],
                "rope_mode = \"contiguous_halves\"",
            )
        })
    }

    /// Attention over the history and the new keys and values.
    fn attend(
        &mut self,
        query: &Value,
        new: [&Value; 2],
        history: Option<[Value; 2]>,
        mask: Option<Value>,
    ) -> Value {
        let Model { config, options, .. } = self.net.model;
        let [key, value] = [(0, config.family.key), (1, config.family.value)].map(|(i, role)| {
            let Some(history) = &history else { return new[i].clone() };
            let mut shape = history[i].shape.clone();
            shape[1] += new[i].shape[1];
            let (name, attributes) =
                (self.path(role, ".concat"), "axis = 1 : si32, only_merge = true");
            self.net.module.op("Concat", &name, &[&history[i], new[i]], attributes, &shape)
        });
        // A dynamic prefill tiles one small causal mask. Decoding holds it too, unused, so that the two
        // nets have the same weights and share them.
        let side = options.mask_size();
        let mut small_mask = |attributes| {
            self.net.weight("attention_mask.weight", &[side, side], Values::CausalMask, attributes)
        };
        let (mask, mask_size) = match mask {
            None => (small_mask(""), side),
            Some(mask) => {
                if options.dynamic {
                    small_mask("placeholder = \"F32\"");
                }
                (mask, 0)
            }
        };
        let tokens = query.shape[1];
        let attributes = format!(
            "batch = 1 : i64, dim = {} : i64, keep_dims = false, kv_head = {} : i64, \
             mask_size = {mask_size} : si32, mk = {} : i64, mq = {tokens} : i64, q_head = {} : i64, scale = {}",
            config.head_dim,
            config.kv_heads,
            key.shape[1],
            config.heads,
            mlir::float((config.head_dim as f64).powf(-0.5)),
        );
        let (name, shape) =
            (self.path("fattention", ""), [1, tokens, config.heads * config.head_dim]);
        self.net.module.op(
            "FAttention",
            &name,
            &[query, &key, &value, &mask, NONE],
            &attributes,
            &shape,
        )
    }

    fn mlp(&mut self, states: &Value) -> Result<Value> {
        let model = self.net.model;
        let (config, family) = (model.config, model.config.family);
        let x = self.norm(states, family.mlp_norm)?;
        if model.fuses_mlp() {
            let chip = model.options.chip;
            ensure!(
                config.activation.names.contains(&"silu"),
                "{chip} runs only an MLP whose hidden_act is \"silu\""
            );
            ensure!(
                model.options.lora_max_rank == 0,
                "{chip} fuses the MLP, which leaves no room for `lora_max_rank`"
            );
            let paths = [family.gate, family.up, family.down].map(|role| self.path(role, ""));
            return self.net.fused_mlp(&x, paths.each_ref().map(String::as_str));
        }
        let (bias, activation) = (Bias::needed_if(config.mlp_bias), config.activation);
        let gate = self.linear(&x, family.gate, config.ffn, bias)?;
        let gate = self.net.activate(&gate, &self.path(family.gate, ""), activation);
        let up = self.linear(&x, family.up, config.ffn, bias)?;
        let gated = self.net.module.map("Mul", &self.path(family.up, ".mul"), &[&gate, &up], "");
        self.linear(&gated, family.down, config.hidden, bias)
    }
}
