//! Which files of a model hold its weights, and which go to `config/`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

/// The file that lists a sharded checkpoint's tensors.
pub const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

/// Endings of files that `config/` leaves out: weights in any format, their indexes, and code.
const NOT_CONFIG: &[&str] = &[
    ".safetensors",
    ".safetensors.index.json",
    ".bin",
    ".bin.index.json",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".h5",
    ".msgpack",
    ".bmodel",
    ".py",
];

/// Whether a file or folder of this name belongs in `config/`.
pub fn is_config(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    !name.starts_with('.')
        && name != "__pycache__"
        && !NOT_CONFIG.iter().any(|end| name.ends_with(end))
}

/// Whether a file of this name holds tensors.
fn is_shard(name: &str) -> bool {
    !name.starts_with('.') && name.to_ascii_lowercase().ends_with(".safetensors")
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The weight files among `present`: those that the index names, or all if there is no index or if
/// it was left behind when the shards were merged.
pub fn choose(
    present: &BTreeSet<String>,
    index: Option<Map<String, Value>>,
) -> Result<BTreeSet<String>> {
    if let Some(index) = index {
        let index: Index =
            serde_json::from_value(index.into()).with_context(|| format!("{INDEX} is damaged"))?;
        let named: BTreeSet<_> = index.weight_map.into_values().collect();
        if named.contains(SINGLE) || !present.contains(SINGLE) {
            if let Some(missing) = named.difference(present).next() {
                bail!(
                    "the shard {missing} is missing, though {INDEX} names it; download or copy it"
                );
            }
            return Ok(named);
        }
    }
    let shards: BTreeSet<_> = present.iter().filter(|name| is_shard(name)).cloned().collect();
    if let Some(missing) = shards.iter().find_map(|name| missing_sibling(name, &shards)) {
        bail!("the shard {missing} is missing; download or copy it");
    }
    Ok(shards)
}

/// For `STEM-00001-of-00003.safetensors`, the first of the three that is not there.
fn missing_sibling(name: &str, present: &BTreeSet<String>) -> Option<String> {
    let (start, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    let sibling =
        |n: u32| format!("{stem}-{n:0width$}-of-{count}.safetensors", width = number.len());
    number.parse::<u32>().ok()?;
    let first = u32::from(!present.contains(&sibling(0)));
    (first..).take(count.parse().ok()?).map(sibling).find(|name| !present.contains(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(present: &[&str], index: Option<&str>) -> Result<Vec<String>> {
        let present = present.iter().map(|&name| name.to_owned()).collect();
        Ok(choose(&present, index.map(serde_json::from_str).transpose()?)?.into_iter().collect())
    }

    const LISTS_A: Option<&str> = Some(r#"{"weight_map": {"x": "a.safetensors"}}"#);

    #[test]
    fn the_index_decides_unless_it_is_a_leftover() {
        assert_eq!(
            chosen(&["a.safetensors", "consolidated.safetensors"], LISTS_A).unwrap(),
            ["a.safetensors"]
        );
        assert_eq!(chosen(&[SINGLE, "._model.safetensors"], LISTS_A).unwrap(), [SINGLE]);
    }

    #[test]
    fn a_missing_shard_is_named_with_or_without_an_index() {
        assert!(
            chosen(&["b.safetensors"], LISTS_A).unwrap_err().to_string().contains("a.safetensors")
        );
        let error = chosen(&["m-01-of-02.safetensors"], None).unwrap_err();
        assert!(error.to_string().contains("m-02-of-02.safetensors"));
        assert!(chosen(&["m-00-of-02.safetensors", "m-01-of-02.safetensors"], None).is_ok());
    }
}
