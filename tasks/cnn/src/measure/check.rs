//! The check that every build gets: the compiled model beside the user's ONNX file.
//!
//! The toolchain's own comparisons start from its rewritten copy of the model, and pair tensors by
//! name, so they can pass having compared nothing. This one pairs every output.

use anyhow::{Context, Result, bail};
use mlkiln_graph::{Graph, NodeRef};
use mlkiln_plan::Settings;
use mlkiln_samples::{Sample, Samples, spread};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::subject::{Probe, Subject};
use crate::arguments::{limits, numbers};
use crate::scripts::{Script, modules};

const CHECK: Script = Script::measuring("the check", modules!["check", "inputs", "subject"]);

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

/// How many samples an int8 model is checked on. A ruined classifier can be right on a few.
const INT8_SAMPLES: usize = 16;

const INT8_ADVICE: &str = "`mixed_precision = true` finds the layers that int8 hurts, and raises \
                           them until the model meets a limit such as `eval = { min_top1 = 0.98 }`";
const FLOAT_ADVICE: &str = "try a `test_input` like the real ones, or a finer format";

/// A dataset, and the key that names it.
#[derive(Clone)]
pub struct CheckedDataset {
    pub key: &'static str,
    pub samples: Samples,
}

/// What a target's checks have in common. They differ in the batch size alone.
#[derive(Clone)]
pub struct Check {
    test: Option<Sample>,
    dataset: Option<Samples>,
    is_int8: bool,
    /// What check.py needs to know.
    settings: Value,
}

/// How a model did on `test_input`, on a seeded input or on the samples of a dataset. A check's
/// facts are a list of these.
#[derive(Serialize, Deserialize)]
pub struct Verdict {
    /// What it was run on, in words.
    on: String,
    cosine: f64,
    /// Why that is not good enough.
    miss: Option<String>,
}

impl Verdict {
    /// The first miss among `verdicts`, as a clause.
    pub fn first_miss(verdicts: &[Self]) -> Option<String> {
        verdicts
            .iter()
            .find_map(|Self { on, miss, .. }| Some(format!("on {on}, {}", miss.as_ref()?)))
    }
}

impl Check {
    pub fn read(
        settings: &Settings,
        test: Option<Sample>,
        dataset: Option<CheckedDataset>,
    ) -> Result<Self> {
        let format = FORMATS.iter().find(|format| Some(format.0) == settings.text("quantize"));
        let &(format, usual, noise) = format.context("the number format is unknown")?;
        let is_int8 = format == "int8";
        let dataset = dataset.filter(|_| is_int8 || test.is_none());
        let is_uncalibrated = is_int8 && test.is_none() && dataset.is_none();
        let default = if is_uncalibrated { UNCALIBRATED_LIMITS } else { usual };
        let is_preprocessed = settings.text("channel_format") != Some("none")
            && (numbers(settings, "mean")?.iter().any(|&mean| mean != 0.0)
                || numbers(settings, "scale")?.iter().any(|&scale| scale != 1.0));
        let settings = json!({
            "limits": limits(settings, "tolerance")?.unwrap_or(default),
            "has_default_limits": !settings.has("tolerance"),
            "noise": noise,
            "excepts": settings.texts("excepts"),
            "is_preprocessed": is_preprocessed,
            "has_test_input": test.is_some(),
            "dataset_key": dataset.as_ref().map(|dataset| dataset.key),
        });
        Ok(Self { test, dataset: dataset.map(|dataset| dataset.samples), is_int8, settings })
    }

    /// Adds the node `id`, which fails unless the model that `deploy` has compiled passes. It waits
    /// for `gate`, whose failure says more to the user who has set its limits.
    pub fn of_compiled(
        &self,
        graph: &Graph,
        id: String,
        subject: &Subject,
        deploy: NodeRef,
        gate: Option<NodeRef>,
    ) -> Result<NodeRef> {
        self.add(graph, id, subject, Some(deploy), gate)
    }

    /// Adds the node `id`, which gives the [`Verdict`]s on a model that has not been compiled.
    pub fn of_trial(&self, graph: &Graph, id: String, subject: &Subject) -> Result<NodeRef> {
        self.add(graph, id, subject, None, None)
    }

    fn add(
        &self,
        graph: &Graph,
        id: String,
        subject: &Subject,
        compiled: Option<NodeRef>,
        after: Option<NodeRef>,
    ) -> Result<NodeRef> {
        let Self { test, dataset, is_int8, settings } = self.clone();
        let subject = subject.clone();
        let deferred_id = id.clone();
        let add = move |graph: &Graph, dataset: &[Sample], _| {
            let mut samples = Vec::from_iter(test.clone());
            samples.extend(spread(dataset, if is_int8 { INT8_SAMPLES } else { 1 }));
            let interprets = compiled.is_none() || samples.len() > 1;
            let settings = settings.clone();
            let probe =
                Probe { settings, compiled, interprets, after, ..Probe::new(&CHECK, &samples) };
            subject.probe(graph, id.clone(), probe, move |run, _, verdicts: Vec<Verdict>| {
                if compiled.is_some() {
                    if let Some(miss) = Verdict::first_miss(&verdicts) {
                        let advice = if is_int8 { INT8_ADVICE } else { FLOAT_ADVICE };
                        bail!(
                            "{miss}\n{advice}\n`tolerance` sets the check's limits, and `check = \
                             false` delivers the model unchecked"
                        );
                    }
                    for Verdict { on, cosine, .. } in &verdicts {
                        run.note(format_args!(
                            "agrees with onnxruntime on {on}, cosine {cosine:.5}"
                        ));
                    }
                }
                run.set_facts(&verdicts)
            })
        };
        match dataset {
            Some(dataset) => dataset.with_samples(graph, &deferred_id, add),
            None => add(graph, &[], false),
        }
    }
}
