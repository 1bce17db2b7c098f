//! The part of `mlkiln eval` that all kinds with samples have in common.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use mlkiln_exec::warn;
use mlkiln_graph::NodeRef;
use mlkiln_plan::commands::{OnFailure, Project, Selected};
use mlkiln_plan::figures::Measured;
use mlkiln_plan::{Planner, Settings};

use crate::evaluation::{EVAL, Evaluation, limits, no_samples};
use crate::location::Location;
use crate::report::Report;

#[derive(Args)]
#[group(skip)]
struct Flags {
    /// A folder of samples or a list of them, instead of the one in the target's `eval`
    #[arg(long, value_name = "DIR")]
    dataset: Option<PathBuf>,
    /// A file with a sample's path and its class number on each line
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
}

/// Declares the flags of `mlkiln eval` for targets that are measured on samples.
pub fn eval_flags(command: Command) -> Command {
    Flags::augment_args(command)
}

/// Measures the `selected` targets. `calibration_key` tells which of a target's keys names its
/// calibration data, and `add` adds the nodes of an evaluation.
pub fn run_eval(
    project: &mut dyn Project,
    selected: &[Selected],
    given: &ArgMatches,
    calibration_key: fn(&Settings) -> Option<&'static str>,
    add: fn(&Planner, &Settings, Evaluation) -> Result<NodeRef>,
) -> Result<Vec<Measured>> {
    let Flags { dataset, labels } = Flags::from_arg_matches(given)?;
    let folder = std::env::current_dir()?;
    plan_producers(project, dataset.iter().chain(&labels))?;
    // One target without samples does not keep the others from being compared.
    let is_measurable = |one: &&Selected| {
        let settings = &project.planner().file().targets()[one.target].settings;
        let has_own = settings.table(EVAL.name).is_some_and(|table| table.has("dataset"));
        let has_samples = has_own || dataset.is_some() || calibration_key(settings).is_some();
        if !has_samples && selected.len() > 1 {
            warn(no_samples(settings));
        }
        has_samples || selected.len() == 1
    };
    let selected: Vec<_> = selected.iter().filter(is_measurable).cloned().collect();
    let mut all = measure_each(project, &selected, |planner, settings| {
        let flag = |key, path: &Option<PathBuf>| {
            Some(Location::of_flag(settings, key, &folder, path.as_ref()?))
        };
        let evaluation = Evaluation::read_with(
            planner,
            settings,
            calibration_key(settings),
            flag("eval", &dataset),
            flag("eval", &labels),
        )?;
        add(planner, settings, evaluation)
    })?;
    for measured in all.iter_mut().filter(|_| dataset.is_none()) {
        let limits = limits(&project.planner().file().targets()[measured.target].settings)?;
        measured.details.extend(limits.iter().filter_map(|limit| limit.miss(&measured.figures)));
    }
    Ok(all)
}

/// Plans the targets among whose outputs the `paths` of a command line lie.
pub fn plan_producers<'a>(
    project: &mut dyn Project,
    paths: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    for path in paths {
        let path = std::path::absolute(path)?;
        for producer in project.planner().file().producers_of(&path.to_string_lossy()) {
            project.plan(producer)?;
        }
    }
    Ok(())
}

/// Runs the node that `add` adds for each of the `selected` targets, whose facts are a [`Report`].
/// A target whose nodes fail is left out.
pub fn measure_each(
    project: &mut dyn Project,
    selected: &[Selected],
    add: impl Fn(&Planner, &Settings) -> Result<NodeRef>,
) -> Result<Vec<Measured>> {
    let mut goals = Vec::new();
    for &Selected { target, .. } in selected {
        project.plan(target)?;
        let planner = project.planner();
        goals.push(add(planner, &planner.file().targets()[target].settings)?);
    }
    project.planner().lock().save()?;
    let outcome = project.run(&goals, OnFailure { keep_going: true, ..OnFailure::default() })?;
    let reached = selected
        .iter()
        .zip(&goals)
        .filter_map(|(selected, goal)| Some((selected.target, outcome.reached.get(goal)?)));
    reached
        .map(|(target, record)| {
            let Report { figures, details, layers } = record.facts()?;
            Ok(Measured { target, figures, layers, details })
        })
        .collect()
}
