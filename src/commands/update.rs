//! `mlkiln update`.

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_plan::Problem;

use crate::cli::Global;
use crate::project::Project;

#[derive(Args)]
pub struct Arguments {
    /// Only these models (ORG/NAME) and tools
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let Project { planner, .. } = Project::open(global)?;
    let names: Vec<_> = arguments.names.iter().map(|name| name.trim_start_matches("hf:")).collect();
    let chosen = |name: &str| names.is_empty() || names.contains(&name);
    let models = mlkiln_hub::update(&planner, chosen)?;
    let tools = mlkiln_toolchain::PACKAGES.iter().map(|package| package.name);
    let known: Vec<_> = models.iter().map(String::as_str).chain(tools).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        let problem = Problem::new(format_args!("this project has no model or tool `{name}`"));
        bail!(problem.suggest(name, known));
    }
    mlkiln_toolchain::update(&planner, chosen)?;
    planner.lock().save()
}
