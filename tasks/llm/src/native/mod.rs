//! The Rust front end: the MLIR of the families in [`FAMILIES`], written with no Python.
//!
//! All that can be checked without compiling is checked while planning: config.json, and the name,
//! type and shape of every tensor. No tensor's values are read until a piece is compiled or linked.

mod activation;
mod biases;
mod blocks;
mod calibration;
mod config;
mod convert;
mod family;
mod float_model;
mod json;
mod language;
mod mlir;
mod names;
mod nets;
mod packing;
mod pieces;
mod rotary;
mod tower;
mod values;

use anyhow::Result;
use mlkiln_plan::{Planned, Planner, Settings};

pub use self::biases::stray_biases;
pub use self::blocks::GROUP as GGUF_GROUP;
pub use self::config::Config;
pub use self::convert::{check, check_settings, obstacle};
pub use self::family::{Design, FAMILIES, Family};
pub use self::float_model::{FloatModel, FloatPiece};
pub use self::json::Object;
pub use self::language::{TEXT_CONFIG, is_on, language_settings, levels};
pub use self::names::{standard_name, standardised};
pub use self::packing::Packing;
pub use self::tower::Tower;
use crate::assemble::{Assembly, main_output};
use crate::built::Built;
use crate::checkpoint::Checkpoint;
use crate::config_folder::{CONFIG_FOLDER, add_config};

/// Plans a target.
pub fn plan(
    planner: &Planner,
    settings: &Settings,
    assembly: &Assembly,
    checkpoint: &Checkpoint,
) -> Result<Planned> {
    let Assembly { graph, target, options, .. } = *assembly;
    let converted = convert::convert(planner, settings, options, checkpoint)?;
    let mode = converted.quantize.to_string();
    let model = assembly.add(converted.members, &converted.contract)?;
    let (to, from) = main_output(target, options);
    let host_embedding = converted.embedding.as_ref().map(|(_, dtype)| *dtype);
    let config = add_config(graph, target, checkpoint, converted.embedding);
    Built {
        checkpoint: checkpoint.clone(),
        options: options.clone(),
        model,
        config,
        host_embedding,
    }
    .register(planner, target)?;
    Planned::default()
        .provenance("quantize", mode)
        .provenance("dynamic", options.dynamic)
        .add(&to, model, from)?
        .add(CONFIG_FOLDER, config, CONFIG_FOLDER)
}
