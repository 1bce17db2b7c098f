//! `mlkiln build`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use mlkiln_plan::OUT;

use crate::cli::Global;
use crate::execution::Execution;
use crate::exit::{Shown, describe};
use crate::project::Project;
use crate::report::{NodeReport, Report, rounded, write_json};
use crate::{job_page, timings};
use mlkiln_driver::build::Built;

#[derive(Args)]
pub struct Arguments {
    /// Targets, patterns such as 'smollm2.*', or single nodes such as smollm2/block_3:mlir
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    #[command(flatten)]
    execution: Execution,
    /// Compile every piece, instead of linking weights into one compiled piece per shape
    #[arg(long)]
    no_link: bool,
    /// Write what was done to FILE as JSON, also if the build fails
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write a page that shows the build, and a Chrome trace [default: out/mlkiln-timings.html]
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    timings: Option<Option<PathBuf>>,
    /// Append a summary in Markdown to FILE, for a CI job's page [default: $GITHUB_STEP_SUMMARY]
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Changes nothing: every build resumes
    #[arg(long)]
    again: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let began = Instant::now();
    let mut built = Built::default();
    let on_github = std::env::var_os("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty());
    let page = arguments.summary.clone().or(on_github.map(PathBuf::from));
    let mut result = build(global, arguments, began, &mut built);
    if let Some(page) = page {
        let error = unshown_error(&result);
        let time = began.elapsed().as_secs_f32();
        let written = job_page::append(&page, &built, result.is_ok(), error.as_deref(), time);
        match written.context("cannot write the summary") {
            Err(error) if arguments.summary.is_none() => mlkiln_exec::warn(format!("{error:#}")),
            written => result = result.and(written),
        }
    }
    let result = report(arguments.report.as_deref(), result, began, &built);
    // The process ends next, which frees a large build's memory much faster.
    std::mem::forget(built);
    result
}

/// Writes the report to `path`, if there is one, and hands `result` on.
pub fn report(
    path: Option<&Path>,
    result: Result<()>,
    began: Instant,
    built: &Built,
) -> Result<()> {
    let Some(path) = path else { return result };
    let report = Report {
        ok: result.is_ok(),
        seconds: rounded(began.elapsed().as_secs_f32()),
        error: unshown_error(&result),
        remote: built.traffic.as_ref(),
        targets: &built.targets,
        nodes: built.visits.iter().map(NodeReport::of).collect(),
    };
    result.and(write_json(path, &report))
}

/// The error that ended the build, unless a node or a target has told of it already.
fn unshown_error(result: &Result<()>) -> Option<String> {
    result.as_ref().err().filter(|error| !error.is::<Shown>()).map(describe)
}

fn build(global: &Global, arguments: &Arguments, began: Instant, built: &mut Built) -> Result<()> {
    let mut project = Project::open_with(global, arguments.no_link)?;
    let result = arguments.execution.build(&mut project, &arguments.targets, began, built);
    let default_page = project.planner.root().join(OUT).join(timings::PAGE);
    project.close_for_exit();
    let Some(page) = arguments.timings.as_ref().filter(|_| !built.visits.is_empty()) else {
        return result;
    };
    let page = page.as_ref().unwrap_or(&default_page);
    result.and(timings::write(page, &built.visits, began.elapsed().as_secs_f32()))
}
