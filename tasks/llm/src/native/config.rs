//! What the Rust front end needs of config.json, as transformers 4 and 5 write it.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

use crate::native::activation::Activation;
use crate::native::family::{Design, FAMILIES, Family};
use crate::native::json::Object;
use crate::native::language::{TEXT_CONFIG, language_settings};
use crate::native::packing::Packing;
use crate::native::rotary::Rotary;
use crate::native::tower::{POSITION_AXES, Tower};

/// Limits far above any real model's, which keep every product of sizes inside 64 bits.
const MAX_LAYERS: u64 = 4096;
const MAX_HEADS: u64 = 4096;
const MAX_WIDTH: u64 = 1 << 24;

/// transformers' default, unless a family has its own.
const DEFAULT_NORM_EPS: f64 = 1e-6;

/// The architecture of a model of a native family.
#[derive(Debug)]
pub struct Config {
    pub family: &'static Family,
    /// `dtype`, or `torch_dtype` before transformers 5.
    pub dtype: Option<String>,
    pub packing: Option<Packing>,
    /// The packing of the matrices that are moved from a GGUF file.
    pub moved: Option<Packing>,
    pub layers: u64,
    pub hidden: u64,
    pub ffn: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub vocab: u64,
    pub norm_eps: f64,
    pub activation: &'static Activation,
    pub tied: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub rotary: Rotary,
    pub tower: Option<Tower>,
}

