//! `mlkiln run`: builds a target as a program, and runs it on .npy files.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, FromArgMatches};
use mlkiln_cache::{Record, Scratch, Store, write_for_user};
use mlkiln_exec::{status, warn};
use mlkiln_plan::Problem;
use mlkiln_plan::commands::{Host, Project, Selected, TargetCommand, count, ensure_distinct};
use mlkiln_stablehlo::Walk;

use crate::runner::Runner;
use crate::trial::execute_through;
use crate::{Interface, Profile, Tensor, npy};

pub const COMMAND: TargetCommand = TargetCommand { flags: Arguments::augment_args, run };

/// How many values of an output are printed when no file is named for it.
const PRINTED_VALUES: usize = 16;

#[derive(Args)]
struct Arguments {
    /// A .npy file for each input, in order; for a [cnn] target also an image or an .npz file
    #[arg(short, long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// A .npy file to write for each output, in order; the others are printed
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
    /// Run N more times, and print their processor time
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroUsize>,
}

fn run(
    host: &dyn Host,
    project: &mut dyn Project,
    selected: &[Selected],
    given: &ArgMatches,
) -> Result<()> {
    let arguments = Arguments::from_arg_matches(given)?;
    ensure_distinct(&arguments.output)?;
    let inputs = arguments.input.iter().map(|path| read_input(path));
    let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
    let target = selected[0].target;
    project.plan(target)?;
    let planner = project.planner();
    let settings = &planner.file().targets()[target].settings;
    let program = crate::program(planner, settings)?;
    let profile = settings.text("profile").and_then(Profile::named).unwrap_or(Profile::Host);
    let runner = Runner::of(planner, settings, profile)?;
    let folder = planner.store().scratch().fresh_path();
    let goal = planner.graph().goal(format!("{}:run", settings.name()), program, {
        let folder = folder.clone();
        move |finished| lay_out(finished.store(), finished.record(program)?, &folder)
    });
    let interface: Interface = project.reach(goal)?.facts()?;
    for ((_, tensor), ty) in inputs.iter_mut().zip(&interface.inputs) {
        if let Some(fitted) = fitted(tensor, &ty.shape) {
            *tensor = fitted;
        }
    }
    let result = execute(host, &arguments, runner, &interface, &folder, &inputs);
    Scratch::remove(&folder);
    result
}

/// The tensor in a .npy file, with the name that messages call it by.
fn read_input(path: &Path) -> Result<(String, Tensor)> {
    let name = path.display().to_string();
    let tensor = npy::read_file(path);
    let tensor = tensor.map_err(|error| Problem::new(format!("cannot read {name}: {error:#}")))?;
    // It is no error, since a model may well be meant for NaNs.
    let nans = (0..tensor.ty().count()).filter(|&at| tensor.get(at).to_f64().is_nan()).count();
    if nans > 0 {
        warn(format_args!("{name} holds {}", count(nans, "NaN")));
    }
    Ok((name, tensor))
}

/// `tensor` in `shape`, if `mlkiln eval` would take it as a sample: axes of length 1 may be missing
/// or spare, and fewer rows are repeated to fill the batch. Any other change would scramble it.
fn fitted(tensor: &Tensor, shape: &[usize]) -> Option<Tensor> {
    let given = &tensor.ty().shape;
    let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&n| n != 1));
    if long(given) == long(shape) {
        return Some(tensor.reshape(shape));
    }
    let (&batch, sample) = shape.split_first().filter(|(_, sample)| !sample.is_empty())?;
    let rows = if given.len() == shape.len() { given[0] } else { 1 };
    let repeats = batch.checked_div(rows)?;
    let fits = repeats * rows == batch && long(given) == long(&[&[rows], sample].concat());
    let each_repeat = Walk { start: 0, steps: vec![0, 1] };
    fits.then(|| tensor.take(&[repeats, tensor.ty().count()], &each_repeat).reshape(shape))
}

/// Writes the built program's files into `folder`.
fn lay_out(store: &Store, program: &Record, folder: &Path) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    let mut files = program.outputs.iter();
    files.try_for_each(|(path, content)| store.write_file(content, &folder.join(path)).map(drop))
}

fn execute(
    host: &dyn Host,
    arguments: &Arguments,
    runner: Option<Runner>,
    interface: &Interface,
    folder: &Path,
    inputs: &[(String, Tensor)],
) -> Result<()> {
    interface
        .pack(inputs)
        .map_err(|error| Problem::new(error).help("give one --input for each, in order"))?;
    let made = count(interface.outputs.len(), "output");
    let named = arguments.output.len();
    ensure!(
        named <= interface.outputs.len(),
        Problem::new(format!("the model has {made}, but {named} are named"))
    );
    let repeat = arguments.repeat.map_or(0, NonZeroUsize::get);
    let (outputs, mut times) = execute_through(runner, interface, folder, inputs, repeat)?;
    for (number, tensor) in outputs.iter().enumerate() {
        let ty = tensor.ty();
        if let Some(path) = arguments.output.get(number) {
            write_for_user(path, &npy::write(tensor))?;
            status("Wrote", format_args!("{} ({ty})", path.display()));
        } else {
            let values: Vec<_> =
                (0..ty.count().min(PRINTED_VALUES)).map(|at| tensor.get(at).to_string()).collect();
            let more = if ty.count() > PRINTED_VALUES { ", ..." } else { "" };
            let name = interface.names.outputs.get(number);
            let name =
                name.map_or(format!("output {number}"), |name| name.escape_debug().to_string());
            host.answer(&format_args!("{name}: {ty} [{}{more}]", values.join(", ")));
        }
    }
    times.sort_by(f64::total_cmp);
    if let Some(least) = times.first() {
        let [least, median] = [*least, times[times.len() / 2]].map(|seconds| 1e3 * seconds);
        host.answer(&format_args!(
            "{}: median {median:.4} ms, least {least:.4} ms",
            count(repeat, "run")
        ));
    }
    Ok(())
}
