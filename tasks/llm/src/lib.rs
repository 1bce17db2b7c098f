//! The `llm` kind: a language model's checkpoint as a bmodel and its `config/`.
//!
//! A front end turns the checkpoint into pieces, each a module of MLIR with references to its weights;
//! [`Assembly`] has them compiled or linked, combined and checked. Everything that can be checked
//! without compiling is checked while planning: the settings, config.json, and the name, type and shape
//! of every tensor. A tensor that no piece reads stops the build.

mod assemble;
mod bridge;
mod checkpoint;
pub mod commands;
mod config;
mod config_folder;
mod contract;
mod converters;
mod family;
mod gguf;
mod json;
mod keys;
mod location;
mod mlir;
mod native;
mod nets;
mod options;
mod packing;
mod pieces;
mod pitfalls;
mod rotary;
mod route;
mod summary;
mod unread;
mod values;

mlkiln_logic::include_digests!();

use anyhow::Result;
use mlkiln_plan::{Kind, Planned, Planner, Settings};
use mlkiln_tpu::Compiler;

pub use assemble::{Assembly, Member, main_output};
pub use checkpoint::{Checkpoint, Dtype, Tensor};
pub use contract::{Contract, Sizes};
pub use converters::{CONVERTERS, Converter};
pub use gguf::{Gguf, GgufTensor};
pub use location::Location;
pub use options::{Frontend, Options, Strategy};
pub use route::{PROVEN_VERSION, converter_for, obstacle};
pub use summary::{Quantisation, Summary};
pub use unread::Allowed;

use config_folder::{CONFIG_FOLDER, add_config};

/// `[llm.NAME]` in Build.toml.
pub const KIND: Kind = Kind {
    name: "llm",
    about: "A language model, compiled to a bmodel for Sophgo's TPUs.",
    keys: keys::KEYS,
    plan,
    commands: crate::commands::COMMANDS,
};

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let (target, graph) = (settings.name(), planner.graph());
    let options = Options::read(settings)?;
    let location = Location::find(planner, settings, &options.model)?;
    let checkpoint = location.open(planner, &options.model)?;
    pitfalls::check(settings, &options, checkpoint.as_deref())?;
    let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
    let bridged = route::is_bridged(settings, &options, checkpoint.as_deref(), &toolchain.version)?;
    let compiler = planner.shared("", || {
        Compiler::new(
            toolchain.tool.clone(),
            &toolchain.version,
            mlkiln_toolchain::cmake(planner)?.tool.clone(),
        )
    })?;
    let assembly = Assembly { graph, compiler: &compiler, target, options: &options };
    let planned = match checkpoint.as_deref() {
        Some(checkpoint) if !bridged => plan_native(planner, settings, &assembly, checkpoint)?,
        checkpoint => bridge::plan(planner, settings, &assembly, &location, checkpoint)?,
    };
    let mut planned = planned.provenance("toolchain", format!("tpu_mlir {}", toolchain.version));
    if let Some(checkpoint) = checkpoint.filter(|_| !options.only_mlir) {
        // No mode takes less than four bits for a weight.
        let elements =
            checkpoint.tensors.values().map(|tensor| tensor.shape.iter().product::<u64>());
        planned = planned.at_least(elements.sum::<u64>() / 2);
    }
    if let Location::Hub(snapshot) = &location {
        planned = planned.provenance("revision", snapshot.commit.clone());
    }
    Ok(planned)
}

fn plan_native(
    planner: &Planner,
    settings: &Settings,
    assembly: &Assembly,
    checkpoint: &Checkpoint,
) -> Result<Planned> {
    let Assembly { graph, target, options, .. } = *assembly;
    let converted = native::convert(planner, settings, options, checkpoint)?;
    let blocks = converted.members.iter().find(|member| member.piece.name == "block_0");
    let mode = blocks.map(|block| block.piece.deploy.quantize.to_string());
    let model = assembly.add(converted.members, &converted.contract)?;
    let (to, from) = main_output(target, options);
    let config = add_config(graph, target, checkpoint, converted.embedding);
    Planned::default()
        .provenance("quantize", mode)
        .provenance("dynamic", options.dynamic)
        .add(&to, model, from)?
        .add(CONFIG_FOLDER, config, CONFIG_FOLDER)
}
