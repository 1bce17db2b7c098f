//! Settings that both front ends would take, and then not do what was meant.

use anyhow::{Result, bail};
use mlkiln_exec::warn;
use mlkiln_tpu::Quantize;
use serde_json::{Map, Value};

use crate::checkpoint::{Checkpoint, Tensor};
use crate::options::Options;

/// Refuses or warns of each such setting. `checkpoint` is none for a GGUF file.
pub fn check(target: &str, options: &Options, checkpoint: Option<&Checkpoint>) -> Result<()> {
    if options.gen_test_input {
        warn(format_args!(
            "{target}: gen_test_input checks nothing here; run `mlkiln verify {target}`"
        ));
    }
    if options.is_input_length_cut {
        warn(format_args!(
            "{target}: max_input_length is above seq_length, so it is built as {}",
            options.seq_length
        ));
    }
    let Some(checkpoint) = checkpoint else { return Ok(()) };
    if options.mmproj.is_some() {
        warn(format_args!("{target}: mmproj is not used, because the model is no GGUF file"));
    }
    let text = checkpoint.config.get("text_config").and_then(Value::as_object);
    if let Some(key) = [&checkpoint.config].into_iter().chain(text).find_map(disputed_rope_key) {
        bail!(
            "cannot use {}: `rope_scaling` and `rope_parameters` disagree on `{key}`; move the \
             scaling into `rope_parameters`, and remove `rope_scaling`",
            checkpoint.config_name()
        );
    }
    warn_of_unquantised(target, options, checkpoint);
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

/// The compiler leaves a matrix in 16 bits if its rows are no whole number of groups.
fn warn_of_unquantised(target: &str, options: &Options, checkpoint: &Checkpoint) {
    let has_groups = options.quantize.is_some_and(Quantize::has_groups);
    let group = options.q_group_size;
    if !has_groups || group == 0 || checkpoint.config.contains_key("quantization_config") {
        return;
    }
    let is_of_a_block = |name: &str| {
        name.ends_with("_proj.weight") && !name.contains("vis") && !name.contains("audio")
    };
    let width = |(name, tensor): (_, &Tensor)| match tensor.shape[..] {
        [_, width] if is_of_a_block(String::as_str(name)) => Some((name, width)),
        _ => None,
    };
    let all: Vec<_> = checkpoint.tensors.iter().filter_map(width).collect();
    let misfits: Vec<_> = all.iter().filter(|(_, width)| width % group != 0).collect();
    let Some((name, width)) = misfits.first() else { return };
    let fits = |size: &u64| all.iter().all(|(_, width)| width % size == 0);
    let better = [128, 64, 32].into_iter().find(fits).unwrap_or(0);
    warn(format_args!(
        "{target}: {} of {} matrices stay unquantised, because q_group_size {group} does not divide \
         their width, such as the {width} of {name}; q_group_size = {better} fits all",
        misfits.len(),
        all.len()
    ));
}
