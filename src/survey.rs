//! A dry run: what is cached and what would run, for the commands that only look.

use std::collections::HashSet;

use anyhow::{Result, bail};
use mlkiln_exec::{Runner, check_interrupt};
use mlkiln_graph::{NodeId, Options, Status, Visit};
use mlkiln_plan::Problem;

use crate::project::Project;
use crate::request::Request;

/// Looks up every node of what `words` name. Nothing runs, and Build.lock is not written.
pub fn survey(project: &mut Project, words: &[String]) -> Result<Vec<Visit>> {
    project.remotes.stop_uploads();
    project.plan_all(&Request::targets(project, words)?)?;
    let roots: Vec<_> = Request::all(project, words)?.iter().map(|request| request.root).collect();
    let runner = Runner::new(project.store().clone());
    let options =
        Options { dry_run: true, keep_going: true, ..Options::new(&runner, &project.history) };
    let mut visits = mlkiln_graph::build(project.planner.graph(), &roots, &options).visits;
    check_interrupt()?;
    project.remember_digests();
    let mut keys = HashSet::new();
    for visit in &mut visits {
        if let Some(failure) = visit.failure.take() {
            return Err(failure.error.context(format!("cannot plan {}", visit.id)));
        }
        // Of the nodes that share a key, one runs.
        if visit.status.is_success() || visit.key().is_some_and(|key| !keys.insert(key)) {
            visit.seconds = 0.0;
        }
    }
    Ok(visits)
}

/// Whether a dry run found work for `visit`.
pub fn is_due(visit: &Visit) -> bool {
    matches!(visit.status, Status::WouldRun | Status::MayRun)
}

/// The target in a word that names a target, a piece or a node.
pub fn target_of(word: &str) -> String {
    NodeId::from(word).target().to_owned()
}

/// The ids among `known` that `word` names: one node, a piece's, a target's, or a family's.
pub fn matching<'a>(
    word: &str,
    known: impl IntoIterator<Item = &'a NodeId>,
) -> Result<Vec<&'a NodeId>> {
    let mut known: Vec<_> = known.into_iter().collect();
    known.sort_by_cached_key(|id| crate::fold::natural_order(id.as_str()));
    known.dedup();
    for boundary in [&['/', ':'][..], &['.']] {
        let names = |id: &&NodeId| {
            id.as_str()
                .strip_prefix(word)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(boundary))
        };
        let found: Vec<_> = known.iter().copied().filter(names).collect();
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let problem = Problem::new(format_args!("no node `{word}` is known in this project"));
    bail!(problem.help("build it first").suggest(word, known.iter().map(|id| id.as_str())))
}
