//! The three nodes: transform, calibrate and deploy.

use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::TreePath;
use mlkiln_exec::{Job, Staged};
use mlkiln_graph::{Estimate, Finished, Graph, Input, Node, NodeRef};
use mlkiln_onnx::{MODEL_FILE, OnnxModel};
use mlkiln_tpu::bmodel;

use crate::arguments::Arguments;
use crate::chip::{BMODEL, Chip};
use crate::samples::{self, Samples};
use crate::scripts::{Script, Scripts};
use crate::shapes::Written;

/// The output of a calibration.
pub const TABLE: &str = "calibration_table.txt";
const TOP: &str = "top.mlir";
const WEIGHTS: &str = "top_weights.npz";
const TEST_INPUTS: &str = "inputs.npz";
const REFERENCE: &str = "reference.npz";
const QUANTIZE_TABLE: &str = "quantize_table.txt";

const TRANSFORM: Script = Script {
    file: "model_transform.py",
    key: "transform_args",
    inaccurate: "the imported model disagrees with onnxruntime on `test_input`; if the tensors \
                 below do not matter, name them in `excepts`",
};
const CALIBRATE: Script =
    Script { file: "run_calibration.py", key: "calibration_args", inaccurate: "it is inaccurate" };
const DEPLOY: Script = Script {
    file: "model_deploy.py",
    key: "deploy_args",
    inaccurate: "the accuracy comparison on `test_input` failed; keep sensitive layers in a float \
                 format with `quantize_table`, calibrate on better samples, or lower `tolerance`",
};

/// A file on which each stage is compared with the one before.
#[derive(Clone)]
pub struct TestInput {
    pub input: Input,
    /// Its name in a job, whose extension tells the scripts how to read it.
    pub name: String,
}

/// Adds one target's nodes.
pub struct Steps<'a> {
    pub graph: &'a Graph,
    pub scripts: Arc<Scripts>,
    pub test: Option<TestInput>,
}

/// What a deploy node needs besides the transformed model.
#[derive(Clone)]
pub struct Deployment {
    pub chip: &'static Chip,
    pub arguments: Arguments,
    pub calibration: Option<Input>,
    pub quantize_table: Option<Input>,
    /// Whether the compiled model takes the test input as it is, rather than preprocessed.
    pub takes_raw_images: bool,
}

