//! Plans one target: finds its model, checks its settings, and hands it to a front end.

use std::path::Path;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_plan::figures::{ESTIMATE, RUNTIMES};
use mlkiln_plan::{Planned, Planner, Settings};
use mlkiln_tpu::Compiler;

use crate::assemble::Assembly;
use crate::checkpoint::Checkpoint;
use crate::estimate::Estimate;
use crate::location::Location;
use crate::options::Options;
use crate::runtime::programs;
use crate::{bridge, gguf, native, pitfalls, route};

/// Adds a target's nodes to the graph.
pub fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let target = settings.name();
    let graph = planner.graph();
    let options = Options::read(settings)?;
    let location = Location::find(planner, settings, &options.model)?;
    let checkpoint = location.open(planner, &options.model)?;
    if let (Location::Folder(folder), Some(checkpoint)) = (&location, &checkpoint) {
        refuse_delivered_files(planner, settings, &options, folder, checkpoint)?;
    }
    pitfalls::check_settings(settings, &options)?;
    if let Some(checkpoint) = &checkpoint {
        pitfalls::check_checkpoint(settings, &options, checkpoint)?;
    } else if let Location::Gguf(path) = &location {
        pitfalls::check_gguf(planner, settings, &options, path)?;
    }
    let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
    let bridged = route::is_bridged(settings, &options, checkpoint.as_deref(), &toolchain.version)?;
    if bridged {
        pitfalls::refuse_native_keys(settings, &options)?;
    }
    let compiler = Compiler::of(planner)?;
    let assembly = Assembly { graph, compiler: &compiler, target, options: &options };
    let planned = match checkpoint.as_deref() {
        Some(checkpoint) if !bridged => native::plan(planner, settings, &assembly, checkpoint)?,
        checkpoint => bridge::plan(planner, settings, &assembly, &location, checkpoint)?,
    };
    let planned = crate::eval::add_gate(planner, settings, planned)?;
    let mut planned = planned.provenance("toolchain", format!("tpu_mlir {}", toolchain.version));
    if !options.only_mlir {
        let family = match (checkpoint.as_deref(), &location) {
            (None, Location::Gguf(path)) => gguf::model_type(planner.files(), path)?,
            (checkpoint, _) => checkpoint.and_then(Checkpoint::model_type).unwrap_or("").to_owned(),
        };
        planned = planned.provenance(RUNTIMES, programs::fitting(settings, &options, &family)?);
        // A bridged model may have no estimate. Its bmodel is held to `max_device_memory` all the same.
        if let Some(checkpoint) = checkpoint.as_deref()
            && let Ok(estimate) =
                Estimate::of(settings, &options, &checkpoint.config_name(), &checkpoint.config)
        {
            estimate.check_limit(settings)?;
            planned = planned.provenance(ESTIMATE, estimate.figures());
        }
    }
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

/// Refuses a file of the model in `folder` that is a link into a delivered folder.
fn refuse_delivered_files(
    planner: &Planner,
    settings: &Settings,
    options: &Options,
    folder: &Path,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let is_read =
        |name: &&str| [".safetensors", ".bin", ".json"].iter().any(|end| name.ends_with(end));
    let names = checkpoint.file_names.iter().map(String::as_str).filter(is_read);
    for name in names.chain(checkpoint.config_files.keys().map(TreePath::as_str)) {
        planner.ensure_ordinary(settings, "model", &options.model, &folder.join(name))?;
    }
    Ok(())
}
