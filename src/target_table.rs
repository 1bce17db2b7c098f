//! The table that ends a build: each target, its file, its size and figures, and what was reused.

use std::collections::HashMap;

use mlkiln_cache::Size;
use mlkiln_driver::build::{Built, TargetReport};
use mlkiln_graph::{NodeId, Status};
use mlkiln_plan::figures::{ESTIMATE, EVAL, FIELDS, RUNTIMES};
use serde_json::Value;

use crate::columns::{self, Align, Column};
use crate::console::{self, Verbosity, count};

/// How many targets are shown without `-v`. Those that failed, then those that ran, come first.
const MAX_ROWS: usize = 20;

/// The figures that the table shows if a target has them, each with its entry of the findings.
const FIGURES: [(&str, &str); 4] =
    [(EVAL, "kl"), (EVAL, "cosine"), (EVAL, "top1"), (ESTIMATE, "device_bytes")];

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
    let mut lines = columns::lines(&table(built, &targets[..targets.len().min(limit)]));
    if targets.len() > limit {
        lines.push(format!("and {} more; -v shows all", targets.len() - limit));
    }
    console::raw(format_args!("\n  {}\n", lines.join("\n  ")));
}

fn table(built: &Built, targets: &[(&String, &TargetReport, Reuse)]) -> Vec<Column> {
    let reports = || targets.iter().map(|(_, report, _)| *report);
    let mut columns = vec![
        Column::new("Target", Align::Left, targets.iter().map(|(name, ..)| (*name).clone())),
        Column::new("File", Align::Left, reports().map(file)),
        Column::new("Size", Align::Right, reports().map(|report| size(built, report))),
    ];
    for field in FIELDS {
        if let Some((entry, _)) = FIGURES.iter().find(|(_, name)| *name == field.name) {
            let figure = |report: &TargetReport| report.findings.get(*entry)?[field.name].as_f64();
            let cells = reports().map(|report| figure(report).map(field.show).unwrap_or_default());
            columns.push(Column::new(field.heading, Align::Right, cells));
        }
    }
    let reused = |Reuse { reused, nodes }| format!("{reused} of {}", count(nodes, "node"));
    columns.push(Column::new("Reused", Align::Left, targets.iter().map(|one| reused(one.2))));
    columns.push(Column::new("Demo programs", Align::Left, reports().map(runtimes)));
    columns
}

fn file(report: &TargetReport) -> String {
    match &report.outputs[..] {
        _ if !report.ok => "(not built)".to_owned(),
        [] => "(no file)".to_owned(),
        [only] => only.clone(),
        [main, others @ ..] => format!("{main} (+{} more)", others.len()),
    }
}

fn size(built: &Built, report: &TargetReport) -> String {
    let main = report.outputs.first().and_then(|path| built.root.join(path).metadata().ok());
    let size = main.filter(|found| found.is_file()).map(|found| Size(found.len()).to_string());
    size.unwrap_or_default()
}

fn runtimes(report: &TargetReport) -> String {
    let names = report.findings.get(RUNTIMES).and_then(Value::as_array).into_iter().flatten();
    names.filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
}
