//! What both front ends would take, and then build another model from than the one that was meant.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_cache::Digest;
use mlkiln_checkpoint::{adapter, shards};
use mlkiln_exec::warn;
use mlkiln_plan::Settings;
use mlkiln_tpu::Quantize;
use serde_json::{Map, Value};

use crate::checkpoint::{Checkpoint, Tensor};
use crate::converters::Converter;
use crate::native::{self, Family, Packing};
use crate::options::Options;
use crate::stated;
use crate::stated::quantization::QUANTISED_LM_HEAD;
use crate::summary::Summary;

/// Checks the settings that no model has a say in.
pub fn check_settings(settings: &Settings, options: &Options) -> Result<()> {
    let target = settings.name();
    if options.gen_test_input {
        warn(format_args!(
            "{target}: gen_test_input checks nothing here; run `mlkiln verify {target}`"
        ));
    }
    if settings.integer("max_input_length") > Some(options.seq_length) {
        let problem =
            settings.problem("max_input_length", "`max_input_length` is above `seq_length`");
        bail!(problem.help(format_args!(
            "a prompt is part of the conversation: use at most {}, or raise `seq_length`",
            options.seq_length
        )));
    }
    if settings.flag("adapter") {
        let problem = settings.problem("adapter", "`adapter` cannot be true");
        bail!(problem.help("name the adapter's folder, which may be the model's own"));
    }
    Ok(())
}

/// Says which settings are for a tower that `family` lacks. That is no error, since one `[defaults.llm]`
/// or one script may serve models with and without.
pub fn warn_of_missing_towers(settings: &Settings, options: &Options, family: &str) {
    let Some(converter) = Converter::find(family) else { return };
    for (key, tower, is_unused) in [
        ("max_pixels", "vision", options.max_pixels.is_some() && !converter.sees()),
        ("audio_length", "audio", options.audio_length > 0 && !converter.hears()),
    ] {
        if is_unused {
            warn(format_args!(
                "{}: `{key}` changes nothing, because a {family} model has no {tower} tower",
                settings.name()
            ));
        }
    }
}

/// Refuses the settings that upstream's converters would pass over.
pub fn refuse_native_keys(settings: &Settings, options: &Options) -> Result<()> {
    let native_keys = [
        ("quantize_pieces", !options.quantize_pieces.is_empty()),
        ("calibration_text", settings.has("calibration_text")),
        ("calibration_tokens", settings.has("calibration_tokens")),
    ];
    if let Some((key, _)) = native_keys.into_iter().find(|(_, is_set)| *is_set) {
        let message = format_args!(
            "`{key}` needs the Rust front end, and this target is converted by upstream's"
        );
        bail!(settings.problem(key, message).help(format_args!(
            "remove `{key}`, or write frontend = \"native\" to learn what stands in the way"
        )));
    }
    Ok(())
}

