//! The key `eval`, and the nodes that measure a target and hold it to its limits.

use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::{Digest, TreePath};
use mlkiln_graph::{Finished, Graph, Input, Node, NodeRef};
use mlkiln_plan::figures::{self, LayerError, Limit};
use mlkiln_plan::{PROVENANCE, Planner, Problem, Setting, Settings, Type};
use serde::Serialize;
use serde_json::json;

use crate::labels;
use crate::location::Location;
use crate::report::{Report, SCORES, Score};
use crate::samples::{Sample, Samples};
use crate::text::decode;

/// The key `eval`, for the kinds that are measured on samples.
pub const EVAL: Setting = Setting::new(
    "eval",
    Type::Table(KEYS),
    "What `mlkiln eval` measures on. With a limit, each build is measured, and fails below it.",
);

#[rustfmt::skip]
const KEYS: &[Setting] = &[
    Setting::new("dataset", Type::Path, "A folder of samples, or a text file that lists them."),
    Setting::new("labels", Type::Path, "A file with a sample's path and its class number on each line."),
    Setting::new("min_top1", Type::Float, "The least share of samples whose first output peaks where onnxruntime's does."),
    Setting::new("min_cosine", Type::Float, "The least mean cosine between the outputs and onnxruntime's."),
    Setting::new("min_accuracy", Type::Float, "The least share of samples whose first output peaks at their label."),
];

/// How many samples one node scores. Starting its script takes about a second.
const CHUNK: usize = 256;

/// The limits in the target's `eval`.
pub fn limits(settings: &Settings) -> Result<Vec<Limit>> {
    let Some(table) = settings.table(EVAL.name) else { return Ok(Vec::new()) };
    let mut limits = Vec::new();
    for key in KEYS.iter().map(|key| key.name) {
        let Some(bound) = table.float(key) else { continue };
        if !(0.0..=1.0).contains(&bound) {
            let problem = table.problem(key, format_args!("`{key}` must be from 0 to 1"));
            bail!(problem.help("write 98% as 0.98"));
        }
        if key == "min_accuracy" && !table.has("labels") {
            bail!(table.problem(key, "`min_accuracy` needs `labels`"));
        }
        limits.push(Limit { key, bound });
    }
    Ok(limits)
}

/// What ran the built model.
#[derive(Clone, Default, Serialize)]
pub struct Execution {
    /// A word or two, such as `emulator`.
    pub name: String,
    /// What follows "executed by" for the reader.
    pub description: String,
    /// The error after each layer, if that is known.
    pub layers: Vec<LayerError>,
}

/// The samples that a target is measured on, with their labels.
#[derive(Clone)]
pub struct Evaluation {
    /// The samples.
    pub samples: Samples,
    /// The labels file, and its name for messages.
    labels: Option<(String, Input)>,
    /// Whether the model was calibrated on these samples.
    is_calibration_data: bool,
}

impl Evaluation {
    /// What the target's `eval` names. Without a dataset there, its `calibration` data serves.
    pub fn read(planner: &Planner, settings: &Settings, calibration: Option<&str>) -> Result<Self> {
        Self::read_with(planner, settings, calibration, None, None)
    }

    /// Like [`read`](Self::read), but `dataset` and `labels` replace those of `eval`. Its labels
    /// belong to its dataset, so they go with that.
    pub(crate) fn read_with(
        planner: &Planner,
        settings: &Settings,
        calibration: Option<&str>,
        dataset: Option<Location<'_>>,
        labels: Option<Location<'_>>,
    ) -> Result<Self> {
        let table = settings.table(EVAL.name);
        let own = |key| Location::of_key(table.as_ref()?, key);
        let resolved = |location: &Location<'_>| planner.file().resolve(&location.path);
        let own_dataset = own("dataset");
        let is_own = dataset
            .as_ref()
            .is_none_or(|given| own_dataset.as_ref().map(resolved) == Some(resolved(given)));
        let labels = labels.or_else(|| own("labels").filter(|_| is_own));
        let dataset = dataset.or(own_dataset);
        let is_calibration_data = dataset.is_none();
        let Some(dataset) = dataset.or_else(|| Location::of_key(settings, calibration?)) else {
            bail!(no_samples(settings));
        };
        let samples = Samples::find(planner, &dataset)?;
        let Some(location) = labels else {
            return Ok(Self { samples, labels: None, is_calibration_data });
        };
        let file = location.input(planner)?;
        if let (Input::Source(file), Some(known)) = (&file, samples.known()) {
            let written = &location.written;
            decode(written, file.size(), || file.read())
                .and_then(|text| labels::parse(written, &text, &samples.written, &names(known)))
                .map_err(|error| location.problem(error))?;
        }
        Ok(Self { samples, labels: Some((location.written, file)), is_calibration_data })
    }

