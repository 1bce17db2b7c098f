//! A llama, qwen2 or qwen3 file as transformers would describe the same model.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};

use crate::header::{Header, Tensor};

/// The architectures that can be described, with their class. Mistral's files state `llama`.
const CLASSES: &[(&str, &str)] =
    &[("llama", "LlamaForCausalLM"), ("qwen2", "Qwen2ForCausalLM"), ("qwen3", "Qwen3ForCausalLM")];

/// The modules outside the layers, as llama.cpp and transformers name them.
const ENDS: &[(&str, &str)] =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];
/// The modules of a layer, as llama.cpp and transformers name them.
const OF_A_LAYER: &[(&str, &str)] = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// The tensor by whose values the rotary frequencies are divided.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// llama.cpp's rope base for a file that states none.
const DEFAULT_ROPE_BASE: f64 = 10000.0;

/// Whether files of this architecture can be described.
pub fn is_known(architecture: &str) -> bool {
    CLASSES.iter().any(|row| row.0 == architecture)
}

/// The name that transformers gives the tensor `stored`, if it has one.
pub fn standard_name(stored: &str) -> Option<String> {
    let find = |table: &[(&str, &'static str)], module: &str| {
        table.iter().find(|row| row.0 == module).map(|row| row.1)
    };
    match stored.split('.').collect::<Vec<_>>()[..] {
        [module, part] => Some(format!("{}.{part}", find(ENDS, module)?)),
        ["blk", layer, module, part] => {
            Some(format!("model.layers.{layer}.{}.{part}", find(OF_A_LAYER, module)?))
        }
        _ => None,
    }
}

/// Whether the rows of the two halves of each head alternate in the tensor `stored`. That is so for
/// llama's queries and keys, since llama.cpp rotates neighbours there.
pub fn is_interleaved(header: &Header, stored: &str) -> bool {
    header.architecture() == "llama" && [".attn_q.", ".attn_k."].iter().any(|m| stored.contains(m))
}

/// The type in which most values of the layers are stored.
pub fn commonest_type(header: &Header) -> &str {
    let mut elements = BTreeMap::<&str, u64>::new();
    for tensor in header.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.")) {
        let sum = elements.entry(&tensor.dtype).or_default();
        *sum = sum.saturating_add(tensor.elements);
    }
    elements.into_iter().max_by_key(|entry| entry.1).map_or("F16", |entry| entry.0)
}

/// The keys of the metadata that start with the architecture's name.
struct Stated<'a>(&'a Header);

impl Stated<'_> {
    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.0.architecture())
    }

    /// A list counts as one value if its items are equal, as when it has one for each layer.
    fn get<T: std::str::FromStr>(&self, key: &str) -> Result<Option<T>> {
        let key = self.key(key);
        let Some(values) = self.0.metadata.get(&key) else { return Ok(None) };
        let only = values.first().filter(|first| values.iter().all(|value| value == *first));
        let value = only.and_then(|value| value.parse().ok());
        Ok(Some(value.ok_or_else(|| anyhow!("`{key}` must be one number, but is {values:?}"))?))
    }

    fn need<T: std::str::FromStr>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| {
            format!("`{}` is missing; convert the model again with llama.cpp", self.key(key))
        })
    }
}

/// The model's config.json, without its dtype. `divisors` are the values of [`ROPE_DIVISORS`].
pub fn config(header: &Header, divisors: Option<&[f32]>) -> Result<Map<String, Value>> {
    let stated = Stated(header);
    let architecture = header.architecture();
    let class = CLASSES.iter().find(|row| row.0 == architecture).map(|row| row.1);
    let find = |name: &str| header.tensors.iter().find(|tensor| tensor.name == name);
    let Some(Tensor { shape, .. }) = find("token_embd.weight") else {
        bail!("it has no tensor token_embd.weight, so it is no whole language model");
    };
    let hidden: u64 = stated.need("embedding_length")?;
    let heads: u64 = stated.need("attention.head_count")?;
    let head_dim = stated.get("attention.key_length")?.unwrap_or(hidden / heads.max(1));
    let context: u64 = stated.need("context_length")?;
    let epsilon: f64 = stated.need("attention.layer_norm_rms_epsilon")?;
    ensure!(epsilon.is_finite(), "`attention.layer_norm_rms_epsilon` is {epsilon}");
    let base = stated.get::<f64>("rope.freq_base")?.unwrap_or(DEFAULT_ROPE_BASE);
    ensure!(base.is_finite(), "`rope.freq_base` is {base}");
    let mut config = json!({
        "architectures": [class],
        "model_type": architecture,
        "vocab_size": shape.first(),
        "hidden_size": hidden,
        "intermediate_size": stated.need::<u64>("feed_forward_length")?,
        "num_hidden_layers": stated.need::<u64>("block_count")?,
        "num_attention_heads": heads,
        "num_key_value_heads": stated.get("attention.head_count_kv")?.unwrap_or(heads),
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": epsilon,
        "max_position_embeddings": context,
        "rope_theta": base,
        "rope_scaling": rope_scaling(&stated, context, divisors)?,
        "tie_word_embeddings": find("output.weight").is_none(),
    });
    if architecture == "llama" {
        config["attention_bias"] = find("blk.0.attn_q.bias").is_some().into();
        config["mlp_bias"] = find("blk.0.ffn_up.bias").is_some().into();
    }
    for (key, token) in [("bos_token_id", "bos"), ("eos_token_id", "eos")] {
        config[key] = header.number(&format!("tokenizer.ggml.{token}_token_id")).into();
    }
    Ok(serde_json::from_value(config)?)
}

fn rope_scaling(stated: &Stated, context: u64, divisors: Option<&[f32]>) -> Result<Value> {
    let kind = stated.get::<String>("rope.scaling.type")?.unwrap_or_else(|| "linear".to_owned());
    ensure!(
        ["none", "linear", "yarn"].contains(&&*kind),
        "`rope.scaling.type` is {kind}, which is not supported"
    );
    let factor = stated.get::<f64>("rope.scaling.factor")?.or(stated.get("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0 && kind != "none").unwrap_or(1.0);
    ensure!(factor.is_finite() && factor > 0.0, "`rope.scaling.factor` is {factor}");
    let original = stated.get("rope.scaling.original_context_length")?.unwrap_or(context);
    Ok(match (kind.as_str(), divisors) {
        ("yarn", Some(_)) => bail!(
            "yarn together with {ROPE_DIVISORS} is not supported; use the model's safetensors"
        ),
        // Only longrope has a factor for each frequency. With equal lists it does not change with length.
        (_, Some(divisors)) => {
            ensure!(
                divisors.iter().all(|divisor| divisor.is_normal()),
                "tensor {ROPE_DIVISORS} holds a value that no frequency can be divided by"
            );
            let factors: Vec<_> = divisors.iter().map(|&own| f64::from(own) * factor).collect();
            json!({
                "rope_type": "longrope",
                "short_factor": factors,
                "long_factor": factors,
                "factor": 1.0,
                "attention_factor": 1.0,
                "original_max_position_embeddings": context,
            })
        }
        _ if factor == 1.0 => Value::Null,
        ("yarn", None) => {
            json!({"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original})
        }
        _ => json!({"rope_type": "linear", "factor": factor}),
    })
}