/// Checks a model in the Hugging Face layout.
pub fn check_checkpoint(
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<()> {
    if options.mmproj.is_some() {
        let problem = settings.problem("mmproj", "`mmproj` goes only with a GGUF model");
        bail!(problem.help("remove it, or name the .gguf file that it belongs to as `model`"));
    }
    if let Some(tensor) = checkpoint.tensors.keys().find(|tensor| tensor.contains(".lora_A.")) {
        bail!(
            "{} holds a LoRA adapter that is not merged, in {tensor}; {}",
            checkpoint.name,
            adapter::HOW_TO_MERGE
        );
    }
    let unusable = || format!("cannot use {}", checkpoint.config_name());
    let is_native_family = checkpoint.model_type().and_then(Family::find).is_some();
    stated::config::check(&checkpoint.config, is_native_family, options.seq_length)
        .with_context(unusable)?;
    match quantization_config(&checkpoint.config) {
        Some(stated) => {
            let packing = read_packing(stated).context("in `quantization_config`");
            if let Some(packing) = packing.with_context(unusable)? {
                check_packed(settings, options, checkpoint, packing)?;
            }
        }
        None => check_groups_fit(settings, options, checkpoint)?,
    }
    let unread = checkpoint.file_names.iter().find(|file| shards::is_numbered(file));
    if let Some(shard) = unread.filter(|_| checkpoint.file_names.contains(shards::SINGLE)) {
        warn(format_args!(
            "{}: {} has both {} and shards such as {shard}; as in transformers, the shards are not read",
            settings.name(),
            checkpoint.name,
            shards::SINGLE
        ));
    }
    Ok(())
}

/// Says what `config/` will lack.
pub fn warn_of_missing_files(settings: &Settings, checkpoint: &Checkpoint) {
    for missing in &checkpoint.missing_for_runtime {
        warn(format_args!(
            "{}: {} has no {missing}, so config/ has none for the runtime",
            settings.name(),
            checkpoint.name
        ));
    }
}

/// Checks what the Rust front end checks by itself, and upstream's converters too late or never.
pub fn check_bridged(
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
    summary: &Summary,
) -> Result<()> {
    let family = checkpoint.model_type().and_then(Family::find);
    if let Some(bias) = family.and_then(|family| native::stray_biases(checkpoint, family).pop()) {
        bail!(
            "{} has the tensor {bias}, which transformers does not use and upstream's converter would; \
             remove it, or turn on `attention_bias` or `mlp_bias` in config.json",
            checkpoint.name
        );
    }
    let Some(modes) = summary.modes() else { return Ok(()) };
    match (&summary.quantisation, options.quantize.map(|mode| mode.to_string())) {
        (Some(_), _) => options.check_mode(settings, &modes[0]),
        (None, Some(asked)) if modes.contains(&asked) => Ok(()),
        (None, asked) => {
            let config = checkpoint.config_name();
            let message = match asked {
                Some(asked) => format!("quantize = \"{asked}\" does not fit the dtype of {config}"),
                None => format!(
                    "{config} describes a model that is not quantised, so `quantize` must be set"
                ),
            };
            bail!(
                settings
                    .problem("quantize", message)
                    .help(format_args!("use one of {}", modes.join(", ")))
            )
        }
    }
}

/// The language model's `quantization_config`.
fn quantization_config(config: &Map<String, Value>) -> Option<&Map<String, Value>> {
    let nested = config.values().filter_map(|nest| nest.get("quantization_config"));
    let mut all = config.get("quantization_config").into_iter().chain(nested);
    all.find_map(|stated| stated.as_object().filter(|stated| !stated.is_empty()))
}

/// How the matrices are packed. fp8 ones are not.
fn read_packing(stated: &Map<String, Value>) -> Result<Option<Packing>> {
    let is_fp8 = stated.get("quant_method").is_some_and(|method| method == "fp8");
    let packing = (!is_fp8).then(|| Packing::read(stated)).transpose()?;
    stated::quantization::check(stated)?;
    Ok(packing)
}

fn check_packed(
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
    packing: Packing,
) -> Result<()> {
    let is_packed_head = |name: &String| {
        name.ends_with("lm_head.qweight") || name.ends_with("lm_head.weight_packed")
    };
    ensure!(
        !checkpoint.tensors.keys().any(is_packed_head),
        "cannot use {}: {QUANTISED_LM_HEAD}",
        checkpoint.name
    );
    check_zero_points(checkpoint, packing)?;
    check_group_size(settings, options, packing.group)?;
    if options.symmetric && !packing.symmetric {
        let message = "the checkpoint is already quantised, and not around zero";
        bail!(settings.problem("symmetric", message).help("remove `symmetric`"));
    }
    Ok(())
}

/// A symmetric GPTQ matrix has one zero point, so its tensor shows which version wrote it.
fn check_zero_points(checkpoint: &Checkpoint, packing: Packing) -> Result<()> {
    let Some((byte, version)) = packing.zeros_of_other_version() else { return Ok(()) };
    let mut digests = BTreeMap::new();
    for (name, tensor) in checkpoint.tensors.iter().filter(|entry| entry.0.ends_with(".qzeros")) {
        let size = tensor.source.size();
        let other = digests.entry(size).or_insert_with(|| Digest::of(vec![byte; size as usize]));
        ensure!(
            tensor.source.digest() != *other,
            "{}: tensor {name} holds the zero points of the format {version:?}, which \
             `quantization_config` does not state; set its `checkpoint_format` to {version:?}",
            tensor.file
        );
    }
    Ok(())
}

/// A quantised model has groups of its `own` size.
pub fn check_group_size(settings: &Settings, options: &Options, own: u64) -> Result<()> {
    if settings.has("q_group_size") && options.q_group_size != own {
        let message = format_args!(
            "the checkpoint is already quantised, with a q_group_size of {own}, not {}",
            options.q_group_size
        );
        bail!(settings.problem("q_group_size", message).help("remove `q_group_size` (-g)"));
    }
    Ok(())
}

/// Holds the matrices of a checkpoint's layers to [`check_widths_fit`].
pub fn check_groups_fit(
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let is_of_a_block = |name: &str| {
        name.ends_with("_proj.weight") && !name.contains("vis") && !name.contains("audio")
    };
    let width = |(name, tensor): (_, &Tensor)| match tensor.shape[..] {
        [_, width] if is_of_a_block(String::as_str(name)) => Some((String::as_str(name), width)),
        _ => None,
    };
    let all: Vec<_> = checkpoint.tensors.iter().filter_map(width).collect();
    check_widths_fit(settings, options, &all)
}

/// The compiler leaves a matrix in 16 bits if its rows are no whole number of groups. `all` has the
/// name and the width of each matrix.
pub fn check_widths_fit(settings: &Settings, options: &Options, all: &[(&str, u64)]) -> Result<()> {
    let group = options.q_group_size;
    if !options.quantize.is_some_and(Quantize::has_groups) || group == 0 {
        return Ok(());
    }
    let misfits: Vec<_> = all.iter().filter(|(_, width)| width % group != 0).collect();
    let Some((name, width)) = misfits.first() else { return Ok(()) };
    let fits = |size: &u64| all.iter().all(|(_, width)| width % size == 0);
    let better = [128, 64, 32].into_iter().find(fits).unwrap_or(0);
    let message = format!(
        "{} of {} matrices would stay unquantised, because q_group_size {group} does not divide \
         their width, such as the {width} of {name}",
        misfits.len(),
        all.len()
    );
    let problem = settings.problem("q_group_size", message);
    bail!(problem.help(format_args!("q_group_size = {better} (-g {better}) fits all")))
}