impl Config {
    /// Reads the configuration of a model that will run on up to `seq_length` tokens.
    pub fn read(whole: &Map<String, Value>, seq_length: u64) -> Result<Self> {
        let language = language_settings(whole);
        let (whole, json) = (Object(whole), Object(&language));
        let model_type = json.need("model_type", Object::text)?;
        let family = Family::find(model_type).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            anyhow!(
                "the Rust front end reads {}, but not model_type {model_type:?}",
                known.join(", ")
            )
        })?;
        // transformers would pass over such a model's keys at the top, and build its default one.
        if family.vision.is_some_and(|vision| vision.design == Design::Qwen3) {
            whole.need(TEXT_CONFIG, Object::object)?;
        }
        let count = |key, limit| json.need(key, |json, key| json.count(key, limit));
        let hidden = count("hidden_size", MAX_WIDTH)?;
        let layers = count("num_hidden_layers", MAX_LAYERS)?;
        let heads = count("num_attention_heads", MAX_HEADS)?;
        let kv_heads = json.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        ensure!(
            heads % kv_heads == 0,
            "{heads} attention heads cannot share {kv_heads} key and value heads"
        );
        let head_dim = json
            .count("head_dim", MAX_HEADS)?
            .or(family.default_head_dim)
            .unwrap_or(hidden / heads);
        ensure!(
            (2..=MAX_HEADS).contains(&head_dim) && head_dim % 2 == 0,
            "a head has {head_dim} values, but must have an even number up to {MAX_HEADS}"
        );
        let activation = json.text("hidden_act")?.unwrap_or("silu");
        let context =
            json.count("max_position_embeddings", u64::MAX)?.unwrap_or(family.default_context);
        let has_bias =
            |key| anyhow::Ok(family.bias_keys.contains(&key) && json.flag(key)? == Some(true));
        let rotary =
            Rotary::read(json, head_dim, context, seq_length).context("in its rope settings")?;
        let tower =
            family.vision.map(|vision| Tower::read(vision, whole, json, [hidden, head_dim]));
        Ok(Self {
            family,
            dtype: json.text("dtype")?.or(json.text("torch_dtype")?).map(str::to_owned),
            packing: (json
                .object("quantization_config")?
                .map(|stated| Packing::read(stated.0))
                .transpose())
            .context("in `quantization_config`")?,
            moved: None,
            layers,
            hidden,
            ffn: count("intermediate_size", MAX_WIDTH)?,
            heads,
            kv_heads,
            head_dim,
            vocab: count("vocab_size", MAX_WIDTH)?,
            norm_eps: json.float("rms_norm_eps")?.unwrap_or(DEFAULT_NORM_EPS),
            activation: Activation::named(activation)?,
            tied: json.flag("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: has_bias("attention_bias")?,
            mlp_bias: has_bias("mlp_bias")?,
            rotary: if tower.is_some() { rotary.without_repeat() } else { rotary },
            tower: tower.transpose()?,
        })
    }

    /// How many numbers make up a token's position.
    pub fn position_axes(&self) -> u64 {
        if self.tower.is_some() { POSITION_AXES } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::native::rotary::Wave;

    fn read(changes: Value) -> Result<Config> {
        let text = "{\"model_type\": \"qwen2\", \"hidden_size\": 256, \"intermediate_size\": 512,
            \"num_attention_heads\": 4, \"num_hidden_layers\": 2, \"vocab_size\": 99, \"rms_norm_eps\": 1e-6}";
        let mut config: Map<_, _> = serde_json::from_str(text)?;
        config.extend(changes.as_object().unwrap().clone());
        Config::read(&config, 128)
    }

    #[test]
    fn absent_and_null_keys_take_their_defaults() {
        let config =
            read(json!({"head_dim": null, "rope_scaling": null, "torch_dtype": "float16"}))
                .unwrap();
        assert_eq!((config.head_dim, config.kv_heads, config.tied), (64, 4, false));
        assert_eq!(config.dtype.as_deref(), Some("float16"));
    }

    #[test]
    fn errors_name_the_key() {
        for (change, expected) in [
            (json!({"vocab_size": null}), "`vocab_size` is missing"),
            (json!({"hidden_size": "256"}), "`hidden_size` must be a whole number"),
            (json!({"num_attention_heads": 0}), "`num_attention_heads` must be"),
            (json!({"num_hidden_layers": 1u64 << 40}), "`num_hidden_layers` must be"),
            (json!({"num_key_value_heads": 3}), "cannot share 3"),
            (json!({"model_type": "bert"}), "\"bert\""),
            (json!({"hidden_act": "mish"}), "\"mish\""),
        ] {
            let error = format!("{:#}", read(change).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn no_mix_of_odd_values_panics_or_gives_a_table_that_is_not_finite() {
        let odd = json!([null, true, "x", "", 0, -1, 1, 2, 3, 64, 0.5, 1e-300, 1e300, u64::MAX, [], [0], {}, {"a": 1}]);
        let top = [
            "hidden_size",
            "num_attention_heads",
            "num_key_value_heads",
            "head_dim",
            "dtype",
            "rope_theta",
            "partial_rotary_factor",
            "original_max_position_embeddings",
        ];
        let rope = [
            "factor",
            "low_freq_factor",
            "high_freq_factor",
            "attention_factor",
            "beta_fast",
            "beta_slow",
            "mscale",
            "mscale_all_dim",
            "truncate",
            "long_factor",
        ];
        let packing = ["bits", "group_size", "version", "config_groups", "packing_format"];
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..3000 {
            let kind =
                random.choice(["linear", "llama3", "yarn", "longrope", "proportional", "dynamic"]);
            let method = random.choice(["gptq", "awq", "auto-round", "compressed-tensors"]);
            let mut changes = json!({
                "rope_scaling": {"type": kind, "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4,
                                 "short_factor": vec![1; 32], "long_factor": vec![2; 32]},
                "quantization_config": {"quant_method": method, "bits": 4},
            });
            for _ in 0..2 {
                let value = random.choice(odd.as_array().unwrap()).unwrap().clone();
                match random.u8(..3) {
                    0 => changes[random.choice(top).unwrap()] = value,
                    1 => changes["rope_scaling"][random.choice(rope).unwrap()] = value,
                    _ => changes["quantization_config"][random.choice(packing).unwrap()] = value,
                }
            }
            if let Ok(config) = read(changes.clone()) {
                accepted += 1;
                let sample = accepted % 8 == 0;
                assert!(
                    !sample
                        || config.rotary.table(Wave::Cosine).iter().all(|entry| entry.is_finite()),
                    "{changes}"
                );
            }
        }
        assert!(accepted > 300, "{accepted}");
    }
}
