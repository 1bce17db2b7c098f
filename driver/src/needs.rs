//! What a project needs of a cache to be built as it is today, with nothing to run.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use mlkiln_cache::CacheKey;
use mlkiln_graph::{Status, Visit};
use mlkiln_plan::manifest::Output;

use crate::makers;
use crate::project::Project;
use crate::survey::{Look, dry_run};

/// The keys of all results and entries that the targets of `project` use, whether or not they are
/// built by default. Fails if one cannot be planned, since its keys would be missing.
///
/// A node that is not up to date keeps its last result, which it may need after all: its inputs may
/// come out the same, or a variable may be set in the next build. For a cache that `is_shared`, this
/// machine's history does not tell all, so a node whose key is unknown fails too.
pub fn needed_keys(project: &mut Project, is_shared: bool) -> Result<HashSet<CacheKey>> {
    project.only_look();
    let targets: Vec<_> = (0..project.planner.file().targets().len()).collect();
    project.plan_all(&targets)?;
    let plans = targets.iter().filter_map(|&target| project.planner.plan_of(target));
    let roots: Vec<_> = plans.map(|plan| plan.root).collect();
    let outcome = dry_run(&project.planner, &project.history, &roots, Look::WithNeeds)?;

    let store = project.store();
    let mut keys: HashSet<_> = outcome.visits.iter().filter_map(Visit::key).collect();
    for visit in &outcome.visits {
        let past = project.history.nodes().get(&visit.id);
        ensure!(
            !is_shared || visit.status != Status::MayRun || past.is_some(),
            "what `{}` needs is known only once its inputs are built; build it here first",
            visit.id
        );
        if matches!(visit.status, Status::MayRun | Status::WouldRun) {
            keys.extend(past.map(|past| past.description.key()));
        }
    }
    for content in outcome.reached.values().flat_map(|result| result.outputs.values()) {
        let digest = store.known_digest_of_bytes(content)?;
        keys.extend(digest.map(|blake3| makers::key_of(Output { size: content.size(), blake3 })));
    }
    keys.extend(store.memo_keys());
    Ok(keys)
}
