//! The `cnn` kind: an ONNX model as a bmodel, by way of tpu_mlir's own scripts.
//!
//! ```text
//! ONNX -> :transform -+---------------+-> :deploy -> :combine
//!                     +-> :calibrate -+
//! ```
//!
//! Each node is keyed on only what it uses. So one transform serves every chip and number format,
//! and one calibration every chip and batch size, also across targets.

mod arguments;
mod chip;
mod keys;
mod samples;
mod scripts;
mod shapes;
mod steps;

mlkiln_logic::include_digests!();

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use mlkiln_graph::{Input, NodeRef};
use mlkiln_onnx::OnnxModel;
use mlkiln_plan::{Kind, Planned, Planner, Settings};
use mlkiln_tpu::{Part, combine};

use crate::arguments::Arguments;
use crate::chip::Chip;
use crate::samples::Samples;
use crate::scripts::Scripts;
use crate::shapes::Written;
use crate::steps::{Deployment, Steps, TABLE, TestInput};

/// `[cnn.NAME]` in Build.toml.
pub const KIND: Kind = Kind {
    name: "cnn",
    about: "An ONNX model, compiled to a bmodel for Sophgo's TPUs.",
    keys: keys::KEYS,
    plan,
    commands: mlkiln_plan::commands::Commands::NONE,
};

/// Where the thresholds of an int8 model come from.
enum Thresholds {
    NotNeeded,
    Given(Input),
    Calibrated(Samples),
}

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let (target, graph) = (settings.name(), planner.graph());
    let chip = Chip::read(settings)?;
    let (transforming, deploying) = (Arguments::transform(settings)?, Arguments::deploy(settings)?);
    let calibrating = Arguments::calibration(settings)?;
    let thresholds = thresholds(planner, settings)?;
    let (test, quantize_table) =
        (test_input(planner, settings)?, file(planner, settings, "quantize_table")?);
    let (model, shapes) = (OnnxModel::find(planner, settings, "model")?, Written::read(settings)?);
    if let Some(Err(error)) = model.summary().map(|summary| shapes.resolve(summary, None)) {
        let key = if settings.has("input_shapes") { "input_shapes" } else { "model" };
        bail!(settings.problem(key, error));
    }

    let steps = Steps { graph, scripts: planner.shared("", || Scripts::find(planner))?, test };
    let id = |batch: Option<u64>, step: &str| match batch {
        Some(size) => format!("{target}/batch_{size}:{step}"),
        None => format!("{target}:{step}"),
    };
    let mut transforms = BTreeMap::new();
    let mut transform = |batch| -> Result<NodeRef> {
        if let Some(node) = transforms.get(&batch) {
            return Ok(*node);
        }
        let node =
            steps.transform(id(batch, "transform"), &model, (&shapes, batch), &transforming)?;
        Ok(*transforms.entry(batch).or_insert(node))
    };
    let sizes: BTreeSet<_> = settings.integers("batch_sizes").into_iter().map(Some).collect();
    let (batches, calibrated_at) =
        if sizes.is_empty() { ([None].into(), None) } else { (sizes, Some(1)) };

    let (calibration, made_table) = match thresholds {
        Thresholds::NotNeeded => (None, None),
        Thresholds::Given(table) => (Some(table), None),
        Thresholds::Calibrated(samples) => {
            let transformed = transform(calibrated_at)?;
            let node = steps.calibrate(id(None, "calibrate"), transformed, samples, calibrating)?;
            (Some(steps::output(node, TABLE)?), Some(node))
        }
    };
    let takes_raw_images = settings.flag("fuse_preprocess");
    let deployment =
        Deployment { chip, arguments: deploying, calibration, quantize_table, takes_raw_images };
    let mut parts = Vec::new();
    for batch in batches {
        let node = steps.deploy(id(batch, "deploy"), transform(batch)?, &deployment)?;
        parts.push(Part { name: format!("batch {}", batch.unwrap_or(1)), node, counts: true });
    }
    let compiled = match &parts[..] {
        [only] => only.node,
        _ => combine(graph, id(None, "combine"), parts)?,
    };

    let extension = chip.extension;
    let planned = Planned::new()
        .add(&format!("{target}.{extension}"), compiled, &format!("model.{extension}"))?
        .provenance("toolchain", format!("tpu_mlir {}", steps.scripts.version));
    match made_table {
        Some(node) => planned.add(TABLE, node, TABLE),
        None => Ok(planned),
    }
}

fn file(planner: &Planner, settings: &Settings, key: &str) -> Result<Option<Input>> {
    settings.text(key).map(|written| planner.input(settings, key, written)).transpose()
}

fn thresholds(planner: &Planner, settings: &Settings) -> Result<Thresholds> {
    if settings.text("quantize") != Some("int8") {
        return Ok(Thresholds::NotNeeded);
    }
    let sources = ["dataset", "calibration", "calibration_table"];
    match sources.into_iter().filter(|key| settings.has(key)).collect::<Vec<_>>()[..] {
        [key @ "calibration_table"] => {
            let written = settings.text(key).unwrap_or_default();
            Ok(Thresholds::Given(planner.input(settings, key, written)?))
        }
        [key] => Ok(Thresholds::Calibrated(Samples::find(planner, settings, key)?)),
        [] => bail!(settings.problem("quantize", "int8 needs calibration").help(
            "name a folder of samples as `dataset`, or a finished table as `calibration_table`"
        )),
        [first, second, ..] => {
            let message = format!("`{first}` and `{second}` cannot both be set");
            bail!(settings.problem(second, message).help("remove one"))
        }
    }
}

fn test_input(planner: &Planner, settings: &Settings) -> Result<Option<TestInput>> {
    let Some(input) = file(planner, settings, "test_input")? else { return Ok(None) };
    let written = settings.text("test_input").unwrap_or_default().to_lowercase();
    let name = match written.rsplit('.').next().unwrap_or_default() {
        "npy" | "npz" if settings.flag("fuse_preprocess") => {
            bail!(
                settings
                    .problem("test_input", "with `fuse_preprocess`, `test_input` must be an image")
            )
        }
        extension @ ("jpg" | "jpeg" | "png" | "yuv" | "npy" | "npz") => {
            format!("test_input.{extension}")
        }
        _ => bail!(
            settings.problem("test_input", "`test_input` must be a .jpg, .png, .npy or .npz file")
        ),
    };
    Ok(Some(TestInput { input, name }))
}
