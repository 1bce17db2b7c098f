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
use mlkiln_plan::figures::Figures;
use mlkiln_plan::{Planner, Settings};
use mlkiln_tpu::device::MAX_DEVICE_MEMORY;
use serde_json::{Map, Value};

use self::footprint::Footprint;
use self::model::Model;
use self::speed::Speed;
use crate::native::{Config, FAMILIES, Family};
use crate::options::Options;
use crate::{outline, pitfalls};

/// What is expected of one target.
pub struct Estimate {
    footprint: Footprint,
    kv_cache: u64,
    speed: Option<Speed>,
    /// How it misses `max_device_memory`, and what would fit.
    pub miss: Option<[String; 2]>,
}

impl Estimate {
    /// The estimate for a target, from its model's configuration. No weights are downloaded.
    pub fn of_target(planner: &Planner, settings: &Settings, options: &Options) -> Result<Self> {
        let mut options = options.clone();
        let (name, config) = outline::read_config(planner, settings, &mut options)?;
        Self::of(settings, &options, &name, &config)
    }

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
        let config = crate::stated::window::check(json, options.seq_length)
            .and_then(|()| Config::read(json, options.seq_length));
        let config = config.with_context(|| format!("cannot use {name}"))?;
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

/// Fails if a model on the hub misses its `max_device_memory`, before its weights are downloaded.
/// Whatever keeps it from having an estimate is left for the build to find.
pub fn check_before_download(
    planner: &Planner,
    settings: &Settings,
    options: &Options,
) -> Result<()> {
    let has_limit = options.max_device_memory.is_some() && !options.only_mlir;
    if has_limit
        && mlkiln_plan::is_on_hub(&options.model)
        && let Ok(estimate) = Estimate::of_target(planner, settings, options)
    {
        estimate.check_limit(settings)?;
    }
    Ok(())
}

/// Fails for a mode or a group size that a build would refuse.
fn check_buildable(
    settings: &Settings,
    options: &Options,
    config: &Config,
    name: &str,
) -> Result<()> {
    let mode = config.mode(name, options.quantize);
    let mode = mode.map_err(|why| settings.problem("quantize", why))?;
    options.check_mode(settings, &mode.to_string())?;
    if config.packing.is_some() {
        return Ok(());
    }
    let Config { hidden, ffn, heads, head_dim, .. } = *config;
    let widths = [
        ("q_proj", hidden),
        ("k_proj", hidden),
        ("v_proj", hidden),
        ("o_proj", heads * head_dim),
        ("gate_proj", hidden),
        ("up_proj", hidden),
        ("down_proj", ffn),
    ];
    pitfalls::check_widths_fit(settings, options, &widths.repeat(config.layers as usize))
}
