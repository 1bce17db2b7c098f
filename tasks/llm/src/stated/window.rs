//! Which models attend through a sliding window.
//!
//! The blocks of both front ends attend to every earlier token, which is right only while the window
//! holds them all.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use crate::native::{Object, language_settings, levels};

/// transformers' `sliding_window` where the key is left out, in every family here but phi3.
const DEFAULT_WINDOW: u64 = 4096;
/// The `max_window_layers` of qwen2 and qwen3 where the key is left out.
const DEFAULT_LAYERS_WITHOUT_WINDOW: i64 = 28;

/// How many tokens some layer of the model in `config` looks back, if that is limited.
pub fn of(config: &Map<String, Value>) -> Result<Option<u64>> {
    let family = config.get("model_type").and_then(Value::as_str).unwrap_or_default();
    let language = language_settings(config);
    let json = Object(levels(&language).last().unwrap_or(config));
    if !has_windowed_layer(family, json)? {
        return Ok(None);
    }
    // Here `null` is not the same as absent: it means no window.
    match json.0.contains_key("sliding_window") {
        true => json.count("sliding_window", u64::MAX),
        false => Ok((family != "phi3").then_some(DEFAULT_WINDOW)),
    }
}

/// Refuses a `seq_length` past the model's window.
pub fn check(config: &Map<String, Value>, seq_length: u64) -> Result<()> {
    match of(config)? {
        Some(window) if window < seq_length => bail!(
            "the model attends through a sliding window of {window} tokens (`sliding_window`), which the \
             compiler cannot do; use a seq_length of at most {window}"
        ),
        _ => Ok(()),
    }
}

fn has_windowed_layer(family: &str, json: Object) -> Result<bool> {
    let kinds = json.get("layer_types").and_then(Value::as_array);
    let is_listed = kinds.map(|kinds| kinds.iter().any(|kind| kind == "sliding_attention"));
    let first_windowed = match family {
        // gemma4's window is a mask that the runtime program gives.
        "llama" | "qwen3_vl" | "gemma4" => return Ok(false),
        "mistral" | "phi3" => return Ok(true),
        "gemma3" | "gemma3_text" => {
            return Ok(is_listed.unwrap_or(json.integer("sliding_window_pattern")? != Some(1)));
        }
        _ if json.flag("use_sliding_window")? != Some(true) => return Ok(false),
        _ if family.ends_with("_moe") => 0,
        "qwen2" | "qwen3" => {
            json.integer("max_window_layers")?.unwrap_or(DEFAULT_LAYERS_WITHOUT_WINDOW)
        }
        _ => json.integer("max_window_layers")?.unwrap_or(0),
    };
    let layers = json.integer("num_hidden_layers")?;
    Ok(is_listed.unwrap_or(layers.is_none_or(|layers| first_windowed < layers)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn window(family: &str, mut config: Value) -> Option<u64> {
        config["model_type"] = family.into();
        of(config.as_object().unwrap()).unwrap()
    }

    #[test]
    fn a_family_decides_whether_its_window_is_in_force() {
        let stated = json!({"sliding_window": 64, "num_hidden_layers": 2});
        for family in ["mistral", "phi3", "gemma3_text"] {
            assert_eq!(window(family, stated.clone()), Some(64), "{family}");
            assert_eq!(window(family, json!({"sliding_window": null})), None, "{family}");
        }
        for family in ["llama", "qwen2", "gemma4", "internvl_chat"] {
            assert_eq!(window(family, stated.clone()), None, "{family}");
        }
        assert_eq!(window("gemma3", json!({"text_config": stated})), Some(64));
        assert_eq!(window("gemma3", json!({"text_config": {}})), Some(4096));
        assert_eq!(window("gemma3_text", json!({"layer_types": ["full_attention"]})), None);
        assert_eq!(window("phi3", json!({})), None);
    }

    #[test]
    fn a_qwen_has_a_window_in_the_layers_that_it_picks() {
        let mut asked = json!({"use_sliding_window": true, "num_hidden_layers": 2});
        assert_eq!(window("qwen2", asked.clone()), None);
        assert_eq!(window("qwen2_5_vl", asked.clone()), None);
        assert_eq!(window("qwen3_moe", asked.clone()), Some(4096));
        asked["max_window_layers"] = 1.into();
        assert_eq!(window("qwen2", asked.clone()), Some(4096));
        assert_eq!(window("internvl_chat", json!({"llm_config": asked})), Some(4096));
        asked["layer_types"] = json!(["full_attention", "full_attention"]);
        assert_eq!(window("qwen2", asked), None);
    }
}
