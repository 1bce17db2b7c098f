//! The nodes that run the compiled model on each sample of a dataset, beside its ONNX file.

use anyhow::{Result, bail};
use mlkiln_codegen::Interface;
use mlkiln_exec::{Command, Job, Staged};
use mlkiln_graph::{Estimate, Node, NodeRef};
use mlkiln_import::{Model, OnnxFiles, OnnxModel};
use mlkiln_plan::{Planner, Settings};
use mlkiln_samples::{Evaluation, Execution, SCORES, script};
use mlkiln_stablehlo::Type;
use mlkiln_toolchain::ONNX_PYTHON;
use serde_json::{Value, json};

use crate::compiler::PROGRAM;
use crate::runner::Runner;

const SCRIPT: &str = "scores.py";

/// A first guess, for a model like ResNet-18.
const ESTIMATE: Estimate = Estimate { seconds: 10.0, memory: 1 << 30, disk: 0 };

/// The target's ONNX model. No other kind of model can be measured.
pub fn reference(settings: &Settings, model: &Model) -> Result<OnnxModel> {
    let Some(onnx) = model.onnx() else {
        let message =
            format!("`eval` compares with onnxruntime, and `{}` is no ONNX model", model.written);
        bail!(settings.problem("model", message).help("export it as .onnx, or use `check`"));
    };
    Ok(onnx.clone())
}

/// Adds `NAME:eval`, which measures `program`, the compiled `model`. It runs through `runner`.
pub fn evaluate(
    planner: &Planner,
    name: &str,
    model: OnnxModel,
    (program, runner): (NodeRef, Option<Runner>),
    evaluation: &Evaluation,
) -> Result<NodeRef> {
    let python = mlkiln_toolchain::python(planner, &ONNX_PYTHON)?;
    let mut job = Job { tools: vec![python.tool.clone()], ..Job::default() };
    let started = runner.as_ref().map(|runner| runner.prepare(planner, &mut job)).transpose()?;
    let (start, runner_files) = started.unwrap_or_default();
    let command = Command::new(python.program()).args(["-B", "-s", SCRIPT]).args(start.arguments);
    job.commands.push(command.arg(format!("./{PROGRAM}")));
    // The program keeps its tensors until it ends.
    let variables =
        [("ASAN_OPTIONS", "detect_leaks=0"), ("OMP_NUM_THREADS", "1"), ("PYTHONUTF8", "1")];
    job.env.extend(variables.map(|(name, value)| (name.to_owned(), value.into())));
    job.input(SCRIPT, Staged::Script(include_str!("scores.py")))?;
    script::prepare(&mut job)?;

    let place = if runner.is_some() { "and run through its `runner`" } else { "for this machine" };
    let description = format!("the generated C, compiled {place}");
    let execution = Execution { name: "c".to_owned(), description, layers: Vec::new() };
    evaluation.add(planner.graph(), name, execution, move |graph, id, samples| {
        let job = job.clone();
        let runner_files = runner_files.clone();
        let samples = samples.to_vec();
        model.with_files(graph, &id.clone(), move |graph, onnx| {
            let node = Node::new(id.clone(), "c scores", crate::logic::CHECK).estimate(ESTIMATE);
            let node =
                job.tools.iter().fold(node.job(&job), Node::tool).result_of("program", program);
            let node = Runner::declare(onnx.declare(node), &runner_files);
            let job = job.clone();
            let samples = samples.clone();
            Ok(graph.add(script::declare(node, &Value::Null, &samples), move |run| {
                let mut job = job.clone();
                onnx.stage(run, &mut job)?;
                job.input(PROGRAM, Staged::Stored(run.content(program, PROGRAM)?.clone()))?;
                script::stage(run, &mut job, &describe(&run.facts(program)?), &samples)?;
                let scores: Value = script::answer(&run.execute(&job)?, &samples)?;
                run.output_bytes(SCORES, scores.to_string())
            }))
        })
    })
}

/// The script's settings: how the program holds each tensor.
fn describe(interface: &Interface) -> Value {
    let held = |ty: &Type| json!({"element": interface.profile.held_as(ty.element).name(), "shape": ty.shape});
    let each = |types: &[Type]| types.iter().map(held).collect::<Vec<_>>();
    json!({"onnx": OnnxFiles::STAGED, "inputs": each(&interface.inputs), "outputs": each(&interface.outputs)})
}
