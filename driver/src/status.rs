//! Which folders in `out/` are what a build would leave there.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::Record;
use mlkiln_graph::{Reason, Status, Visit};
use mlkiln_plan::{Ingredients, by_target};
use rayon::prelude::*;

use crate::delivery::{OutAsItIs, State};
use crate::project::Project;
use crate::request::Request;
use crate::survey::{Look, dry_run};

/// The state of each of `targets`, which are planned and looked up as for a build. A target with
/// `default = false` that has no folder is missing, and is not planned.
pub fn status(project: &mut Project, targets: &[usize]) -> Result<Vec<State>> {
    project.only_look();
    let out = OutAsItIs::of(project);
    let all = project.planner.file().targets();
    let is_wanted = |&at: &usize| all[at].is_default() || out.has(all[at].name());
    let wanted: Vec<_> = targets.iter().copied().filter(is_wanted).collect();
    project.plan_all(&wanted)?;

    let project = &*project;
    let root_of = |target: usize| Some(project.planner.plan_of(target)?.root);
    let roots: Vec<_> = wanted.iter().filter_map(|&target| root_of(target)).collect();
    let outcome = dry_run(&project.planner, &project.history, &roots, Look::ForResults)?;
    project.remember_digests();
    let folders = targets.iter().map(|&target| {
        (target, project.name_of(target), root_of(target).and_then(|it| outcome.reached.get(&it)))
    });
    let states = states(project, &out, folders.collect(), &outcome.visits);
    // The process ends next, which frees a large graph's visits much faster.
    std::mem::forget(outcome);
    Ok(states)
}

/// The state of the folder of each request of a [survey](crate::survey::survey) with these `visits`.
pub fn states_of(
    project: &Project,
    requests: &[(Request, Option<Arc<Record>>)],
    visits: &[Visit],
) -> Vec<State> {
    let folders = requests.iter().map(|(it, result)| (it.target, &*it.folder, result.as_ref()));
    states(project, &OutAsItIs::of(project), folders.collect(), visits)
}

/// A target's index, a folder of it, and what belongs there if a cache has that.
type Folder<'a> = (usize, &'a str, Option<&'a Arc<Record>>);

fn states(
    project: &Project,
    out: &OutAsItIs,
    folders: Vec<Folder<'_>>,
    visits: &[Visit],
) -> Vec<State> {
    let sorted = by_target(visits);
    // For each target, the first node that would run; failing that, the first that may.
    let mut due = HashMap::new();
    for status in [Status::WouldRun, Status::MayRun] {
        for visit in visits.iter().filter(|visit| visit.status == status && !visit.incidental) {
            due.entry(visit.id.target()).or_insert(visit);
        }
    }
    let state = |(target, folder, result): Folder<'_>| match (
        result,
        Ingredients::of(&project.planner, target, &sorted),
    ) {
        (Some(result), Some(ingredients)) => out.state(folder, &result.outputs, &ingredients),
        _ if !out.has(folder) => State::Missing,
        _ => State::Stale(match due.get(project.name_of(target)) {
            Some(visit) if visit.status == Status::MayRun => Reason::summary(&visit.reasons),
            Some(visit) => format!("{} would run: {}", visit.id, Reason::summary(&visit.reasons)),
            None => "a node that it is made from would run".to_owned(),
        }),
    };
    folders.into_par_iter().with_min_len(256).map(state).collect()
}
