//! Where config.json keeps the settings of the language model: at its top, or beside a vision tower's.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::native::family::Family;

/// The object that holds the language half of a vision model, unless its keys are at the top.
pub const TEXT_CONFIG: &str = "text_config";
/// Where families keep the settings of their language model, if not at the top, outermost first.
const NESTS: &[&str] = &["thinker_config", TEXT_CONFIG, "llm_config", "language_config"];
/// The keys that transformers reads at the top. Some of its versions save them in the nest only.
const OF_THE_WHOLE: &[&str] = &["model_type", "tie_word_embeddings", "quantization_config"];
/// The spellings of the model's float type. The language half's own comes first.
const DTYPE: [&str; 2] = ["dtype", "torch_dtype"];

/// The settings of the language model in `config`, as a model without a tower would state them.
///
/// Where there is a `text_config`, transformers ignores the copies of its keys at the top.
pub fn language_settings(config: &Map<String, Value>) -> Cow<'_, Map<String, Value>> {
    let family = config.get("model_type").and_then(Value::as_str).and_then(Family::find);
    let Some(vision) = family.and_then(|family| family.vision) else {
        return Cow::Borrowed(config);
    };
    let own = config.get(TEXT_CONFIG).and_then(Value::as_object).unwrap_or(config);
    let mut settings = with_defaults(own, vision.language_defaults);
    let has_dtype = DTYPE.iter().any(|key| own.get(*key).is_some_and(Value::is_string));
    for &key in OF_THE_WHOLE.iter().chain(DTYPE.iter().filter(|_| !has_dtype)) {
        if let Some(value) = config.get(key).filter(|value| !value.is_null()) {
            settings.insert(key.to_owned(), value.clone());
        }
    }
    Cow::Owned(settings)
}

/// The `config` of any family, and then each object within it on the way to the language model's.
pub fn levels(config: &Map<String, Value>) -> impl Iterator<Item = &Map<String, Value>> {
    let mut level = config;
    let nested = NESTS.iter().filter_map(move |nest| {
        level = level.get(*nest)?.as_object()?;
        Some(level)
    });
    [config].into_iter().chain(nested)
}

/// Whether `config` turns on this flag of the language model.
pub fn is_on(config: &Map<String, Value>, flag: &str) -> bool {
    language_settings(config).get(flag).is_some_and(|on| on == true)
}

/// `stated`, and those keys of the JSON object `defaults` that it lacks.
pub fn with_defaults(stated: &Map<String, Value>, defaults: &str) -> Map<String, Value> {
    let mut all: Map<_, _> = serde_json::from_str(defaults).expect("a family's defaults are JSON");
    all.extend(stated.clone());
    all
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(config: Value) -> Value {
        language_settings(config.as_object().unwrap()).into_owned().into()
    }

    #[test]
    fn the_nest_wins_but_for_the_keys_of_the_whole_model() {
        let found = settings(json!({
            "model_type": "qwen2_5_vl", "hidden_size": 1, "rope_theta": 2, "torch_dtype": "float16",
            "tie_word_embeddings": false,
            "text_config": {"model_type": "qwen2_5_vl_text", "hidden_size": 3, "tie_word_embeddings": true},
        }));
        let keys =
            ["model_type", "hidden_size", "rope_theta", "torch_dtype", "tie_word_embeddings"];
        let expected = json!(["qwen2_5_vl", 3, 1e6, "float16", false]);
        assert_eq!(json!(keys.map(|key| &found[key])), expected);
    }

    #[test]
    fn a_flat_file_gets_the_defaults_of_its_family() {
        let found = settings(json!({"model_type": "qwen2_5_vl", "hidden_size": 1}));
        assert_eq!([&found["hidden_size"], &found["rms_norm_eps"]], [&json!(1), &json!(1e-5)]);
    }
}
