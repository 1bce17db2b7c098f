//! `mlkiln build`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use mlkiln_driver::base::{Base, Comparison};
use mlkiln_driver::build::Built;
use mlkiln_driver::project::Narrowing;
use mlkiln_plan::{OUT, Problem};

use crate::cli::Global;
use crate::events::{self, Event};
use crate::execution::Execution;
use crate::exit::{Shown, describe};
use crate::grammar::GRAMMAR;
use crate::project::{self, Project};
use crate::report::{NodeReport, Report, TargetEntry, is_dash, rounded, write_json};
use crate::{base_text, console, job_page, timings, watch};

#[derive(Args)]
pub struct Arguments {
    /// Targets, patterns such as 'smollm2.*', or single nodes such as smollm2/block_3:mlir
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Leave out this target or pattern
    #[arg(long, value_name = "TARGET")]
    exclude: Vec<String>,
    #[command(flatten)]
    execution: Execution,
    /// Compile every piece, instead of linking weights into one compiled piece per shape
    #[arg(long)]
    no_link: bool,
    /// Write what was done to FILE as JSON, also if the build fails; - is standard output
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write a page that shows the build, and a Chrome trace [default: out/mlkiln-timings.html]
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    timings: Option<Option<PathBuf>>,
    /// Append a summary in Markdown to FILE, for a CI job's page [default: $GITHUB_STEP_SUMMARY, or
    /// else standard output]
    #[arg(long, value_name = "FILE", num_args = 0..=1)]
    summary: Option<Option<PathBuf>>,
    /// Also show how the project differs from this git revision, in the summary too
    #[arg(long, value_name = "REV")]
    base: Option<String>,
    /// With json, print each event of the build as a line of JSON on standard output
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = MessageFormat::Human)]
    message_format: MessageFormat,
    /// Build again whenever a setting or an input changes, until interrupted
    #[arg(long)]
    watch: bool,
    /// Changes nothing: every build resumes
    #[arg(long)]
    again: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum MessageFormat {
    Human,
    Json,
}

impl Arguments {
    fn narrowing(&self) -> Narrowing {
        Narrowing { no_link: self.no_link, exclude: self.exclude.clone() }
    }

    /// Where the summary goes, if anywhere.
    fn page(&self) -> Option<PathBuf> {
        let on_github = std::env::var_os("GITHUB_STEP_SUMMARY").filter(|path| !path.is_empty());
        let named = self.summary.clone().flatten().or(on_github.map(PathBuf::from));
        named.or(self.summary.as_ref().map(|_| "-".into()))
    }

    /// Fails if two answers would be mixed on standard output.
    fn check_standard_output(&self) -> Result<()> {
        let writers = [
            ("--report -", self.report.as_deref().is_some_and(is_dash)),
            ("--summary", self.page().as_deref().is_some_and(is_dash)),
            ("--message-format json", self.message_format == MessageFormat::Json),
        ];
        if let [(first, _), (second, _), ..] =
            writers.iter().filter(|it| it.1).collect::<Vec<_>>()[..]
        {
            let problem =
                Problem::new(format_args!("{first} and {second} both take standard output"));
            bail!(problem.help(format_args!("give {} a file", first.trim_end_matches(" -"))));
        }
        Ok(())
    }
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    arguments.check_standard_output()?;
    if let Some(Some(path)) = &arguments.summary
        && arguments.targets.is_empty()
        && let Ok(file) = project::load(global)
    {
        project::refuse_target_as_file(&file, "--summary", path)?;
    }
    if arguments.watch {
        return watch::run(global, &arguments.narrowing(), &arguments.targets);
    }
    if arguments.message_format == MessageFormat::Json {
        events::turn_on();
    }
    let began = Instant::now();
    let mut built = Built::default();
    let base = arguments.base.as_ref().map(|name| Base::find(project::load(global)?.root(), name));
    let (base, mut result) = match base.transpose() {
        Ok(base) => (base, build(global, arguments, began, &mut built)),
        Err(error) => (None, Err(error)),
    };
    let time = began.elapsed().as_secs_f32();
    let mut comparison = None;
    if let Some(base) = base.filter(|_| mlkiln_exec::check_interrupt().is_ok()) {
        result = result.and(compare(global, arguments, &base).map(|it| comparison = Some(it)));
    }
    if let Some(page) = arguments.page() {
        let error = unshown_error(&result);
        let mut text = job_page::of_build(&built, result.is_ok(), error.as_deref(), time);
        text.extend(comparison.as_ref().map(base_text::markdown));
        match job_page::append(&page, &text).context("cannot write the summary") {
            Err(error) if arguments.summary.is_none() => mlkiln_exec::warn(format!("{error:#}")),
            written => result = result.and(written),
        }
    }
    let result = report(arguments.report.as_deref(), result, began, &built);
    for (target, report) in built.targets.iter().filter(|_| events::are_on()) {
        events::emit(|| Event::TargetFinished { target, entry: TargetEntry::of(&built, report) });
    }
    let success = result.is_ok();
    let seconds = rounded(time);
    events::emit(|| Event::BuildFinished { success, seconds, error: unshown_error(&result) });
    // The process ends next, which frees a large build's memory much faster.
    std::mem::forget(built);
    result
}

/// Compares the project with `base` after its build, whose results the cache then has.
fn compare(global: &Global, arguments: &Arguments, base: &Base) -> Result<Comparison> {
    mlkiln_plan::only_look();
    let mut project = Project::open_with(global, &arguments.narrowing())?;
    let comparison = base.compare(&mut project, GRAMMAR, &arguments.targets)?;
    if console::verbosity() != console::Verbosity::Quiet {
        console::raw(format_args!("\n{}", base_text::plain(&comparison)));
    }
    Ok(comparison)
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
        targets: (built.targets.iter())
            .map(|(name, target)| (name.as_str(), TargetEntry::of(built, target)))
            .collect(),
        nodes: built.visits.iter().map(NodeReport::of).collect(),
    };
    result.and(write_json(path, &report))
}

/// The error that ended the build, unless a node or a target has told of it already.
fn unshown_error(result: &Result<()>) -> Option<String> {
    result.as_ref().err().filter(|error| !error.is::<Shown>()).map(describe)
}

fn build(global: &Global, arguments: &Arguments, began: Instant, built: &mut Built) -> Result<()> {
    let mut project = Project::open_with(global, &arguments.narrowing())?;
    let result = arguments.execution.build(&mut project, &arguments.targets, began, built);
    let default_page = project.planner.root().join(OUT).join(timings::PAGE);
    project.close_for_exit();
    let Some(page) = arguments.timings.as_ref().filter(|_| !built.visits.is_empty()) else {
        return result;
    };
    let page = page.as_ref().unwrap_or(&default_page);
    result.and(timings::write(page, &built.visits, began.elapsed().as_secs_f32()))
}
