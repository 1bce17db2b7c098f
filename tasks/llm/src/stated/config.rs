//! The keys of config.json that transformers 5.6 reads for the language models of the native families.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::table::Table;
use super::table::Treatment::{CarriedOut, Harmless, Only, Refused};

/// transformers ignores a key that is not here.
const CONFIG: Table = Table {
    rows: &[
        (
            CarriedOut,
            "model_type dtype torch_dtype vocab_size hidden_size intermediate_size num_hidden_layers
             num_attention_heads num_key_value_heads head_dim hidden_act rms_norm_eps attention_bias
             mlp_bias tie_word_embeddings max_position_embeddings original_max_position_embeddings
             rope_theta rope_parameters rope_scaling partial_rotary_factor use_sliding_window
             sliding_window max_window_layers layer_types quantization_config",
        ),
        (
            Harmless,
            "architectures auto_map attention_dropout initializer_range pretraining_tp use_cache
             bos_token_id eos_token_id pad_token_id",
        ),
        (Only(&["true"]), "is_causal"),
        (
            Refused("the weights are quantised for MLX; use the model that they were made from"),
            "quantization",
        ),
        (
            Refused("rename the file that it names to model.safetensors, and remove the key"),
            "transformers_weights",
        ),
    ],
    is_unknown_refused: |_| false,
};

/// The keys of `rope_parameters` and of `rope_scaling`.
const ROPE: Table = Table {
    rows: &[
        (
            CarriedOut,
            "rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings
             attention_factor beta_fast beta_slow mscale mscale_all_dim truncate short_factor
             long_factor low_freq_factor high_freq_factor mrope_section",
        ),
        // Models are published with these, and transformers ignores them in these families.
        (Harmless, "attn_factor finetuned mrope_interleaved"),
    ],
    is_unknown_refused: |_| true,
};

/// Checks config.json for up to `seq_length` tokens. The keys of the rope settings are known only for a native family.
pub fn check(config: &Map<String, Value>, is_native_family: bool, seq_length: u64) -> Result<()> {
    CONFIG.check(config)?;
    let text = config.get("text_config").and_then(Value::as_object);
    if let Some(key) = [config].into_iter().chain(text).find_map(disputed_rope_key) {
        bail!(
            "`rope_scaling` and `rope_parameters` disagree on `{key}`; move the scaling into \
             `rope_parameters`, and remove `rope_scaling`"
        );
    }
    if is_native_family && let Some(text) = text {
        CONFIG.check(text).context("in `text_config`")?;
    }
    let levels = || [config].into_iter().chain(text).filter(|_| is_native_family);
    for key in ["rope_parameters", "rope_scaling"] {
        for rope in levels().filter_map(|level| level.get(key)?.as_object()) {
            ROPE.check(rope).with_context(|| format!("in `{key}`"))?;
        }
    }
    super::window::check(config, seq_length)?;
    [config].into_iter().chain(text).try_for_each(|level| check_longrope(level, seq_length))
}

/// transformers turns from longrope's short factors to its long ones when a text outgrows the original
/// length, and then at every position. A bmodel has one table, and its cached keys stay as they are.
fn check_longrope(config: &Map<String, Value>, seq_length: u64) -> Result<()> {
    let ropes = ["rope_parameters", "rope_scaling"].into_iter().filter_map(|key| config.get(key));
    for rope in ropes.filter(|rope| rope["rope_type"] == "longrope" || rope["type"] == "longrope") {
        let key = "original_max_position_embeddings";
        let lengths = [config.get(key), rope.get(key), config.get("max_position_embeddings")];
        let original = lengths.into_iter().flatten().find_map(Value::as_f64);
        let [short, long] = ["short_factor", "long_factor"].map(|key| {
            rope[key].as_array().map(|list| list.iter().map(Value::as_f64).collect::<Vec<_>>())
        });
        if let Some(original) =
            original.filter(|&original| original < seq_length as f64 && short != long)
        {
            bail!(
                "longrope turns from `short_factor` to `long_factor` once a text has more than {original} \
                 tokens, which a fixed table cannot; use a seq_length of at most {original}, or, to have \
                 the long factors for short texts too, copy `long_factor` to `short_factor`"
            );
        }
    }
    Ok(())
}

/// transformers lets `rope_scaling` win, and upstream's converters `rope_parameters`.
fn disputed_rope_key(config: &Map<String, Value>) -> Option<&str> {
    let (old, new) = (config.get("rope_scaling")?, config.get("rope_parameters")?);
    let kind = |rope: &Value| {
        let kind = rope["rope_type"].as_str().or(rope["type"].as_str())?;
        Some(kind.replace("mrope", "default"))
    };
    // Parameters by layer type have no kind.
    if kind(new)? != kind(old)? {
        return Some("rope_type");
    }
    let differs = |(key, value): &(&String, &Value)| match value.as_f64() {
        Some(number) => new[key].as_f64() != Some(number),
        None => !value.is_null() && !key.ends_with("type") && new[key] != **value,
    };
    old.as_object()?.iter().find(differs).map(|(key, _)| key.as_str())
}
