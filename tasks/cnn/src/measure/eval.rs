//! Measures a model on a whole dataset, or runs it on one sample.
//!
//! The emulator takes a third of a second for the smallest net, and tpu_mlir's interpreter a
//! millisecond. So the interpreter runs the dataset, if on a few samples it does as the emulator does.

use anyhow::Result;
use mlkiln_graph::{Graph, NodeRef};
use mlkiln_plan::commands::count;
use mlkiln_plan::figures::LayerError;
use mlkiln_samples::{Evaluation, Execution, SCORES, Sample, spread};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::subject::{Probe, Subject};
use crate::scripts::{Script, modules};

const SCORE: Script = Script::measuring("scoring", modules!["score", "inputs", "subject"]);
const EMULATE: Script = Script::measuring("emulating", modules!["emulate", "inputs", "subject"]);
const RUN: Script = Script::measuring("the run", modules!["run", "inputs", "subject"]);

/// The folder of a run's outputs.
pub const OUTPUTS: &str = "outputs";

/// On how many samples the interpreter is held against the emulator.
const EMULATED_SAMPLES: usize = 3;

/// What emulate.py finds.
#[derive(Serialize, Deserialize)]
struct Emulated {
    /// Whether the interpreter's figures hold for the emulator.
    stands_in: bool,
    samples: usize,
    /// The lowest cosine between the two.
    cosine: f64,
    layers: Vec<LayerError>,
}

/// Adds `NAME:eval`, which measures the model that `deploy` has compiled.
pub fn evaluate(
    graph: &Graph,
    name: &str,
    subject: &Subject,
    deploy: NodeRef,
    evaluation: &Evaluation,
) -> Result<NodeRef> {
    let id = format!("{name}:emulate");
    let emulate = evaluation.samples.with_samples(graph, &id.clone(), {
        let subject = subject.clone();
        move |graph, samples, _| {
            let probe = Probe::new(&EMULATE, &spread(samples, EMULATED_SAMPLES));
            let probe = Probe { compiled: Some(deploy), ..probe };
            subject.probe(graph, id.clone(), probe, |run, _, found: Emulated| run.set_facts(&found))
        }
    })?;
    let name = name.to_owned();
    let subject = subject.clone();
    let evaluation = evaluation.clone();
    Ok(graph.then(format!("{name}:eval"), [emulate], move |graph, done| {
        let Emulated { stands_in, samples, cosine, layers } = done.facts(emulate)?;
        let on = format!("on {} (cosine {cosine:.5})", count(samples, "sample"));
        let (executor, description) = match stands_in {
            true => ("interpreter", format!("tpu_mlir's interpreter, which agrees with the compiled model on the emulator {on}")),
            false => ("emulator", format!("the emulator, since tpu_mlir's quicker interpreter differs from it {on}")),
        };
        let execution = Execution { name: executor.to_owned(), description, layers };
        add(graph, &name, &subject, (!stands_in).then_some(deploy), &evaluation, execution)
    }))
}

/// Adds `NAME:eval`, which measures a model that has not been compiled.
pub fn evaluate_in_interpreter(
    graph: &Graph,
    name: &str,
    subject: &Subject,
    evaluation: &Evaluation,
) -> Result<NodeRef> {
    let description = "tpu_mlir's interpreter".to_owned();
    let execution = Execution { name: "interpreter".to_owned(), description, layers: Vec::new() };
    add(graph, name, subject, None, evaluation, execution)
}

fn add(
    graph: &Graph,
    name: &str,
    subject: &Subject,
    compiled: Option<NodeRef>,
    evaluation: &Evaluation,
    execution: Execution,
) -> Result<NodeRef> {
    let subject = subject.clone();
    evaluation.add(graph, name, execution, move |graph, id, samples| {
        let probe =
            Probe { compiled, interprets: compiled.is_none(), ..Probe::new(&SCORE, samples) };
        subject.probe(graph, id, probe, |run, _, scores: Value| {
            run.output_bytes(SCORES, scores.to_string())
        })
    })
}

/// Adds the node `id`, which runs the model that `deploy` has compiled on the emulator. It has a
/// file `N.npy` in [`OUTPUTS`] for each output, and its facts describe each in words.
pub fn run_once(
    graph: &Graph,
    id: String,
    subject: &Subject,
    deploy: NodeRef,
    sample: Sample,
) -> Result<NodeRef> {
    let probe = Probe::new(&RUN, &[sample]);
    let probe = Probe { compiled: Some(deploy), interprets: false, folder: Some(OUTPUTS), ..probe };
    subject.probe(graph, id, probe, |run, workspace, descriptions: Vec<String>| {
        run.keep(workspace, OUTPUTS)?;
        run.set_facts(&descriptions)
    })
}
