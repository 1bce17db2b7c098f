//! What onnxruntime makes of a model, for checks to compare with.

use anyhow::{Result, bail};
use mlkiln_exec::Job;
use mlkiln_graph::{Input, Node, NodeRef};
use mlkiln_onnx::MODEL_FILE;
use mlkiln_plan::{Planner, Settings};
use mlkiln_toolchain::ONNX_PYTHON;
use serde_json::json;

use crate::model::{File, Model};
use crate::scripts::{Program, REFERENCE};

const FOLDER: &str = "values";

/// The output of [`onnxruntime_reference`] that holds the model's `input` or `output` `number`.
pub fn reference_file(side: &str, number: usize) -> String {
    format!("{FOLDER}/{side}_{number}.npy")
}

/// Adds `NAME:reference`, which runs the target's `model`, as the user wrote it, in onnxruntime:
/// on the .npy files `inputs`, or if there are none, on values drawn from `seed`. Gives
/// `None` unless the model is ONNX.
pub fn onnxruntime_reference(
    planner: &Planner,
    settings: &Settings,
    inputs: Vec<Input>,
    seed: u64,
) -> Result<Option<NodeRef>> {
    let model = Model::find(planner, settings, true)?;
    let File::Onnx(onnx) = &model.file else { return Ok(None) };
    if let Some(wanted) = onnx.model.summary().map(|summary| summary.inputs.len())
        && ![0, wanted].contains(&inputs.len())
    {
        let message = format!("`check` has {} inputs, and the model {wanted}", inputs.len());
        bail!(settings.problem("check", message));
    }
    let python = mlkiln_toolchain::python(planner, &ONNX_PYTHON)?;
    let program =
        Program { script: &REFERENCE, python, packages: None, model: model.written().to_owned() };
    let mut node =
        Node::new(format!("{}:reference", settings.name()), "onnxruntime", crate::logic::ALL);
    for (number, input) in inputs.iter().enumerate() {
        node = node.input(format!("input {number}"), input);
    }
    if inputs.is_empty() {
        node = node.setting("seed", seed);
    }
    let onnx = onnx.clone();
    Ok(Some(planner.graph().add(program.declare(onnx.declare(node)), move |run| {
        let mut job = Job::default();
        let summary = onnx.model.stage(run, &mut job, "model")?;
        let names: Vec<_> = (0..inputs.len()).map(|number| format!("given_{number}.npy")).collect();
        for (name, input) in names.iter().zip(&inputs) {
            job.input(name, run.stage(input)?)?;
        }
        let settings =
            json!({"shapes": onnx.fixed_shapes(&summary)?, "inputs": names, "seed": seed});
        let folder = program.run(run, job, &settings, (&format!("model/{MODEL_FILE}"), FOLDER))?;
        run.keep(&folder, FOLDER)
    })))
}
