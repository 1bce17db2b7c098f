//! Which files of a model hold its weights.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::adapter;

/// The file that lists a sharded checkpoint's tensors.
pub const INDEX: &str = "model.safetensors.index.json";
/// The file that holds a checkpoint which is not sharded. transformers prefers it to any shards.
pub const SINGLE: &str = "model.safetensors";

/// Whether a file of this name holds tensors.
fn is_shard(name: &str) -> bool {
    !name.starts_with('.')
        && name.to_ascii_lowercase().ends_with(".safetensors")
        && !adapter::is_file(name)
}

/// Whether a file is named as transformers names a shard.
pub fn is_numbered(name: &str) -> bool {
    is_shard(name) && name.starts_with("model-") && name.contains("-of-")
}

/// The files among `present` that hold pickled weights: those that transformers would read, or else
/// all that may.
pub fn pickles(present: &BTreeSet<String>) -> Vec<&str> {
    let may_be = |name: &&str| {
        name.ends_with(".bin") && *name != "training_args.bin" && !adapter::is_file(name)
    };
    let (standard, others): (Vec<_>, _) = (present.iter().map(String::as_str).filter(may_be))
        .partition(|name| name.starts_with("pytorch_model"));
    if standard.is_empty() { others } else { standard }
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The safetensors files among `present` that hold the model: those that transformers would read, or
/// else all. `index` reads [`INDEX`].
pub fn choose(
    present: &BTreeSet<String>,
    index: impl FnOnce() -> Result<Map<String, Value>>,
) -> Result<BTreeSet<String>> {
    let mut named = BTreeSet::new();
    if present.contains(INDEX) {
        let index: Index = serde_json::from_value(index()?.into())
            .with_context(|| format!("{INDEX} is damaged"))?;
        named.extend(index.weight_map.into_values());
    }
    if present.contains(SINGLE) && !named.contains(SINGLE) {
        return Ok([SINGLE.to_owned()].into());
    }
    if let Some(missing) = named.difference(present).next() {
        bail!("the shard {missing} is missing, though {INDEX} names it; download or copy it");
    }
    if present.contains(INDEX) {
        return Ok(named);
    }
    let mut shards: BTreeSet<_> = present.iter().filter(|name| is_shard(name)).cloned().collect();
    if shards.iter().any(|name| is_numbered(name)) || present.contains("pytorch_model.bin") {
        shards.retain(|name| is_numbered(name));
    }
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
        let present = present.iter().chain(index.map(|_| &INDEX)).map(|&name| name.to_owned());
        let read = || Ok(serde_json::from_str(index.unwrap())?);
        Ok(choose(&present.collect(), read)?.into_iter().collect())
    }

    const LISTS_A: Option<&str> = Some(r#"{"weight_map": {"x": "a.safetensors"}}"#);

    #[test]
    fn the_index_decides_unless_there_is_a_single_file() {
        assert_eq!(
            chosen(&["a.safetensors", "consolidated.safetensors"], LISTS_A).unwrap(),
            ["a.safetensors"]
        );
        assert_eq!(
            chosen(&[SINGLE, "a.safetensors", "._model.safetensors"], LISTS_A).unwrap(),
            [SINGLE]
        );
    }

    #[test]
    fn other_weights_beside_the_model_are_left_alone() {
        let others = ["adapter_model.safetensors", "consolidated.safetensors"];
        for model in [SINGLE, "model-1-of-1.safetensors"] {
            assert_eq!(chosen(&[others[0], others[1], model], None).unwrap(), [model]);
        }
        assert!(chosen(&[others[1], "pytorch_model.bin"], None).unwrap().is_empty());
        let present = ["optimizer.bin", "pytorch_model.bin"].map(str::to_owned).into();
        assert_eq!(pickles(&present), ["pytorch_model.bin"]);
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
