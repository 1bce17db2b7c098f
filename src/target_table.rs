//! The table that ends a build: each target, its file, its size, and what was reused.

use std::collections::HashMap;

use mlkiln_cache::Size;
use mlkiln_driver::build::{Built, TargetReport};
use mlkiln_graph::{NodeId, Status};

use crate::console::{self, Verbosity, count};

/// How many targets are shown without `-v`. Those that failed, then those that ran, come first.
const MAX_ROWS: usize = 20;

const HEADER: [&str; 4] = ["Target", "File", "Size", "Reused"];

/// How many of a target's nodes there were, and how many came from a cache.
#[derive(Clone, Copy, Default)]
struct Reuse {
    reused: usize,
    nodes: usize,
}

/// Prints the table on standard error, unless the command is quiet or nothing was delivered.
pub fn print(built: &Built) {
    let limit = match console::verbosity() {
        Verbosity::Quiet => return,
        Verbosity::Normal => MAX_ROWS,
        Verbosity::Verbose => usize::MAX,
    };
    if !built.targets.values().any(|report| report.ok) {
        return;
    }
    let mut by_target = HashMap::<_, Reuse>::with_capacity(built.targets.len());
    for visit in &built.visits {
        let reuse = by_target.entry(visit.id.target()).or_default();
        reuse.nodes += 1;
        reuse.reused += usize::from(matches!(visit.status, Status::Cached | Status::Downloaded));
    }
    let reuse_of = |name: &str| {
        // A piece is counted with the other nodes of its target.
        let of_piece = || by_target.get(NodeId::from(name).target());
        by_target.get(name).or_else(of_piece).copied().unwrap_or_default()
    };
    let mut targets: Vec<_> =
        built.targets.iter().map(|(name, report)| (name, report, reuse_of(name))).collect();
    if targets.len() > limit {
        targets.sort_by_key(|(_, report, reuse)| (report.ok, reuse.reused == reuse.nodes));
    }
    let shown = targets.iter().take(limit);
    let rows = shown.map(|&(name, report, reuse)| row(built, name, report, reuse));
    let mut lines =
        aligned(&[HEADER.map(String::from)].into_iter().chain(rows).collect::<Vec<_>>());
    if targets.len() > limit {
        lines.push(format!("  and {} more; -v shows all", targets.len() - limit));
    }
    console::raw(format_args!("\n{}\n", lines.join("\n")));
}

fn row(built: &Built, name: &str, report: &TargetReport, reuse: Reuse) -> [String; 4] {
    let file = match &report.outputs[..] {
        _ if !report.ok => "(not built)".to_owned(),
        [] => "(no file)".to_owned(),
        [only] => only.clone(),
        [main, others @ ..] => format!("{main} (+{} more)", others.len()),
    };
    let main = report.outputs.first().and_then(|path| built.root.join(path).metadata().ok());
    let size = main.filter(|found| found.is_file()).map(|found| Size(found.len()).to_string());
    let reused = format!("{} of {}", reuse.reused, count(reuse.nodes, "node"));
    [name.to_owned(), file.replace(char::is_control, "?"), size.unwrap_or_default(), reused]
}

fn aligned(rows: &[[String; 4]]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let [names, files, sizes] = [0, 1, 2].map(|column| width(column).unwrap_or_default());
    (rows.iter())
        .map(|[name, file, size, reused]| {
            format!("  {name:names$}  {file:files$}  {size:>sizes$}  {reused}")
        })
        .collect()
}
