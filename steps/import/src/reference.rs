//! What onnxruntime or torch makes of a model, for checks to compare with.

use anyhow::{Result, bail};
use mlkiln_exec::Job;
use mlkiln_graph::{Estimate, Finished, Graph, Input, Node, NodeRef};
use mlkiln_plan::Planner;
use mlkiln_toolchain::ONNX_PYTHON;
use serde_json::{Value, json};

use crate::model::{Format, Model};
use crate::onnx::OnnxFiles;
use crate::scripts::{
    EXPORT_FILE, EXPORT_REFERENCE, ONNX_REFERENCE, ScriptJob, run_script, torch_python,
};

const FOLDER: &str = "values";

/// A first guess, for a model like ResNet-18. Most of the time goes into starting Python.
const ESTIMATE: Estimate = Estimate { seconds: 3.0, memory: 1 << 30, disk: 0 };

/// The output of [`reference()`] that holds one array. `side` is "input", "output" or "allowance":
/// how far another order of rounding may move each element of that output.
pub fn reference_file(side: &str, number: usize) -> String {
    format!("{FOLDER}/{side}_{number}.npy")
}

/// Adds `NAME:reference`, which runs `model` as the user wrote it: on the .npy files `inputs`, or if
/// there are none, on values drawn from `seed`.
pub fn reference(
    planner: &Planner,
    name: &str,
    model: &Model,
    inputs: Vec<Input>,
    seed: u64,
) -> Result<NodeRef> {
    let id = format!("{name}:reference");
    let written = model.written.clone();
    match &model.format {
        Format::Onnx(onnx) => {
            let python = mlkiln_toolchain::python(planner, &ONNX_PYTHON)?;
            let script = ONNX_REFERENCE.job(&python, None, OnnxFiles::STAGED, FOLDER)?;
            let reference = Reference { script, written, inputs, seed };
            let shapes = model.shapes.clone();
            onnx.with_files(planner.graph(), &id.clone(), move |graph, files| {
                let settings = json!({"shapes": shapes.fix_dynamic(&files.summary)?});
                let node = Node::new(id.clone(), "onnxruntime", crate::logic::REFERENCE);
                let node = files.declare(node);
                reference.add(graph, node, settings, move |done, job| files.stage(done, job))
            })
        }
        Format::Export(file) => {
            let script =
                EXPORT_REFERENCE.job(&torch_python(planner)?, None, EXPORT_FILE, FOLDER)?;
            let node = Node::new(id, "torch", crate::logic::REFERENCE)
                .input("model", file)
                .setting("trust_remote_code", model.is_trusted);
            let file = file.clone();
            let reference = Reference { script, written, inputs, seed };
            reference.add(planner.graph(), node, model.export_settings(), move |done, job| {
                job.input(EXPORT_FILE, done.stage(&file)?).map(drop)
            })
        }
        Format::Mlir(..) => bail!("only an ONNX or .pt2 model has a reference"),
    }
}

/// A run of a model, of either format.
#[derive(Clone)]
struct Reference {
    script: ScriptJob,
    /// The model's name in Build.toml.
    written: String,
    inputs: Vec<Input>,
    seed: u64,
}

impl Reference {
    /// Adds `node`, which is keyed on the model that `stage` puts into a job.
    fn add(
        &self,
        graph: &Graph,
        node: Node,
        mut settings: Value,
        stage: impl Fn(&Finished, &mut Job<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<NodeRef> {
        let Self { script, written, inputs, seed } = self.clone();
        let mut node =
            script.declare(node).estimate(ESTIMATE).setting("input_shapes", &settings["shapes"]);
        for (number, input) in inputs.iter().enumerate() {
            node = node.input(format!("input {number}"), input);
        }
        if inputs.is_empty() {
            node = node.setting("seed", seed);
        }
        let names: Vec<_> = (0..inputs.len()).map(|number| format!("given_{number}.npy")).collect();
        settings["inputs"] = json!(names);
        settings["seed"] = json!(seed);
        let job = script.with_settings(&settings)?;
        Ok(graph.add(node, move |run| {
            let mut job = job.clone();
            stage(run, &mut job)?;
            for (name, input) in names.iter().zip(&inputs) {
                job.input(name, run.stage(input)?)?;
            }
            let folder = run_script(run, &job, &written)?;
            run.keep(&folder, FOLDER)
        }))
    }
}
