//! `mlkiln status`.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, ensure};
use clap::Args;
use mlkiln_driver::delivery::{State, leftovers_in_scope};
use mlkiln_driver::project::Narrowing;
use mlkiln_driver::status::status;
use mlkiln_plan::Target;
use serde_json::json;

use crate::cli::Global;
use crate::console::{answer, answer_json, count};
use crate::exit::{FAILED, Shown};
use crate::project::Project;

#[derive(Args)]
pub struct Arguments {
    /// Targets or patterns [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Leave out this target or pattern
    #[arg(long, value_name = "TARGET")]
    exclude: Vec<String>,
    /// The targets were built with --no-link
    #[arg(long)]
    no_link: bool,
    /// Exit with status 1 unless all is current
    #[arg(long)]
    exit_code: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let narrowing = Narrowing { exclude: arguments.exclude.clone(), no_link: arguments.no_link };
    let mut project = Project::open_with(global, &narrowing)?;
    let file = project.planner.file();
    let is_bare = arguments.targets.is_empty();
    let chosen = if is_bare { file.in_scope().collect() } else { file.select(&arguments.targets)? };
    let gone = if is_bare { leftovers_in_scope(file) } else { Vec::new() };
    let states = status(&mut project, &chosen)?;

    let all = project.planner.file().targets();
    let targets: Vec<_> = chosen.iter().map(|&index| &all[index]).zip(states).collect();
    // A bare `build` would not change these, so they do not count against it.
    let is_unasked = |target: &Target| is_bare && !target.is_default();
    let behind = targets.iter().filter(|(it, state)| *state != State::Current && !is_unasked(it));
    let behind = behind.count();
    let is_current = behind == 0 && gone.is_empty();
    if arguments.json {
        let targets: BTreeMap<_, _> =
            targets.iter().map(|(it, state)| (it.name(), state)).collect();
        answer_json(&json!({"current": is_current, "targets": targets, "leftovers": gone}))?;
    } else {
        let mut text = String::new();
        for (target, state) in &targets {
            let name = target.name();
            match state {
                State::Current => write!(text, " current  {name}"),
                State::Stale(reason) => write!(text, "   stale  {name}: {reason}"),
                State::Missing => write!(text, " missing  {name}"),
            }?;
            let is_waived = is_unasked(target) && *state != State::Current;
            text += if is_waived { " (built only by name)\n" } else { "\n" };
        }
        gone.iter().try_for_each(|name| writeln!(text, "leftover  {name}"))?;
        answer(text + &advice(behind, gone.len()));
    }
    project.close_for_exit();
    ensure!(is_current || !arguments.exit_code, Shown(FAILED));
    Ok(())
}

fn advice(behind: usize, gone: usize) -> String {
    let build = (behind > 0).then(|| format!("`mlkiln build` renews {}", count(behind, "target")));
    let clean =
        (gone > 0).then(|| format!("`mlkiln clean --stale` removes {}", count(gone, "folder")));
    let steps: Vec<_> = build.into_iter().chain(clean).collect();
    if steps.is_empty() { "nothing to do".to_owned() } else { steps.join("; ") }
}
