//! `mlkiln eval`: holds built language models against their checkpoints, on the user's text.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{ArgMatches, Args, FromArgMatches, value_parser};
use mlkiln_exec::check_interrupt;
use mlkiln_graph::NodeRef;
use mlkiln_plan::commands::{Host, MeasureCommand, OnFailure, Project, Selected};
use mlkiln_plan::figures::{Limit, Measured};
use mlkiln_plan::{Problem, Settings};

use super::runnable;
use crate::built::Built;
use crate::checkpoint::Checkpoint;
use crate::eval::{Evaluation, Measurement, Request, limits};
use crate::keys::MAX_EVAL_TOKENS;
use crate::text::{Text, TokenCount};

pub const COMMAND: MeasureCommand = MeasureCommand { flags: Arguments::augment_args, run };

#[derive(Args)]
struct Arguments {
    /// A plain or .jsonl text to measure a language model on [default: the target's eval.text]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// How many of the text's first tokens to use [default: the target's eval.tokens, or 2048]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(2..=MAX_EVAL_TOKENS))]
    tokens: Option<u64>,
}

/// A target whose measurement has been planned.
struct Subject {
    target: usize,
    name: String,
    evaluation: Evaluation,
    /// The text's name, and how many of its tokens are wanted.
    text: (String, usize),
    limits: Vec<Limit>,
    /// What the reader should know of the figures.
    caveats: Vec<String>,
}

fn run(
    host: &dyn Host,
    project: &mut dyn Project,
    selected: &[Selected],
    given: &ArgMatches,
) -> Result<Vec<Measured>> {
    let arguments = Arguments::from_arg_matches(given)?;
    let mut subjects = Vec::new();
    let mut refusals = Vec::new();
    for one in selected {
        match Subject::plan(project, one.target, &arguments) {
            Ok(subject) => subjects.push(subject),
            Err(error) => refusals.push(error),
        }
        check_interrupt()?;
    }
    if subjects.is_empty() && !refusals.is_empty() {
        return Err(refusals.swap_remove(0));
    }
    refusals.iter().for_each(|error| mlkiln_exec::warn(host.describe(error)));
    project.planner().lock().save()?;

    // A text that is of no use is told before anything is compiled.
    for subject in &mut subjects {
        let TokenCount { tokens } = project.reach(subject.evaluation.text)?.facts()?;
        let (name, wanted) = &subject.text;
        if tokens < *wanted {
            subject.caveats.push(format!("{name} has only {tokens} of the {wanted} tokens wanted"));
        }
    }
    // Building makes out/ hold the model that is measured. What has a limit is left to `build`.
    let ungated = subjects.iter().filter(|subject| subject.limits.is_empty());
    let ungated: Vec<_> = ungated.map(|subject| subject.name.clone()).collect();
    if !ungated.is_empty() {
        project.build(&ungated)?;
    }

    let goals: Vec<NodeRef> = subjects.iter().map(|subject| subject.evaluation.figures).collect();
    let reached = project.run(&goals, OnFailure { keep_going: true, keep_folder: false })?.reached;
    check_interrupt()?;
    let measured = subjects.into_iter().filter_map(|subject| {
        let facts = reached.get(&subject.evaluation.figures)?.facts();
        Some(facts.map(|measurement| subject.with(measurement)))
    });
    measured.collect()
}

impl Subject {
    fn plan(project: &mut dyn Project, target: usize, arguments: &Arguments) -> Result<Self> {
        let text =
            arguments.text.as_ref().map(|path| given_text(project, target, path)).transpose()?;
        let built = runnable::plan(project, target)?;
        let planner = project.planner();
        let settings = &planner.file().targets()[target].settings;
        let request = Request::read(planner, settings, text, arguments.tokens)?;
        Ok(Self {
            target,
            name: settings.name().to_owned(),
            text: (request.text.name.clone(), request.tokens),
            evaluation: Evaluation::add(planner, settings, &built, request)?,
            limits: limits(settings)?,
            caveats: caveats(settings, &built),
        })
    }

    fn with(self, measurement: Measurement) -> Measured {
        let figures = measurement.provenance.eval;
        let misses = self.limits.iter().filter_map(|limit| limit.miss(&figures));
        let details = misses.chain(self.caveats).collect();
        Measured { target: self.target, figures, layers: measurement.layers, details }
    }
}

/// The file of `--text`, whose `path` starts from the current folder.
fn given_text(project: &mut dyn Project, target: usize, path: &Path) -> Result<Text> {
    let name = path.display().to_string();
    let absolute = std::path::absolute(path)?;
    let absolute = absolute.to_str().with_context(|| format!("the path {name} is not UTF-8"))?;
    let producers = project.planner().file().producers_of(absolute);
    match path.metadata() {
        _ if !producers.is_empty() => {
            producers.into_iter().try_for_each(|one| project.plan(one))?
        }
        Ok(found) if found.is_file() => {}
        Ok(_) => bail!(Problem::new(format_args!("--text needs a file, and {name} is none"))),
        Err(error) => bail!(Problem::new(format_args!("cannot read the text {name}: {error}"))),
    }
    let planner = project.planner();
    let input = planner.input(&planner.file().targets()[target].settings, "eval", absolute)?;
    Ok(Text { key: "text", name, input })
}

fn caveats(settings: &Settings, built: &Built) -> Vec<String> {
    let mut caveats = Vec::new();
    let Checkpoint { config, is_gguf, .. } = &built.checkpoint;
    let is_quantized = config.get("quantization_config").is_some_and(|stated| !stated.is_null());
    if (is_quantized || *is_gguf) && !settings.has("reference") {
        caveats.push(
            "the model is its own reference; if it was quantised before, \
             set `reference` to the float checkpoint to see what that cost"
                .to_owned(),
        );
    }
    if built.options.devices_per_net() > 1 {
        caveats.push(
            "measured on the weights as they are before they are split over devices".to_owned(),
        );
    }
    caveats
}
