//! The keys `fixed_inputs` and `output_names`, and the node that makes the smaller model they ask for.
//!
//! Its output is an ONNX model like any other, so the import, the reference and an evaluation all
//! see the same inputs and outputs.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use mlkiln_cache::TreePath;
use mlkiln_graph::{Estimate, Input, Node};
use mlkiln_onnx::Summary;
use mlkiln_plan::{Planner, Setting, Settings, Type};
use mlkiln_toolchain::ONNX_PYTHON;
use serde_json::{Map, Value, json};

use crate::model::{Format, Model};
use crate::onnx::{OnnxFiles, OnnxModel};
use crate::scripts::{CUT_ONNX, run_script};
use crate::shapes::InputShapes;

/// The key `fixed_inputs`, for the kinds that [cut](cut) their model.
pub const FIXED_INPUTS: Setting = Setting::new(
    "fixed_inputs",
    Type::Map(&Type::Either(&[Type::Flag, Type::Float, Type::Path, Type::List(&NUMBERS)])),
    "Inputs of an ONNX model that become constants: a number, a list or a .npy file for each.",
);
const NUMBERS: Type = Type::Either(&[Type::Flag, Type::Float, Type::List(&Type::Float)]);

/// The key `output_names`, for the kinds that [cut](cut) their model.
pub const OUTPUT_NAMES: Setting = Setting::new(
    "output_names",
    Type::List(&Type::Text),
    "Tensors of an ONNX model to give instead of its outputs.",
);

const FOLDER: &str = "cut";
/// A first guess, for a model like ResNet-18.
const ESTIMATE: Estimate = Estimate { seconds: 1.0, memory: 512 << 20, disk: 0 };

/// `model` as the target's [`FIXED_INPUTS`] and [`OUTPUT_NAMES`] leave it. With either, it is the
/// output of the node `NAME:cut`.
pub fn cut(planner: &Planner, settings: &Settings, model: Model) -> Result<Model> {
    let outputs: Vec<_> = settings.texts(OUTPUT_NAMES.name).into_iter().map(String::from).collect();
    let mut fixed = match settings.json(FIXED_INPUTS.name) {
        Some(Value::Object(fixed)) => fixed,
        _ => Map::new(),
    };
    if fixed.is_empty() && outputs.is_empty() {
        return Ok(model);
    }
    let Some(onnx) = model.onnx() else {
        let key = if fixed.is_empty() { OUTPUT_NAMES.name } else { FIXED_INPUTS.name };
        let problem = settings.problem(key, format_args!("`{key}` is for ONNX models"));
        bail!(problem.help("export the model with the inputs and outputs that you want"));
    };
    if let Some(summary) = onnx.summary() {
        check_names(settings, summary, &fixed, &outputs)?;
    }
    let mut arrays = BTreeMap::<String, Input>::new();
    for value in fixed.values_mut() {
        if let Value::String(written) = value {
            let staged = format!("fixed_{}.npy", arrays.len());
            arrays.insert(staged.clone(), planner.input(settings, FIXED_INPUTS.name, written)?);
            *written = staged;
        }
    }
    let python = mlkiln_toolchain::python(planner, &ONNX_PYTHON)?;
    let script = CUT_ONNX.job(&python, None, OnnxFiles::STAGED, FOLDER)?;
    let id = format!("{}:cut", settings.name());
    let shapes = model.shapes.clone();
    let written = model.written.clone();
    let node = onnx.with_files(planner.graph(), &id.clone(), move |graph, files| {
        let shapes = json!(shapes.fix_dynamic(&files.summary)?);
        let node = Node::new(id.clone(), "cut-onnx", crate::logic::LOWERING)
            .setting("input_shapes", &shapes)
            .setting(FIXED_INPUTS.name, json!(fixed))
            .setting(OUTPUT_NAMES.name, json!(outputs))
            .estimate(ESTIMATE);
        let node = arrays.iter().fold(node, |node, (name, array)| node.input(&**name, array));
        let job =
            script.with_settings(&json!({"shapes": shapes, "fixed": fixed, "outputs": outputs}))?;
        let arrays = arrays.clone();
        let written = written.clone();
        Ok(graph.add(script.declare(files.declare(node)), move |run| {
            let mut job = job.clone();
            files.stage(run, &mut job)?;
            for (name, array) in &arrays {
                job.input(name, run.stage(array)?)?;
            }
            let folder = run_script(run, &job, &written)?;
            run.keep(&folder, FOLDER)
        }))
    })?;
    let file = TreePath::new(format!("{FOLDER}/model.onnx"))?;
    let format = Format::Onnx(OnnxModel::built(&model.written, node, file));
    Ok(Model { format, shapes: InputShapes::InOrder(Vec::new()), ..model })
}

fn check_names(
    settings: &Settings,
    model: &Summary,
    fixed: &Map<String, Value>,
    outputs: &[String],
) -> Result<()> {
    let inputs = || model.inputs.iter().map(|input| input.name.as_str());
    for name in fixed.keys() {
        let message = format_args!("the model has no input `{name}`");
        ensure!(
            inputs().any(|input| input == name),
            settings.problem(FIXED_INPUTS.name, message).suggest(name, inputs())
        );
    }
    let tensors = || model.tensors.iter().map(String::as_str).chain(inputs());
    for name in outputs {
        let message = format_args!("the model has no tensor `{name}`");
        ensure!(
            tensors().any(|tensor| tensor == name),
            settings.item_problem(OUTPUT_NAMES.name, name, message).suggest(name, tensors())
        );
    }
    Ok(())
}
