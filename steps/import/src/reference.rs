//! What onnxruntime makes of a model, for checks to compare with.

use anyhow::{Context, Result};
use mlkiln_graph::{Estimate, Input, Node, NodeRef};
use mlkiln_plan::Planner;
use mlkiln_toolchain::ONNX_PYTHON;
use serde_json::json;

use crate::model::Model;
use crate::onnx::OnnxFiles;
use crate::scripts::{REFERENCE, run_script};

const FOLDER: &str = "values";

/// A first guess, for a model like ResNet-18. Most of the time goes into starting Python.
const ESTIMATE: Estimate = Estimate { seconds: 2.0, memory: 512 << 20, disk: 0 };

/// The output of [`onnxruntime_reference`] that holds one array. `side` is "input" or "output".
pub fn reference_file(side: &str, number: usize) -> String {
    format!("{FOLDER}/{side}_{number}.npy")
}

/// Adds `NAME:reference`, which runs an ONNX `model`, as the user wrote it, in onnxruntime: on the
/// .npy files `inputs`, or if there are none, on values drawn from `seed`.
pub fn onnxruntime_reference(
    planner: &Planner,
    name: &str,
    model: &Model,
    inputs: Vec<Input>,
    seed: u64,
) -> Result<NodeRef> {
    let onnx = model.onnx().context("onnxruntime runs only ONNX models")?;
    let python = mlkiln_toolchain::python(planner, &ONNX_PYTHON)?;
    let script = REFERENCE.job(&python, None, OnnxFiles::STAGED, FOLDER)?;
    let id = format!("{name}:reference");
    let shapes = model.shapes.clone();
    let written = model.written.clone();
    onnx.with_files(planner.graph(), &id.clone(), move |graph, files| {
        let shapes = json!(shapes.fix_dynamic(&files.summary)?);
        let node = Node::new(id.clone(), "onnxruntime", crate::logic::REFERENCE).estimate(ESTIMATE);
        let mut node = script.declare(files.declare(node)).setting("input_shapes", &shapes);
        for (number, input) in inputs.iter().enumerate() {
            node = node.input(format!("input {number}"), input);
        }
        if inputs.is_empty() {
            node = node.setting("seed", seed);
        }
        let names: Vec<_> = (0..inputs.len()).map(|number| format!("given_{number}.npy")).collect();
        let job =
            script.with_settings(&json!({"shapes": shapes, "inputs": names, "seed": seed}))?;
        let inputs = inputs.clone();
        let written = written.clone();
        Ok(graph.add(node, move |run| {
            let mut job = job.clone();
            files.stage(run, &mut job)?;
            for (name, input) in names.iter().zip(&inputs) {
                job.input(name, run.stage(input)?)?;
            }
            let folder = run_script(run, &job, &written)?;
            run.keep(&folder, FOLDER)
        }))
    })
}
