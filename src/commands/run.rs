//! `mlkiln run`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;
use mlkiln_c::{Interface, Tensor, npy};
use mlkiln_cache::{Record, Scratch, Store, write_atomically};
use mlkiln_exec::{check_interrupt, status};
use mlkiln_plan::Problem;

use crate::cli::Global;
use crate::console::{self, count};
use crate::execution::Execution;
use crate::exit::{FAILED, Shown};
use crate::project::Project;

/// How many values of an output are printed when no file is named for it.
const SHOWN: usize = 16;

#[derive(Args)]
pub struct Arguments {
    /// A [c.NAME] target
    target: String,
    /// A .npy file for each input, in order
    #[arg(short, long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// A .npy file to write for each output, in order; the others are printed
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
    /// Run N more times, and print their processor time
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroUsize>,
    #[command(flatten)]
    execution: Execution,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let read = |path: &PathBuf| {
        let tensor = std::fs::read(path).map_err(Into::into).and_then(|bytes| npy::read(&bytes));
        let name = path.display().to_string();
        let tensor =
            tensor.map_err(|error| Problem::new(format!("cannot read {name}: {error:#}")))?;
        Ok((name, tensor))
    };
    let inputs = arguments.input.iter().map(read).collect::<Result<Vec<_>>>()?;
    let mut project = Project::open(global)?;
    let [target] = project.planner.file().select(&[&*arguments.target])?[..] else {
        let problem = Problem::new(format_args!("`{}` names several targets", arguments.target));
        bail!(problem.help("`mlkiln list` shows them; name one"));
    };
    let kind = project.planner.file().targets()[target].kind.name;
    if kind != mlkiln_c::KIND.name {
        let problem = Problem::new(format_args!("`{}` is a `{kind}` target", arguments.target));
        bail!(problem.help("only [c.NAME] targets can be run"));
    }
    project.plan_all(&[target])?;
    project.planner.lock().save()?;
    let planner = &project.planner;
    let program = mlkiln_c::program(planner, &planner.file().targets()[target].settings)?;
    let folder = project.store().scratch().fresh_path();
    let id = format!("{}:run", project.name_of(target));
    let goal = planner.graph().goal(id, program, {
        let folder = folder.clone();
        move |finished| lay_out(finished.store(), finished.record(program)?, &folder)
    });
    let outcome = arguments.execution.run(&project, &[goal])?;
    check_interrupt()?;
    project.remember_digests();
    let interface: Interface = outcome.reached.get(&goal).ok_or(Shown(FAILED))?.facts()?;
    let result = execute(arguments, &interface, &folder, &inputs);
    Scratch::remove(&folder);
    result
}

fn lay_out(store: &Store, program: &Record, folder: &Path) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    let mut files = program.outputs.iter();
    files.try_for_each(|(path, content)| store.write_file(content, &folder.join(path)).map(drop))
}

fn execute(
    arguments: &Arguments,
    interface: &Interface,
    folder: &Path,
    inputs: &[(String, Tensor)],
) -> Result<()> {
    interface
        .pack(inputs)
        .map_err(|error| Problem::new(error).help("give one --input for each, in order"))?;
    let (made, named) = (count(interface.outputs.len(), "output"), arguments.output.len());
    ensure!(
        named <= interface.outputs.len(),
        Problem::new(format!("the model has {made}, but {named} are named"))
    );
    let repeat = arguments.repeat.map_or(0, NonZeroUsize::get);
    let (outputs, mut times) = mlkiln_c::execute(interface, folder, inputs, repeat)?;
    for (number, tensor) in outputs.iter().enumerate() {
        let ty = tensor.ty();
        if let Some(path) = arguments.output.get(number) {
            write_atomically(path, &npy::write(tensor))?;
            status("Wrote", format_args!("{} ({ty})", path.display()));
        } else {
            let values: Vec<_> =
                (0..ty.count().min(SHOWN)).map(|at| tensor.get(at).to_string()).collect();
            let more = if ty.count() > SHOWN { ", ..." } else { "" };
            console::answer(format_args!("output {number}: {ty} [{}{more}]", values.join(", ")));
        }
    }
    times.sort_by(f64::total_cmp);
    if let Some(least) = times.first() {
        let [least, median] = [*least, times[times.len() / 2]].map(|seconds| 1e3 * seconds);
        console::answer(format_args!(
            "{}: median {median:.4} ms, least {least:.4} ms",
            count(repeat, "run")
        ));
    }
    Ok(())
}
