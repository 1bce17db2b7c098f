//! `mlkiln update`.

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_hub::Spec;
use mlkiln_plan::Problem;

use crate::cli::Global;
use crate::project::Project;

#[derive(Args)]
pub struct Arguments {
    /// Only these models (ORG/NAME) and tools
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Show what would be pinned, and leave Build.lock as it is
    #[arg(long)]
    dry_run: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let Project { planner, .. } = Project::open(global)?;
    let repository = |name: &String| {
        let spec = Spec::parse(name).or_else(|| Spec::parse(&format!("hf:{name}")));
        spec.and_then(Result::ok).map_or(name.clone(), |spec| spec.repo().to_owned())
    };
    let names: Vec<_> = arguments.names.iter().map(repository).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let chosen = |name: &str| names.is_empty() || names.contains(&name);
    let models = mlkiln_hub::update(&planner, chosen, arguments.dry_run)?;
    let tools = mlkiln_toolchain::PACKAGES.iter().map(|package| package.name);
    let known: Vec<_> = models.iter().map(String::as_str).chain(tools).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        let problem = Problem::new(format_args!("this project has no model or tool `{name}`"));
        bail!(problem.suggest(name, known));
    }
    mlkiln_toolchain::update(&planner, chosen)?;
    if arguments.dry_run {
        let verdict = if planner.lock().has_changed() { "would change" } else { "is up to date" };
        mlkiln_exec::status("Dry run", format_args!("Build.lock {verdict}; nothing was written"));
        return Ok(());
    }
    planner.lock().save()
}
