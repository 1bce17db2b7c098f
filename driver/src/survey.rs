//! Dry runs: what is cached and what would run, for the commands that only look.

use std::collections::HashSet;

use anyhow::Result;
use mlkiln_exec::{Runner, check_interrupt};
use mlkiln_graph::{NodeRef, Options, Outcome, Status, Visit};

use crate::execution::merge_visits;
use crate::project::Project;
use crate::request::Request;

/// What a dry run found.
pub struct Survey {
    /// The nodes, each with the seconds that a build would spend on it.
    pub visits: Vec<Visit>,
    /// The names of the targets whose pieces will be known only after a node has run.
    pub unknown_pieces: Vec<String>,
}

/// Looks up every node of what `words` name. Nothing runs, and Build.lock is not written.
pub fn survey(project: &mut Project, words: &[String]) -> Result<Survey> {
    project.remotes.stop_uploads();
    let targets = Request::targets(project, words)?;
    project.plan_all(&targets)?;

    let in_pieces = Request::targets_of_pieces(project, words)?;
    let search = look_for_pieces(project, &in_pieces)?;
    let unresolved = project.with_unknown_pieces(&in_pieces, &search);
    let requests = Request::all_except(project, words, &unresolved)?;

    let roots = requests.iter().map(|request| request.root);
    let roots: Vec<_> =
        roots.chain(targets.iter().filter_map(|&at| project.pieces_after(at))).collect();
    let outcome = dry_run(project, &roots)?;
    project.remember_digests();
    let unknown_pieces = names(project, &project.with_unknown_pieces(&targets, &outcome));

    let mut visits = merge_visits(search.visits, outcome.visits);
    let mut keys = HashSet::new();
    for visit in &mut visits {
        // Of the nodes that share a key, one runs.
        if visit.status.is_success() || visit.key().is_some_and(|key| !keys.insert(key)) {
            visit.seconds = 0.0;
        }
    }
    Ok(Survey { visits, unknown_pieces })
}

/// Adds to the graph the pieces of the planned `targets`, as far as the cache tells them. Gives the
/// names of the targets whose pieces stay unknown.
pub fn add_cached_pieces(project: &Project, targets: &[usize]) -> Result<Vec<String>> {
    let search = look_for_pieces(project, targets)?;
    Ok(names(project, &project.with_unknown_pieces(targets, &search)))
}

/// Whether a dry run found work for `visit`.
pub fn is_due(visit: &Visit) -> bool {
    matches!(visit.status, Status::WouldRun | Status::MayRun)
}

fn look_for_pieces(project: &Project, targets: &[usize]) -> Result<Outcome> {
    let goals: Vec<_> = targets.iter().filter_map(|&at| project.pieces_after(at)).collect();
    dry_run(project, &goals)
}

fn dry_run(project: &Project, goals: &[NodeRef]) -> Result<Outcome> {
    let runner = Runner::new(project.store().clone());
    let options =
        Options { dry_run: true, keep_going: true, ..Options::new(&runner, &project.history) };
    let mut outcome = mlkiln_graph::build(project.planner.graph(), goals, &options);
    check_interrupt()?;
    for visit in &mut outcome.visits {
        if let Some(failure) = visit.failure.take() {
            return Err(failure.error.context(format!("cannot plan {}", visit.id)));
        }
    }
    Ok(outcome)
}

fn names(project: &Project, targets: &[usize]) -> Vec<String> {
    targets.iter().map(|&target| project.name_of(target).to_owned()).collect()
}
