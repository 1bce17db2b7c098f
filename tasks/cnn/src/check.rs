//! The node that runs a compiled model on its chip's emulator, beside the user's ONNX file in
//! onnxruntime.
//!
//! The toolchain's own comparisons start from its rewritten copy of the model, and pair tensors by
//! name, so they can pass having compared nothing. This one pairs every output.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_exec::Staged;
use mlkiln_graph::{Graph, Input, Node, NodeRef};
use mlkiln_import::{OnnxFiles, OnnxModel, REFERENCE_PACKAGE};
use mlkiln_plan::Settings;
use serde_json::{Value, json};

use crate::arguments::{limits, numbers};
use crate::samples::{self, Samples};
use crate::scripts::{Script, Scripts, estimate};
use crate::transformed::{CALIBRATION_TABLE, TOP, TestInput, Transformed};

const CHECK: Script = Script { file: "check.py", key: "check", inaccurate: "it is inaccurate" };
const SETTINGS: &str = "settings.json";
const RESULT: &str = "result.json";

/// For each number format: the toolchain's own least cosine and Euclidean similarity, and the
/// relative noise that stands for the format's rounding when ties are looked for.
const FORMATS: [(&str, [f64; 2], f64); 4] = [
    ("f32", [0.99, 0.99], 1e-5),
    ("f16", [0.99, 0.9], 2e-3),
    ("bf16", [0.99, 0.9], 1.6e-2),
    ("int8", [0.9, 0.8], 6e-2),
];

/// The limits for int8 on a seeded input, which is unlike the data that it was calibrated on.
const UNCALIBRATED_LIMITS: [f64; 2] = [0.8, 0.5];

/// What a model is run on.
#[derive(Clone)]
pub enum Sample {
    TestInput(TestInput),
    FirstOf(Samples),
    Seeded,
}

/// What a target's checks have in common. They differ in the batch size alone.
#[derive(Clone)]
pub struct Check {
    model: OnnxModel,
    sample: Sample,
    /// What check.py reads, besides the names of files.
    settings: Value,
}

/// A compiled model, with what it was made from.
#[derive(Clone)]
pub struct Compiled {
    pub node: NodeRef,
    /// The name of the node's output.
    pub file: String,
    pub transformed: Transformed,
    pub calibration: Option<Input>,
}

impl Check {
    pub fn read(settings: &Settings, model: OnnxModel, sample: Sample) -> Result<Self> {
        let format = FORMATS.iter().find(|format| Some(format.0) == settings.text("quantize"));
        let &(format, usual, noise) = format.context("the number format is unknown")?;
        let is_uncalibrated = format == "int8" && matches!(sample, Sample::Seeded);
        let default = if is_uncalibrated { UNCALIBRATED_LIMITS } else { usual };
        let is_preprocessed = settings.text("channel_format") != Some("none")
            && (numbers(settings, "mean")?.iter().any(|&mean| mean != 0.0)
                || numbers(settings, "scale")?.iter().any(|&scale| scale != 1.0));
        let is_aligned =
            settings.texts("deploy_args").iter().any(|words| words.contains("--aligned_input"));
        let settings = json!({
            "limits": limits(settings, "tolerance")?.unwrap_or(default),
            "noise": noise,
            "outputs": settings.texts("output_names"),
            "excepts": settings.texts("excepts"),
            "chip": settings.text("chip"),
            "is_preprocessed": is_preprocessed,
            "takes_raw_images": settings.flag("fuse_preprocess"),
            "raw_format": settings.text("customization_format"),
            "is_aligned": is_aligned,
        });
        Ok(Self { model, sample, settings })
    }

    /// Adds the node `id`.
    pub fn add(
        &self,
        graph: &Graph,
        scripts: &Arc<Scripts>,
        id: String,
        compiled: Compiled,
    ) -> Result<NodeRef> {
        let check = self.clone();
        let scripts = scripts.clone();
        self.model.with_files(graph, &id.clone(), move |graph, files| {
            check.add_for_files(graph, &scripts, &id, &compiled, files)
        })
    }

    fn add_for_files(
        &self,
        graph: &Graph,
        scripts: &Scripts,
        id: &str,
        compiled: &Compiled,
        onnx: Arc<OnnxFiles>,
    ) -> Result<NodeRef> {
        let mut job = scripts.job(&CHECK, vec![SETTINGS.to_owned()]);
        job.input(CHECK.file, Staged::Script(include_str!("check.py")))?.output(RESULT)?;
        for (path, text) in REFERENCE_PACKAGE {
            job.input(path, Staged::Script(text))?;
        }
        let mut files = vec![
            (compiled.file.clone(), Input::Output(compiled.node, TreePath::new(&compiled.file)?)),
            (TOP.to_owned(), compiled.transformed.output(TOP)?),
        ];
        let mut node = Node::new(id, "cnn check", crate::logic::CHECK).estimate(estimate(15.0));
        match &self.sample {
            Sample::TestInput(test) => {
                files.push((format!("{}/{}", samples::FOLDER, test.name), test.input.clone()));
            }
            Sample::FirstOf(samples) => node = samples.first().declare(node),
            Sample::Seeded => files.extend(
                compiled.calibration.clone().map(|table| (CALIBRATION_TABLE.to_owned(), table)),
            ),
        }
        node = files.iter().fold(node, |node, (name, file)| node.input(name.clone(), file));
        for (name, value) in self.settings.as_object().into_iter().flatten() {
            node = node.setting(name.clone(), value);
        }
        let mut settings = self.settings.clone();
        settings["onnx"] = OnnxFiles::STAGED.into();
        settings["compiled"] = compiled.file.as_str().into();
        let sample = self.sample.clone();
        Ok(graph.add(scripts.declare(onnx.declare(node), &job), move |run| {
            let mut job = job.clone();
            job.input(SETTINGS, Staged::Bytes(serde_json::to_vec(&settings)?))?;
            onnx.stage(run, &mut job)?;
            for (name, file) in &files {
                job.input(name, run.stage(file)?)?;
            }
            if let Sample::FirstOf(samples) = &sample {
                samples.first().stage(run, &mut job)?;
            }
            let workspace = CHECK.run(run, &job)?;
            let result: Value = serde_json::from_slice(&fs_err::read(workspace.path(RESULT))?)?;
            let on = sample.description();
            if let Some(problem) = result["problem"].as_str() {
                bail!(
                    "on {on}, {problem}\ntry a `test_input` like the real ones, or a finer format; \
                     `tolerance` sets the limits, and `check = false` delivers the model unchecked"
                );
            }
            let cosine = result["cosine"].as_f64().context("the check gave no figure")?;
            run.note(format_args!("agrees with onnxruntime on {on}, cosine {cosine:.5}"));
            run.set_facts(&result)
        }))
    }
}

impl Sample {
    fn description(&self) -> &'static str {
        match self {
            Self::TestInput(_) => "`test_input`",
            Self::FirstOf(_) => "the first sample of `dataset`",
            Self::Seeded => "a seeded input",
        }
    }
}
