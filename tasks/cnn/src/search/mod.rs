//! `mixed_precision`: the search for the fewest layers that must not be int8.
//!
//! The graph grows by one trial at a time, as [`strategy`] asks. A trial is a table and its
//! measurement in the interpreter, all cached nodes. So a search resumes, and other limits reuse
//! each trial that they need again.

mod strategy;
mod tables;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_graph::{Graph, Input, NodeRef};
use mlkiln_plan::commands::count;
use mlkiln_plan::figures::Limit;
use mlkiln_samples::{Evaluation, Report, spread};
use serde_json::json;

use self::strategy::{Findings, Raised, Step};
use self::tables::{Candidates, list_layers, write_table};
use crate::measure::{Check, Probe, Subject, Verdict, evaluate_in_interpreter};
use crate::scripts::{Script, modules};
use crate::transformed::QUANTIZE_TABLE;

const HARM: Script = Script::measuring("ranking the layers", modules!["harm", "inputs", "subject"]);

/// On how many samples a layer's harm is measured. It is a distance, so a few tell enough.
const HARM_SAMPLES: usize = 16;
/// How many layers one node ranks.
const HARM_LAYERS: usize = 8;
/// How many raised layers a note names.
const NAMED_LAYERS: usize = 8;

/// What a search is to achieve.
pub struct Search {
    /// The target's name.
    pub name: String,
    /// The model, with the user's own quantize table if there is one.
    pub subject: Subject,
    pub evaluation: Evaluation,
    pub limits: Vec<Limit>,
    /// The target's check, which the result must pass as well.
    pub check: Option<Check>,
}

/// A search under way.
#[derive(Clone)]
struct Progress {
    search: Arc<Search>,
    layers: Arc<[String]>,
    formats: Vec<&'static str>,
    findings: Findings,
    /// The measurement of each trial among the findings.
    trials: Vec<Arc<Trial>>,
}

struct Trial {
    subject: Subject,
    report: Report,
    /// Why it is not good enough.
    miss: Option<String>,
}

impl Search {
    /// Adds `NAME:mixed_precision`, whose output is [`QUANTIZE_TABLE`].
    pub fn add(self, graph: &Graph) -> Result<NodeRef> {
        let listed =
            list_layers(graph, format!("{}/search:layers", self.name), &self.subject.recipe)?;
        let search = Arc::new(self);
        Ok(graph.then(search.id(), [listed], move |graph, done| {
            let Candidates { layers, fits_f16 } = done.facts(listed)?;
            let mut formats = search.subject.recipe.chip.raised_formats().to_vec();
            formats.retain(|&format| fits_f16 || format != "F16");
            let progress = Progress {
                search: search.clone(),
                layers: layers.into(),
                formats,
                findings: Findings::default(),
                trials: Vec::new(),
            };
            progress.advance(graph)
        }))
    }

    fn id(&self) -> String {
        format!("{}:mixed_precision", self.name)
    }
}

impl Progress {
    /// Adds the nodes of the next step, and gives the node that stands for the rest of the search.
    fn advance(self, graph: &Graph) -> Result<NodeRef> {
        match self.findings.next(self.layers.len(), &self.formats) {
            Step::Try(raised) => self.try_out(graph, raised),
            Step::Rank(all_raised) => self.rank(graph, all_raised),
            Step::Found(best) => {
                let note = self.success(best);
                Ok(self.table(graph, self.search.id(), &self.findings.trials[best].0, Some(note)))
            }
            Step::Hopeless => bail!(self.failure()?),
        }
    }

    fn table(&self, graph: &Graph, id: String, raised: &Raised, note: Option<String>) -> NodeRef {
        let line = |&layer: &usize| format!("{} {}\n", self.layers[layer], raised.format);
        let given = self.search.subject.recipe.quantize_table.clone();
        write_table(graph, id, given, raised.layers.iter().map(line).collect(), note)
    }

