//! `mlkiln run`: builds a target, and runs it on one sample on its chip's emulator.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, FromArgMatches};
use mlkiln_cache::write_for_user;
use mlkiln_exec::status;
use mlkiln_plan::Problem;
use mlkiln_plan::commands::{Host, Project, Selected, TargetCommand, count, ensure_distinct};
use mlkiln_samples::{Location, Sample};

use crate::measure::{OUTPUTS, run_once};
use crate::pipeline::{Pipeline, Purpose, Stage};

pub const COMMAND: TargetCommand = TargetCommand { flags: Arguments::augment_args, run };

#[derive(Args)]
#[group(skip)]
struct Arguments {
    /// A .npy file for each input, in order; for a [cnn] target also an image or an .npz file
    #[arg(short, long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// A .npy file to write for each output, in order; the others are printed
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
}

fn run(
    host: &dyn Host,
    project: &mut dyn Project,
    selected: &[Selected],
    given: &ArgMatches,
) -> Result<()> {
    let Arguments { input, output } = Arguments::from_arg_matches(given)?;
    ensure_distinct(&output)?;
    ensure!(
        !input.is_empty(),
        Problem::new("the model needs an input")
            .help("name an image, .npy or .npz file with --input")
    );
    let folder = std::env::current_dir()?;
    mlkiln_samples::plan_producers(project, &input)?;
    let target = selected[0].target;
    project.plan(target)?;
    let planner = project.planner();
    let settings = &planner.file().targets()[target].settings;
    let file = |path: &PathBuf| {
        let file = Location::of_flag(settings, "", &folder, path).input(planner)?;
        Ok((path.display().to_string(), file))
    };
    let sample =
        Sample::new(input.iter().map(file).collect::<Result<_>>()?).map_err(Problem::new)?;

    let pipeline = Pipeline::add(planner, settings, Purpose::Inspection)?;
    let Stage { subject, deploy, .. } = &pipeline.stages[0];
    let id = format!("{}:run", settings.name());
    let ran = run_once(planner.graph(), id.clone(), subject, *deploy, sample)?;
    let written = output.clone();
    let goal = planner.graph().goal(id, ran, move |done| {
        let made = done.facts::<Vec<String>>(ran)?.len();
        let named = written.len();
        ensure!(named <= made, "the model has {}, but {named} are named", count(made, "output"));
        let write = |(number, path): (usize, &PathBuf)| {
            write_for_user(path, &done.read(ran, &format!("{OUTPUTS}/{number}.npy"))?)
        };
        written.iter().enumerate().try_for_each(write)
    });
    let descriptions: Vec<String> = project.reach(goal)?.facts()?;
    status("Ran", "the compiled model on its chip's emulator");
    output.iter().for_each(|path| status("Wrote", path.display()));
    descriptions.iter().skip(output.len()).for_each(|line| host.answer(line));
    Ok(())
}
