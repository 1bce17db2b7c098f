//! `mlkiln eval`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_cache::write_for_user;
use mlkiln_plan::commands::{Commands, MeasureCommand, Project, Selected};
use mlkiln_plan::figures::Measured;
use mlkiln_plan::{OUT, Problem};

use super::estimate::Estimate;
use crate::cli::Global;
use crate::comparison::{Comparison, page, text};
use crate::execution::Execution;
use crate::host::{Invocation, LentProject};
use crate::measuring::{ensure_all_measured, select};
use crate::parts::{Slot, TargetFlags};
use crate::project::refuse_target_as_file;

#[derive(Args)]
pub struct Arguments {
    /// Targets, or patterns such as 'smollm2.*' [default: all that can be measured]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    /// Show where the error comes from, layer by layer
    #[arg(long)]
    layers: bool,
    /// Write a page that plots the figures [default: out/mlkiln-eval.html]
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    html: Option<Option<PathBuf>>,
    #[command(flatten)]
    flags: TargetFlags<Eval>,
    #[command(flatten)]
    execution: Execution,
}

struct Eval;

impl Slot for Eval {
    type Part = MeasureCommand;

    fn part(commands: &Commands) -> Option<&MeasureCommand> {
        commands.eval.as_ref()
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let invocation = Invocation::new(global, arguments.execution.clone());
    let mut project = invocation.open_project()?;
    refuse_mistaken_page(&project, arguments)?;
    let selected = select::<Eval>(project.planner().file(), &arguments.targets, "eval")?;
    let mut measured = arguments.flags.run(&invocation, &mut project, &selected)?.concat();
    add_estimates(&invocation, &mut project, &mut measured)?;
    let mut comparison = Comparison::new(project.planner().file(), measured);
    comparison.rank();
    text::print(&comparison, arguments.json, arguments.layers)?;
    if let Some(path) = &arguments.html {
        let default = || project.planner().root().join(OUT).join(page::NAME);
        let path = path.clone().unwrap_or_else(default);
        write_for_user(&path, page::render(&comparison)?.as_bytes())?;
        mlkiln_exec::status("Wrote", path.display());
    }
    ensure_all_measured(&comparison, &selected)
}

/// In `eval --html chat` or `eval --html my.txt`, the user hardly means a page of that name.
fn refuse_mistaken_page(project: &LentProject, arguments: &Arguments) -> Result<()> {
    let Some(Some(path)) = &arguments.html else { return Ok(()) };
    refuse_target_as_file(project.planner().file(), "--html", path)?;
    let is_page = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("html"));
    if path.is_file() && !path.is_symlink() && !is_page {
        let problem = Problem::new(format_args!("--html would overwrite {}", path.display()));
        bail!(problem.help("name an .html file; a text to measure on goes after --text"));
    }
    Ok(())
}

/// Adds size, memory and speed to the figures of each target whose kind can estimate them.
fn add_estimates(
    invocation: &Invocation,
    project: &mut LentProject,
    measured: &mut [Measured],
) -> Result<()> {
    let selected: Vec<_> =
        measured.iter().map(|one| Selected { target: one.target, pieces: None }).collect();
    let flags = TargetFlags::<Estimate>::none_given()?;
    for estimate in flags.run(invocation, project, &selected)?.concat() {
        if let Some(one) = measured.iter_mut().find(|one| one.target == estimate.target) {
            one.figures.extend(estimate.figures);
            one.details.extend(estimate.details);
        }
    }
    Ok(())
}
