//! A model under test, and the node that runs one of our scripts on it.

use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_exec::Workspace;
use mlkiln_graph::{Graph, Input, Node, NodeRef, Run};
use mlkiln_import::{OnnxFiles, OnnxModel};
use mlkiln_plan::Settings;
use mlkiln_samples::{Sample, script};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::deploy::Recipe;
use crate::scripts::{Script, Scripts, estimate};
use crate::transformed::{CALIBRATION_TABLE, TOP, WEIGHTS};

/// The user's ONNX file, and how a target reads samples and outputs.
#[derive(Clone)]
pub struct Reading {
    model: OnnxModel,
    /// What subject.py needs to know, besides the names of files.
    settings: Value,
}

impl Reading {
    pub fn new(settings: &Settings, model: OnnxModel) -> Self {
        let is_aligned =
            settings.texts("deploy_args").iter().any(|words| words.contains("--aligned_input"));
        let outputs = settings.texts("output_names").into_iter().flat_map(|name| name.split(','));
        let settings = json!({
            "onnx": OnnxFiles::STAGED,
            "outputs": outputs.collect::<Vec<_>>(),
            "chip": settings.text("chip"),
            "takes_raw_images": settings.flag("fuse_preprocess"),
            "raw_format": settings.text("customization_format"),
            "is_aligned": is_aligned,
        });
        Self { model, settings }
    }
}

/// A model in one batch size, as it is or would be compiled.
#[derive(Clone)]
pub struct Subject {
    pub scripts: Arc<Scripts>,
    pub reading: Reading,
    pub recipe: Recipe,
}

/// What a script is to do with a [`Subject`].
#[derive(Clone)]
pub struct Probe {
    pub script: &'static Script,
    /// The script's own settings.
    pub settings: Value,
    pub samples: Vec<Sample>,
    /// The subject's deploy node, if the script uses the emulator.
    pub compiled: Option<NodeRef>,
    /// Whether the script uses the interpreter.
    pub interprets: bool,
    /// A folder that the script writes.
    pub folder: Option<&'static str>,
    /// A node that must have succeeded first.
    pub after: Option<NodeRef>,
}

impl Probe {
    /// A run of `script` on `samples`, in the interpreter alone.
    pub fn new(script: &'static Script, samples: &[Sample]) -> Self {
        Self {
            script,
            settings: json!({}),
            samples: samples.to_vec(),
            compiled: None,
            interprets: true,
            folder: None,
            after: None,
        }
    }
}

impl Subject {
    /// Adds the node `id`, which runs `probe` and hands its answer to `finish`.
    pub fn probe<T: DeserializeOwned>(
        &self,
        graph: &Graph,
        id: String,
        probe: Probe,
        finish: impl Fn(&mut Run<'_>, &Workspace, T) -> Result<()> + Clone + Send + Sync + 'static,
    ) -> Result<NodeRef> {
        let files = self.files(&probe)?;
        let mut settings = self.reading.settings.clone();
        for (name, value) in probe.settings.as_object().into_iter().flatten() {
            settings[name] = value.clone();
        }
        settings["compiled"] = json!(probe.compiled.map(|_| self.recipe.output()));
        settings["lowering"] = json!(probe.interprets.then(|| self.recipe.words()));
        let mut job = self.scripts.job(probe.script, Vec::new())?;
        job.optional_outputs.extend(probe.folder.map(TreePath::new).transpose()?);
        let scripts = self.scripts.clone();
        self.reading.model.with_files(graph, &id.clone(), move |graph, onnx| {
            let node = Node::new(id.clone(), "cnn measurement", crate::logic::MEASURE);
            let node = scripts.declare(onnx.declare(node.estimate(estimate(15.0))), &job);
            let node = script::declare(node, &settings, &probe.samples);
            let node = files.iter().fold(node, |node, (name, file)| node.input(name.clone(), file));
            let node = probe.after.into_iter().fold(node, Node::needs);
            let Probe { script: program, samples, .. } = probe.clone();
            let job = job.clone();
            let files = files.clone();
            let settings = settings.clone();
            let finish = finish.clone();
            Ok(graph.add(node, move |run| {
                let mut job = job.clone();
                onnx.stage(run, &mut job)?;
                script::stage(run, &mut job, &settings, &samples)?;
                for (name, file) in &files {
                    job.input(name, run.stage(file)?)?;
                }
                let workspace = program.run(run, &job)?;
                finish(run, &workspace, script::answer(&workspace, &samples)?)
            }))
        })
    }

    /// The files that `probe` reads besides the ONNX model and the samples, by their names there.
    fn files(&self, probe: &Probe) -> Result<Vec<(String, Input)>> {
        let Recipe { model, calibration, .. } = &self.recipe;
        let mut files = vec![(TOP.to_owned(), model.output(TOP)?)];
        if probe.interprets {
            files.push((WEIGHTS.to_owned(), model.output(WEIGHTS)?));
            files.extend(self.recipe.tables().into_iter().map(|table| (table.name, table.input)));
        } else {
            // A seeded input is moved into the calibrated range.
            files.extend(calibration.clone().map(|table| (CALIBRATION_TABLE.to_owned(), table)));
        }
        if let Some(node) = probe.compiled {
            let name = self.recipe.output();
            files.push((name.clone(), Input::Output(node, TreePath::new(name)?)));
        }
        Ok(files)
    }
}