    /// Adds `NAME:eval`, whose facts are a [`Report`]. `score` adds a node with the given id, whose
    /// output [`SCORES`] is about the given samples.
    pub fn add(
        &self,
        graph: &Graph,
        name: &str,
        execution: Execution,
        score: impl Fn(&Graph, String, &[Sample]) -> Result<NodeRef> + Send + Sync + 'static,
    ) -> Result<NodeRef> {
        let evaluation = self.clone();
        let name = name.to_owned();
        self.samples.with_samples(graph, &format!("{name}:eval"), move |graph, samples, _| {
            let id = |number: usize| match samples.len() > CHUNK {
                true => format!("{name}:scores_{}", number + 1),
                false => format!("{name}:scores"),
            };
            let chunks = samples.chunks(CHUNK).enumerate();
            let chunks = chunks.map(|(number, chunk)| score(graph, id(number), chunk));
            let chunks = chunks.collect::<Result<_>>()?;
            evaluation.join(graph, &name, names(samples).into(), chunks, execution.clone())
        })
    }

    fn join(
        &self,
        graph: &Graph,
        name: &str,
        names: Arc<[String]>,
        chunks: Vec<NodeRef>,
        execution: Execution,
    ) -> Result<NodeRef> {
        let mut node = Node::new(format!("{name}:eval"), "eval", crate::logic::REPORT)
            .digest("the list of samples", Digest::of_value("samples", &names))
            .digest("the execution", Digest::of_value("execution", &execution))
            .setting("calibration data", self.is_calibration_data);
        for (number, &chunk) in chunks.iter().enumerate() {
            let scores = Input::Output(chunk, TreePath::new(SCORES)?);
            node = node.input(format!("scores {}", number + 1), &scores);
        }
        if let Some((_, file)) = &self.labels {
            node = node.input("labels", file).setting("dataset", &self.samples.written);
        }
        let evaluation = self.clone();
        Ok(graph.add(node, move |run| {
            let mut scores = Vec::new();
            for &chunk in &chunks {
                scores.extend(serde_json::from_slice::<Vec<Score>>(&run.read(chunk, SCORES)?)?);
            }
            let mut report = Report::of(&names, &scores)?;
            if let Some((written, file)) = &evaluation.labels {
                let text = read_text(run, written, file)?;
                let labels = labels::parse(written, &text, &evaluation.samples.written, &names)?;
                report.add_labels(written, &labels, &scores)?;
            }
            if evaluation.is_calibration_data {
                report
                    .details
                    .push("measured on the calibration samples; name others in `eval`".into());
            }
            report.set("executed_by", execution.name.as_str());
            report.details.insert(0, format!("executed by {}", execution.description));
            report.layers = execution.layers.clone();
            run.set_facts(&report)
        }))
    }
}

fn read_text(done: &Finished, written: &str, file: &Input) -> Result<String> {
    let size = match file {
        Input::Source(source) => source.size(),
        Input::Output(node, path) => done.content(*node, path.as_str())?.size(),
    };
    decode(written, size, || done.read_input(file))
}

pub(crate) fn no_samples(settings: &Settings) -> Problem {
    let message = format!("`{}` has no samples to be measured on", settings.name());
    let help = "write `eval = { dataset = \"FOLDER\" }`, or give `mlkiln eval` a --dataset";
    settings.problem(EVAL.name, message).help(help)
}

fn names(samples: &[Sample]) -> Vec<String> {
    samples.iter().map(|sample| sample.name.clone()).collect()
}

/// Adds `NAME:gate`, which fails with `advice` unless the [`Report`] of `measured` meets `limits`.
/// It puts the figures into the target's provenance.
pub fn gate(
    graph: &Graph,
    name: &str,
    measured: NodeRef,
    limits: Vec<Limit>,
    advice: &'static str,
) -> NodeRef {
    let node = Node::new(format!("{name}:gate"), "gate", crate::logic::REPORT);
    let node = limits.iter().fold(node, |node, limit| node.setting(limit.key, limit.bound));
    graph.add(node.facts_of("the figures", measured), move |run| {
        let report: Report = run.facts(measured)?;
        let advice = format!("{advice}\n{}", report.details.join("\n"));
        Limit::check_all(&limits, &report.figures, &advice)?;
        run.note(format_args!("meets its limits: {}", report.summary()));
        run.set_facts(&json!({ PROVENANCE: { figures::EVAL: report.figures } }))
    })
}
