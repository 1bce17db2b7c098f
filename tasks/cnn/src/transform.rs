//! The node that turns ONNX into the `top` dialect, which is the same for every chip and number
//! format.

use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_graph::{Graph, Node, NodeRef};
use mlkiln_import::{InputShapes, OnnxFiles, OnnxModel};

use crate::arguments::Arguments;
use crate::scripts::{Script, Scripts, estimate};
use crate::shapes::shapes_argument;
use crate::transformed::{REFERENCE, TEST_INPUTS, TOP, TestInput, Transformed, WEIGHTS};

const TRANSFORM: Script = Script {
    file: "model_transform.py",
    key: "transform_args",
    inaccurate: "the imported model disagrees with onnxruntime on `test_input`; if the tensors \
                 below do not matter, name them in `excepts`",
};

/// What a target's transforms have in common. They differ in the batch size alone.
#[derive(Clone)]
pub struct Transform {
    pub model: OnnxModel,
    pub shapes: InputShapes,
    pub arguments: Arguments,
    pub test: Option<TestInput>,
}

impl Transform {
    /// Adds the node `id`. `batch` replaces the first dimension of each input.
    pub fn add(
        &self,
        graph: &Graph,
        scripts: &Arc<Scripts>,
        id: String,
        batch: Option<u64>,
    ) -> Result<Transformed> {
        let transform = self.clone();
        let scripts = scripts.clone();
        let node = self.model.with_files(graph, &id.clone(), move |graph, files| {
            transform.add_for_files(graph, &scripts, &id, batch, files)
        })?;
        Ok(Transformed(node))
    }

    fn add_for_files(
        &self,
        graph: &Graph,
        scripts: &Scripts,
        id: &str,
        batch: Option<u64>,
        files: Arc<OnnxFiles>,
    ) -> Result<NodeRef> {
        let shapes = shapes_argument(&self.shapes, &files.summary, batch)?;
        let mut words = vec![
            format!("--model_def={}", OnnxFiles::STAGED),
            format!("--input_shapes={shapes}"),
            format!("--mlir={TOP}"),
        ];
        let node = Node::new(id, "cnn transform", crate::logic::TRANSFORM).estimate(estimate(10.0));
        let mut node = self.arguments.declare(files.declare(node)).setting("input_shapes", shapes);
        // The script names these two files after the model.
        let name = self.arguments.value("model_name").context("the model has no name")?;
        let weights = format!("{name}_top_f32_all_weight.npz");
        let inputs = format!("{name}_in_f32.npz");
        if let Some(test) = &self.test {
            node = node.input(test.name.clone(), &test.input);
            words.push(format!("--test_input={}", test.name));
            words.push(format!("--test_result={REFERENCE}"));
        }
        words.extend(self.arguments.words());
        let mut job = scripts.job(&TRANSFORM, words);
        job.output(TOP)?.output(&weights)?;
        if self.test.is_some() {
            job.output(REFERENCE)?.output(&inputs)?;
        }

        let test = self.test.clone();
        Ok(graph.add(scripts.declare(node, &job), move |run| {
            let mut job = job.clone();
            files.stage(run, &mut job)?;
            if let Some(test) = &test {
                job.input(&test.name, run.stage(&test.input)?)?;
            }
            let workspace = TRANSFORM.run(run, &job)?;

            let text = fs_err::read_to_string(workspace.path(TOP))?;
            let text = text.replace(&format!("\"{weights}\""), &format!("\"{WEIGHTS}\""));
            run.output_bytes(TOP, text)?;
            run.output(WEIGHTS, run.store().put_file(&workspace.path(&weights))?)?;
            if test.is_some() {
                run.output(TEST_INPUTS, run.store().put_file(&workspace.path(&inputs))?)?;
                run.keep(&workspace, REFERENCE)?;
            }
            Ok(())
        }))
    }
}
