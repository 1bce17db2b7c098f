//! Dry runs: what is cached and what would run, for the commands that only look.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::Record;
use mlkiln_exec::{Runner, check_interrupt};
use mlkiln_graph::{History, NodeRef, Options, Outcome, Status, Visit};
use mlkiln_plan::Planner;

use crate::execution::merge_visits;
use crate::project::Project;
use crate::request::Request;

/// What a dry run found.
pub struct Survey {
    /// The nodes, each with the seconds that a build would spend on it.
    pub visits: Vec<Visit>,
    /// The names of the targets whose pieces will be known only after a node has run.
    pub unknown_pieces: Vec<String>,
    /// What a build would deliver, each with its result if a cache has that.
    pub requests: Vec<(Request, Option<Arc<Record>>)>,
}

/// Looks up every node of what `words` name. Nothing runs, and Build.lock is not written.
pub fn survey(project: &mut Project, words: &[String]) -> Result<Survey> {
    project.only_look();
    let targets = Request::targets(project, words)?;
    project.plan_all(&targets)?;

    let in_pieces = Request::targets_of_pieces(project, words)?;
    let search = look_for_pieces(project, &in_pieces)?;
    let unresolved = project.with_unknown_pieces(&in_pieces, &search);
    let requests = Request::all_except(project, words, &unresolved)?;

    let roots = requests.iter().map(|request| request.root);
    let roots: Vec<_> =
        roots.chain(targets.iter().filter_map(|&at| project.pieces_after(at))).collect();
    let outcome = dry_run(&project.planner, &project.history, &roots, Look::AsABuild)?;
    project.remember_digests();
    let unknown_pieces = names(project, &project.with_unknown_pieces(&targets, &outcome));

    let result_of = |request: Request| {
        let result = outcome.reached.get(&request.root).cloned();
        (request, result)
    };
    let requests = requests.into_iter().map(result_of).collect();
    let mut visits = merge_visits(search.visits, outcome.visits);
    let mut keys = HashSet::new();
    for visit in &mut visits {
        // Of the nodes that share a key, one runs.
        if visit.status.is_success() || visit.key().is_some_and(|key| !keys.insert(key)) {
            visit.seconds = 0.0;
        }
    }
    Ok(Survey { visits, unknown_pieces, requests })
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
    dry_run(&project.planner, &project.history, &goals, Look::AsABuild)
}

/// What a dry run looks for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Look {
    /// What the next build would find.
    AsABuild,
    /// The results that there are, also the last of each task with `cache = false`.
    ForResults,
    /// The results that there are, and those that their nodes would need if they had to run again.
    WithNeeds,
}

/// Looks up all that `goals` lead to. A node that cannot be looked up is an error.
pub(crate) fn dry_run(
    planner: &Planner,
    history: &History,
    goals: &[NodeRef],
    look: Look,
) -> Result<Outcome> {
    let mut outcome = try_dry_run(planner, history, goals, look)?;
    for visit in &mut outcome.visits {
        if let Some(failure) = visit.failure.take() {
            return Err(failure.error.context(format!("cannot plan {}", visit.id)));
        }
    }
    Ok(outcome)
}

/// Like [`dry_run`], but a node that cannot be looked up only has no result.
pub(crate) fn try_dry_run(
    planner: &Planner,
    history: &History,
    goals: &[NodeRef],
    look: Look,
) -> Result<Outcome> {
    let runner = Runner::new(planner.store().clone());
    let options = Options {
        dry_run: true,
        keep_going: true,
        jobs: std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
        reuse_uncached: look != Look::AsABuild,
        visit_needs: look == Look::WithNeeds,
        ..Options::new(&runner, history)
    };
    let outcome = mlkiln_graph::build(planner.graph(), goals, &options);
    check_interrupt()?;
    Ok(outcome)
}

fn names(project: &Project, targets: &[usize]) -> Vec<String> {
    targets.iter().map(|&target| project.name_of(target).to_owned()).collect()
}
