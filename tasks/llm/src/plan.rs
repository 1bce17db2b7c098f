//! Plans one target: finds its model, checks its settings, and hands it to a front end.

use anyhow::Result;
use mlkiln_plan::{Planned, Planner, Settings};
use mlkiln_tpu::Compiler;

use crate::assemble::Assembly;
use crate::checkpoint::Checkpoint;
use crate::converters::Converter;
use crate::location::Location;
use crate::options::Options;
use crate::summary::Summary;
use crate::{bridge, native, pitfalls, route};

/// Adds a target's nodes to the graph.
pub fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let target = settings.name();
    let graph = planner.graph();
    let options = Options::read(settings)?;
    let location = Location::find(planner, settings, &options.model)?;
    let checkpoint = location.open(planner, &options.model)?;
    pitfalls::check(target, &options, checkpoint.as_deref())?;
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
        Some(checkpoint) if !bridged => native::plan(planner, settings, &assembly, checkpoint)?,
        checkpoint => {
            let planned = bridge::plan(planner, settings, &assembly, &location, checkpoint)?;
            with_bridged_provenance(planned, &options, checkpoint)
        }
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

/// Adds what the settings and config.json tell of a bridged conversion. The converter's own answer comes
/// too late for a plan; it is in the settings of `TARGET:pieces`.
fn with_bridged_provenance(
    planned: Planned,
    options: &Options,
    checkpoint: Option<&Checkpoint>,
) -> Planned {
    let summary = checkpoint.and_then(|checkpoint| Summary::of_config(&checkpoint.config).ok());
    let converter = summary.as_ref().and_then(|summary| Converter::find(&summary.family));
    let asked = options.quantize.map_or("auto".to_owned(), |mode| mode.to_string());
    let is_dynamic = options.dynamic || converter.is_some_and(|row| row.always_dynamic);
    let planned = planned
        .provenance("quantize", summary.and_then(|summary| summary.own_mode()).unwrap_or(asked))
        .provenance("dynamic", is_dynamic);
    match converter {
        Some(converter) => planned.provenance("converter", converter.class),
        None => planned,
    }
}
