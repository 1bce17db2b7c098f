//! The file in which a quantiser keeps its settings, beside or instead of `quantization_config`.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

/// The file's names, each with the `quant_method` that it stands for if it states none.
pub const FILES: &[(&str, &str)] =
    &[("quantize_config.json", "gptq"), ("quant_config.json", "awq")];

/// AutoAWQ's names of keys, and those of transformers.
const SYNONYMS: &[(&str, &str)] = &[("w_bit", "bits"), ("q_group_size", "group_size")];
/// The keys on which the two files must agree, since libraries differ in which of them wins.
const LAYOUT: &[&str] = &["bits", "group_size", "format", "checkpoint_format"];

/// Adds the `settings` that the `quantization_config` of `config` lacks.
pub fn merge(
    config: &mut Map<String, Value>,
    settings: Map<String, Value>,
    method: &str,
) -> Result<()> {
    let stated = config.entry("quantization_config").or_insert(Value::Null);
    if stated.is_null() {
        *stated = Map::new().into();
    }
    let stated = stated.as_object_mut().context("`quantization_config` is no object")?;
    for (key, value) in settings.into_iter().filter(|(_, value)| !value.is_null()) {
        let key = SYNONYMS.iter().find(|row| row.0 == key).map_or(key.as_str(), |row| row.1);
        let kept = stated.entry(key).or_insert_with(|| value.clone());
        ensure!(
            *kept == value || !LAYOUT.contains(&key),
            "`{key}` is {value}, but {kept} in config.json; correct the file that is wrong"
        );
    }
    stated.entry("quant_method").or_insert_with(|| method.into());
    Ok(())
}
