//! A model's size, device memory and speed, from its configuration alone.
//!
//! It is arithmetic on a few sizes, so every plan can afford it. It holds for the blocks of the Rust
//! front end's families. `docs/estimate.md` says how near it comes.

mod advice;
mod chips;
mod commands;
mod footprint;
mod model;
mod speed;
#[cfg(test)]
mod tests;
mod tower;
mod units;

use anyhow::{Context, Result, bail};
use mlkiln_plan::Settings;
use mlkiln_plan::figures::Figures;
use mlkiln_tpu::device::MAX_DEVICE_MEMORY;
use serde_json::{Map, Value};

use self::footprint::Footprint;
use self::model::Model;
use self::speed::Speed;
use crate::native::{Config, FAMILIES, Family};
use crate::options::Options;

/// What is expected of one target.
pub struct Estimate {
    footprint: Footprint,
    kv_cache: u64,
    speed: Option<Speed>,
    /// How it misses `max_device_memory`, and what would fit.
    pub miss: Option<[String; 2]>,
}

impl Estimate {
    /// The estimate for a model whose config.json, which messages call `name`, holds `json`.
    pub fn of(
        settings: &Settings,
        options: &Options,
        name: &str,
        json: &Map<String, Value>,
    ) -> Result<Self> {
        if let Some(family) = json.get("model_type").and_then(Value::as_str)
            && Family::find(family).is_none()
        {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            let message = format_args!("there is no estimate for model_type {family:?}");
            bail!(settings.problem("model", message).help(format_args!(
                "there is for {}; `--emulator` builds any model and measures its size and memory",
                known.join(", ")
            )));
        }
        let config = Config::read(json, options.seq_length);
        let config = config.with_context(|| format!("cannot use {name}"))?;
        check_mode(settings, options, &config, name)?;
        check_buildable(settings, options, &config, name)?;
        let model = Model::new(&config, options)?;
        let footprint = Footprint::of(&model);
        let mut miss = None;
        if let Some(limit) = options.max_device_memory
            && let Some(how) = limit.miss(footprint.memory.total())
        {
            miss = Some([how, advice::what_fits(settings, &config, options, limit)?]);
        }
        let kv_cache = (model.kv_cache() * config.layers as f64) as u64;
        Ok(Self { footprint, kv_cache, speed: Speed::of(&model), miss })
    }

    /// Fails if the target misses its `max_device_memory`.
    pub fn check_limit(&self, settings: &Settings) -> Result<()> {
        match &self.miss {
            Some([how, advice]) => {
                bail!(settings.problem(MAX_DEVICE_MEMORY.name, how).help(advice))
            }
            None => Ok(()),
        }
    }

    /// Whether the figures include speeds.
    pub fn has_speed(&self) -> bool {
        self.speed.is_some()
    }

    /// The figures, by their names in `--json` and in the manifest.
    pub fn figures(&self) -> Figures {
        let Self { footprint: Footprint { file, memory }, kv_cache, speed, .. } = self;
        let rounded = |value: f64| (value * 1e6).round() / 1e6;
        let figures: [(&str, Value); 5] = [
            ("bmodel_bytes", (*file).into()),
            ("device_bytes", memory.total().into()),
            ("kv_cache_bytes", (*kv_cache).into()),
            ("tokens_per_second", speed.map(|speed| rounded(speed.tokens_per_second)).into()),
            ("first_token_seconds", speed.map(|speed| rounded(speed.first_token_seconds)).into()),
        ];
        figures.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

/// Fails for a mode or a group size that the build of a float checkpoint would refuse.
fn check_buildable(
    settings: &Settings,
    options: &Options,
    config: &Config,
    name: &str,
) -> Result<()> {
    if config.packing.is_some() || config.moved.is_some() {
        return Ok(());
    }
    let mode =
        config.mode(name, options.quantize).map_err(|why| settings.problem("quantize", why))?;
    let group = options.q_group_size;
    let mut widths = [config.hidden, config.ffn, config.heads * config.head_dim].into_iter();
    if let Some(width) = widths.find(|width| mode.has_groups() && group > 0 && width % group != 0) {
        let message =
            format_args!("q_group_size {group} does not divide the width {width} of {name}");
        bail!(settings.problem("q_group_size", message).help("use a divisor, such as 32 or 64"));
    }
    Ok(())
}

/// Fails unless `quantize` and the checkpoint together give the blocks one number of bits.
fn check_mode(settings: &Settings, options: &Options, config: &Config, name: &str) -> Result<()> {
    let (message, help) = match (options.quantize, config.packing) {
        (None, None) => (
            format!("{name} describes a model that is not quantised, so `quantize` must be set"),
            "use \"bf16\", \"w8bf16\" or \"w4bf16\", or their f16 forms for a float16 model",
        ),
        (Some(mode), Some(stored)) if mode.weight_bits() != Some(stored.bits as u8) => (
            format!("the checkpoint has {}-bit weights, so it cannot be {mode}", stored.bits),
            "remove `quantize`",
        ),
        (Some(mode), None) if mode.half().is_none() => (
            format!("a language model cannot be built as {mode}"),
            "use \"bf16\" or \"f16\" for one that is not quantised",
        ),
        _ => return Ok(()),
    };
    bail!(settings.problem("quantize", message).help(help))
}
