//! This kind's part of the commands.

mod run;

use mlkiln_plan::commands::{Commands, MeasureCommand};
use mlkiln_samples::{eval_flags, measure_each, run_eval};
use mlkiln_tpu::device::footprint;

use crate::measure::evaluate;
use crate::pipeline::{Pipeline, Purpose, Stage};
use crate::target::dataset_key;

pub const COMMANDS: Commands = Commands {
    run: Some(run::COMMAND),
    eval: Some(EVAL),
    estimate: Some(ESTIMATE),
    model_file: Some(crate::model_file::COMMANDS),
    ..Commands::NONE
};

const EVAL: MeasureCommand = MeasureCommand {
    flags: eval_flags,
    run: |_, project, selected, given| {
        run_eval(project, selected, given, dataset_key, |planner, settings, evaluation| {
            let pipeline = Pipeline::add(planner, settings, Purpose::Inspection)?;
            let Stage { subject, deploy, .. } = &pipeline.stages[0];
            evaluate(planner.graph(), settings.name(), subject, *deploy, &evaluation)
        })
    },
};

const ESTIMATE: MeasureCommand = MeasureCommand {
    flags: |command| command,
    run: |_, project, selected, _| {
        measure_each(project, selected, |planner, settings| {
            let pipeline = Pipeline::add(planner, settings, Purpose::Inspection)?;
            let file = pipeline.stages[0].subject.recipe.output();
            let id = format!("{}:estimate", settings.name());
            footprint(planner.graph(), id, pipeline.compiled, &file)
        })
    },
};