impl Steps<'_> {
    /// ONNX to the `top` dialect, which is the same for every chip and number format.
    pub fn transform(
        &self,
        id: String,
        model: &OnnxModel,
        (shapes, batch): (&Written, Option<u64>),
        arguments: &Arguments,
    ) -> Result<NodeRef> {
        let keyed_shapes = match model.summary() {
            Some(summary) => shapes.resolve(summary, batch)?,
            None => format!("{shapes:?} {batch:?}"),
        };
        let node = self.scripts.node(id, "cnn transform").setting("input_shapes", keyed_shapes);
        let node =
            self.declare_test(arguments.declare(model.declare(node))).estimate(estimate(10.0));
        let (scripts, test) = (self.scripts.clone(), self.test.clone());
        let (model, shapes, arguments) = (model.clone(), shapes.clone(), arguments.clone());
        Ok(self.graph.add(node, move |run| {
            let mut job = scripts.job()?;
            let summary = model.stage(run, &mut job, "onnx")?;
            let mut words = vec![
                format!("--model_def=onnx/{MODEL_FILE}"),
                format!("--input_shapes={}", shapes.resolve(&summary, batch)?),
                format!("--mlir={TOP}"),
            ];
            let name = arguments.value("model_name").context("the model has no name")?;
            let (weights, inputs) =
                (format!("{name}_top_f32_all_weight.npz"), format!("{name}_in_f32.npz"));
            job.output(TOP)?.output(&weights)?;
            if let Some(test) = &test {
                job.input(&test.name, run.stage(&test.input)?)?
                    .output(REFERENCE)?
                    .output(&inputs)?;
                words.push(format!("--test_input={}", test.name));
                words.push(format!("--test_result={REFERENCE}"));
            }
            words.extend(arguments.words());
            let workspace = scripts.run(run, job, &TRANSFORM, words)?;

            let text = fs_err::read_to_string(workspace.path(TOP))?;
            run.output_bytes(
                TOP,
                text.replace(&format!("\"{weights}\""), &format!("\"{WEIGHTS}\"")),
            )?;
            run.output(WEIGHTS, run.store().put_file(&workspace.path(weights))?)?;
            if test.is_some() {
                run.output(TEST_INPUTS, run.store().put_file(&workspace.path(inputs))?)?;
                run.keep(&workspace, REFERENCE)?;
            }
            Ok(())
        }))
    }

    /// The range of each tensor on `samples`, which is the same for every chip and batch size.
    pub fn calibrate(
        &self,
        id: String,
        transformed: NodeRef,
        samples: Samples,
        arguments: Arguments,
    ) -> Result<NodeRef> {
        let node = declare(self.scripts.node(id, "cnn calibration"), transformed, &[TOP, WEIGHTS])?;
        let node = samples.declare(arguments.declare(node)).estimate(estimate(60.0));
        let scripts = self.scripts.clone();
        Ok(self.graph.add(node, move |run| {
            let mut job = scripts.job()?;
            stage(run, job.output(TABLE)?, transformed, &[TOP, WEIGHTS])?;
            samples.stage(run, &mut job)?;
            let files =
                [TOP.into(), format!("--dataset={}", samples::FOLDER), format!("-o={TABLE}")];
            let workspace =
                scripts.run(run, job, &CALIBRATE, [files.into(), arguments.words()].concat())?;
            run.output_bytes(TABLE, without_time(&fs_err::read_to_string(workspace.path(TABLE))?))
        }))
    }

    /// The compiled model, as the output `model.bmodel` or `model.cvimodel`.
    pub fn deploy(
        &self,
        id: String,
        transformed: NodeRef,
        deployment: &Deployment,
    ) -> Result<NodeRef> {
        let Deployment { chip, arguments, calibration, quantize_table, takes_raw_images } =
            deployment.clone();

        let mut flagged = Vec::new();
        flagged.extend(calibration.map(|table| ("calibration_table", TABLE.to_owned(), table)));
        flagged.extend(
            quantize_table.map(|table| ("quantize_table", QUANTIZE_TABLE.to_owned(), table)),
        );
        if let Some(TestInput { input, name }) = self.test.clone() {
            flagged.push(("test_reference", REFERENCE.to_owned(), output(transformed, REFERENCE)?));
            flagged.push(match takes_raw_images {
                true => ("test_input", name, input),
                false => ("test_input", TEST_INPUTS.to_owned(), output(transformed, TEST_INPUTS)?),
            });
        }
        let node = declare(self.scripts.node(id, "cnn deploy"), transformed, &[TOP, WEIGHTS])?;
        let node =
            flagged.iter().fold(node, |node, (_, name, input)| node.input(name.clone(), input));
        let node = arguments.declare(node).estimate(estimate(20.0));
        let (scripts, is_tested) = (self.scripts.clone(), self.test.is_some());
        Ok(self.graph.add(node, move |run| {
            let compiled = format!("model.{}", chip.extension);
            let mut job = scripts.job()?;
            stage(run, job.output(&compiled)?, transformed, &[TOP, WEIGHTS])?;
            let mut words = vec![format!("--mlir={TOP}"), format!("--model={compiled}")];
            for (flag, name, input) in &flagged {
                job.input(name, run.stage(input)?)?;
                words.push(format!("--{flag}={name}"));
            }
            words.extend(arguments.words());
            let workspace = scripts.run(run, job, &DEPLOY, words)?;
            if let Ok(table) = fs_err::read(workspace.path(QUANTIZE_TABLE)) {
                let module = run.read(transformed, TOP)?;
                let [table, module] = [&table, &module].map(|text| String::from_utf8_lossy(text));
                for layer in unknown_layers(&table, &module) {
                    run.note(format_args!(
                        "`quantize_table` names `{layer}`, which is no layer of the model"
                    ));
                }
            }
            match lowest_cosine(&run.read_log()?) {
                Some(cosine) => {
                    run.note(format_args!("passed the accuracy comparison, cosine {cosine:.5}"))
                }
                None if is_tested => run.note("passed the accuracy comparison"),
                None => run.note("its accuracy was not compared; `test_input` would do that"),
            }
            match chip.extension {
                BMODEL => {
                    run.output(&compiled, bmodel::import(run.store(), &workspace.path(&compiled))?)
                }
                _ => run.keep(&workspace, &compiled),
            }
        }))
    }

    fn declare_test(&self, node: Node) -> Node {
        match &self.test {
            Some(test) => node.input(test.name.clone(), &test.input),
            None => node,
        }
    }
}

/// The output `path` of `node`.
pub fn output(node: NodeRef, path: &str) -> Result<Input> {
    Ok(Input::Output(node, TreePath::new(path)?))
}

fn declare(node: Node, from: NodeRef, paths: &[&'static str]) -> Result<Node> {
    paths.iter().try_fold(node, |node, &path| Ok(node.input(path, &output(from, path)?)))
}

fn stage(done: &Finished, job: &mut Job, from: NodeRef, paths: &[&str]) -> Result<()> {
    for path in paths {
        job.input(path, Staged::Stored(done.content(from, path)?.clone()))?;
    }
    Ok(())
}

/// A first guess, for a model like ResNet-18.
fn estimate(seconds: f32) -> Estimate {
    Estimate { seconds, memory: 3 << 29, disk: 1 << 29 }
}

/// A calibration table without the comment that says when it was made.
fn without_time(table: &str) -> String {
    let is_time = |line: &str| line.starts_with("# gene") && line.contains(" time: ");
    table.split_inclusive('\n').filter(|line| !is_time(line)).collect()
}

/// The layers of a quantize table that `module` lacks. The compiler passes over them in silence.
fn unknown_layers<'a>(table: &'a str, module: &str) -> Vec<&'a str> {
    let layers = table.lines().filter_map(|line| line.split_whitespace().next());
    let is_known = |layer: &str| module.contains(&format!("loc(\"{layer}\")"));
    layers.filter(|layer| !layer.starts_with('#') && !is_known(layer)).collect()
}

/// The lowest cosine that the comparisons in `log` report.
fn lowest_cosine(log: &str) -> Option<f64> {
    let cosine =
        |line: &str| line.split_once("min_similarity = (")?.1.split(',').next()?.parse().ok();
    log.lines().filter_map(cosine).reduce(f64::min)
}
