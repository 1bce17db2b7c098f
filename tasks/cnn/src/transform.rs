//! The node that turns ONNX into the `top` dialect, which is the same for every chip and number
//! format.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_graph::{Graph, Node, NodeRef};
use mlkiln_import::{InputShapes, OnnxFiles, OnnxModel};
use mlkiln_samples::script;
use serde_json::json;

use crate::arguments::Arguments;
use crate::scripts::{Script, Scripts, estimate, modules};
use crate::shapes::{ensure_outputs_exist, input_shapes};
use crate::transformed::{REFERENCE, TEST_INPUTS, TOP, TestInput, Transformed, WEIGHTS};

const TRANSFORM: Script = Script {
    file: "model_transform.py",
    modules: modules!["transform", "opsets"],
    key: "transform_args",
    inaccurate: "the imported model disagrees with onnxruntime on `test_input`; if the tensors \
                 below do not matter, name them in `excepts`",
    is_quiet: false,
};

/// What a target's transforms have in common. They differ in the batch size alone.
#[derive(Clone)]
pub struct Transform {
    pub model: OnnxModel,
    pub shapes: InputShapes,
    /// The net's name in the bmodel.
    pub name: String,
    pub output_names: Vec<String>,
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
        let shapes = input_shapes(&self.shapes, &files.summary, batch)?;
        ensure_outputs_exist(&self.output_names, &files.summary)?;
        let test = self.test.clone();
        let test_name = test.as_ref().map(|test| &test.name);
        let settings =
            json!({"onnx": OnnxFiles::STAGED, "shapes": shapes, "test_input": test_name});
        let mut words = vec![
            format!("--model_def={}", OnnxFiles::STAGED),
            format!("--input_shapes={}", settings["shapes"]),
            format!("--mlir={TOP}"),
        ];
        let node = Node::new(id, "cnn transform", crate::logic::TRANSFORM).estimate(estimate(10.0));
        let mut node = self
            .arguments
            .declare(files.declare(node))
            .setting("input_shapes", &settings["shapes"]);
        // The script names this file after the model.
        let inputs = format!("{}_in_f32.npz", self.name);
        let mut outputs = vec![TOP, WEIGHTS];
        if let Some(test) = &test {
            node = node.input(test.name.clone(), &test.input);
            words.push(format!("--test_result={REFERENCE}"));
            outputs.extend([REFERENCE, &inputs]);
        }
        words.extend(self.arguments.words());
        let mut job = scripts.job(&TRANSFORM, words)?;
        job.optional_outputs = outputs.into_iter().map(TreePath::new).collect::<Result<_>>()?;

        Ok(graph.add(scripts.declare(node, &job), move |run| {
            let mut job = job.clone();
            files.stage(run, &mut job)?;
            script::stage(run, &mut job, &settings, &[])?;
            if let Some(test) = &test {
                job.input(&test.name, run.stage(&test.input)?)?;
            }
            let workspace = TRANSFORM.run(run, &job)?;
            script::answer::<()>(&workspace, &[])?;
            run.keep(&workspace, TOP)?;
            run.keep(&workspace, WEIGHTS)?;
            if test.is_some() {
                run.output(TEST_INPUTS, run.store().put_file(&workspace.path(&inputs))?)?;
                run.keep(&workspace, REFERENCE)?;
            }
            Ok(())
        }))
    }
}