    fn try_out(self, graph: &Graph, raised: Raised) -> Result<NodeRef> {
        let search = self.search.clone();
        let name = format!("{}/trial_{}", search.name, self.trials.len() + 1);
        let table = self.table(graph, format!("{name}:table"), &raised, None);
        let mut subject = search.subject.clone();
        subject.recipe.quantize_table = Some(Input::Output(table, TreePath::new(QUANTIZE_TABLE)?));
        let measured = evaluate_in_interpreter(graph, &name, &subject, &search.evaluation)?;
        Ok(graph.then(search.id(), [measured], move |graph, done| {
            let report: Report = done.facts(measured)?;
            let miss = search.limits.iter().find_map(|limit| limit.miss(&report.figures));
            let check = search.check.as_ref().filter(|_| miss.is_none());
            let check = check.map(|check| check.of_trial(graph, format!("{name}:check"), &subject));
            let checked = check.transpose()?;
            let progress = self.clone();
            let raised = raised.clone();
            let subject = subject.clone();
            Ok(graph.then(
                search.id(),
                checked.into_iter().chain([measured]),
                move |graph, done| {
                    let verdicts =
                        checked.map(|node| done.facts::<Vec<Verdict>>(node)).transpose()?;
                    let miss = miss.clone().or(Verdict::first_miss(&verdicts.unwrap_or_default()));
                    let mut progress = progress.clone();
                    progress.findings.trials.push((raised.clone(), miss.is_none()));
                    progress.trials.push(
                        Trial { subject: subject.clone(), report: report.clone(), miss }.into(),
                    );
                    progress.advance(graph)
                },
            ))
        }))
    }

    fn rank(self, graph: &Graph, all_raised: usize) -> Result<NodeRef> {
        let search = self.search.clone();
        search.evaluation.samples.with_samples(graph, &search.id(), move |graph, samples, _| {
            let samples = spread(samples, HARM_SAMPLES);
            let mut nodes = Vec::new();
            for (number, layers) in (1..).zip(self.layers.chunks(HARM_LAYERS)) {
                let id = format!("{}/search:rank_{number}", self.search.name);
                let probe =
                    Probe { settings: json!({ "layers": layers }), ..Probe::new(&HARM, &samples) };
                let subject = &self.trials[all_raised].subject;
                nodes
                    .push(subject.probe(graph, id, probe, |run, _, harms: Vec<f64>| {
                        run.set_facts(&harms)
                    })?);
            }
            let progress = self.clone();
            Ok(graph.then(self.search.id(), nodes.clone(), move |graph, done| {
                let harms = nodes.iter().map(|&node| done.facts::<Vec<f64>>(node));
                let mut progress = progress.clone();
                progress.findings.harms = Some(harms.collect::<Result<Vec<_>>>()?.concat());
                progress.advance(graph)
            }))
        })
    }

    /// What the trial at `place` has raised, as in "2 of 9 layers in F16".
    fn extent(&self, place: usize) -> String {
        let Raised { format, layers } = &self.findings.trials[place].0;
        match layers.len() {
            0 => "no layer raised".to_owned(),
            raised => format!("{raised} of {} in {format}", count(self.layers.len(), "layer")),
        }
    }

    fn success(&self, best: usize) -> String {
        let before = self.trials[0].report.summary();
        if best == 0 {
            return format!("no layer needs raising: {before}");
        }
        let layers = &self.findings.trials[best].0.layers;
        let mut names: Vec<_> = layers.iter().map(|&layer| self.layers[layer].as_str()).collect();
        if names.len() > NAMED_LAYERS {
            names.splice(NAMED_LAYERS.., ["..."]);
        }
        let after = self.trials[best].report.summary();
        format!(
            "put {} ({}); before: {before}; after: {after}",
            self.extent(best),
            names.join(", ")
        )
    }

    fn failure(&self) -> Result<String> {
        let merit = |trial: &Trial| {
            let figures = &trial.report.figures;
            let met =
                self.search.limits.iter().filter(|limit| limit.miss(figures).is_none()).count();
            [Some(met as f64), figures["top1"].as_f64(), figures["cosine"].as_f64()]
        };
        let by_merit = |a: &Trial, b: &Trial| {
            merit(a).partial_cmp(&merit(b)).unwrap_or(std::cmp::Ordering::Equal)
        };
        let best = self.trials.iter().enumerate().max_by(|a, b| by_merit(a.1, b.1));
        let (place, best) = best.context("the search has made no trial")?;
        Ok(format!(
            "no table meets the limits. The best reached {}, with {}: {}\nplain int8 has {}\n\
             lower the limit, or use a float format as `quantize`; `mlkiln eval` shows what \
             onnxruntime itself reaches on the labels",
            best.report.summary(),
            self.extent(place),
            best.miss.as_deref().unwrap_or_default(),
            self.trials[0].report.summary()
        ))
    }
}
