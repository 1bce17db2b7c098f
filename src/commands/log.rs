//! `mlkiln log`.

use anyhow::{Context, Result};
use clap::Args;
use mlkiln_graph::{NodeId, Past, Status};
use serde_json::json;

use crate::cli::Global;
use crate::console::{answer, answer_json};
use crate::project::Project;
use crate::survey::matching;

#[derive(Args)]
pub struct Arguments {
    /// A node; or a piece or target, for its nodes that failed, else for all that printed something
    node: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let project = Project::open(global)?;
    project.only_look();
    let history = project.history.nodes();
    let mut ids = matching(&arguments.node, history.keys())?;
    let has_failed = |id: &&NodeId| history[*id].status == Status::Failed;
    if ids.iter().any(has_failed) {
        ids.retain(has_failed);
    }
    let mut logs = Vec::new();
    for &id in &ids {
        match read(&project, id, &history[id]) {
            Ok(log) => logs.push((id, String::from_utf8_lossy(&log).into_owned())),
            Err(error) if ids.len() == 1 => return Err(error),
            Err(error) => mlkiln_exec::warn(error),
        }
    }
    if arguments.json {
        let entry = |(id, log): &(&NodeId, String)| json!({"id": id, "status": history[*id].status, "log": log});
        return answer_json(&json!({"nodes": logs.iter().map(entry).collect::<Vec<_>>()}));
    }
    logs.retain(|(_, log)| !log.is_empty());
    if logs.is_empty() {
        mlkiln_exec::status("Empty", format_args!("{} printed nothing", arguments.node));
    }
    for (id, log) in &logs {
        if ids.len() > 1 {
            answer(format_args!("==> {id}"));
        }
        answer(log.strip_suffix('\n').unwrap_or(log));
    }
    Ok(())
}

/// What the commands of the node `id` printed when it last ran.
fn read(project: &Project, id: &NodeId, past: &Past) -> Result<Vec<u8>> {
    let gone = || format!("the log of {id} has left the cache; build it again");
    if past.status == Status::Failed {
        return fs_err::read(project.history.log_of(id)).with_context(gone);
    }
    let (record, _) = project.store().record(past.description.key())?.with_context(gone)?;
    record.log.map_or(Ok(Vec::new()), |log| project.store().read(log).with_context(gone))
}
