//! The `cnn` kind: an ONNX model as a bmodel, by way of tpu_mlir's own scripts.
//!
//! ```text
//! ONNX -> :transform -+---------------+-> :deploy -+-> :combine
//!                     +-> :calibrate -+            +-> :check
//! ```
//!
//! Each node is keyed on only what it uses. So one transform serves every chip and number format,
//! and one calibration every chip and batch size, also across targets.

mod arguments;
mod calibrate;
mod check;
mod chip;
mod deploy;
mod keys;
mod layers;
mod model_file;
mod samples;
mod scripts;
mod shapes;
mod target;
mod transform;
mod transformed;

mlkiln_logic::include_digests!();

use std::collections::BTreeMap;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_graph::Input;
use mlkiln_plan::{Kind, Planned, Planner, Settings};
use mlkiln_tpu::{CombineInput, combine};

use crate::calibrate::calibrate;
use crate::check::Compiled;
use crate::scripts::Scripts;
use crate::target::{Target, Thresholds};
use crate::transformed::{CALIBRATION_TABLE, Transformed};

/// `[cnn.NAME]` in Build.toml.
pub const KIND: Kind = Kind {
    name: "cnn",
    about: "An ONNX model, compiled to a bmodel for Sophgo's TPUs.",
    keys: keys::KEYS,
    plan,
    commands: mlkiln_plan::commands::Commands {
        model_file: Some(model_file::COMMANDS),
        ..mlkiln_plan::commands::Commands::NONE
    },
};

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let name = settings.name();
    let graph = planner.graph();
    let target = Target::read(planner, settings)?;
    let scripts = planner.shared("", || {
        let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
        let bare = mlkiln_tpu::toolchain_job(&toolchain.tool);
        Scripts::new(planner, &toolchain.tool, &toolchain.version, bare)
    })?;
    let id = |batch: Option<u64>, step: &str| match batch {
        Some(size) => format!("{name}/batch_{size}:{step}"),
        None => format!("{name}:{step}"),
    };
    let mut transforms = BTreeMap::new();
    let mut transform = |batch| -> Result<Transformed> {
        if let Some(model) = transforms.get(&batch) {
            return Ok(*model);
        }
        let model = target.transform.add(graph, &scripts, id(batch, "transform"), batch)?;
        Ok(*transforms.entry(batch).or_insert(model))
    };
    let (batches, calibration_batch) = match target.batch_sizes.is_empty() {
        true => (vec![None], None),
        false => (target.batch_sizes.iter().copied().map(Some).collect(), Some(1)),
    };

    let mut calibrated = None;
    let table = match target.thresholds {
        Thresholds::NotNeeded => None,
        Thresholds::Given(table) => Some(table),
        Thresholds::Calibrated(samples) => {
            let model = transform(calibration_batch)?;
            let arguments = &target.calibration_arguments;
            let node =
                calibrate(graph, &scripts, id(None, "calibrate"), model, samples, arguments)?;
            calibrated = Some(node);
            Some(Input::Output(node, TreePath::new(CALIBRATION_TABLE)?))
        }
    };
    let deployment = &target.deployment;
    let mut planned = Planned::new();
    let mut parts = Vec::new();
    for batch in batches {
        let model = transform(batch)?;
        let node = deployment.add(graph, &scripts, id(batch, "deploy"), model, table.as_ref())?;
        if let Some(check) = &target.check {
            let file = deployment.output();
            let compiled = Compiled { node, file, transformed: model, calibration: table.clone() };
            planned = planned.after(check.add(graph, &scripts, id(batch, "check"), compiled)?);
        }
        parts.push(CombineInput {
            name: format!("batch {}", batch.unwrap_or(1)),
            node,
            counts: true,
        });
    }
    let compiled = match &parts[..] {
        [only] => only.node,
        _ => combine(graph, id(None, "combine"), parts)?,
    };

    let planned = planned
        .add(&format!("{name}.{}", deployment.chip.extension), compiled, &deployment.output())?
        .provenance("toolchain", format!("tpu_mlir {}", scripts.version));
    match calibrated {
        Some(node) => planned.add(CALIBRATION_TABLE, node, CALIBRATION_TABLE),
        None => Ok(planned),
    }
}
