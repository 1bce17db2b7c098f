//! `mlkiln list`.

use std::collections::HashSet;

use anyhow::Result;
use clap::Args;
use mlkiln_driver::survey::add_cached_pieces;
use mlkiln_plan::{OUT, Target};
use serde_json::json;

use crate::cli::Global;
use crate::console::{answer, answer_json};
use crate::project::{self, Project};
use crate::survey::note_unknown_pieces;

#[derive(Args)]
pub struct Arguments {
    /// Targets or patterns [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// List the nodes that can be built alone, instead of targets
    #[arg(long)]
    nodes: bool,
    /// Print JSON, with each target's settings
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    if arguments.nodes {
        return list_nodes(global, arguments);
    }
    let file = project::load(global)?;
    let chosen = match arguments.targets[..] {
        [] => file.in_scope().collect(),
        _ => file.select(&arguments.targets)?,
    };
    let targets: Vec<_> = chosen.into_iter().map(|at| &file.targets()[at]).collect();
    if arguments.json {
        let entry = |target: &&Target| {
            let name = target.name();
            let settings = target.settings.to_json();
            json!({"name": name, "kind": target.kind.name, "folder": format!("{OUT}/{name}"), "settings": settings})
        };
        return answer_json(&json!({"targets": targets.iter().map(entry).collect::<Vec<_>>()}));
    }
    let width =
        targets.iter().map(|target| target.name().chars().count()).max().unwrap_or_default();
    for target in targets {
        let note = if target.is_default() { "" } else { "  (built only by name)" };
        answer(format_args!("{:width$}  {}{note}", target.name(), target.kind.name));
    }
    Ok(())
}

fn list_nodes(global: &Global, arguments: &Arguments) -> Result<()> {
    let mut project = Project::open(global)?;
    let targets = project.planner.file().select(&arguments.targets)?;
    project.only_look();
    project.plan_all(&targets)?;
    let unknown_pieces = add_cached_pieces(&project, &targets)?;
    note_unknown_pieces(&unknown_pieces);
    let mut ids: Vec<_> = project.planner.graph().ids().into_iter().map(|(id, _)| id).collect();
    let mut seen = HashSet::new();
    ids.retain(|id| seen.insert(id.clone()));
    if arguments.json {
        return answer_json(&json!({"nodes": ids, "unknown_pieces": unknown_pieces}));
    }
    ids.iter().for_each(answer);
    Ok(())
}
